"""The planners of what a rank computes between collectives. It has some rows of x."""

from trinorm.blocks.pairs import batched_gradient
from trinorm.ops.triangle_multiply import steps
from trinorm.ops.triangle_multiply.plan import output, prepare
from trinorm.ops.triangle_multiply.sharded.torch_steps import Step
from trinorm.ops.triangle_multiply.stages import Finish, FinishBackward, Project, ProjectBackward
from trinorm.runtime.plan.record import Plan, Tensors


def project(plan: Plan, given: Tensors, results: Tensors, step: Step) -> None:
    x, mask, _, packed = prepare(plan, given, step.options)
    steps.project(plan, Project(packed, x, mask, results["planes"], results["gates"], step.side))


def multiply(plan: Plan, given: Tensors, results: Tensors, step: Step) -> None:
    steps.require_arithmetic(plan, step.options)
    steps.multiply(plan, step.options, given["left"], given["right"], results["out"], step.factor)


def finish(plan: Plan, given: Tensors, results: Tensors, step: Step) -> None:
    x, _, scale, packed = prepare(plan, given, step.options)
    y = output(plan, given, results, x)
    steps.finish(plan, Finish(packed, x, given["t"], given["gates"], scale, y, step.factor))


def finish_backward(plan: Plan, given: Tensors, results: Tensors, step: Step) -> None:
    dy, t = batched_gradient(plan, given["grad_y"]), plan.dense(given["t"])
    x, _, scale, packed = prepare(plan, given, step.options)
    dz = results["dz"].view(x.shape)
    steps.finish_backward(plan, FinishBackward(packed, x, t, dy, scale, results["dt"], dz, step.factor, results))


def project_backward(plan: Plan, given: Tensors, results: Tensors, step: Step) -> None:
    """It uses up `dz`."""
    residual = batched_gradient(plan, given["grad_y"]) if step.options.add_input else None
    x, mask, _, packed = prepare(plan, given, step.options)
    dz, dx = given["dz"].view(x.shape), results["x"].view(x.shape)
    d_sides = {"left": given["da"], "right": given["db"]}
    steps.project_backward(plan, ProjectBackward(packed, x, mask, d_sides.__getitem__, dz, residual, dx, results))

"""The planners of what a rank computes between collectives. It has some rows of x."""

from trinorm.blocks.pairs import batched_gradient
from trinorm.ops.triangle_multiply import stages
from trinorm.ops.triangle_multiply.plan import output, prepare
from trinorm.ops.triangle_multiply.sharded.torch_steps import Step
from trinorm.runtime.plan.record import Plan, Tensors


def project(plan: Plan, given: Tensors, results: Tensors, step: Step) -> None:
    x, mask, _, packed = prepare(plan, given, step.options)
    stages.project(plan, packed, x, mask, results["planes"], results["gates"], step.side)


def multiply(plan: Plan, given: Tensors, results: Tensors, step: Step) -> None:
    stages.require_arithmetic(plan, step.options)
    stages.multiply(plan, step.options, given["left"], given["right"], results["out"], step.factor)


def finish(plan: Plan, given: Tensors, results: Tensors, step: Step) -> None:
    x, _, scale, packed = prepare(plan, given, step.options)
    stages.finish(plan, packed, x, given["t"], given["gates"], scale, output(plan, given, results, x), step.factor)


def finish_backward(plan: Plan, given: Tensors, results: Tensors, step: Step) -> None:
    dy, t = batched_gradient(plan, given["grad_y"]), plan.dense(given["t"])
    x, _, scale, packed = prepare(plan, given, step.options)
    dz = results["dz"].view(x.shape)
    stages.finish_backward(plan, packed, x, t, dy, scale, results["dt"], dz, step.factor, results)


def project_backward(plan: Plan, given: Tensors, results: Tensors, step: Step) -> None:
    """It uses up `dz`."""
    residual = batched_gradient(plan, given["grad_y"]) if step.options.add_input else None
    x, mask, _, packed = prepare(plan, given, step.options)
    dz, dx = given["dz"].view(x.shape), results["x"].view(x.shape)
    d_sides = {"left": given["da"], "right": given["db"]}
    stages.project_backward(plan, packed, x, mask, d_sides.__getitem__, dz, residual, dx, results)

"""The two passes, as sequences of stages."""

from torch import Tensor

from trinorm.blocks.pairs import batched, batched_gradient, batched_mask, batched_scale
from trinorm.ops.triangle_multiply import blocked, steps
from trinorm.ops.triangle_multiply.options import Options
from trinorm.ops.triangle_multiply.packing import Packed, pack_weights
from trinorm.ops.triangle_multiply.planes import LENGTH_MULTIPLE, backward_factors, forward_factors, inference_multiple
from trinorm.ops.triangle_multiply.stages import Finish, FinishBackward, Project, ProjectBackward
from trinorm.ops.triangle_multiply.weights import NAMES
from trinorm.runtime.plan.record import Plan, Tensors


def forward(plan: Plan, given: Tensors, results: Tensors, options: Options) -> None:
    x, mask, scale, packed = prepare(plan, given, options)
    y = output(plan, given, results, x)
    # The backward pass needs whole planes anyway, so in training, working through blocks would save nothing.
    if options.low_memory and not plan.is_training:
        blocked.update(plan, packed, x, mask, scale, y)
        return
    multiple = LENGTH_MULTIPLE if plan.is_training else inference_multiple(x.shape[1])
    ab, t = _new_product(plan, packed, x, multiple) if results["t"] is None else (results["ab"], results["t"])
    gates = steps.new_gates(plan, packed, x, multiple)
    _fill_product(plan, packed, x, mask, gates, ab, t)
    # Each stage needs all the multiprocessors: on a share of them, beside the product, neither outer one gains.
    steps.finish(plan, Finish(packed, x, t, gates, scale, y, options.product_scale(x.shape[1]), results["t"] is None))


def backward(plan: Plan, given: Tensors, results: Tensors, options: Options) -> None:
    dy = batched_gradient(plan, given["grad_y"])
    x, mask, scale, packed = prepare(plan, given, options)
    if options.low_memory:
        ab, t = _new_product(plan, packed, x, LENGTH_MULTIPLE)
        _fill_product(plan, packed, x, mask, None, ab, t)
    else:
        # A hook on saved tensors may have changed their layout.
        ab, t = plan.dense(given["ab"]), plan.dense(given["t"])
    a, b = ab.chunk(2)
    dt = steps.new_planes(plan, packed, packed.hidden, x)
    dx = plan.new(x.shape, x.dtype) if results["x"] is None else results["x"].view(x.shape)
    dz = dx if x.dtype == options.dtype else plan.new(x.shape, options.dtype)
    totals = {name: results[name] for name in NAMES if results[name] is not None}

    def gradient_of(side: str) -> Tensor:
        planes = steps.new_planes(plan, packed, packed.hidden, x)
        steps.multiply(plan, options, *backward_factors(dt, b if side == "left" else a, side, options.incoming), planes)
        return planes

    factor, residual = options.product_scale(x.shape[1]), dy if options.add_input else None
    steps.finish_backward(plan, FinishBackward(packed, x, t, dy, scale, dt, dz, factor, totals))
    steps.project_backward(plan, ProjectBackward(packed, x, mask, gradient_of, dz, residual, dx, totals))


def prepare(plan: Plan, given: Tensors, options: Options) -> tuple[Tensor, Tensor | None, Tensor | None, Packed]:
    """x, the mask, `update_scale` and the weights, as the stages take them."""
    shape, x = given["x"].shape, batched(plan, given["x"])
    steps.require_kernels(plan, x, len(given["left_weight"]), options)
    mask, scale = batched_mask(plan, given["mask"], shape), batched_scale(plan, given["update_scale"], shape)
    return x, mask, scale, pack_weights(plan, given, options)


def output(plan: Plan, given: Tensors, results: Tensors, x: Tensor) -> Tensor:
    """Where the last stage writes."""
    if results["y"] is not given["x"]:
        return results["y"].view(x.shape)  # type: ignore[no-any-return]
    plan.write_back(results["y"], x)
    return x


def _new_product(plan: Plan, packed: Packed, x: Tensor, multiple: int) -> tuple[Tensor, Tensor]:
    ab, t = (steps.new_planes(plan, packed, count * packed.hidden, x, multiple) for count in (2, 1))
    return ab, t


def _fill_product(
    plan: Plan, packed: Packed, x: Tensor, mask: Tensor | None, gates: Tensor | None, ab: Tensor, t: Tensor
) -> None:
    options, (a, b) = packed.options, ab.chunk(2)
    steps.project(plan, Project(packed, x, mask, ab, gates, "both"))
    steps.multiply(plan, options, *forward_factors(a, b, options.incoming), t, options.product_scale(x.shape[1]))

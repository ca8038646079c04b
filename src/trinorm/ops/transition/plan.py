"""The steps of the forward and backward passes."""

from trinorm.blocks.triton.sums import add_shares
from trinorm.ops.transition.matrices import Matrices, as_matrices
from trinorm.ops.transition.packing import Packed, pack_weights
from trinorm.ops.transition.reference import Options
from trinorm.ops.transition.triton.fused import fused_forward
from trinorm.ops.transition.triton.wide import wide_backward, wide_forward
from trinorm.runtime.plan.record import Plan, Tensors

# Of a row of operands. With more, the fused kernel's tiles get so small that it takes twice the time of separate ones.
_FUSED_BYTES = 512


def forward(plan: Plan, given: Tensors, results: Tensors, options: Options) -> None:
    rows = as_matrices(plan, given, results["y"])
    plan.write_back(results["y"], rows.y)
    is_half = options.arithmetic in ("bfloat16", "float16")
    packed = pack_weights(plan, given, options, transpose_down=plan.backend == "hopper" and is_half)
    if plan.backend == "hopper":
        from trinorm.ops.transition.hopper.forward import hopper_forward

        hopper_forward(plan, rows, packed, options)
    elif packed.key(options).width * packed.maps.itemsize <= _FUSED_BYTES:
        fused_forward(plan, rows, packed, options)
    else:
        wide_forward(plan, rows, packed, options)


def backward(plan: Plan, given: Tensors, gradients: Tensors, options: Options) -> None:
    x, dx = given["x"], gradients["x"]
    rows = as_matrices(plan, given, given["grad_y"], plan.new(x.shape, x.dtype) if dx is None else dx)
    packed = pack_weights(plan, given, options, transpose_down=True)
    (_hopper_backward if plan.backend == "hopper" else wide_backward)(plan, rows, packed, options, gradients)


def _hopper_backward(plan: Plan, rows: Matrices, packed: Packed, options: Options, gradients: Tensors) -> None:
    """Each of the two kernels makes the hidden layer again, so that it never reaches memory."""
    from trinorm.ops.transition.hopper.input_gradient import input_gradient
    from trinorm.ops.transition.hopper.weight_gradients import weight_gradients

    trains = any(gradient is not None for name, gradient in gradients.items() if name != "x")
    z, upstream, vectors = input_gradient(plan, rows, packed, options, trains)
    for shares in [vectors, weight_gradients(plan, z, upstream, packed, options)] if trains else []:
        add_shares(plan, [(share, gradients[name]) for name, share in shares.items()])

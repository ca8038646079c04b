"""The first stage's backward, portable, for any widths and arithmetic. Each product is a kernel of its own."""

from trinorm.ops.triangle_multiply.stages import ProjectBackward
from trinorm.ops.triangle_multiply.triton.streamed.gate import gate_backward
from trinorm.ops.triangle_multiply.triton.streamed.linear import linear_backward
from trinorm.ops.triangle_multiply.triton.streamed.maps import side_maps
from trinorm.ops.triangle_multiply.triton.streamed.norm_backward import input_norm_backward
from trinorm.ops.triangle_multiply.triton.streamed.normalize import make_operand
from trinorm.ops.triangle_multiply.triton.streamed.shares import SIDE_MAPS, Sums
from trinorm.ops.triangle_multiply.triton.streamed.slots import Block, pairs, planes
from trinorm.runtime.plan.record import Plan


def launch(plan: Plan, stage: ProjectBackward) -> None:
    packed, x, mask, gradient_of, dz, residual, dx, totals = stage
    d_sides = gradient_of("left"), gradient_of("right")
    (width, hidden, _), eps = packed.padded, packed.options.eps
    # Its columns are in the order of SIDE_MAPS.
    transposed = plan.copy(packed.inputs[: 4 * hidden].unflatten(0, (2, -1, 2, 64)).permute(4, 0, 2, 1, 3)).flatten(1)
    whole = Block.of_all(plan, packed.options.arithmetic, x, d_sides[0])
    sums = Sums(whole, totals, [width, 4 * hidden], packed.options.dtype)
    for block, (z, d_maps) in sums.blocks():
        make_operand(block, pairs(x), z, norm=packed.split_vectors()[0], eps=eps)
        for side, gradients in enumerate(d_maps.chunk(2, 1)):
            gate_backward(block, *side_maps(packed, z, side), gradients.chunk(2, 1), planes(d_sides[side]), mask)
        sums.add(block, SIDE_MAPS, d_maps, z)
        linear_backward(block, d_maps, transposed, pairs(dz), adds=True)
    sums.write()
    input_norm_backward(whole, packed, dz, residual, dx, totals)

"""The first stage, portable, for widths above 128. The norm and each side are kernels of their own."""

from trinorm.ops.triangle_multiply.packing import SIDES
from trinorm.ops.triangle_multiply.stages import Project
from trinorm.ops.triangle_multiply.triton.streamed import slots
from trinorm.ops.triangle_multiply.triton.streamed.gated import gated
from trinorm.ops.triangle_multiply.triton.streamed.maps import output_gate, side_maps
from trinorm.ops.triangle_multiply.triton.streamed.normalize import make_operand
from trinorm.runtime.plan.record import Plan


def launch(plan: Plan, stage: Project) -> None:
    packed, x, mask, planes, gates, side = stage
    whole, (first, count) = slots.Block.of_all(plan, packed.options.arithmetic, x, planes), SIDES[side]
    for block, (z,) in whole.with_operands(packed.padded[:1]):
        make_operand(block, slots.pairs(x), z, norm=packed.split_vectors()[0], eps=packed.options.eps)
        for number, own in enumerate(planes.chunk(count), first):
            gated(block, *side_maps(packed, z, number), slots.planes(own), mask)
        if gates is not None:
            gated(block, None, output_gate(packed, z), slots.planes(gates))

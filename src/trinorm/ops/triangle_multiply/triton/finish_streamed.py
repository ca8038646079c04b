"""The last stage, portable, for widths above 128. The norms are kernels of their own, and the gate comes from x."""

from trinorm.ops.triangle_multiply.stages import Finish
from trinorm.ops.triangle_multiply.triton.streamed.gated import gated
from trinorm.ops.triangle_multiply.triton.streamed.maps import Map, output_gate
from trinorm.ops.triangle_multiply.triton.streamed.normalize import make_operand
from trinorm.ops.triangle_multiply.triton.streamed.slots import Block, pairs, planes
from trinorm.runtime.plan.record import Plan


def launch(plan: Plan, stage: Finish) -> None:
    packed, x, t, _, scale, y, factor, _ = stage
    options, (norm_in, norm_out, out_bias, _) = packed.options, packed.split_vectors()
    addend = pairs(x) if options.add_input else None
    for block, (z, u) in Block.of_all(plan, options.arithmetic, x, t).with_operands(packed.padded[:2]):
        make_operand(block, pairs(x), z, norm=norm_in, eps=options.eps)
        make_operand(block, planes(t), u, norm=norm_out, eps=options.eps * factor**2)
        out, gate = Map(u, packed.output, out_bias), output_gate(packed, z)
        if options.gate_before:
            gated(block, None, gate, u)
        gated(block, out, None if options.gate_before else gate, pairs(y), scale, addend)

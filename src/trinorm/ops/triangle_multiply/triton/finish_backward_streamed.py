"""The last stage's backward, portable, for any widths and arithmetic. Each product is a kernel of its own."""

from trinorm.ops.triangle_multiply.stages import FinishBackward
from trinorm.ops.triangle_multiply.triton.streamed.gate import gate_backward
from trinorm.ops.triangle_multiply.triton.streamed.linear import linear_backward
from trinorm.ops.triangle_multiply.triton.streamed.maps import Map, output_gate
from trinorm.ops.triangle_multiply.triton.streamed.norm_backward import output_norm_backward
from trinorm.ops.triangle_multiply.triton.streamed.normalize import make_operand
from trinorm.ops.triangle_multiply.triton.streamed.shares import Sums
from trinorm.ops.triangle_multiply.triton.streamed.slots import Block, pairs, planes
from trinorm.runtime.plan.record import Plan


def launch(plan: Plan, stage: FinishBackward) -> None:
    packed, x, t, dy, scale, dt, dz, factor, totals = stage
    (width, hidden, gates), options = packed.padded, packed.options
    norm_in, norm_out, out_bias, _ = packed.split_vectors()
    transposed_out, transposed_gate = plan.copy(packed.output.T), plan.copy(packed.inputs[4 * hidden :].T)
    whole, t_eps = Block.of_all(plan, options.arithmetic, x, t), options.eps * factor**2
    sums = Sums(whole, totals, [width, hidden, width, gates, *[hidden] * options.gate_before], options.dtype)
    for block, (z, u, d_out, d_gate, *gated) in sums.blocks():
        make_operand(block, pairs(x), z, norm=norm_in, eps=options.eps)
        make_operand(block, planes(t), u, norm=norm_out, eps=t_eps)
        gate = output_gate(packed, z)
        if options.gate_before:
            # `u * sigmoid(gate)` is symmetric in u and its gradient, so the kernel takes each for the other.
            make_operand(block, pairs(dy), d_out, norm=None, scale=scale)
            gate_backward(block, Map(d_out, transposed_out, None), gate, (gated[0], d_gate), u, None, planes(dt))
        else:
            gate_backward(block, Map(u, packed.output, out_bias), gate, (d_out, d_gate), pairs(dy), scale)
            linear_backward(block, d_out, transposed_out, planes(dt), adds=False)
        linear_backward(block, d_gate, transposed_gate, pairs(dz), adds=False)
        sums.add(block, ["out"], d_out, gated[0] if gated else u)
        sums.add(block, ["out_gate"], d_gate, z)
    sums.write()
    output_norm_backward(whole, packed, t, dt, factor, totals)

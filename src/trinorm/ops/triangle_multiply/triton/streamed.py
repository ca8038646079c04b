"""The four stages on the row kit, for any widths and arithmetic. Each norm and product is a kernel of its own."""

from torch import Tensor

from trinorm.blocks.rows.gated import gated
from trinorm.blocks.rows.gated_backward import gated_backward
from trinorm.blocks.rows.linear import linear
from trinorm.blocks.rows.maps import Map
from trinorm.blocks.rows.norm import convert, normalize
from trinorm.blocks.rows.sums import Sums
from trinorm.blocks.rows.tilings import Key, backward_candidates, candidates
from trinorm.blocks.rows.views import pairs, planes
from trinorm.ops.triangle_multiply.packing import SIDES, Packed
from trinorm.ops.triangle_multiply.rows import (
    SIDE_MAPS,
    backward_blocks,
    forward_blocks,
    input_norm,
    input_norm_backward,
    output_norm,
    output_norm_backward,
    rows_of,
)
from trinorm.ops.triangle_multiply.stages import Finish, FinishBackward, Project, ProjectBackward
from trinorm.runtime.plan.record import Plan
from trinorm.tuning.tunable import Tunable

_FORWARD = Tunable("triangle.gated", Key, candidates)
_GATES = Tunable("triangle.gate_backward", Key, backward_candidates)
_MAPS = Tunable("triangle.linear_backward", Key, backward_candidates)


def project(plan: Plan, stage: Project) -> None:
    packed, x, mask, sides, gates, side = stage
    first, count = SIDES[side]
    for block, (z,) in forward_blocks(rows_of(plan, packed, x, sides), packed.padded[:1]):
        normalize(block, pairs(x), input_norm(packed), z)
        for number, own in enumerate(sides.chunk(count), first):
            gated(block, *_side_maps(packed, z, number), planes(own).for_products(), factor=mask, tuning=_FORWARD)
        if gates is not None:
            gated(block, None, _output_gate(packed, z), planes(gates).for_products(), tuning=_FORWARD)


def finish(plan: Plan, stage: Finish) -> None:
    packed, x, t, _, scale, y, factor, _ = stage
    addend = pairs(x) if packed.options.add_input else None
    for block, (z, u) in forward_blocks(rows_of(plan, packed, x, t), packed.padded[:2]):
        normalize(block, pairs(x), input_norm(packed), z)
        normalize(block, planes(t), output_norm(packed, factor), u)
        out, gate = _output_map(packed, u), _output_gate(packed, z)
        if packed.options.gate_before:
            gated(block, u, gate, u, tuning=_FORWARD)
            linear(block, out, pairs(y), factor=scale, addend=addend, tuning=_FORWARD)
        else:
            gated(block, out, gate, pairs(y), factor=scale, addend=addend, tuning=_FORWARD)


def finish_backward(plan: Plan, stage: FinishBackward) -> None:
    packed, x, t, dy, scale, dt, dz, factor, totals = stage
    (width, hidden, gates), gate_before = packed.padded, packed.options.gate_before
    transposed_out, transposed_gate = plan.copy(packed.output.T), plan.copy(packed.inputs[4 * hidden :].T)
    rows, sums = rows_of(plan, packed, x, t), Sums(plan, totals)
    widths = [width, hidden, width, gates, *[hidden] * gate_before]
    for block, (z, u, d_out, d_gate, *gated_u) in backward_blocks(rows, x, widths):
        normalize(block, pairs(x), input_norm(packed), z)
        normalize(block, planes(t), output_norm(packed, factor), u)
        gate, through_out = _output_gate(packed, z), Map(d_out, transposed_out)
        if gate_before:
            convert(block, [pairs(dy)], d_out, factor=scale)
            # `u * sigmoid(gate)` is symmetric in u and its gradient, so the step takes each for the other.
            gated_backward(block, through_out, gate, u, (gated_u[0], d_gate), result=planes(dt), tuning=_GATES)
        else:
            gated_backward(block, _output_map(packed, u), gate, pairs(dy), (d_out, d_gate), factor=scale, tuning=_GATES)
            linear(block, through_out, planes(dt), tuning=_MAPS)
        linear(block, Map(d_gate, transposed_gate), pairs(dz), tuning=_MAPS)
        sums.add(block, ["out"], d_out, gated_u[0] if gate_before else u)
        sums.add(block, ["out_gate"], d_gate, z)
    sums.write()
    output_norm_backward(rows, stage)


def project_backward(plan: Plan, stage: ProjectBackward) -> None:
    packed, x, mask, gradient_of, dz, _, _, totals = stage
    d_sides, (width, hidden, _) = (gradient_of("left"), gradient_of("right")), packed.padded
    # Its columns are in the order of SIDE_MAPS.
    transposed = plan.copy(packed.inputs[: 4 * hidden].unflatten(0, (2, -1, 2, 64)).permute(4, 0, 2, 1, 3)).flatten(1)
    rows, sums = rows_of(plan, packed, x, d_sides[0]), Sums(plan, totals)
    for block, (z, d_maps) in backward_blocks(rows, x, [width, 4 * hidden]):
        normalize(block, pairs(x), input_norm(packed), z)
        for side, gradients in enumerate(d_maps.chunk(2, 1)):
            value, gate = _side_maps(packed, z, side)
            gated_backward(block, value, gate, planes(d_sides[side]), gradients.chunk(2, 1), factor=mask, tuning=_GATES)
        sums.add(block, SIDE_MAPS, d_maps, z)
        linear(block, Map(d_maps, transposed), pairs(dz), addend=pairs(dz), tuning=_MAPS)
    sums.write()
    input_norm_backward(rows, stage)


def _side_maps(packed: Packed, z: Tensor, side: int) -> tuple[Map, Map]:
    """`left` (side 0) or `right`, and its gate."""
    first = 2 * side * packed.padded[1]
    return _input_map(packed, z, first, alternates=True), _input_map(packed, z, first + 64, alternates=True)


def _output_gate(packed: Packed, z: Tensor) -> Map:
    return _input_map(packed, z, 4 * packed.padded[1], alternates=False)


def _input_map(packed: Packed, z: Tensor, row: int, *, alternates: bool) -> Map:
    biases = packed.split_vectors()[3]
    return Map(z, packed.inputs[row:], None if biases is None else biases[row:], alternates)


def _output_map(packed: Packed, u: Tensor) -> Map:
    return Map(u, packed.output, packed.split_vectors()[2])

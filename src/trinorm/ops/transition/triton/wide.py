"""Both passes on the row kit, for any widths. The hidden layer passes through memory, a block of rows at a time."""

from collections.abc import Iterator, Sequence

from torch import Tensor

from trinorm.blocks.product import multiply
from trinorm.blocks.rows.gated import gated
from trinorm.blocks.rows.gated_backward import gated_backward
from trinorm.blocks.rows.linear import linear
from trinorm.blocks.rows.maps import Map
from trinorm.blocks.rows.norm import Norm, convert, normalize
from trinorm.blocks.rows.norm_backward import norm_backward
from trinorm.blocks.rows.rows import MATRIX_MULTIPLE, Rows
from trinorm.blocks.rows.sums import Sums
from trinorm.blocks.rows.tilings import Key, candidates
from trinorm.blocks.rows.views import matrix
from trinorm.ops.transition.matrices import Matrices
from trinorm.ops.transition.packing import Packed, map_names
from trinorm.ops.transition.reference import Options
from trinorm.runtime.plan.record import Plan, Tensors
from trinorm.runtime.sizes import ceil_div, round_up
from trinorm.tuning.tunable import Tunable

_HIDDEN = Tunable("transition.hidden", Key, candidates)
_HIDDEN_BACKWARD = Tunable("transition.hidden_backward", Key, candidates)
_DOWN = Tunable("transition.down", Key, candidates)
# The operands may take this many bytes, or three for each element of x if that is more.
_SMALL_SCRATCH = 256 << 20


def wide_forward(plan: Plan, call: Matrices, packed: Packed, options: Options) -> None:
    x, norm = matrix(call.x), Norm(packed.norm[0], packed.norm[1], options.eps)
    _, units, width = packed.maps.shape
    for block, (z, hidden) in _blocks(plan, call.x, options, [width, units]):
        normalize(block, x, norm, z)
        gated(block, *_value_and_gate(packed, z), hidden, activation=options.activation, tuning=_HIDDEN)
        down = Map(hidden, packed.down, packed.down_bias)
        linear(block, down, matrix(call.y), factor=call.mask, addend=x if options.add_input else None, tuning=_DOWN)


def wide_backward(plan: Plan, call: Matrices, packed: Packed, options: Options, gradients: Tensors) -> None:
    """`packed.down` lies transposed."""
    assert call.dx is not None
    x, dy, norm = matrix(call.x), matrix(call.y), Norm(packed.norm[0], packed.norm[1], options.eps)
    (count, units, width), sums = packed.maps.shape, Sums(plan, gradients)
    widths = [width, width, len(packed.down), units, count * units]
    for block, (z, dz, upstream, hidden, d_maps) in _blocks(plan, call.x, options, widths):
        normalize(block, x, norm, z)
        convert(block, [dy], upstream, factor=call.mask)
        gated_backward(
            block,
            *_value_and_gate(packed, z),
            Map(upstream, packed.down.T),
            (d_maps[:, units:] if count == 2 else None, d_maps[:, :units]),
            activation=options.activation,
            result=hidden if sums.wants("down") else None,
            tuning=_HIDDEN_BACKWARD,
        )
        multiply(plan, d_maps[None], packed.maps.flatten(0, 1)[None], dz[None], options.arithmetic)
        totals = sums.of_norm(block, "norm", x.width)
        norm_backward(block, x, norm, dz, matrix(call.dx), totals, addend=dy if options.add_input else None)
        sums.add(block, map_names(gated=count == 2), d_maps, z)
        sums.add(block, ["down"], upstream, hidden)
    sums.write()


def _value_and_gate(packed: Packed, z: Tensor) -> tuple[Map | None, Map]:
    """A map that is alone is the one that is activated."""
    biases = packed.map_biases
    gate, *value = (Map(z, each, None if biases is None else biases[at]) for at, each in enumerate(packed.maps))
    return value[0] if value else None, gate


def _blocks(plan: Plan, x: Tensor, options: Options, widths: Sequence[int]) -> Iterator[tuple[Rows, list[Tensor]]]:
    rows = Rows.of_matrix(plan, options.arithmetic, len(x))
    count = ceil_div(len(x) * sum(widths) * rows.dtype.itemsize, max(_SMALL_SCRATCH, 3 * x.numel()))
    return rows.blocks(round_up(ceil_div(len(x), count), MATRIX_MULTIPLE), widths)

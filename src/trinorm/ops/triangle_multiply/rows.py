"""The update in the row kit's terms: its rows, the length of their blocks, and its two norms."""

from collections.abc import Iterator, Sequence

from torch import Tensor

from trinorm.blocks.rows.norm import Norm
from trinorm.blocks.rows.norm_backward import norm_backward
from trinorm.blocks.rows.rows import PAIRS_MULTIPLE, Rows
from trinorm.blocks.rows.views import pairs, planes
from trinorm.ops.triangle_multiply.packing import Packed
from trinorm.ops.triangle_multiply.stages import FinishBackward, ProjectBackward
from trinorm.runtime.plan.record import Plan
from trinorm.runtime.sizes import ceil_div, round_up

# Whole, the backward pass's operands would take five pair tensors. They take as many bytes as x, within these limits.
# Small blocks leave the card idle.
BACKWARD_BYTES = (256 << 20, 1 << 30)
FORWARD_BYTES = 128 << 20
# The order of the maps' gradients in an operand.
SIDE_MAPS = ("left", "left_gate", "right", "right_gate")

Blocks = Iterator[tuple[Rows, list[Tensor]]]


def rows_of(plan: Plan, packed: Packed, x: Tensor, any_planes: Tensor) -> Rows:
    return Rows.of_pairs(plan, packed.options.arithmetic, x, any_planes)


def forward_blocks(rows: Rows, widths: Sequence[int]) -> Blocks:
    return rows.blocks(_length(rows, widths, FORWARD_BYTES), widths, reuses=True)


def backward_blocks(rows: Rows, x: Tensor, widths: Sequence[int]) -> Blocks:
    return rows.blocks(_length(rows, widths, min(max(x.nbytes, BACKWARD_BYTES[0]), BACKWARD_BYTES[1])), widths)


def input_norm(packed: Packed) -> Norm:
    weight, bias = packed.split_vectors()[0].chunk(2)
    return Norm(weight, bias, packed.options.eps)


def output_norm(packed: Packed, factor: float) -> Norm:
    """For a product that was multiplied by `factor`."""
    weight, bias = packed.split_vectors()[1].chunk(2)
    return Norm(weight, bias, packed.options.eps * factor**2)


def input_norm_backward(rows: Rows, stage: ProjectBackward) -> None:
    """`dz` comes with the whole gradient of the norm's result."""
    totals = stage.totals.get("norm_in_weight"), stage.totals.get("norm_in_bias")
    addend = None if stage.residual is None else pairs(stage.residual)
    norm_backward(
        rows, pairs(stage.x), input_norm(stage.packed), pairs(stage.dz), pairs(stage.dx), totals, addend=addend
    )


def output_norm_backward(rows: Rows, stage: FinishBackward) -> None:
    """`dt` comes with the gradient of the norm's result."""
    totals = stage.totals.get("norm_out_weight"), stage.totals.get("norm_out_bias")
    norm, dt = output_norm(stage.packed, stage.factor), planes(stage.dt)
    norm_backward(rows, planes(stage.t), norm, dt, dt.for_products(), totals, scale=stage.factor)


def _length(rows: Rows, widths: Sequence[int], budget: int) -> int:
    most, wave = ceil_div(budget, sum(widths) * rows.dtype.itemsize), rows.plan.facts.sm_count * PAIRS_MULTIPLE
    # Whole waves of tiles leave no multiprocessor idle at a block's end.
    return round_up(most, PAIRS_MULTIPLE) if most < wave or most >= rows.length else most // wave * wave

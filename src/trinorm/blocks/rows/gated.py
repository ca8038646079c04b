"""A value times its activated gate, straight from their products."""

import triton
import triton.language as tl
from torch import Tensor

from trinorm.blocks.rows.maps import Map, activated, gate_arguments, locate_tile, value_and_gate
from trinorm.blocks.rows.operands import CHANNELS_MULTIPLE
from trinorm.blocks.rows.rows import Rows, find_rows
from trinorm.blocks.rows.tilings import Tuning, tiled
from trinorm.blocks.rows.views import (
    UNSPECIALIZED,
    View,
    factor_settings,
    plus_addend,
    read,
    times_factor,
    viewed,
    write,
)
from trinorm.runtime.sizes import round_up


def gated(
    rows: Rows,
    value: Map | View | Tensor | None,
    gate: Map,
    result: View | Tensor,
    *,
    activation: str = "sigmoid",
    factor: Tensor | None = None,
    addend: View | None = None,
    tuning: Tuning,
) -> None:
    """`result = addend + factor * value * activation(gate)`. A value that is an operand may be the result too."""
    result, (maps, settings) = viewed(result), gate_arguments(rows, value, gate, activation)
    grid, tiling = tiled(rows, tuning, 1 + isinstance(value, Map), round_up(result.width, CHANNELS_MULTIPLE))
    rows.plan.launch(
        gated_kernel,
        grid,
        *(*maps, factor, addend and addend.tensor, result.tensor),
        **rows.settings(),
        **factor_settings(factor),
        strides=result.strides,
        addend_strides=addend and addend.strides,
        WIDTH=result.width,
        ROUNDS=result.rounds,
        **settings,
        **tiling,
    )


@triton.jit(do_not_specialize=UNSPECIALIZED)
def gated_kernel(
    V, ValueWeights, ValueBias, Z, GateWeights, GateBias, Factor, Addend, Result, extent, rows, columns,
    value_strides, strides, addend_strides, factor_batch, factor_row, factor_column,
    WIDTH: tl.constexpr, ROUNDS: tl.constexpr, FACTOR_STEP: tl.constexpr, COLUMNS: tl.constexpr,
    VALUE_DEPTH: tl.constexpr, GATE_DEPTH: tl.constexpr, ALTERNATES: tl.constexpr,
    ACTIVATION: tl.constexpr, FAST: tl.constexpr, PRECISION: tl.constexpr,
    BLOCK_ROWS: tl.constexpr, BLOCK_COLUMNS: tl.constexpr, BLOCK_DEPTH: tl.constexpr,
):  # fmt: skip
    start, row, unit = locate_tile(COLUMNS, BLOCK_ROWS, BLOCK_COLUMNS)
    value, gate = value_and_gate(
        V if value_strides is None else None, ValueWeights, ValueBias, Z, GateWeights, GateBias, row, unit,
        VALUE_DEPTH, GATE_DEPTH, ALTERNATES, BLOCK_DEPTH, PRECISION,
    )  # fmt: skip
    tile = find_rows(start, extent, rows, columns, BLOCK_ROWS)
    if value_strides is not None:
        value = read(V, value_strides, tile, unit, VALUE_DEPTH)
    result = activated(gate, ACTIVATION, FAST)[0] * value
    result = times_factor(result, Factor, (factor_batch, factor_row, factor_column), tile, unit, FACTOR_STEP, WIDTH)
    result = plus_addend(result, Addend, addend_strides, tile, unit, WIDTH)
    write(Result, strides, tile, unit, result, WIDTH, ROUNDS, PRECISION)

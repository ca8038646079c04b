"""The gradients of a value and of its gate, which are both made again."""

from collections.abc import Sequence

import triton
import triton.language as tl
from torch import Tensor

from trinorm.blocks.rows.maps import Map, activated, gate_arguments, locate_tile, product, value_and_gate
from trinorm.blocks.rows.operands import CHANNELS_MULTIPLE
from trinorm.blocks.rows.rows import Rows, find_rows
from trinorm.blocks.rows.tilings import Tuning, tiled
from trinorm.blocks.rows.views import UNSPECIALIZED, View, factor_settings, offsets, read, times_factor, viewed, write
from trinorm.blocks.triton.linear import masked
from trinorm.runtime.sizes import round_up


def gated_backward(
    rows: Rows,
    value: Map | View | None,
    gate: Map,
    upstream: View | Tensor | Map,
    gradients: Sequence[View | Tensor | None],
    *,
    activation: str = "sigmoid",
    factor: Tensor | None = None,
    result: View | Tensor | None = None,
    tuning: Tuning,
) -> None:
    """Write the `gradients` of the value and the gate, which are operands, or views, with the same strides.

    `upstream` is that of `factor * value * activation(gate)`. Any `result` gets that product, without the factor.
    """
    d_value, d_gate = (None if each is None else viewed(each) for each in gradients)
    maps, settings = gate_arguments(rows, value, gate, activation)
    assert d_gate is not None
    source, through = (viewed(upstream.x), upstream.weights) if isinstance(upstream, Map) else (viewed(upstream), None)
    target = None if result is None else viewed(result)
    units = round_up(d_gate.width, CHANNELS_MULTIPLE)
    grid, tiling = tiled(rows, tuning, 1 + (value is not None) + (through is not None), units)
    rows.plan.launch(
        gated_backward_kernel,
        grid,
        *(*maps, source.tensor, through, factor, d_value and d_value.tensor, d_gate.tensor, target and target.tensor),
        **rows.settings(),
        **factor_settings(factor),
        upstream_strides=source.strides,
        strides=target and target.strides,
        UPSTREAM_WIDTH=source.width,
        WIDTH=target and target.width,
        ROUNDS=target and target.rounds,
        gradient_strides=d_gate.strides,
        UNITS=d_gate.width,
        # In 16 bits, the registers can hold the upstream gradient during the products, which saves a sixth of the time.
        EARLY=isinstance(upstream, View) and rows.dtype.itemsize == 2,
        **settings,
        **tiling,
    )


@triton.jit
def read_upstream(
    Upstream, strides, Factor, factor_strides, tile, unit, FACTOR_STEP: tl.constexpr, WIDTH: tl.constexpr
):
    upstream = read(Upstream, strides, tile, unit, WIDTH)
    if len(strides) == 1:
        mask = tile[0] if Factor is None else tl.load(Factor + offsets(factor_strides, tile), tile[0], 0)
        upstream = masked(upstream, mask.to(tl.float32), Upstream.dtype.element_ty)
    else:
        upstream = times_factor(upstream, Factor, factor_strides, tile, unit, FACTOR_STEP, WIDTH)
    return upstream


@triton.jit(do_not_specialize=UNSPECIALIZED)
def gated_backward_kernel(
    V, ValueWeights, ValueBias, Z, GateWeights, GateBias, Upstream, UpstreamWeights, Factor, DValue, DGate, Result,
    extent, rows, columns, value_strides, upstream_strides, gradient_strides, strides,
    factor_batch, factor_row, factor_column, UNITS: tl.constexpr,
    UPSTREAM_WIDTH: tl.constexpr, WIDTH: tl.constexpr, ROUNDS: tl.constexpr, FACTOR_STEP: tl.constexpr,
    COLUMNS: tl.constexpr, VALUE_DEPTH: tl.constexpr, GATE_DEPTH: tl.constexpr,
    ALTERNATES: tl.constexpr, ACTIVATION: tl.constexpr, FAST: tl.constexpr, EARLY: tl.constexpr,
    PRECISION: tl.constexpr, BLOCK_ROWS: tl.constexpr, BLOCK_COLUMNS: tl.constexpr, BLOCK_DEPTH: tl.constexpr,
):  # fmt: skip
    start, row, unit = locate_tile(COLUMNS, BLOCK_ROWS, BLOCK_COLUMNS)
    tile, in_factor = find_rows(start, extent, rows, columns, BLOCK_ROWS), (factor_batch, factor_row, factor_column)
    if EARLY:
        upstream = read_upstream(Upstream, upstream_strides, Factor, in_factor, tile, unit, FACTOR_STEP, UPSTREAM_WIDTH)
    value, gate = value_and_gate(
        V if value_strides is None else None, ValueWeights, ValueBias, Z, GateWeights, GateBias, row, unit,
        VALUE_DEPTH, GATE_DEPTH, ALTERNATES, BLOCK_DEPTH, PRECISION,
    )  # fmt: skip
    if value_strides is not None:
        value = read(V, value_strides, tile, unit, VALUE_DEPTH)
    if UpstreamWeights is not None:
        upstream = product(Upstream, UpstreamWeights, None, row, unit, UPSTREAM_WIDTH, BLOCK_DEPTH, PRECISION)
    opening, slope = activated(gate, ACTIVATION, FAST)
    if not EARLY and UpstreamWeights is None:
        upstream = read_upstream(Upstream, upstream_strides, Factor, in_factor, tile, unit, FACTOR_STEP, UPSTREAM_WIDTH)

    if Result is not None:
        write(Result, strides, tile, unit, opening * value, WIDTH, ROUNDS, PRECISION)
    if DValue is not None:
        write(DValue, gradient_strides, tile, unit, upstream * opening, UNITS, True, PRECISION)
    write(DGate, gradient_strides, tile, unit, upstream * value * slope, UNITS, True, PRECISION)

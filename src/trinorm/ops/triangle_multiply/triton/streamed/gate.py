"""The gradients of a map's result and of its gate's, where they meet as `value * sigmoid(gate)`."""

from collections.abc import Sequence

import triton
import triton.language as tl
from torch import Tensor

from trinorm.blocks.tilings import Key, backward_candidates, tiled
from trinorm.blocks.triton.linear import sigmoid
from trinorm.blocks.triton.operands import first_row, locate_tile, store_operand
from trinorm.blocks.triton.tiles import scaled
from trinorm.ops.triangle_multiply.triton.streamed.maps import Map, apply_both, map_arguments
from trinorm.ops.triangle_multiply.triton.streamed.slots import SIZES, Block, View, find_slots, offsets, read, write
from trinorm.ops.triangle_multiply.triton.tiles import masked, through_gate
from trinorm.tuning.tunable import Tunable

TUNABLE = Tunable("triangle.gate_backward", Key, backward_candidates)


def gate_backward(
    block: Block,
    value: Map,
    gate: Map,
    gradients: Sequence[Tensor],
    upstream: View | Tensor,
    factor: Tensor | None,
    gated: View | None = None,
) -> None:
    """Write the two maps' `gradients`, and to `gated` their result, `value * sigmoid(gate)`.

    `upstream` is planes with their mask, pairs with their `update_scale`, or an operand.
    """
    plan, units = block.plan, gradients[0].shape[1]
    grid, tiling = tiled(plan, TUNABLE, block.arithmetic, 2, block.length, units)
    source = upstream if isinstance(upstream, View) else View(upstream, (), units)
    maps, settings = map_arguments(block, value, gate, factor)
    plan.launch(
        gate_backward_kernel,
        grid,
        *(*maps, *gradients, source.tensor, factor, gated and gated.tensor),
        **settings,
        strides=(gated or source).strides,
        WIDTH=(gated or source).width,
        UNITS=units,
        PITCH=gradients[0].stride(0),
        **tiling,
    )


@triton.jit
def read_upstream(
    Upstream, strides, Factor, in_factor, tile, unit,
    IS_SIDE: tl.constexpr, SCALE_STEP: tl.constexpr, WIDTH: tl.constexpr
):  # fmt: skip
    upstream = read(Upstream, strides, tile, unit, WIDTH)
    if IS_SIDE:
        mask = tile[4] if Factor is None else tl.load(Factor + in_factor, tile[4], 0)
        upstream = masked(upstream, mask.to(tl.float32), Upstream.dtype.element_ty)
    else:
        upstream = scaled(upstream, Factor, in_factor, tile[4], unit, SCALE_STEP, WIDTH)
    return upstream


@triton.jit(do_not_specialize=SIZES)
def gate_backward_kernel(
    V, ValueWeights, ValueBias, Z, GateWeights, GateBias, DValue, DGate, Upstream, Factor, Gated,
    first, end, rows, columns, padded_rows, padded_columns, strides, factor_batch, factor_row, factor_column,
    WIDTH: tl.constexpr, UNITS: tl.constexpr, PITCH: tl.constexpr, VALUE_DEPTH: tl.constexpr, GATE_DEPTH: tl.constexpr,
    SCALE_STEP: tl.constexpr, FAST_SIGMOID: tl.constexpr, PRECISION: tl.constexpr,
    BLOCK_ROWS: tl.constexpr, BLOCK_COLUMNS: tl.constexpr, BLOCK_DEPTH: tl.constexpr,
):  # fmt: skip
    slot, unit = locate_tile(UNITS, BLOCK_ROWS, BLOCK_COLUMNS)
    start = first + first_row(UNITS, BLOCK_ROWS, BLOCK_COLUMNS)
    tile = find_slots(start, end, rows, columns, padded_rows, padded_columns, BLOCK_ROWS)
    in_factor = offsets((factor_batch, factor_row, factor_column), tile)
    # In 16 bits, the registers can hold the upstream gradient during the products, which saves a sixth of the time.
    EARLY: tl.constexpr = Z.dtype.element_ty.primitive_bitwidth == 16
    if EARLY and Gated is None:
        upstream = read_upstream(Upstream, strides, Factor, in_factor, tile, unit, V is None, SCALE_STEP, WIDTH)
    value, gate = apply_both(
        V, ValueWeights, ValueBias, Z, GateWeights, GateBias, slot, unit,
        VALUE_DEPTH, GATE_DEPTH, BLOCK_DEPTH, PRECISION,
    )  # fmt: skip

    opening = sigmoid(gate, FAST_SIGMOID)
    if Gated is not None:
        upstream = tl.load(Upstream + slot[:, None] * UNITS + unit[None, :]).to(tl.float32)
        write(Gated, strides, tile, unit, value * opening, WIDTH)
    elif not EARLY:
        upstream = read_upstream(Upstream, strides, Factor, in_factor, tile, unit, V is None, SCALE_STEP, WIDTH)
    d_value, d_gate = through_gate(upstream, value, opening)
    store_operand(DValue, slot, unit, d_value, PITCH, PRECISION)
    store_operand(DGate, slot, unit, d_gate, PITCH, PRECISION)

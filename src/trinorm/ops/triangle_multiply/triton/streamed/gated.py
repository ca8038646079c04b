"""`value * sigmoid(gate)`, from operands to planes or pairs."""

import triton
import triton.language as tl
from torch import Tensor

from trinorm.blocks.tilings import Key, candidates, tiled
from trinorm.blocks.triton.linear import sigmoid, to_operand
from trinorm.blocks.triton.operands import first_row, locate_tile, store_operand
from trinorm.blocks.triton.tiles import scaled
from trinorm.ops.triangle_multiply.triton.streamed.maps import Map, apply_both, apply_one, map_arguments
from trinorm.ops.triangle_multiply.triton.streamed.slots import SIZES, Block, View, find_slots, offsets, read, write
from trinorm.runtime.sizes import round_up
from trinorm.tuning.tunable import Tunable

TUNABLE = Tunable("triangle.gated", Key, candidates)


def gated(
    block: Block,
    value: Map | None,
    gate: Map | None,
    result: View | Tensor,
    factor: Tensor | None = None,
    addend: View | None = None,
) -> None:
    """An absent map stands for a factor of one.

    `result` is planes with their mask, pairs with their `update_scale`, or an operand, which is multiplied in place.
    """
    target = result if isinstance(result, View) else View(result, (), result.shape[1])
    plan, units = block.plan, round_up(target.width, 64)
    grid, tiling = tiled(plan, TUNABLE, block.arithmetic, 2 if value and gate else 1, block.length, units)
    maps, settings = map_arguments(block, value, gate, factor)
    plan.launch(
        gated_kernel,
        grid,
        *(*maps, factor, addend and addend.tensor, target.tensor),
        **settings,
        strides=target.strides or None,
        addend_strides=addend and addend.strides,
        WIDTH=target.width,
        UNITS=units,
        **tiling,
    )


@triton.jit(do_not_specialize=SIZES)
def gated_kernel(
    V, ValueWeights, ValueBias, Z, GateWeights, GateBias, Factor, Addend, Result,
    first, end, rows, columns, padded_rows, padded_columns,
    strides, addend_strides, factor_batch, factor_row, factor_column,
    WIDTH: tl.constexpr, UNITS: tl.constexpr, VALUE_DEPTH: tl.constexpr, GATE_DEPTH: tl.constexpr,
    SCALE_STEP: tl.constexpr, FAST_SIGMOID: tl.constexpr, PRECISION: tl.constexpr,
    BLOCK_ROWS: tl.constexpr, BLOCK_COLUMNS: tl.constexpr, BLOCK_DEPTH: tl.constexpr,
):  # fmt: skip
    slot, unit = locate_tile(UNITS, BLOCK_ROWS, BLOCK_COLUMNS)
    if GateWeights is None:
        result = apply_one(V, ValueWeights, ValueBias, slot, unit, VALUE_DEPTH, BLOCK_DEPTH, PRECISION)
    elif ValueWeights is None:
        gate = apply_one(Z, GateWeights, GateBias, slot, unit, GATE_DEPTH, BLOCK_DEPTH, PRECISION)
        result = sigmoid(gate, FAST_SIGMOID)
    else:
        value, gate = apply_both(
            V, ValueWeights, ValueBias, Z, GateWeights, GateBias, slot, unit,
            VALUE_DEPTH, GATE_DEPTH, BLOCK_DEPTH, PRECISION,
        )  # fmt: skip
        result = value * sigmoid(gate, FAST_SIGMOID)

    if strides is None:
        result *= tl.load(Result + slot[:, None] * UNITS + unit[None, :]).to(tl.float32)
        tl.debug_barrier()  # no thread may overwrite a value that another has yet to read
        store_operand(Result, slot, unit, result, UNITS, PRECISION)
    else:
        start = first + first_row(UNITS, BLOCK_ROWS, BLOCK_COLUMNS)
        tile = find_slots(start, end, rows, columns, padded_rows, padded_columns, BLOCK_ROWS)
        in_factor = offsets((factor_batch, factor_row, factor_column), tile)
        result = scaled(result, Factor, in_factor, tile[4], unit, SCALE_STEP, WIDTH)
        if Addend is not None:
            result += read(Addend, addend_strides, tile, unit, WIDTH)
            tl.debug_barrier()  # the addend may be the result
        if len(strides) == 1:
            result = to_operand(tl.where(tile[4][:, None], result, 0.0), Result.dtype.element_ty, PRECISION)
        write(Result, strides, tile, unit, result, WIDTH)

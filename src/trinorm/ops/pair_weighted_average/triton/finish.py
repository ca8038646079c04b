"""From the averages to the result. The gate is made here, and for narrow rows it never reaches memory."""

import triton
import triton.language as tl
from torch import Tensor

from trinorm.blocks.rows import tilings
from trinorm.blocks.rows.gated import gated
from trinorm.blocks.rows.linear import linear
from trinorm.blocks.rows.maps import Map
from trinorm.blocks.rows.normed_maps import Key, NormedMaps, candidates, normed_rows
from trinorm.blocks.rows.packing import Linear
from trinorm.blocks.rows.rows import Rows, find_rows
from trinorm.blocks.rows.views import UNSPECIALIZED, View, factor_settings, plus_addend, read, times_factor, write
from trinorm.blocks.triton.linear import add_linear, has_fast_sigmoid, sigmoid, start_sum, to_operand
from trinorm.tuning.store import configure
from trinorm.tuning.tunable import Tunable

_NARROW = Tunable("pair_weighted_average.finish", Key, candidates)
_GATE = Tunable("pair_weighted_average.gate", tilings.Key, tilings.candidates)
_OUT = Tunable("pair_weighted_average.out", tilings.Key, tilings.candidates)


def finish(
    rows: Rows,
    maps: NormedMaps,
    m: View,
    averages: View,
    gate: Linear,
    out: Linear,
    result: View,
    *,
    factor: Tensor | None,
    add_input: bool,
) -> None:
    """`result = m + factor * out(sigmoid(gate(LayerNorm(m))) * averages)`."""
    if not maps.is_narrow:
        for block, (normed, hidden) in maps.blocks(rows, m, len(gate.weights)):
            gated(block, averages, Map(normed, *gate), hidden, tuning=_GATE)
            linear(block, Map(hidden, *out), result, factor=factor, addend=m if add_input else None, tuning=_OUT)
        return
    config = configure(rows.plan, _NARROW, Key(rows.arithmetic, maps.depth))
    rows.plan.launch(
        average_finish_kernel,
        (rows.length // config.rows,),
        *(m.tensor, *maps.norm[:2], averages.tensor, *gate, *out, factor, m.tensor if add_input else None),
        result.tensor,
        **rows.settings(),
        **factor_settings(factor),
        strides=m.strides,
        average_strides=averages.strides,
        result_strides=result.strides,
        eps=maps.norm.eps,
        WIDTH=m.width,
        DEPTH=maps.depth,
        HIDDEN=averages.width,
        PADDED_HIDDEN=len(gate.weights),
        FAST=has_fast_sigmoid(rows.arithmetic, rows.plan.facts),
        STAGES=config.stages,
        **config.settings(averages.width),
    )


@triton.jit(do_not_specialize=UNSPECIALIZED)
def average_finish_kernel(
    M, NormWeight, NormBias, Averages, Gate, GateBias, Out, OutBias, Factor, Addend, Result, extent, rows, columns,
    strides, average_strides, result_strides, factor_batch, factor_row, factor_column, eps,
    WIDTH: tl.constexpr, DEPTH: tl.constexpr, HIDDEN: tl.constexpr, PADDED_HIDDEN: tl.constexpr,
    FACTOR_STEP: tl.constexpr, FAST: tl.constexpr, PRECISION: tl.constexpr,
    BLOCK_ROWS: tl.constexpr, CHUNK: tl.constexpr, STAGES: tl.constexpr,
):  # fmt: skip
    dtype: tl.constexpr = Gate.dtype.element_ty
    tile = find_rows(tl.program_id(0).to(tl.int64) * BLOCK_ROWS, extent, rows, columns, BLOCK_ROWS)
    normed = to_operand(normed_rows(M, strides, NormWeight, NormBias, eps, tile, WIDTH, DEPTH), dtype, PRECISION)
    channel = tl.arange(0, DEPTH)
    total = start_sum(OutBias, channel, BLOCK_ROWS, OutBias is not None)
    # Only a loop that names its stages loads ahead what no product reads, as the averages.
    for start in tl.range(0, HIDDEN, CHUNK, num_stages=STAGES):
        unit = start + tl.arange(0, CHUNK)
        gate = start_sum(GateBias, unit, BLOCK_ROWS, GateBias is not None)
        gate = add_linear(gate, normed, Gate, unit, channel, DEPTH, PRECISION)
        hidden = to_operand(sigmoid(gate, FAST) * read(Averages, average_strides, tile, unit, HIDDEN), dtype, PRECISION)
        total = add_linear(total, hidden, Out, channel, unit, PADDED_HIDDEN, PRECISION)
    total = times_factor(total, Factor, (factor_batch, factor_row, factor_column), tile, channel, FACTOR_STEP, WIDTH)
    total = plus_addend(total, Addend, strides, tile, channel, WIDTH)
    write(Result, result_strides, tile, channel, total, WIDTH, False, PRECISION)

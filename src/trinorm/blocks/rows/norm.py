"""Operands from a caller's rows: normalized, or as they are."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from trinorm.blocks.rows.operands import Operand, by_whole_rows, depth_of, load_vector, pointers, span_of, store_operand
from trinorm.blocks.rows.rows import PAIRS_MULTIPLE, Rows, find_rows
from trinorm.blocks.rows.views import UNSPECIALIZED, View, factor_settings, read, times_factor, write
from trinorm.blocks.triton.norm import standardize
from trinorm.blocks.triton.overlap import follow, overlapping
from trinorm.runtime.device import DeviceFacts
from trinorm.tuning.store import configure
from trinorm.tuning.tunable import Tunable


class Norm(NamedTuple):
    """Its vectors are dense, and have any floating dtype."""

    weight: Tensor | None
    bias: Tensor | None
    eps: float


@dataclass(frozen=True)
class Key:
    span: int  # the width, rounded up to a power of two
    is_planes: bool


@dataclass(frozen=True)
class Config:
    slots: int  # rows
    warps: int


def candidates(key: Key, facts: DeviceFacts) -> list[Config]:
    """In planes, longer runs of rows load better."""
    if not facts.is_gpu:
        return [Config(PAIRS_MULTIPLE, 4)]
    tiles = ((8192, 4), (8192, 8), (16384, 8)) if key.is_planes else ((4096, 4), (2048, 4), (4096, 8))
    return [Config(values // key.span, warps) for values, warps in tiles if values >= key.span]


_OF_PAIRS = Tunable("triangle.normalize", Key, candidates)


def normalize(rows: Rows, source: View, norm: Norm, result: Operand | View) -> None:
    _launch(rows, [source], result, norm, None)


def convert(rows: Rows, sources: Sequence[View], result: Operand | View, factor: Tensor | None = None) -> None:
    """The result has a matrix for each source. Those have the same dtype, width and strides."""
    _launch(rows, sources, result, None, factor)


def _launch(
    rows: Rows,
    sources: Sequence[View],
    result: Operand | View,
    norm: Norm | None,
    factor: Tensor | None,
) -> None:
    plan, source, (weight, bias, eps) = rows.plan, sources[0], norm or (None, None, 0.0)
    depth = result.width if isinstance(result, View) else depth_of(result)
    programs, tiling = by_whole_rows(rows, depth)
    if rows.pair_sizes:
        config = configure(plan, _OF_PAIRS, Key(span_of(rows, depth), len(source.strides) in (1, 4)))
        programs, tiling = rows.length // config.slots, tiling | {"BLOCK": config.slots, "num_warps": config.warps}
    plan.launch(
        operand_kernel,
        (programs, len(sources)),
        *(tuple(each.tensor for each in sources), plan.dense(weight), plan.dense(bias), factor),
        *((result.tensor, None) if isinstance(result, View) else pointers(result)),
        **rows.settings(),
        **factor_settings(factor),
        length=rows.length,
        strides=source.strides,
        result_strides=result.strides if isinstance(result, View) else None,
        eps=eps,
        WIDTH=source.width,
        DEPTH=depth,
        NORMALIZES=norm is not None,
        **tiling,
        **overlapping(plan.facts),
    )


@triton.jit(do_not_specialize=UNSPECIALIZED)
def operand_kernel(
    Sources, Weight, Bias, Factor, Parts, Units, extent, rows, columns, length,
    strides, result_strides, factor_batch, factor_row, factor_column, eps,
    WIDTH: tl.constexpr, DEPTH: tl.constexpr, FACTOR_STEP: tl.constexpr, NORMALIZES: tl.constexpr,
    PRECISION: tl.constexpr, SPAN: tl.constexpr, BLOCK: tl.constexpr, OVERLAPS: tl.constexpr,
):  # fmt: skip
    tile, channel = find_rows(tl.program_id(0).to(tl.int64) * BLOCK, extent, rows, columns, BLOCK), tl.arange(0, SPAN)
    Source, row = Sources[0], tile[2]
    for index in tl.static_range(1, len(Sources)):
        if tl.program_id(1) == index:
            Source = Sources[index]
    if len(Sources) > 1:
        row += tl.program_id(1) * length
    follow(OVERLAPS)
    values = read(Source, strides, tile, channel, WIDTH)
    if NORMALIZES:
        # With eps = 0, the padding would become NaN.
        values, _ = standardize(values, tl.where(tile[0], eps, 1.0), WIDTH)
        if Weight is not None:
            values = values * load_vector(Weight, channel, WIDTH) + load_vector(Bias, channel, WIDTH)
    values = times_factor(values, Factor, (factor_batch, factor_row, factor_column), tile, channel, FACTOR_STEP, WIDTH)
    if result_strides is None:
        store_operand(Parts, Units, row, channel, values, DEPTH, PRECISION)
    else:
        write(Parts, result_strides, tile, channel, values, WIDTH, True, PRECISION)

"""From the gradient of a norm's result to those of its input, weight and bias."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
import triton
import triton.language as tl
from torch import Tensor

from trinorm.blocks.rows.norm import Key, Norm
from trinorm.blocks.rows.operands import load_vector, span_of
from trinorm.blocks.rows.rows import MATRIX_MULTIPLE, Rows, find_rows
from trinorm.blocks.rows.views import View, read, viewed, write
from trinorm.blocks.triton.linear import to_operand
from trinorm.blocks.triton.norm import standardize, through_standardizing
from trinorm.blocks.triton.sums import add_shares
from trinorm.runtime.device import DeviceFacts
from trinorm.tuning.store import configure
from trinorm.tuning.tunable import Tunable


@dataclass(frozen=True)
class Config:
    slots: int  # rows
    warps: int
    stages: int
    programs: int  # on a multiprocessor


def candidates(key: Key, facts: DeviceFacts) -> list[Config]:
    """Sums across warps cost more than all else, so a tile has few."""
    if not facts.is_gpu:
        return [Config(MATRIX_MULTIPLE, 4, 1, 1)]
    if key.span > 1024:
        return [Config(1, key.span // 1024, 1, max(1, 8192 // key.span))]
    tiles = [(4096, 4, 1, 8), (8192, 8, 1, 2)] if key.is_planes else [(1024, 1, 1, 16), (2048, 1, 1, 8)]
    if key.is_planes and facts.shared_memory >= 160_000:
        tiles.insert(0, (8192, 4, 3, 2))
    return [Config(values // key.span, *rest) for values, *rest in tiles]


TUNABLE = Tunable("triangle.norm_backward", Key, candidates)


def norm_backward(
    rows: Rows,
    source: View,
    norm: Norm,
    gradient: View | Tensor,
    result: View,
    totals: Sequence[Tensor | None],
    *,
    scale: float = 1.0,
    addend: View | None = None,
) -> None:
    """`result`, which may be `gradient`, gets the source's gradient, times `scale`, plus `addend`.

    `totals` are for the gradients of the weight and the bias.
    """
    plan, gradient, span = rows.plan, viewed(gradient), span_of(rows, source.width)
    config = configure(plan, TUNABLE, Key(span, len(source.strides) == 1))
    tiles = rows.length // config.slots
    programs = min(tiles, plan.facts.sm_count * config.programs)
    shares = plan.new((programs, 2, span), torch.float32) if any(each is not None for each in totals) else None
    plan.launch(
        rows_norm_backward_kernel,
        (programs,),
        *(source.tensor, gradient.tensor, addend and addend.tensor, plan.dense(norm.weight), result.tensor, shares),
        **rows.settings(),
        tiles=tiles,
        # Offsets take registers, so views that have the same share them.
        source_strides=None if source.strides == result.strides else source.strides,
        gradient_strides=None if gradient.strides == result.strides else gradient.strides,
        addend_strides=addend and addend.strides,
        strides=result.strides,
        eps=norm.eps,
        scale=scale,
        WIDTH=source.width,
        ROUNDS=result.rounds,
        SPAN=span,
        BLOCK=config.slots,
        STAGES=config.stages,
        num_warps=config.warps,
        # A single channel's gradient cancels exactly only if its product with the weight is rounded.
        enable_fp_fusion=source.width > 1,
    )
    if shares is not None:
        add_shares(plan, list(zip(shares.unbind(1), totals, strict=True)))


@triton.jit(do_not_specialize=["rows", "columns", "tiles"])
def rows_norm_backward_kernel(
    Source, Gradient, Addend, Weight, Result, Shares, extent, rows, columns, tiles,
    source_strides, gradient_strides, addend_strides, strides, eps, scale,
    WIDTH: tl.constexpr, ROUNDS: tl.constexpr, PRECISION: tl.constexpr,
    SPAN: tl.constexpr, BLOCK: tl.constexpr, STAGES: tl.constexpr,
):  # fmt: skip
    channel = tl.arange(0, SPAN)
    weight_sum, bias_sum = tl.zeros([SPAN], tl.float32), tl.zeros([SPAN], tl.float32)
    for index in tl.range(tl.program_id(0), tiles, tl.num_programs(0), num_stages=STAGES):
        tile = find_rows(tl.cast(index, tl.int64) * BLOCK, extent, rows, columns, BLOCK)
        source = read(Source, strides if source_strides is None else source_strides, tile, channel, WIDTH)
        gradient = read(Gradient, strides if gradient_strides is None else gradient_strides, tile, channel, WIDTH)
        x_hat, rstd = standardize(source, tl.where(tile[0], eps, 1.0), WIDTH)
        if Shares is not None:
            weight_sum, bias_sum = weight_sum + tl.sum(gradient * x_hat, 0), bias_sum + tl.sum(gradient, 0)
        result = through_standardizing(gradient * load_vector(Weight, channel, WIDTH), x_hat, rstd * scale, WIDTH)
        if Addend is not None:
            result += read(Addend, addend_strides, tile, channel, WIDTH)
        if ROUNDS:
            # The padding is zero already.
            result = to_operand(result, Result.dtype.element_ty, PRECISION)
        write(Result, strides, tile, channel, result, WIDTH, False, PRECISION)
    if Shares is not None:
        tl.store(Shares + tl.program_id(0) * 2 * SPAN + channel, weight_sum)
        tl.store(Shares + (tl.program_id(0) * 2 + 1) * SPAN + channel, bias_sum)

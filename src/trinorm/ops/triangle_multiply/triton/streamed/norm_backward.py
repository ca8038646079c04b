"""A norm's backward, for all the slots at once."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from trinorm.blocks.triton.linear import to_operand
from trinorm.blocks.triton.norm import standardize, through_norm
from trinorm.ops.triangle_multiply.triton.streamed.slots import (
    Block,
    NormKey,
    View,
    find_slots,
    norm_candidates,
    norm_key,
    read,
    write,
)
from trinorm.tuning.store import configure
from trinorm.tuning.tunable import Tunable

TUNABLE = Tunable("triangle.norm_backward", NormKey, norm_candidates)
_WARPS_PER_MULTIPROCESSOR = 48


def norm_backward(
    whole: Block, source: View, gradient: View, norm: Tensor, eps: float, result: Tensor,
    *, factor: float = 1.0, residual: View | None = None, sums: bool,
) -> Tensor | None:  # fmt: skip
    """`result` has `gradient`'s strides, and may be it. Returns shares of the norm's weight's and bias's gradients."""
    plan, key = whole.plan, norm_key(source)
    config = configure(plan, TUNABLE, key)
    tiles = whole.length // config.slots
    programs = min(tiles, plan.facts.sm_count * _WARPS_PER_MULTIPROCESSOR // config.warps)
    shares = plan.new((programs, 2, key.span), torch.float32) if sums else None
    plan.launch(
        slots_norm_backward_kernel,
        (programs,),
        *(source.tensor, gradient.tensor, residual and residual.tensor, norm, result, shares),
        **whole.settings(),
        tiles=tiles,
        source_strides=source.strides,
        strides=gradient.strides,
        residual_strides=(residual or gradient).strides,
        eps=eps,
        factor=factor,
        WIDTH=source.width,
        SPAN=key.span,
        BLOCK=config.slots,
        num_warps=config.warps,
    )
    return shares


@triton.jit(do_not_specialize=["rows", "columns", "tiles"])
def slots_norm_backward_kernel(
    Source, Gradient, Residual, Norm, Result, Shares, first, end, rows, columns, padded_rows, padded_columns, tiles,
    source_strides, strides, residual_strides, eps, factor,
    WIDTH: tl.constexpr, SPAN: tl.constexpr, PRECISION: tl.constexpr, BLOCK: tl.constexpr,
):  # fmt: skip
    channel = tl.arange(0, SPAN)
    weight_sum, bias_sum = tl.zeros([SPAN], tl.float32), tl.zeros([SPAN], tl.float32)
    for index in range(tl.program_id(0), tiles, tl.num_programs(0)):
        start = first + tl.cast(index, tl.int64) * BLOCK
        tile = find_slots(start, end, rows, columns, padded_rows, padded_columns, BLOCK)
        source, gradient = (
            read(Source, source_strides, tile, channel, WIDTH),
            read(Gradient, strides, tile, channel, WIDTH),
        )
        x_hat, rstd = standardize(source, tl.where(tile[4], eps, 1.0), WIDTH)
        if Shares is not None:
            weight_sum, bias_sum = weight_sum + tl.sum(gradient * x_hat, 0), bias_sum + tl.sum(gradient, 0)
        result = through_norm(gradient, x_hat, rstd * factor, Norm, WIDTH)
        if Residual is not None:
            result += read(Residual, residual_strides, tile, channel, WIDTH)
        if len(strides) == 1:
            result = to_operand(result, Result.dtype.element_ty, PRECISION)
        tl.debug_barrier()  # no thread may overwrite a value that another has yet to read
        write(Result, strides, tile, channel, result, WIDTH)
    if Shares is not None:
        tl.store(Shares + tl.program_id(0) * 2 * SPAN + channel, weight_sum)
        tl.store(Shares + (tl.program_id(0) * 2 + 1) * SPAN + channel, bias_sum)

"""An operand from pairs or planes: normalized, or times `update_scale`."""

import triton
import triton.language as tl
from torch import Tensor

from trinorm.blocks.triton.linear import to_operand
from trinorm.blocks.triton.norm import affine, standardize
from trinorm.blocks.triton.tiles import named_strides, scaled
from trinorm.ops.triangle_multiply.triton.streamed.slots import (
    SIZES,
    Block,
    NormKey,
    View,
    find_slots,
    norm_candidates,
    norm_key,
    offsets,
    read,
)
from trinorm.tuning.store import configure
from trinorm.tuning.tunable import Tunable

TUNABLE = Tunable("triangle.normalize", NormKey, norm_candidates)


def make_operand(
    block: Block, source: View, operand: Tensor, *, norm: Tensor | None, eps: float = 0.0, scale: Tensor | None = None
) -> None:
    key = norm_key(source)
    config = configure(block.plan, TUNABLE, key)
    block.plan.launch(
        operand_kernel,
        (block.length // config.slots,),
        *(source.tensor, norm, scale, operand),
        **block.settings(),
        **named_strides("factor", scale),
        strides=source.strides,
        eps=eps,
        WIDTH=source.width,
        PADDED=operand.shape[1],
        SPAN=key.span,
        SCALE_STEP=0 if scale is None else scale.stride(3),
        BLOCK=config.slots,
        num_warps=config.warps,
    )


@triton.jit(do_not_specialize=SIZES)
def operand_kernel(
    Source, Norm, Scale, Operand, first, end, rows, columns, padded_rows, padded_columns,
    strides, factor_batch, factor_row, factor_column, eps,
    WIDTH: tl.constexpr, PADDED: tl.constexpr, SPAN: tl.constexpr, SCALE_STEP: tl.constexpr, PRECISION: tl.constexpr,
    BLOCK: tl.constexpr,
):  # fmt: skip
    start, channel = tl.program_id(0).to(tl.int64) * BLOCK, tl.arange(0, SPAN)
    tile = find_slots(first + start, end, rows, columns, padded_rows, padded_columns, BLOCK)
    values = read(Source, strides, tile, channel, WIDTH)
    if Norm is not None:
        # With eps = 0, the padding would become NaN.
        x_hat, _ = standardize(values, tl.where(tile[4], eps, 1.0), WIDTH)
        values = affine(x_hat, Norm, channel, PADDED)
    in_scale = offsets((factor_batch, factor_row, factor_column), tile)
    values = scaled(values, Scale, in_scale, tile[4], channel, SCALE_STEP, WIDTH)
    Operand += (start + tl.arange(0, BLOCK))[:, None] * PADDED + channel[None, :]
    tl.store(Operand, to_operand(values, Operand.dtype.element_ty, PRECISION), (channel < PADDED)[None, :])

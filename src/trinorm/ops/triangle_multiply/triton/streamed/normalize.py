"""An operand from pairs or planes: normalized, or times `update_scale`."""

from dataclasses import dataclass

import triton
import triton.language as tl
from torch import Tensor

from trinorm.blocks.triton.linear import to_operand
from trinorm.blocks.triton.norm import affine, standardize
from trinorm.blocks.triton.tiles import named_strides, scaled
from trinorm.ops.triangle_multiply.triton.streamed.slots import (
    SIZES,
    SLOTS_MULTIPLE,
    Block,
    NormKey,
    View,
    find_slots,
    norm_key,
    offsets,
    read,
    write,
)
from trinorm.runtime.device import DeviceFacts
from trinorm.runtime.sizes import round_up
from trinorm.tuning.store import configure
from trinorm.tuning.tunable import Tunable


@dataclass(frozen=True)
class Config:
    slots: int
    warps: int


def candidates(key: NormKey, facts: DeviceFacts) -> list[Config]:
    """A tile has all the channels of its slots. In planes, longer runs of slots load better."""
    if not facts.is_gpu:
        return [Config(SLOTS_MULTIPLE, 4)]
    tiles = ((8192, 4), (8192, 8), (16384, 8)) if key.is_planes else ((4096, 4), (2048, 4), (4096, 8))
    return [Config(values // key.span, warps) for values, warps in tiles]


TUNABLE = Tunable("triangle.normalize", NormKey, candidates)


def make_operand(
    block: Block, source: View, operand: Tensor, *, norm: Tensor | None, eps: float = 0.0, scale: Tensor | None = None
) -> None:
    """`operand` may also be planes like the source, which get zeros in their padding."""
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
        PADDED=round_up(source.width, 64),
        TO_PLANES=operand.dim() > 2,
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
    TO_PLANES: tl.constexpr, BLOCK: tl.constexpr,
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
    values = to_operand(values, Operand.dtype.element_ty, PRECISION)
    if TO_PLANES:
        write(Operand, strides, tile, channel, tl.where(tile[4][:, None], values, 0.0), WIDTH)
    else:
        Operand += (start + tl.arange(0, BLOCK))[:, None] * PADDED + channel[None, :]
        tl.store(Operand, values, (channel < PADDED)[None, :])

"""The count of each pair, which is the product of the mask with itself, and the factors that it gives."""

from collections.abc import Callable
from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from trinorm.blocks.triton.linear import dot_precision
from trinorm.blocks.triton.tiles import named_strides
from trinorm.ops.outer_product_mean.reference import Options
from trinorm.runtime.plan.record import Plan
from trinorm.runtime.sizes import ceil_div

# Up to this length, larger tiles would leave most of a card idle.
_SHORT = 768


class Factors(NamedTuple):
    """Each is fp32 `[B, N, N]`."""

    of_sum: Tensor  # zero for a pair that no sequence has, whose gradient could otherwise overflow fp16
    of_bias: Tensor | None

    def each(self, view: Callable[[Tensor], Tensor]) -> "Factors":
        return Factors(view(self.of_sum), None if self.of_bias is None else view(self.of_bias))


def factors_of(plan: Plan, mask: Tensor | None, m: Tensor, scale: float, options: Options) -> Factors:
    """For sums that have been multiplied by `scale`."""
    batch, depth, length, _ = m.shape
    shape = (1, 1, 1) if mask is None else (batch, length, length)
    of_sum, of_bias = plan.new(shape, torch.float32), plan.new(shape, torch.float32) if options.divide_bias else None
    block = 32 if length <= _SHORT else 64
    plan.launch(
        count_kernel,
        (shape[0] * ceil_div(shape[1], block) ** 2,),
        *(mask, of_sum, of_bias),
        depth=depth,
        length=shape[1],
        **named_strides("mask", mask),
        count_offset=options.count_offset,
        min_count=options.min_count,
        scale=scale,
        IS_BINARY=mask is not None and mask.dtype == torch.bool,
        PRECISION=dot_precision("ieee", plan.facts),
        BLOCK=block,
        BLOCK_DEPTH=2048 // block,
        num_stages=3,
    )
    return Factors(of_sum, of_bias).each(lambda factor: factor.expand(batch, length, length))


@triton.jit(do_not_specialize=["depth", "length", "mask_batch", "mask_row"])
def count_kernel(
    Mask, OfSum, OfBias, depth, length, mask_batch, mask_row, mask_column, count_offset, min_count, scale,
    IS_BINARY: tl.constexpr, PRECISION: tl.constexpr, BLOCK: tl.constexpr, BLOCK_DEPTH: tl.constexpr,
):  # fmt: skip
    across = tl.cdiv(length, BLOCK)
    batch = (tl.program_id(0) // across // across).to(tl.int64)
    row = (tl.program_id(0) // across % across * BLOCK + tl.arange(0, BLOCK)).to(tl.int64)[:, None]
    column = (tl.program_id(0) % across * BLOCK + tl.arange(0, BLOCK)).to(tl.int64)[None, :]
    count = tl.zeros([BLOCK, BLOCK], tl.float32)
    if Mask is None:
        count += depth
    else:
        dtype: tl.constexpr = tl.float16 if IS_BINARY else tl.float32
        Mask += batch * mask_batch
        for turn in range(tl.maximum(tl.cdiv(depth, BLOCK_DEPTH), 1)):
            s = (turn * BLOCK_DEPTH + tl.arange(0, BLOCK_DEPTH)).to(tl.int64)
            left = tl.load(Mask + s[None, :] * mask_row + row * mask_column, (s < depth)[None, :] & (row < length), 0)
            is_inside = (s < depth)[:, None] & (column < length)
            right = tl.load(Mask + s[:, None] * mask_row + column * mask_column, is_inside, 0)
            count = tl.dot(left.to(dtype), right.to(dtype), count, input_precision=PRECISION)
    factor = 1 / tl.maximum(count + count_offset, min_count)
    at, inside = (batch * length + row) * length + column, (row < length) & (column < length)
    tl.store(OfSum + at, tl.where(count == 0, 0.0, factor / scale), inside)
    if OfBias is not None:
        tl.store(OfBias + at, factor, inside)

"""The count of each pair, which is the product of the mask with itself, and the factors that it gives."""

from collections.abc import Callable
from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from trinorm.blocks.triton.tiles import named_strides
from trinorm.ops.outer_product_mean.reference import Options
from trinorm.runtime.plan.record import Plan
from trinorm.runtime.sizes import ceil_div

# Up to this length, larger tiles would leave most of a card idle.
_SHORT = 768
_TILE = 64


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
    count = 1 if mask is None or mask.dtype == torch.bool else 3 if options.arithmetic == "ieee" else 2
    # Triton's interpreter may get bf16 wrong, which must not cost it the calls in other dtypes.
    dtype = torch.bfloat16 if plan.facts.is_gpu or options.arithmetic == "bfloat16" else torch.float32
    block = 32 if length <= _SHORT else _TILE
    plan.launch(
        count_kernel,
        (shape[0] * ceil_div(shape[1], block) ** 2,),
        *(None if mask is None else _parts_of(plan, mask, count, dtype), of_sum, of_bias),
        depth=depth,
        length=shape[1],
        count_offset=options.count_offset,
        min_count=options.min_count,
        scale=scale,
        PARTS=count,
        TILE=_TILE,
        BLOCK=block,
        num_stages=3 if count < 3 else 1,
    )
    return Factors(of_sum, of_bias).each(lambda factor: factor.expand(batch, length, length))


def _parts_of(plan: Plan, mask: Tensor, count: int, dtype: torch.dtype) -> Tensor:
    """The mask as a sum of bf16 numbers, which tensor cores read in any order: `[B, S, part, N]`, in whole tiles."""
    batch, depth, length = mask.shape
    tiles = max(ceil_div(depth, _TILE), 1), ceil_div(length, _TILE)
    parts = plan.new((batch, tiles[0] * _TILE, count, tiles[1] * _TILE), dtype)
    sizes = {"depth": depth, "length": length, **named_strides("mask", mask)}
    plan.launch(mask_parts_kernel, (batch * tiles[0] * tiles[1],), mask, parts, **sizes, PARTS=count, TILE=_TILE)
    return parts


@triton.jit(do_not_specialize=["depth", "length", "mask_batch", "mask_row"])
def mask_parts_kernel(
    Mask, Parts, depth, length, mask_batch, mask_row, mask_column, PARTS: tl.constexpr, TILE: tl.constexpr
):
    across, down = tl.cdiv(length, TILE), tl.maximum(tl.cdiv(depth, TILE), 1)
    line = (tl.program_id(0) // across).to(tl.int64)
    s = line % down * TILE + tl.arange(0, TILE)[:, None]
    column = (tl.program_id(0) % across * TILE + tl.arange(0, TILE)).to(tl.int64)[None, :]
    Mask += line // down * mask_batch + s * mask_row + column * mask_column
    rest = tl.load(Mask, (s < depth) & (column < length), 0).to(tl.float32)
    for index in tl.static_range(PARTS):
        part = rest.to(Parts.dtype.element_ty)
        tl.store(Parts + ((line // down * down * TILE + s) * PARTS + index) * (across * TILE) + column, part)
        rest -= part.to(tl.float32)


@triton.jit(do_not_specialize=["depth", "length"])
def count_kernel(
    Parts, OfSum, OfBias, depth, length, count_offset, min_count, scale,
    PARTS: tl.constexpr, TILE: tl.constexpr, BLOCK: tl.constexpr,
):  # fmt: skip
    across = tl.cdiv(length, BLOCK)
    batch = (tl.program_id(0) // across // across).to(tl.int64)
    row = (tl.program_id(0) // across % across * BLOCK + tl.arange(0, BLOCK))[:, None]
    column = (tl.program_id(0) % across * BLOCK + tl.arange(0, BLOCK))[None, :]
    count = tl.zeros([BLOCK, BLOCK], tl.float32)
    if Parts is None:
        count += depth
    else:
        turns, width = tl.maximum(tl.cdiv(depth, TILE), 1), tl.cdiv(length, TILE) * TILE
        s = tl.arange(0, TILE) * (PARTS * width)
        # The small products have a sum of their own, or the tensor cores would cut them off the large one.
        rest = tl.zeros([BLOCK, BLOCK], tl.float32)
        for turn in range(turns):
            First = Parts + (batch * turns + turn) * (TILE * PARTS * width)
            for left in tl.static_range(PARTS):
                for right in tl.static_range(PARTS - left):
                    a = tl.load(First + left * width + s[None, :] + row)
                    b = tl.load(First + right * width + s[:, None] + column)
                    if left + right == 0:
                        count = tl.dot(a, b, count)
                    else:
                        rest = tl.dot(a, b, rest)
        count += rest
    factor = 1 / tl.maximum(count + count_offset, min_count)
    at, inside = (batch * length + row) * length + column, (row < length) & (column < length)
    tl.store(OfSum + at, tl.where(count == 0, 0.0, factor / scale), inside)
    if OfBias is not None:
        tl.store(OfBias + at, factor, inside)

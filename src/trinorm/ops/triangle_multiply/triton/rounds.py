"""The weights' gradients, from the operand buffers of a portable backward kernel.

Whole, those would take three or four pair tensors. So the kernel works through its tiles in *rounds*, which share
smaller ones.
"""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from trinorm.blocks.triton.linear import dot_precision
from trinorm.ops.triangle_multiply.packing import Packed
from trinorm.ops.triangle_multiply.sums import Parts, add_up, length_of, split
from trinorm.runtime.plans import Plan, Tensors
from trinorm.runtime.sizes import ceil_div

# The operand buffers take three quarters of x's bytes, within these limits. Small rounds leave the card idle.
ROUND_BYTES = (48 << 20, 1 << 30)


def launch_in_rounds(
    plan: Plan,
    packed: Packed,
    kernel: Any,
    pointers: Sequence[Any],
    settings: Mapping[str, Any],
    *,
    tiles: int,
    widths: Sequence[int],
    products: Sequence[tuple[int, int]],
    parts: Parts,
    totals: Tensors,
) -> None:
    """`pointers` start with x. `widths` are the operand buffers', and `products` pairs of their indices."""
    pairs, dtype = settings["BLOCK_PAIRS"], packed.options.dtype
    is_summing = any(name in totals for name in parts)
    budget = min(max(pointers[0].nbytes * 3 // 4, ROUND_BYTES[0]), ROUND_BYTES[1])
    most = ceil_div(tiles, ceil_div(tiles * pairs * sum(widths) * dtype.itemsize, budget))
    operands = [plan.new((most * pairs, width), dtype) for width in widths]
    vector_parts = dict(list(parts.items())[2:])
    vectors = plan.new((most, length_of(vector_parts)), torch.float32)
    round_sums = plan.new((ceil_div(tiles, most), vectors.shape[1]), torch.float32)
    matrices: list[Any] = [None] * len(products)
    for first, round_sum in zip(range(0, tiles, most), round_sums, strict=True):
        count = min(most, tiles - first)
        plan.launch(kernel, (count,), *pointers, *operands, vectors, first_tile=first, SUM=is_summing, **settings)
        if is_summing:
            matrices = [
                _add_outer_products(plan, packed, operands[left], operands[right], count * pairs, earlier)
                for (left, right), earlier in zip(products, matrices, strict=True)
            ]
            plan.call(lambda rows, total: torch.sum(rows, 0, out=total), vectors[:count], round_sum)
    if is_summing:
        # One product may give both matrices.
        shares = dict(zip(parts, matrices if len(matrices) == 2 else matrices[0].chunk(2, 1), strict=False))
        add_up(plan, shares | split(round_sums, vector_parts), totals)


def _add_outer_products(plan: Plan, packed: Packed, left: Tensor, right: Tensor, pairs: int, sums: Any) -> Any:
    """Add to these shares of a weight's gradient, or start new ones."""
    facts, rows, columns, is_first = plan.facts, left.shape[1], right.shape[1], sums is None
    roomy = facts.shared_memory >= 160_000 or left.itemsize == 2
    block_rows, block_columns = (128 if roomy and size % 128 == 0 else 64 for size in (rows, columns))
    blocks, depth = rows // block_rows * (columns // block_columns), 32
    shares = max(min(facts.sm_count // blocks, len(left) // (8 * depth)), 1)
    sums = plan.new((shares, rows, columns), torch.float32) if is_first else sums
    plan.launch(
        outer_products_kernel,
        (blocks, shares),
        *(left, right, sums),
        steps=pairs // depth,
        accumulate=int(not is_first),
        ROWS=rows,
        COLUMNS=columns,
        PRECISION=dot_precision(packed.options.arithmetic, facts),
        BLOCK_ROWS=block_rows,
        BLOCK_COLUMNS=block_columns,
        BLOCK_DEPTH=depth,
        num_warps=8 if block_rows == 128 else 4,
        num_stages=2 if facts.is_amd else 5 if left.itemsize == 2 else 3,
    )
    return sums


@triton.jit(do_not_specialize=["steps", "accumulate"])
def outer_products_kernel(
    Left, Right, Sums, steps, accumulate,
    ROWS: tl.constexpr, COLUMNS: tl.constexpr, PRECISION: tl.constexpr,
    BLOCK_ROWS: tl.constexpr, BLOCK_COLUMNS: tl.constexpr, BLOCK_DEPTH: tl.constexpr,
):  # fmt: skip
    """`Sums[share] = Left[pairs].T @ Right[pairs]`, for each program's share of the pairs."""
    share, shares = tl.program_id(1), tl.num_programs(1)
    row = tl.program_id(0) // (COLUMNS // BLOCK_COLUMNS) * BLOCK_ROWS + tl.arange(0, BLOCK_ROWS)[:, None]
    column = tl.program_id(0) % (COLUMNS // BLOCK_COLUMNS) * BLOCK_COLUMNS + tl.arange(0, BLOCK_COLUMNS)[None, :]
    total = tl.zeros([BLOCK_ROWS, BLOCK_COLUMNS], tl.float32)
    for step in range(share, steps, shares):
        pair = step * BLOCK_DEPTH + tl.arange(0, BLOCK_DEPTH)
        left, right = tl.load(Left + pair[None, :] * ROWS + row), tl.load(Right + pair[:, None] * COLUMNS + column)
        total = tl.dot(left, right, total, input_precision=PRECISION)
    Sums += (share * ROWS + row) * COLUMNS + column
    if accumulate:
        total += tl.load(Sums)
    tl.store(Sums, total)

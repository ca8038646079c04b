"""The last step of a weight's gradient: the programs' partial sums, added in a fixed order."""

from collections.abc import Sequence

import triton
import triton.language as tl
from torch import Tensor

from trinorm.runtime.plan.record import Plan
from trinorm.runtime.sizes import ceil_div, next_power_of_two


def add_shares(plan: Plan, parts: Sequence[tuple[Tensor, Tensor | None]]) -> None:
    """`total = shares.sum(0)` for each pair `(shares, total)` that has a total.

    A share is a contiguous fp32 vector or matrix, which may be padded at its ends.
    """
    wanted = [(shares, total) for shares, total in parts if total is not None]
    for count in dict.fromkeys(len(shares) for shares, _ in wanted):
        _add_equally_many(plan, [part for part in wanted if len(part[0]) == count], count)


def _add_equally_many(plan: Plan, wanted: Sequence[tuple[Tensor, Tensor]], count: int) -> None:
    longest = max(shares[0].numel() for shares, _ in wanted)
    rows, block = (8, 256) if count <= 32 else (64, 32) if longest > 1024 else (256, 8)
    if not plan.facts.is_gpu:
        block = min(next_power_of_two(longest), 1 << 12)  # the interpreter pays for each program
    sizes = [
        (shares.stride(0), shares.shape[-1], total.shape[-1], total.numel() // total.shape[-1] * shares.shape[-1])
        for shares, total in wanted
    ]
    grid = (ceil_div(longest, block), len(wanted))
    pointers = map(tuple, zip(*wanted, strict=True))
    plan.launch(add_shares_kernel, grid, *pointers, count=count, sizes=tuple(sizes), ROWS=rows, BLOCK=block)


@triton.jit
def add_columns(Shares, Total, count, step, padded_columns, columns, length, ROWS: tl.constexpr, BLOCK: tl.constexpr):
    index = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    total = tl.zeros((ROWS, BLOCK), tl.float32)
    for first in range(0, count, ROWS):
        share = (first + tl.arange(0, ROWS).to(tl.int64))[:, None]
        total += tl.load(Shares + share * step + index[None, :], (share < count) & (index < length)[None, :], 0.0)
    row, column = index // padded_columns, index % padded_columns
    tl.store(Total + row * columns + column, tl.sum(total, 0), (index < length) & (column < columns))


@triton.jit(do_not_specialize=["count"])
def add_shares_kernel(Shares, Totals, count, sizes, ROWS: tl.constexpr, BLOCK: tl.constexpr):
    for part in tl.static_range(len(Shares)):
        if tl.program_id(1) == part:
            if tl.program_id(0).to(tl.int64) * BLOCK < sizes[part][3]:
                add_columns(Shares[part], Totals[part], count, *sizes[part], ROWS, BLOCK)

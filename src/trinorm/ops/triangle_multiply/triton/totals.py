"""Adds up the backward stages' partial sums, in a fixed order, into each weight's gradient."""

import triton
import triton.language as tl


@triton.jit
def store_part(Part, index, total, ROWS: tl.constexpr, COLUMNS: tl.constexpr):
    """Store what belongs to this part, without its padding. Returns the indices from the next part's start."""
    PADDED_ROWS: tl.constexpr = (ROWS + 63) // 64 * 64 if ROWS else 1
    PADDED_COLUMNS: tl.constexpr = (COLUMNS + 63) // 64 * 64
    if Part is not None:
        row, column = index // PADDED_COLUMNS, index % PADDED_COLUMNS
        inside = (index >= 0) & (row < (ROWS if ROWS else 1)) & (column < COLUMNS)
        tl.store(Part + row * COLUMNS + column, total, mask=inside)
    return index - PADDED_ROWS * PADDED_COLUMNS


@triton.jit(do_not_specialize=["shares"])
def totals_kernel(
    Shares, First, Second, NormWeight, NormBias, FirstBias, SecondBias, shares,
    LENGTH: tl.constexpr, FIRST_ROWS: tl.constexpr, FIRST_COLUMNS: tl.constexpr,
    SECOND_ROWS: tl.constexpr, SECOND_COLUMNS: tl.constexpr, BLOCK_SHARES: tl.constexpr, BLOCK: tl.constexpr,
):  # fmt: skip
    """The norm is that of the first matrix's input. A vector counts as having no rows."""
    index = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    totals = tl.zeros([BLOCK_SHARES, BLOCK], tl.float32)
    for start in range(0, shares, BLOCK_SHARES):
        share = start + tl.arange(0, BLOCK_SHARES)[:, None]
        inside = (share < shares) & (index < LENGTH)[None, :]
        totals += tl.load(Shares + share * LENGTH + index[None, :], mask=inside, other=0.0)
    total = tl.sum(totals, 0)
    index = store_part(First, index, total, FIRST_ROWS, FIRST_COLUMNS)
    index = store_part(Second, index, total, SECOND_ROWS, SECOND_COLUMNS)
    index = store_part(NormWeight, index, total, 0, FIRST_COLUMNS)
    index = store_part(NormBias, index, total, 0, FIRST_COLUMNS)
    index = store_part(FirstBias, index, total, 0, FIRST_ROWS)
    store_part(SecondBias, index, total, 0, SECOND_ROWS)

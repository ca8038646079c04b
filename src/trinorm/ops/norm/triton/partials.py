"""The last step of a weight gradient: the programs' partial sums, added in a fixed order."""

import triton
import triton.language as tl


@triton.jit
def sum_columns(PARTS, OUT, part_count, width, ROWS: tl.constexpr, BLOCK: tl.constexpr):
    cols = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    total = tl.zeros((ROWS, BLOCK), tl.float32)
    for first in range(0, part_count, ROWS):
        parts = (first + tl.arange(0, ROWS).to(tl.int64))[:, None]
        total += tl.load(PARTS + parts * width + cols[None, :], (parts < part_count) & (cols < width)[None, :], 0.0)
    tl.store(OUT + cols, tl.sum(total, 0).to(OUT.dtype.element_ty), cols < width)


@triton.jit(do_not_specialize=["part_count"])
def norm_sum_partials(DW_PARTS, DB_PARTS, DW, DB, part_count, width, ROWS: tl.constexpr, BLOCK: tl.constexpr):
    """The grid's second axis has one program for each gradient that is wanted."""
    if DW is not None:
        if tl.program_id(1) == 0:
            sum_columns(DW_PARTS, DW, part_count, width, ROWS, BLOCK)
    if DB is not None:
        if tl.program_id(1) == tl.num_programs(1) - 1:
            sum_columns(DB_PARTS, DB, part_count, width, ROWS, BLOCK)

"""Addressing and arithmetic that every norm kernel shares.

A tile is `[rows, cols]`, where `rows` is a column of indices and `cols` is flat. A layout is
`(col_stride, stride[, size, stride[, size, stride]])`: rows are counted through up to three dimensions, innermost
first. Triton specializes on the strides that are 1, and vectorizes along them, so the same kernels serve row-major and
channel-first tensors.
"""

import triton
import triton.language as tl


@triton.jit
def block_count(count, SIZE: tl.constexpr):
    """`tl.cdiv` would overflow on a count just below 2³¹."""
    return (count - 1) // SIZE + 1


@triton.jit
def first_index(block, SIZE: tl.constexpr, LARGE: tl.constexpr):
    """Indices are 64-bit where an offset made from them can pass 2³¹."""
    return tl.cast(block, tl.int64 if LARGE else tl.int32) * SIZE


@triton.jit
def index_range(block, SIZE: tl.constexpr, LARGE: tl.constexpr):
    return first_index(block, SIZE, LARGE) + tl.arange(0, SIZE)


@triton.jit
def aligned(multiple, ALIGN: tl.constexpr):
    """The same value. Triton only notices multiples of 16 by itself, and would load a width of 72 one by one."""
    return multiple // ALIGN * ALIGN


@triton.jit
def offsets(layout, rows, cols, ALIGN: tl.constexpr):
    if len(layout) == 2:
        start = rows * aligned(layout[1], ALIGN)
    else:
        outer = rows // layout[2]
        start = rows % layout[2] * aligned(layout[1], ALIGN)
        if len(layout) == 4:
            start += outer * aligned(layout[3], ALIGN)
        else:
            start += outer % layout[4] * aligned(layout[3], ALIGN) + outer // layout[4] * aligned(layout[5], ALIGN)
    return start + cols[None, :] * layout[0]


@triton.jit
def load_tile(P, layout, rows, cols, inside, ALIGN: tl.constexpr, EVICT: tl.constexpr = None):
    return tl.load(P + offsets(layout, rows, cols, ALIGN), inside, 0.0, eviction_policy=EVICT).to(tl.float32)


@triton.jit
def store_tile(P, layout, rows, cols, inside, value, ALIGN: tl.constexpr, EVICT: tl.constexpr = None):
    tl.store(P + offsets(layout, rows, cols, ALIGN), value.to(P.dtype.element_ty), inside, eviction_policy=EVICT)


@triton.jit
def prefetch(
    P, layout, first_row, row_count, width, ROWS: tl.constexpr, COLS: tl.constexpr, CHANNEL_FIRST: tl.constexpr
):
    """Asks NVIDIA's L2 cache for each 128-byte line of a block of rows, at no cost in registers or shared memory."""
    LINE: tl.constexpr = 1024 // P.dtype.element_ty.primitive_bitwidth
    ROW_STEP: tl.constexpr = LINE if CHANNEL_FIRST else 1
    COL_STEP: tl.constexpr = 1 if CHANNEL_FIRST else LINE
    rows = first_row + tl.arange(0, (ROWS + ROW_STEP - 1) // ROW_STEP)[:, None] * ROW_STEP
    cols = tl.arange(0, (COLS + COL_STEP - 1) // COL_STEP).to(rows.dtype) * COL_STEP
    lines = P + offsets(layout, tl.minimum(rows, row_count - 1), tl.minimum(cols, width - 1), 1)
    tl.inline_asm_elementwise("prefetch.global.L2 [$1];", "=r,l", [lines], tl.int32, is_pure=False, pack=1)


@triton.jit
def load_sum(X, R, S, x_layout, r_layout, rows, cols, inside, ALIGN: tl.constexpr, EVICT: tl.constexpr = None):
    """What is normalized: the input plus any residual, rounded as the sum will be stored."""
    x = load_tile(X, x_layout, rows, cols, inside, ALIGN, EVICT)
    if R is not None:
        x += load_tile(R, r_layout, rows, cols, inside, ALIGN, EVICT)
    if S is not None:
        x = x.to(S.dtype.element_ty).to(tl.float32)
    return x


@triton.jit
def load_vector(V, cols, in_width, SPREAD: tl.constexpr, EVICT: tl.constexpr = None):
    """A weight or bias, ready to broadcast over a tile.

    Loaded as `[1, cols]`, it would make Triton move whole tiles into the vector's arrangement among the threads. So
    it is either loaded for each of SPREAD rows, as the tile is, or flat, in which case it is the one to be moved.
    """
    if SPREAD > 0:
        vector = tl.load(
            tl.broadcast_to(V + cols[None, :], SPREAD, cols.shape[0]), in_width[None, :], 0.0, eviction_policy=EVICT
        )
    else:
        vector = tl.load(V + cols, in_width, 0.0)[None, :]
    return vector.to(tl.float32)


@triton.jit
def load_scale(W, cols, in_width, weight_offset, SPREAD: tl.constexpr = 0, EVICT: tl.constexpr = None):
    if W is None:
        scale = tl.full((1, 1), 1.0, tl.float32)
    else:
        scale = load_vector(W, cols, in_width, SPREAD, EVICT) + weight_offset
    return scale


@triton.jit
def scale_and_shift(x_hat, W, B, cols, in_width, weight_offset, SPREAD: tl.constexpr):
    y = x_hat * load_scale(W, cols, in_width, weight_offset, SPREAD)
    if B is not None:
        y += load_vector(B, cols, in_width, SPREAD)
    return y


@triton.jit
def store_statistics(STATS, rows, row_count, inside, mean, rstd, CENTER: tl.constexpr):
    """STATS holds each row's reciprocal deviation and then, for LayerNorm, each row's mean."""
    tl.store(STATS + rows, rstd, inside)
    if CENTER:
        tl.store(STATS + row_count + rows, mean, inside)


@triton.jit
def load_statistics(STATS, rows, row_count, CENTER: tl.constexpr):
    rstd = tl.load(STATS + rows, rows < row_count, 0.0)
    if CENTER:
        mean = tl.load(STATS + row_count + rows, rows < row_count, 0.0)
    else:
        mean = tl.zeros_like(rstd)
    return mean, rstd


@triton.jit
def row_sum(tile):
    return tl.sum(tile, 1, keep_dims=True)


@triton.jit
def row_sums(first, second):
    """Two sums for the barriers of one."""
    return tl.split(tl.sum(tl.join(first, second), 1, keep_dims=True))


@triton.jit
def per_element(total, count):
    """Rounded exactly, unlike `/`, so that the mean of a constant row is that constant."""
    return tl.div_rn(total, tl.cast(count, tl.float32))


@triton.jit
def refine(total, squares, count):
    """The rounding error of a mean, and the squared deviations from the true one, given the deviations from it.

    That error shows in fp32 rows that lie far from zero.
    """
    total, square = row_sums(total, squares)
    drift = total / count
    return drift, tl.maximum(square - total * drift, 0.0, propagate_nan=tl.PropagateNan.ALL)


@triton.jit
def store_input_gradient(DS, DX, DR, ds_layout, dx_layout, rows, cols, inside, dx, ALIGN: tl.constexpr):
    """Adds the gradient that reached the sum. DR takes the same values in the residual's dtype."""
    if DS is not None:
        dx += load_tile(DS, ds_layout, rows, cols, inside, ALIGN)
    store_tile(DX, dx_layout, rows, cols, inside, dx, ALIGN)
    if DR is not None:
        store_tile(DR, dx_layout, rows, cols, inside, dx, ALIGN)


@triton.jit
def store_column_sums(PARTS, part, cols, width, tile):
    if PARTS is not None:
        sums = tl.sum(tile, 0)
        tl.store(PARTS + part.to(tl.int64) * width + cols, sums.to(PARTS.dtype.element_ty), cols < width)


@triton.jit
def chunk_columns(chunk: tl.constexpr, width, BLOCK: tl.constexpr, CHUNKS: tl.constexpr, LARGE: tl.constexpr):
    """A chunk's columns, and which of them exist. Only the last chunk can pass the width."""
    cols = index_range(chunk, BLOCK, LARGE)
    if chunk == CHUNKS - 1:
        in_width = cols < width
    else:
        in_width = tl.full((BLOCK,), 1, tl.int1)
    return cols, in_width


@triton.jit
def segment_tiles(width, span, BLOCK: tl.constexpr):
    """This program's first tile, and the one after its last."""
    first = tl.program_id(1) * span
    return first, tl.minimum(first + span, block_count(width, BLOCK)).to(tl.int32)


@triton.jit
def store_segment(PAIRS, rows, row_count, first, second):
    """PAIRS is `[segments, 2, rows]`."""
    pairs = PAIRS + tl.program_id(1).to(tl.int64) * 2 * row_count + rows
    tl.store(pairs, first, rows < row_count)
    tl.store(pairs + row_count, second, rows < row_count)

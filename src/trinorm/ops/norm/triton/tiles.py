"""Addressing and arithmetic that every norm kernel shares.

A tile is `[rows, cols]`, where `rows` is a column of indices and `cols` is flat. A layout is
`(col_stride, stride[, size, stride[, size, stride]])`: rows are counted through up to three dimensions, innermost
first. Triton specializes on the strides that are 1, and vectorizes along them, so the same kernels serve row-major and
channel-first tensors.

Dense rows of an odd width start anywhere within a *word* of 8 elements, but every eighth row starts at
the same place. So a program may be SHIFTED: it keeps to such rows, and counts columns from their first whole word, so
that it can load words. The few columns before and after those are one more chunk. Its layouts are `(width,)`.

GATE is "first", "last" or "", as in the options. `groups` is None, or the number of rows of the weight and bias.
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
def block_rows(block, ROWS: tl.constexpr, SHIFTED: tl.constexpr, LARGE: tl.constexpr):
    if SHIFTED:
        rows = index_range(block // 8, ROWS, LARGE) * 8 + block % 8
    else:
        rows = index_range(block, ROWS, LARGE)
    return rows[:, None]


@triton.jit
def aligned(multiple, ALIGN: tl.constexpr):
    """The same value. Triton only notices multiples of 16 by itself, and would load a width of 72 one by one."""
    return multiple // ALIGN * ALIGN


@triton.jit
def offsets(layout, rows, cols, ALIGN: tl.constexpr):
    if len(layout) == 1:
        at = aligned(rows * layout[0] + 7, 8) + cols[None, :]
    else:
        if len(layout) == 2:
            start = rows * aligned(layout[1], ALIGN)
        else:
            outer = rows // layout[2]
            start = rows % layout[2] * aligned(layout[1], ALIGN)
            if len(layout) == 4:
                start += outer * aligned(layout[3], ALIGN)
            else:
                start += outer % layout[4] * aligned(layout[3], ALIGN) + outer // layout[4] * aligned(layout[5], ALIGN)
        at = start + cols[None, :] * layout[0]
    return at


@triton.jit
def widen(values):
    """To fp32. The compiler's own conversion takes three instructions for two bf16 values, and this takes two."""
    if values.dtype == tl.bfloat16:
        values = (values.to(tl.uint16, bitcast=True).to(tl.uint32) << 16).to(tl.float32, bitcast=True)
    return values.to(tl.float32)


@triton.jit
def load_tile(P, layout, rows, cols, inside, ALIGN: tl.constexpr, EVICT: tl.constexpr = None, like=None):
    """Triton would choose by itself which of two tiles to transpose. This one is arranged `like` another layout's."""
    tile = tl.load(P + offsets(layout, rows, cols, ALIGN), inside, 0.0, eviction_policy=EVICT)
    if like is not None:
        # This reads nothing. But a load is the one way to choose an arrangement, and it passes `other` on.
        tile = tl.load(P + offsets(like, rows, cols, ALIGN), tl.program_id(0) < 0, other=tile)
    return widen(tile)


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
def load_sum(X, R, S, x_layout, r_layout, rows, cols, inside, ALIGN: tl.constexpr, EVICT: tl.constexpr, like=None):
    """What is normalized: the input plus any residual, rounded as the sum will be stored."""
    x = load_tile(X, x_layout, rows, cols, inside, ALIGN, EVICT, like)
    if R is not None:
        x += load_tile(R, r_layout, rows, cols, inside, ALIGN, EVICT)
    if S is not None:
        x = x.to(S.dtype.element_ty).to(tl.float32)
    return x


@triton.jit
def load_gate(G, layout, rows, cols, inside, SILU: tl.constexpr, ALIGN: tl.constexpr, EVICT: tl.constexpr = None):
    """Its activation, and the slope of that."""
    if G is None:
        activation, slope = 1.0, 0.0
    else:
        gate = load_tile(G, layout, rows, cols, inside, ALIGN, EVICT)
        sigmoid = tl.sigmoid(gate)
        if SILU:
            activation = gate * sigmoid
            slope = sigmoid + activation * (1 - sigmoid)
        else:
            activation = sigmoid
            slope = sigmoid * (1 - sigmoid)
    return activation, slope


@triton.jit
def standardize(x, dy, activation, slope, mean, rstd, GATE: tl.constexpr):
    """The normalized row, the gradient that reaches the norm's result, and one of the two factors of the gate's."""
    if GATE == "first":
        slope *= x
        x *= activation
    elif GATE == "last":
        slope *= dy
        dy *= activation
    return (x - mean) * rstd, dy, slope


@triton.jit
def load_vector(V, rows, groups, cols, width, in_width, SPREAD: tl.constexpr = 0, EVICT: tl.constexpr = None):
    """A weight or bias, ready to broadcast over a tile.

    Loaded as `[1, cols]`, it would make Triton move whole tiles into the vector's arrangement among the threads. So
    it is either loaded for each of SPREAD rows, as the tile is, or flat, in which case it is the one to be moved.
    """
    if V is None:
        vector = tl.zeros((1, 1), tl.float32)
    elif groups is not None:
        vector = tl.load(V + rows % groups * width + cols[None, :], in_width[None, :], 0.0, eviction_policy=EVICT)
    elif SPREAD > 0:
        vector = tl.load(
            tl.broadcast_to(V + cols[None, :], SPREAD, cols.shape[0]), in_width[None, :], 0.0, eviction_policy=EVICT
        )
    else:
        vector = tl.load(V + cols, in_width, 0.0)[None, :]
    return widen(vector)


@triton.jit
def load_scale(
    W, rows, groups, cols, width, in_width, weight_offset, SPREAD: tl.constexpr = 0, EVICT: tl.constexpr = None
):
    if W is None:
        scale = tl.full((1, 1), 1.0, tl.float32)
    else:
        scale = load_vector(W, rows, groups, cols, width, in_width, SPREAD, EVICT)
        if weight_offset is not None:
            scale += weight_offset
    return scale


@triton.jit
def scale_and_shift(
    x_hat, W, B, rows, groups, cols, width, in_width, weight_offset, SPREAD: tl.constexpr, EVICT: tl.constexpr = None
):
    """EVICT is the weight's alone: L1 cannot keep both vectors of the widest rows."""
    y = x_hat * load_scale(W, rows, groups, cols, width, in_width, weight_offset, SPREAD, EVICT)
    if B is not None:
        y += load_vector(B, rows, groups, cols, width, in_width, SPREAD)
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
    """With one correction, unlike `/`, so that the mean of a constant row is that constant."""
    count = tl.cast(count, tl.float32)
    share = 1 / count
    guess = total * share
    return tl.fma(tl.fma(guess, -count, total), share, guess)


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
def fold_rows(tile, KEPT: tl.constexpr, CHANNEL_FIRST: tl.constexpr = False):
    """Adds rows together until KEPT remain, choosing those that one thread holds: neighbours if channel-first."""
    FOLDED: tl.constexpr = tile.shape[0] // KEPT
    if FOLDED > 1:
        if CHANNEL_FIRST:
            tile = tl.sum(tl.reshape(tile, (KEPT, FOLDED, tile.shape[1])), 1)
        else:
            tile = tl.sum(tl.reshape(tile, (FOLDED, KEPT, tile.shape[1])), 0)
    return tile


@triton.jit
def store_column_sums(PARTS, part, groups, cols, width, in_width, tile):
    """A program whose tile's rows each stayed with one group leaves them apart."""
    if PARTS is not None:
        if groups is None:
            sums = tl.sum(tile, 0)
            tl.store(PARTS + part.to(tl.int64) * width + cols, sums.to(PARTS.dtype.element_ty), in_width)
        else:
            rows = index_range(part, tile.shape[0], True)[:, None]
            tl.store(PARTS + rows * width + cols[None, :], tile, in_width[None, :])


@triton.jit
def head_of(width):
    """The columns before the first whole word of a SHIFTED program's rows."""
    return (8 - tl.program_id(0) % 8 * width % 8) % 8


@triton.jit
def chunk_columns(
    chunk: tl.constexpr, width, BLOCK: tl.constexpr, CHUNKS: tl.constexpr, SHIFTED: tl.constexpr, LARGE: tl.constexpr
):
    """A chunk's columns, and which of them exist. Only the last chunk can pass the width, or the last whole word."""
    end = aligned(width - head_of(width), 8) if SHIFTED else width
    if chunk == CHUNKS:
        # A column for each thread, though at most 14 exist.
        cols = index_range(0, BLOCK // 8, LARGE) - 8
        cols += tl.where(cols < 0, 0, end)
        in_width = (cols >= -head_of(width)) & (cols < width - head_of(width))
    else:
        cols = index_range(chunk, BLOCK, LARGE)
        in_width = cols < end if chunk == CHUNKS - 1 else tl.full((BLOCK,), 1, tl.int1)
    return cols, in_width


@triton.jit
def add_chunk(total, chunk):
    """Lane by lane, for a later `row_sum`. A lane of the two ends of shifted rows is shared out among a word's."""
    if chunk.shape[1] < total.shape[1]:
        chunk = tl.reshape(tl.broadcast_to(chunk[:, :, None] * 0.125, chunk.shape[0], chunk.shape[1], 8), total.shape)
    return total + chunk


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

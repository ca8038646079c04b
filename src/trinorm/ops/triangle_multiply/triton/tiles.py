"""Building blocks of the portable kernels. A tile is a run of pairs along one row, with its channels.

`Pairs` is a column of pointers to each pair's first channel, and `step` the distance between channels.
"""

import triton
import triton.language as tl

# A width up to WHOLE is normalized once and stays in registers. A larger one is read again, CHUNK channels at a time.
WHOLE = tl.constexpr(128)
CHUNK = tl.constexpr(64)


@triton.jit
def locate(rows, columns, BLOCK_PAIRS: tl.constexpr):
    """This program's batch, row and columns."""
    tiles_per_row = tl.cdiv(columns, BLOCK_PAIRS)
    line = tl.program_id(0) // tiles_per_row
    column = (tl.program_id(0) % tiles_per_row) * BLOCK_PAIRS + tl.arange(0, BLOCK_PAIRS)
    return (line // rows).to(tl.int64), (line % rows).to(tl.int64), column.to(tl.int64)


@triton.jit
def find_vectors(Vectors, PADDED_C: tl.constexpr, PADDED_H: tl.constexpr):
    """The input norm, the output norm (each a weight, then a bias), the output's bias and the input maps' biases."""
    NormOut = Vectors + 2 * PADDED_C
    OutBias = NormOut + 2 * PADDED_H
    return Vectors, NormOut, OutBias, OutBias + PADDED_C


@triton.jit
def value_row(side, channel, PADDED_H: tl.constexpr):
    """Where a channel of `left` (side 0) or `right` (side 1) lies in the packed input maps. Its gate is 64 further."""
    return side * 2 * PADDED_H + channel // 64 * 128 + channel % 64


@triton.jit
def to_operand(x, dtype: tl.constexpr, PRECISION: tl.constexpr):
    if PRECISION == "tf32":
        # Tensor cores would truncate, which shrinks every product. Rounding up a NaN would carry into its sign.
        x = x.to(tl.float32)
        rounded = ((x.to(tl.int32, bitcast=True) + 0x1000) & -0x2000).to(tl.float32, bitcast=True)
        x = tl.where(x == x, rounded, x)
    return x.to(dtype)


@triton.jit
def sigmoid(x, FAST: tl.constexpr):
    if FAST:
        tanh = tl.inline_asm_elementwise("tanh.approx.f32 $0, $1;", "=f,f", [0.5 * x], tl.float32, True, 1)
        result = 0.5 * tanh + 0.5
    else:
        result = tl.sigmoid(x)
    return result


@triton.jit
def load_channels(Pairs, step, inside, channel, WIDTH: tl.constexpr):
    mask = inside[:, None] & (channel < WIDTH)[None, :]
    return tl.load(Pairs + channel.to(tl.int64)[None, :] * step, mask=mask, other=0.0).to(tl.float32)


@triton.jit
def store_channels(Pairs, step, inside, channel, values, WIDTH: tl.constexpr):
    mask = inside[:, None] & (channel < WIDTH)[None, :]
    tl.store(Pairs + channel.to(tl.int64)[None, :] * step, values, mask=mask)


@triton.jit
def centered(x, mean, channel, WIDTH: tl.constexpr):
    x -= mean[:, None]
    if WIDTH % 64 != 0:
        x = tl.where((channel < WIDTH)[None, :], x, 0.0)
    return x


@triton.jit
def affine(x, Norm, channel, PADDED: tl.constexpr):
    return x * tl.load(Norm + channel)[None, :] + tl.load(Norm + PADDED + channel)[None, :]


@triton.jit
def normalize_whole(Pairs, step, inside, Norm, eps, WIDTH: tl.constexpr, PADDED: tl.constexpr):
    channel = tl.arange(0, PADDED)
    x = load_channels(Pairs, step, inside, channel, WIDTH)
    x = centered(x, tl.sum(x, 1) / WIDTH, channel, WIDTH)
    rstd = tl.rsqrt(tl.sum(x * x, 1) / WIDTH + eps)
    return affine(x * rstd[:, None], Norm, channel, PADDED)


@triton.jit
def statistics(Pairs, step, inside, eps, WIDTH: tl.constexpr):
    """Mean and reciprocal standard deviation, in two passes over chunks."""
    total = tl.zeros(inside.shape, tl.float32)
    for start in range(0, WIDTH, CHUNK):
        total += tl.sum(load_channels(Pairs, step, inside, start + tl.arange(0, CHUNK), WIDTH), 1)
    mean = total / WIDTH
    squares = tl.zeros(inside.shape, tl.float32)
    for start in range(0, WIDTH, CHUNK):
        channel = start + tl.arange(0, CHUNK)
        x = centered(load_channels(Pairs, step, inside, channel, WIDTH), mean, channel, WIDTH)
        squares += tl.sum(x * x, 1)
    return mean, tl.rsqrt(squares / WIDTH + eps)


@triton.jit
def normalize_chunk(Pairs, step, inside, Norm, mean, rstd, channel, WIDTH: tl.constexpr, PADDED: tl.constexpr):
    x = centered(load_channels(Pairs, step, inside, channel, WIDTH), mean, channel, WIDTH)
    return affine(x * rstd[:, None], Norm, channel, PADDED)


@triton.jit
def start_sum(Bias, row, BLOCK_PAIRS: tl.constexpr, HAS_BIAS: tl.constexpr):
    total = tl.zeros([BLOCK_PAIRS, row.shape[0]], tl.float32)
    if HAS_BIAS:
        total += tl.load(Bias + row)[None, :]
    return total


@triton.jit
def add_linear(total, x, Weights, row, channel, PADDED: tl.constexpr, PRECISION: tl.constexpr):
    """`total + x @ Weights[row, channel].T`."""
    weights = tl.load(Weights + row[None, :] * PADDED + channel[:, None])
    return tl.dot(x, weights, total, input_precision=PRECISION)

"""LayerNorm of a tile, and its backward. `Norm` points to the packed fp32 weight, and the bias is PADDED further."""

import triton
import triton.language as tl

from trinorm.blocks.triton.tiles import load_channels, store_channels


@triton.jit
def centered(x, mean, channel, WIDTH: tl.constexpr):
    x -= mean[:, None]
    if tl.constexpr(WIDTH) % channel.shape[0] != 0:
        x = tl.where((channel < WIDTH)[None, :], x, 0.0)
    return x


@triton.jit
def affine(x, Norm, channel, PADDED: tl.constexpr):
    return x * tl.load(Norm + channel)[None, :] + tl.load(Norm + PADDED + channel)[None, :]


@triton.jit
def standardize(x, eps, WIDTH: tl.constexpr):
    """For a tile with all its channels. Returns the reciprocal standard deviation too."""
    x = centered(x, tl.sum(x, 1) / WIDTH, tl.arange(0, x.shape[1]), WIDTH)
    rstd = tl.rsqrt(tl.sum(x * x, 1) / WIDTH + eps)
    return x * rstd[:, None], rstd


@triton.jit
def normalize_whole(Pairs, step, inside, Norm, eps, WIDTH: tl.constexpr, PADDED: tl.constexpr):
    channel = tl.arange(0, PADDED)
    x_hat, _ = standardize(load_channels(Pairs, step, inside, channel, WIDTH), eps, WIDTH)
    return affine(x_hat, Norm, channel, PADDED)


@triton.jit
def through_norm(gradient, x_hat, rstd, Norm, WIDTH: tl.constexpr):
    """From the gradient of a whole tile's norm to that of its input."""
    gradient *= tl.load(Norm + tl.arange(0, gradient.shape[1]))[None, :]
    mean, slope = tl.sum(gradient, 1) / WIDTH, tl.sum(gradient * x_hat, 1) / WIDTH
    return (gradient - mean[:, None] - x_hat * slope[:, None]) * rstd[:, None]


@triton.jit
def statistics(Pairs, step, inside, eps, WIDTH: tl.constexpr, SPAN: tl.constexpr):
    """Mean and reciprocal standard deviation. Where one span covers the width, the compiler reads it only once."""
    total = tl.zeros(inside.shape, tl.float32)
    for start in range(0, WIDTH, SPAN):
        total += tl.sum(load_channels(Pairs, step, inside, start + tl.arange(0, SPAN), WIDTH), 1)
    mean, squares = total / WIDTH, tl.zeros(inside.shape, tl.float32)
    for start in range(0, WIDTH, SPAN):
        channel = start + tl.arange(0, SPAN)
        x = centered(load_channels(Pairs, step, inside, channel, WIDTH), mean, channel, WIDTH)
        squares += tl.sum(x * x, 1)
    return mean, tl.rsqrt(squares / WIDTH + eps)


@triton.jit
def standardized(Pairs, step, inside, mean, rstd, channel, WIDTH: tl.constexpr):
    return centered(load_channels(Pairs, step, inside, channel, WIDTH), mean, channel, WIDTH) * rstd[:, None]


@triton.jit
def normalize_chunk(Pairs, step, inside, Norm, mean, rstd, channel, WIDTH: tl.constexpr, PADDED: tl.constexpr):
    x = centered(load_channels(Pairs, step, inside, channel, WIDTH), mean, channel, WIDTH)
    return affine(x * rstd[:, None], Norm, channel, PADDED)


@triton.jit
def start_norm_backward(
    gradient, x_hat, Norm, Sums, Held, step, inside, channel, totals,
    WIDTH: tl.constexpr, PADDED: tl.constexpr, SUM: tl.constexpr,
):  # fmt: skip
    """Take some channels of a norm's upstream gradient through its weight, into `Held` and each pair's two totals."""
    if SUM:
        tl.store(Sums + channel, tl.sum(gradient * x_hat, 0))
        tl.store(Sums + PADDED + channel, tl.sum(gradient, 0))
    # The totals must be those of the rounded values, for the differences to cancel.
    held = (gradient * tl.load(Norm + channel)[None, :]).to(Held.dtype.element_ty)
    store_channels(Held, step, inside, channel, held, WIDTH)
    return totals[0] + tl.sum(held.to(tl.float32), 1), totals[1] + tl.sum(held.to(tl.float32) * x_hat, 1)


@triton.jit
def end_norm_backward(Held, step, inside, channel, x_hat, rstd, totals, WIDTH: tl.constexpr):
    held = load_channels(Held, step, inside, channel, WIDTH)
    return (held - (totals[0] / WIDTH)[:, None] - x_hat * (totals[1] / WIDTH)[:, None]) * rstd[:, None]

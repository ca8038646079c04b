"""LayerNorm of a tile, and its backward. `Norm` points to the packed fp32 weight, and the bias is PADDED further."""

import triton
import triton.language as tl

from trinorm.blocks.triton.tiles import load_channels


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
    return through_standardizing(
        gradient * tl.load(Norm + tl.arange(0, gradient.shape[1]))[None, :], x_hat, rstd, WIDTH
    )


@triton.jit
def through_standardizing(gradient, x_hat, rstd, WIDTH: tl.constexpr):
    mean, slope = tl.sum(gradient, 1) / WIDTH, tl.sum(gradient * x_hat, 1) / WIDTH
    return (gradient - mean[:, None] - x_hat * slope[:, None]) * rstd[:, None]

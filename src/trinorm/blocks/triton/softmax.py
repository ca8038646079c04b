"""The softmax of attention, a tile of logits at a time.

Logits stay in natural units until their row's maximum is taken off. In base 2, a bias of `finfo.min` would overflow.
"""

import triton
import triton.language as tl

LOG2E = tl.constexpr(1.4426950408889634)
# Where a running maximum starts. It is finite, so that a tile of masked keys gives zeros and not NaN.
LOWEST = tl.constexpr(-3.4028234663852886e38)
# From here on, fp32 logits are whole numbers.
COARSE = tl.constexpr(2.0**24)


@triton.jit
def to_logits(products, bias, scale):
    """All passes must round alike: beside -1e9, the last bit is worth 64."""
    return tl.fma(products, tl.broadcast_to(tl.cast(scale, tl.float32), bias.shape), bias.to(tl.float32))


@triton.jit
def exponential(x):
    """`tl.exp` spends three more instructions on subnormal results."""
    return tl.exp2(x * LOG2E)


@triton.jit
def new_softmax(q):
    """For each query: its weighted values, the sum of its weights, and the largest logit, whose weight is one."""
    total = tl.zeros([q.shape[0]], tl.float32)
    return tl.zeros(q.shape, tl.float32), total, total + LOWEST


@triton.jit
def weights_of(logits, top):
    """`exp(logits - top)`, with one multiply-add before each exponential.

    That needs `top * LOG2E`, whose rounding error would overflow beside a huge `top`. There the base is 2, which
    changes the weights no more than the logits' own rounding does.
    """
    factor = tl.where(tl.abs(top) < COARSE, LOG2E, 1.0)[:, None]
    offset = top[:, None] * -factor
    return tl.exp2(tl.fma(logits, tl.broadcast_to(factor, logits.shape), tl.broadcast_to(offset, logits.shape)))


@triton.jit
def add_keys(softmax, logits, values, PRECISION: tl.constexpr):
    out, total, top = softmax
    higher = tl.maximum(top, tl.max(logits, 1))
    shrink = exponential(top - higher)
    if values.dtype == tl.float32:
        # The rounding of the offset would stay in the sum, which the backward pass takes for exact.
        weights = exponential(logits - higher[:, None])
    else:
        weights = weights_of(logits, higher)
    if PRECISION == "tf32":
        # Veltkamp's splitting. A conversion would compete with the exponentials.
        weights = tl.fma(weights, tl.full(weights.shape, -(2.0**13), tl.float32), weights * (2.0**13 + 1))
    out = tl.dot(weights.to(values.dtype), values, out * shrink[:, None], input_precision=PRECISION)
    return out, total * shrink + tl.sum(weights, 1), higher

"""The softmax of attention, a tile of logits at a time, in base 2."""

import triton
import triton.language as tl

from trinorm.blocks.triton.linear import to_operand

LOG2E = tl.constexpr(1.4426950408889634)
# Without a maximum to subtract, a sum of weights between 1 / LARGEST_TOTAL and LARGEST_TOTAL has lost nothing, and
# leaves the weighted values a range of 2⁴⁶ either way.
LARGEST_TOTAL = tl.constexpr(2.0**80)
# Where a running maximum starts. It is finite, so that a tile of masked keys gives zeros and not NaN.
LOWEST = tl.constexpr(-3.4028234663852886e38)


@triton.jit
def to_logits(products, bias, key_bias, scale):
    """`scale` and `key_bias` are in base 2. All passes must round alike: beside -1e9, the last bit is worth 128."""
    bias = tl.fma(bias.to(tl.float32), tl.full(bias.shape, LOG2E, tl.float32), tl.broadcast_to(key_bias, bias.shape))
    return tl.fma(products, tl.full(bias.shape, scale, tl.float32), bias)


@triton.jit
def is_trusted(total):
    return (total > 1 / LARGEST_TOTAL) & (total < LARGEST_TOTAL)


@triton.jit
def new_totals(q):
    """For `add_keys`. In 16 bits the tensor cores add up the weights, in each column of a product with ones."""
    if q.dtype == tl.float32:
        totals = tl.zeros([q.shape[0]], tl.float32)
    else:
        totals = tl.zeros([q.shape[0], 16], tl.float32)
    return totals


@triton.jit
def final_total(totals):
    if len(totals.shape) == 2:
        totals = tl.sum(totals, 1) / 16
    return totals


@triton.jit
def add_keys(logits, values, out, totals, PRECISION: tl.constexpr):
    """Add a tile's weighted values and its weights, with no maximum. The caller must check that the sum `is_trusted`.

    It is that of the rounded weights, or one key that has all the weight would not get a share of one.
    """
    weights = tl.exp2(logits)
    if values.dtype == tl.float32:
        if PRECISION == "tf32":
            # Veltkamp's splitting. A conversion would compete with the exponentials.
            weights = tl.fma(weights, tl.full(weights.shape, -(2.0**13), tl.float32), weights * (2.0**13 + 1))
        totals += tl.sum(weights, 1)
    else:
        weights = weights.to(values.dtype)
        totals = tl.dot(weights, tl.full([values.shape[0], 16], 1, tl.float32).to(values.dtype), totals)
    return tl.dot(weights, values, out, input_precision=PRECISION), totals


@triton.jit
def add_keys_safely(logits, values, out, total, top, PRECISION: tl.constexpr):
    """The same, relative to the running maximum `top`."""
    higher = tl.maximum(top, tl.max(logits, 1))
    shrink, weights = tl.exp2(top - higher), tl.exp2(logits - higher[:, None])
    out = tl.dot(to_operand(weights, values.dtype, PRECISION), values, out * shrink[:, None], input_precision=PRECISION)
    return out, total * shrink + tl.sum(weights, 1), higher

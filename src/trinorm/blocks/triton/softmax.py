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
def rounded(x, BITS: tl.constexpr):
    """Without its last BITS bits, by Veltkamp's splitting. Converting and back would compete with the exponentials."""
    return tl.fma(x, tl.full(x.shape, -(2.0**BITS), tl.float32), x * (2.0**BITS + 1))


@triton.jit
def add_keys(logits, values, out, total, PRECISION: tl.constexpr):
    """Add a tile's weighted values and its weights, with no maximum. The caller must check `is_trusted(total)`."""
    weights = tl.exp2(logits)
    if values.dtype == tl.bfloat16 or PRECISION == "tf32":
        weights = rounded(weights, 16 if values.dtype == tl.bfloat16 else 13)
    # The sum must be that of the rounded weights, or one key that has all the weight would not get a share of one.
    return tl.dot(weights.to(values.dtype), values, out, input_precision=PRECISION), total + tl.sum(weights, 1)


@triton.jit
def add_keys_safely(logits, values, out, total, top, PRECISION: tl.constexpr):
    """The same, relative to the running maximum `top`."""
    higher = tl.maximum(top, tl.max(logits, 1))
    shrink, weights = tl.exp2(top - higher), tl.exp2(logits - higher[:, None])
    out = tl.dot(to_operand(weights, values.dtype, PRECISION), values, out * shrink[:, None], input_precision=PRECISION)
    return out, total * shrink + tl.sum(weights, 1), higher

"""fp32 values as scaled fp16 *parts*. A product of one part has TF32's bits, and three products of two have fp32's."""

import triton
import triton.language as tl

from trinorm.blocks.triton.linear import dot_precision
from trinorm.blocks.triton.softmax import exponential
from trinorm.runtime.device import DeviceFacts

# A softmax's weights are at most one. Times this, they keep their bits in fp16.
GAIN = tl.constexpr(2.0**15)


def count_parts(arithmetic: str, facts: DeviceFacts) -> int:
    """For "tf32" or "ieee"."""
    return 1 if dot_precision(arithmetic, facts) == "tf32" else 2


@triton.jit
def scale_of(values, AXIS: tl.constexpr):
    """The power of two that takes the largest to between 2¹⁴ and 2¹⁵, and its inverse, the *unit*."""
    exponent = tl.maximum(tl.max(values.to(tl.int32, bitcast=True) & 0x7F800000, AXIS) >> 23, 15) - 14
    return ((254 - exponent) << 23).to(tl.float32, bitcast=True), (exponent << 23).to(tl.float32, bitcast=True)


@triton.jit
def parts_of(values, PARTS: tl.constexpr):
    parts = (values.to(tl.float16),)
    if PARTS == 2:
        parts = parts + ((values - parts[0].to(tl.float32)).to(tl.float16),)
    return parts


@triton.jit
def product_of_parts(left, right):
    """Tensor cores truncate their sums. So the small terms go first, and a long sum is added up outside them."""
    small = None
    if len(left) == 2:
        small = tl.dot(left[1], right[0], tl.dot(left[0], right[1]))
    return tl.dot(left[0], right[0], small)


@triton.jit
def add_keys_in_parts(softmax, logits, values, unit):
    """As `softmax.add_keys`."""
    out, total, top = softmax
    higher = tl.maximum(top, tl.max(logits, 1))
    shrink, weights = exponential(top - higher), exponential(logits - higher[:, None]) * GAIN
    out = out * shrink[:, None] + product_of_parts(parts_of(weights, len(values)), values) * unit
    return out, total * shrink + tl.sum(weights, 1), higher

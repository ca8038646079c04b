"""Products of a tile with packed weights, and the gates that follow them."""

import triton
import triton.language as tl

from trinorm.runtime.device import DeviceFacts


def dot_precision(arithmetic: str, facts: DeviceFacts) -> str:
    """Triton's name for the arithmetic of fp32 operands. Three TF32 products are as exact as one in fp32."""
    return {"tf32": "tf32", "ieee": "tf32x3"}.get(arithmetic, "ieee") if facts.capability else "ieee"


def has_fast_sigmoid(arithmetic: str, facts: DeviceFacts) -> bool:
    """NVIDIA's approximate `tanh` is exact enough for 16 bits."""
    return facts.capability > 0 and arithmetic in ("bfloat16", "float16")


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
def masked(gradient, mask, dtype: tl.constexpr):
    gradient *= mask[:, None]
    if dtype == tl.float16:
        # A masked pair's gradient can overflow, and then its product with zero is not zero.
        gradient = tl.where(mask[:, None] == 0, 0.0, gradient)
    return gradient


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


@triton.jit
def load_map(Weights, row, PADDED: tl.constexpr):
    """These rows of a packed map, whole."""
    return tl.load(Weights + row[:, None] * PADDED + tl.arange(0, PADDED)[None, :])

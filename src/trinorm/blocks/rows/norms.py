"""LayerNorm into operands: of the trunk's input, or of the condition, once for each half of the layer."""

import triton
import triton.language as tl
from torch import Tensor

from trinorm.blocks.rows.operands import Operand, by_rows, load_rows, new_operand, own_rows, store_operand
from trinorm.runtime.plan.record import Plan


def normalize(
    plan: Plan,
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    second_weight: Tensor | None,
    eps: float,
    arithmetic: str,
) -> Operand:
    """With a second weight there are three matrices: `x` normalized with each weight, and as it is."""
    rows, width = x.shape[:-1].numel(), x.shape[-1]
    operand = new_operand(plan, 1 if second_weight is None else 3, rows, width, arithmetic)
    grid, settings = by_rows(plan, rows, width, arithmetic)
    sources = map(plan.dense, (x, weight, bias, second_weight))
    plan.launch(normalize_kernel, grid, *sources, *operand, eps=eps, **settings)
    return operand


@triton.jit
def standardize(x, channel, eps, WIDTH: tl.constexpr):
    """It is zero past the width, and so is the result."""
    x = tl.where((channel < WIDTH)[None, :], x - (tl.sum(x, 1) / WIDTH)[:, None], 0.0)
    return x / tl.sqrt_rn(tl.sum(x * x, 1) / WIDTH + eps)[:, None]


@triton.jit
def load_vector(Vector, channel, WIDTH: tl.constexpr):
    """Zeros, if there is none."""
    if Vector is None:
        vector = tl.zeros(channel.shape, tl.float32)
    else:
        vector = tl.load(Vector + channel, channel < WIDTH, 0.0).to(tl.float32)
    return vector[None, :]


@triton.jit(do_not_specialize=["rows"])
def normalize_kernel(
    X, Weight, Bias, SecondWeight, Parts, Units, rows, eps,
    WIDTH: tl.constexpr, DEPTH: tl.constexpr, BLOCK: tl.constexpr, HEIGHT: tl.constexpr, PRECISION: tl.constexpr,
):  # fmt: skip
    row, inside, channel = own_rows(rows, HEIGHT, BLOCK)
    x = load_rows(X, row, inside, channel, WIDTH, WIDTH)
    standardized = standardize(x, channel, eps, WIDTH)
    first = standardized * load_vector(Weight, channel, WIDTH) + load_vector(Bias, channel, WIDTH)
    store_operand(Parts, Units, row, inside, channel, first, DEPTH, PRECISION)
    if SecondWeight is not None:
        second = standardized * load_vector(SecondWeight, channel, WIDTH)
        store_operand(Parts, Units, row + rows, inside, channel, second, DEPTH, PRECISION)
        store_operand(Parts, Units, row + rows + rows, inside, channel, x, DEPTH, PRECISION)

"""What the portable backward kernels have in common.

Each program works through one tile in phases, and hands values from one phase to the next through its own rows of
*operand* buffers, `[pairs, padded width]`. So any width fits the registers, and `outer_products_kernel` finds there
what it needs for the weights' gradients. Each tile's sums for the biases and the norm go to its own row of `Sums`.
"""

import math
from typing import Any

import triton
import triton.language as tl
from torch import Tensor

from trinorm.blocks.triton.linear import start_sum, to_operand
from trinorm.blocks.triton.norm import (
    normalize_chunk,
)
from trinorm.blocks.triton.tiles import locate
from trinorm.ops.triangle_multiply.packing import Key, Packed
from trinorm.ops.triangle_multiply.triton.tiles import (
    Config,
    stage_settings,
)
from trinorm.runtime.arithmetic import operand_dtype
from trinorm.runtime.device import DeviceFacts


def backward_candidates(key: Key, facts: DeviceFacts) -> list[Config]:
    if operand_dtype(key.arithmetic).itemsize == 4:
        return [Config(64, 32, 4, 1), Config(64, 32, 4, 2), Config(32, 32, 4, 2)]
    return [Config(64, 64, 4, 1), Config(64, 32, 4, 2), Config(32, 64, 4, 2)]


def backward_settings(packed: Packed, facts: DeviceFacts, config: Config, x: Tensor, planes: Tensor) -> dict[str, Any]:
    width, hidden, _ = packed.padded
    # Each step through the channels waits for memory once, so steps are as long as registers and shared memory allow.
    longest = max(4096 // packed.options.dtype.itemsize * config.warps // config.pairs, 64)
    deepest = 32 if packed.options.dtype.itemsize == 4 else 128 if facts.shared_memory >= 160_000 else 64
    spans = {"SPAN_C": math.gcd(width, longest), "SPAN_H": math.gcd(hidden, longest), "DEEPEST": deepest}
    return stage_settings(packed, facts, config, x, planes) | spans


@triton.jit
def locate_from(first_tile, rows, columns, BLOCK_PAIRS: tl.constexpr):
    """This program's batch, row and columns, and its rows in the operand buffers."""
    batch, row, column = locate(first_tile + tl.program_id(0), rows, columns, BLOCK_PAIRS)
    return batch, row, column, (tl.program_id(0) * BLOCK_PAIRS + tl.arange(0, BLOCK_PAIRS))[:, None]


@triton.jit
def store_operand(Operand, channel, values, PRECISION: tl.constexpr):
    tl.store(Operand + channel[None, :], to_operand(values, Operand.dtype.element_ty, PRECISION))


@triton.jit
def store_normalized(
    Operand, Pairs, step, inside, Norm, mean, rstd,
    WIDTH: tl.constexpr, PADDED: tl.constexpr, SPAN: tl.constexpr, PRECISION: tl.constexpr,
):  # fmt: skip
    for start in range(0, PADDED, SPAN):
        channel = start + tl.arange(0, SPAN)
        values = normalize_chunk(Pairs, step, inside, Norm, mean, rstd, channel, WIDTH, PADDED)
        store_operand(Operand, channel, values, PRECISION)


@triton.jit
def add_product(
    total, Operand, Columns, step, DEPTH: tl.constexpr, DEEPEST: tl.constexpr, PRECISION: tl.constexpr,
    GAP: tl.constexpr = 0,
):  # fmt: skip
    """`total + Operand @ matrix`.

    `Columns` points to each column of the matrix. Its rows are `step` apart, and GAP rows are skipped after each 64.
    """
    BLOCK_DEPTH: tl.constexpr = DEEPEST if DEPTH % DEEPEST == 0 else 64
    for start in range(0, DEPTH, BLOCK_DEPTH):
        k = start + tl.arange(0, BLOCK_DEPTH)
        row = k if GAP == 0 else k + k // 64 * GAP
        operand, matrix = tl.load(Operand + k[None, :]), tl.load(Columns[None, :] + row[:, None] * step)
        total = tl.dot(operand, matrix, total, input_precision=PRECISION)
    return total


@triton.jit
def linear(
    Operand, Weights, Biases, row,
    DEPTH: tl.constexpr, DEEPEST: tl.constexpr, HAS_BIAS: tl.constexpr, PRECISION: tl.constexpr,
):  # fmt: skip
    total = start_sum(Biases, row, Operand.shape[0], HAS_BIAS)
    return add_product(total, Operand, Weights + row * DEPTH, 1, DEPTH, DEEPEST, PRECISION)


@triton.jit
def store_gradient(Operand, Sums, channel, gradient, SUM: tl.constexpr, PRECISION: tl.constexpr):
    """Keep the gradient of a linear map's result, and its sum for the bias."""
    store_operand(Operand, channel, gradient, PRECISION)
    if SUM:
        tl.store(Sums + channel, tl.sum(gradient, 0))

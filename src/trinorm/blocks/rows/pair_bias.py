"""One pass over the pairs. It normalizes and projects them if they are not the bias yet, and puts the heads first."""

import triton
import triton.language as tl
from torch import Tensor

from trinorm.blocks.rows.norm import Norm
from trinorm.blocks.rows.operands import load_vector
from trinorm.blocks.triton.linear import dot_precision, to_operand
from trinorm.blocks.triton.norm import standardize
from trinorm.blocks.triton.tiles import load_channels, locate
from trinorm.runtime.arithmetic import operand_dtype
from trinorm.runtime.plan.record import Plan
from trinorm.runtime.sizes import ceil_div, next_power_of_two, round_up

_WIDEST, _MOST_HEADS = 256, 32


def pair_bias(plan: Plan, pair: Tensor, norm: Norm | None, weight: Tensor | None, arithmetic: str) -> Tensor:
    """`[..., head, query, key]`, with the leading dimensions of the pairs, and keys up to a multiple of 16."""
    *leading, queries, keys, width = pair.shape
    heads = width if weight is None else len(weight)
    fits = width <= _WIDEST and heads <= _MOST_HEADS
    plan.require(fits, f"the kernels take pairs of up to {_WIDEST} channels, and up to {_MOST_HEADS} heads")
    pair, projects = plan.reshape(pair, (-1, queries, keys, width)), weight is not None
    dtype = operand_dtype(arithmetic) if projects else pair.dtype
    bias = plan.new((*leading, heads, queries, round_up(keys, 16)), dtype)
    block = max(next_power_of_two(width), 16 * projects)
    pairs = min(128, max(32, 4096 // block))
    plan.launch(
        pair_bias_kernel,
        (len(pair) * queries * ceil_div(bias.shape[-1], pairs),),
        *(pair, *map(plan.dense, (*(norm[:2] if norm else (None, None)), weight)), bias),
        queries=queries,
        keys=keys,
        padded_keys=bias.shape[-1],
        strides=pair.stride(),
        eps=norm.eps if norm else 0.0,
        WIDTH=width,
        HEADS=heads,
        BLOCK=block,
        BLOCK_HEADS=max(next_power_of_two(heads), 16) if projects else block,
        BLOCK_PAIRS=pairs,
        PRECISION=dot_precision(arithmetic, plan.facts),
    )
    return bias


@triton.jit(do_not_specialize=["queries", "keys"])
def pair_bias_kernel(
    Pair, NormWeight, NormBias, Weight, Bias, queries, keys, padded_keys, strides, eps,
    WIDTH: tl.constexpr, HEADS: tl.constexpr, BLOCK: tl.constexpr, BLOCK_HEADS: tl.constexpr, BLOCK_PAIRS: tl.constexpr,
    PRECISION: tl.constexpr,
):  # fmt: skip
    batch, query, key = locate(tl.program_id(0), queries, padded_keys, BLOCK_PAIRS)
    channel, head = tl.arange(0, BLOCK), tl.arange(0, BLOCK_HEADS)
    Pair += batch * strides[0] + query * strides[1] + key[:, None] * strides[2]
    values = load_channels(Pair, strides[3], key < keys, channel, WIDTH)
    if NormWeight is not None:
        values = standardize(values, eps, WIDTH)[0] * load_vector(NormWeight, channel, WIDTH)
        values = tl.where((key < keys)[:, None], values + load_vector(NormBias, channel, WIDTH), 0.0)
    if Weight is not None:
        dtype: tl.constexpr = Bias.dtype.element_ty
        weight = load_channels(Weight + head[:, None] * WIDTH, 1, head < HEADS, channel, WIDTH)
        values = tl.dot(
            to_operand(values, dtype, PRECISION), to_operand(weight, dtype, PRECISION).T, input_precision=PRECISION
        )
    Bias += ((batch * HEADS + head) * queries + query)[None, :] * padded_keys + key[:, None]
    tl.store(Bias, values, (key < padded_keys)[:, None] & (head < HEADS)[None, :])

"""The gradients of k and v, portable. Its tiles of logits are `[key, query]`."""

import triton
import triton.language as tl
from torch import Tensor

from trinorm.blocks.triton.linear import to_operand
from trinorm.blocks.triton.softmax import LOG2E, to_logits
from trinorm.ops.attention.problem import Key, Problem, Upstream
from trinorm.ops.attention.triton.tiles import (
    SIZES,
    Config,
    at_least_one,
    channels_of,
    fitting,
    line_number,
    load_bias,
    load_tile,
    load_vectors,
    locate_line,
    plane_of,
    settings,
    store_tile,
)
from trinorm.runtime.device import DeviceFacts
from trinorm.runtime.plan.record import Plan
from trinorm.runtime.sizes import ceil_div
from trinorm.tuning.store import configure
from trinorm.tuning.tunable import Tunable


def candidates(key: Key, facts: DeviceFacts) -> list[Config]:
    configs = [Config(64, 64, 4, 3), Config(32, 128, 4, 3), Config(64, 128, 8, 3), Config(32, 64, 4, 2)]
    if key.arithmetic == "ieee":
        configs = [Config(32, 128, 8, 2), Config(32, 64, 4, 2)]
        if facts.has_tensor_memory and key.head_size > 32:
            configs.pop(0)  # it would need 640 columns of that memory, of 512
    return fitting(configs, key, facts, query_tiles=2, key_tiles=0)


TUNABLE = Tunable("attention.keys_backward", Key, candidates)


def keys_backward(plan: Plan, problem: Problem, upstream: Upstream, dk: Tensor, dv: Tensor) -> None:
    """The problem's bias is `[batch, head, key, query]` here."""
    config = configure(plan, TUNABLE, problem.key)
    plan.launch(
        keys_backward_kernel,
        (dk.shape[:3].numel() * ceil_div(dk.shape[3], config.keys),),
        *(problem.q, problem.k, problem.v, problem.bias, problem.keys.bias, problem.keys.spans, *upstream, dk, dv),
        **settings(plan, problem, config, gradient=upstream.gradient, dk=dk, dv=dv),
        padded_queries=upstream.vectors.shape[4],
    )


@triton.jit(do_not_specialize=SIZES)
def keys_backward_kernel(
    Q, K, V, Bias, KeyBias, Spans, Gradient, Vectors, Spread, DK, DV,
    rows, heads, queries, keys, padded_queries, padded_keys, scale,
    q_strides, k_strides, v_strides, gradient_strides, dk_strides, dv_strides, bias_strides, bias_width,
    D: tl.constexpr, PADDED_D: tl.constexpr, ALIGNMENT: tl.constexpr, PRECISION: tl.constexpr,
    BIAS_ALIGNMENT: tl.constexpr, BLOCK_QUERIES: tl.constexpr, BLOCK_KEYS: tl.constexpr,
):  # fmt: skip
    tiles = tl.cdiv(keys, BLOCK_KEYS)
    line, first = locate_line(tl.program_id(0) // tiles, rows, heads), tl.program_id(0) % tiles * BLOCK_KEYS
    row, number = line[0] * rows + line[1], line_number(line, rows, heads)
    k = load_tile(channels_of(K, k_strides, line, BLOCK_KEYS, PADDED_D, ALIGNMENT), first, keys, D)
    v = load_tile(channels_of(V, v_strides, line, BLOCK_KEYS, PADDED_D, ALIGNMENT), first, keys, D)
    key_bias = tl.load(KeyBias + row * padded_keys + first + tl.arange(0, BLOCK_KEYS))
    query_tiles = channels_of(Q, q_strides, line, BLOCK_QUERIES, PADDED_D, ALIGNMENT)
    gradient_tiles = channels_of(Gradient, gradient_strides, line, BLOCK_QUERIES, PADDED_D, ALIGNMENT)
    bias_plane = plane_of(Bias, bias_strides, line, keys, bias_width, BIAS_ALIGNMENT)
    dk, dv = tl.zeros([BLOCK_KEYS, PADDED_D], tl.float32), tl.zeros([BLOCK_KEYS, PADDED_D], tl.float32)
    for start in range(0, at_least_one(tl.where(first < tl.load(Spans + 2 * row + 1), queries, 0)), BLOCK_QUERIES):
        q, gradient = load_tile(query_tiles, start, queries, D), load_tile(gradient_tiles, start, queries, D)
        bias = load_bias(bias_plane, first, start, BLOCK_KEYS, BLOCK_QUERIES)
        logarithm, expected = load_vectors(Vectors, number, padded_queries, start, BLOCK_QUERIES)
        logits = to_logits(tl.dot(k, q.T, input_precision=PRECISION), bias, key_bias[:, None], scale)
        excess = tl.dot(v, gradient.T, input_precision=PRECISION) - expected[None, :]
        weights = tl.exp2(logits - logarithm[None, :])
        dv = tl.dot(to_operand(weights, k.dtype, PRECISION), gradient, dv, input_precision=PRECISION)
        dk = tl.dot(to_operand(weights * excess, k.dtype, PRECISION), q, dk, input_precision=PRECISION)
    dv += tl.load(Spread + number * PADDED_D + tl.arange(0, PADDED_D))[None, :]
    store_tile(channels_of(DK, dk_strides, line, BLOCK_KEYS, PADDED_D, ALIGNMENT), first, keys, dk * (scale / LOG2E), D)
    store_tile(channels_of(DV, dv_strides, line, BLOCK_KEYS, PADDED_D, ALIGNMENT), first, keys, dv, D)

"""The gradient of q, portable."""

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
    configs = [
        Config(64, 64, 4, 3),
        Config(128, 32, 4, 3),
        Config(128, 64, 8, 3),
        Config(64, 32, 4, 2),
        Config(32, 64, 2, 2),
    ]
    if key.arithmetic == "ieee":
        configs = [Config(64, 32, 4, 2), Config(128, 32, 8, 2), Config(32, 32, 2, 2)]
    return fitting(configs, key, facts, query_tiles=0, key_tiles=2)


TUNABLE = Tunable("attention.queries_backward", Key, candidates)


def queries_backward(plan: Plan, problem: Problem, upstream: Upstream, dq: Tensor) -> None:
    config = configure(plan, TUNABLE, problem.key)
    plan.launch(
        queries_backward_kernel,
        (dq.shape[:3].numel() * ceil_div(dq.shape[3], config.queries),),
        *(problem.q, problem.k, problem.v, problem.bias, problem.keys.bias, problem.keys.spans),
        *(upstream.gradient, upstream.vectors, dq),
        **settings(plan, problem, config, gradient=upstream.gradient, dq=dq),
        padded_queries=upstream.vectors.shape[4],
    )


@triton.jit(do_not_specialize=SIZES)
def queries_backward_kernel(
    Q, K, V, Bias, KeyBias, Spans, Gradient, Vectors, DQ,
    rows, heads, queries, keys, padded_queries, padded_keys, scale,
    q_strides, k_strides, v_strides, gradient_strides, dq_strides, bias_strides, bias_width,
    D: tl.constexpr, PADDED_D: tl.constexpr, ALIGNMENT: tl.constexpr, PRECISION: tl.constexpr,
    BIAS_ALIGNMENT: tl.constexpr, BLOCK_QUERIES: tl.constexpr, BLOCK_KEYS: tl.constexpr,
):  # fmt: skip
    tiles = tl.cdiv(queries, BLOCK_QUERIES)
    line, first = locate_line(tl.program_id(0) // tiles, rows, heads), tl.program_id(0) % tiles * BLOCK_QUERIES
    row = line[0] * rows + line[1]
    q = load_tile(channels_of(Q, q_strides, line, BLOCK_QUERIES, PADDED_D, ALIGNMENT), first, queries, D)
    gradient_tiles = channels_of(Gradient, gradient_strides, line, BLOCK_QUERIES, PADDED_D, ALIGNMENT)
    gradient = load_tile(gradient_tiles, first, queries, D)
    logarithm, expected = load_vectors(Vectors, line_number(line, rows, heads), padded_queries, first, BLOCK_QUERIES)
    key_tiles = channels_of(K, k_strides, line, BLOCK_KEYS, PADDED_D, ALIGNMENT)
    value_tiles = channels_of(V, v_strides, line, BLOCK_KEYS, PADDED_D, ALIGNMENT)
    bias_plane = plane_of(Bias, bias_strides, line, queries, bias_width, BIAS_ALIGNMENT)
    dq = tl.zeros([BLOCK_QUERIES, PADDED_D], tl.float32)
    for start in range(0, at_least_one(tl.load(Spans + 2 * row + 1)), BLOCK_KEYS):
        k, v = load_tile(key_tiles, start, keys, D), load_tile(value_tiles, start, keys, D)
        bias = load_bias(bias_plane, first, start, BLOCK_QUERIES, BLOCK_KEYS)
        key_bias = tl.load(KeyBias + row * padded_keys + start + tl.arange(0, BLOCK_KEYS))
        logits = to_logits(tl.dot(q, k.T, input_precision=PRECISION), bias, key_bias[None, :], scale)
        excess = tl.dot(gradient, v.T, input_precision=PRECISION) - expected[:, None]
        d_logits = tl.exp2(logits - logarithm[:, None]) * excess
        dq = tl.dot(to_operand(d_logits, k.dtype, PRECISION), k, dq, input_precision=PRECISION)
    dq_tiles = channels_of(DQ, dq_strides, line, BLOCK_QUERIES, PADDED_D, ALIGNMENT)
    store_tile(dq_tiles, first, queries, dq * (scale / LOG2E), D)

"""The gradient of the bias, portable. A program keeps one tile of it, and adds a share of the rows in their order."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from trinorm.blocks.triton.softmax import exponential, to_logits
from trinorm.ops.attention.problem import Key, Problem, Upstream
from trinorm.ops.attention.triton.tiles import (
    SIZES,
    Config,
    channels_of,
    fitting,
    line_number,
    load_bias,
    load_tile,
    load_vectors,
    locate_line,
    plane_of,
    settings,
)
from trinorm.runtime.device import DeviceFacts
from trinorm.runtime.plan.record import Plan
from trinorm.runtime.sizes import ceil_div
from trinorm.tuning.store import configure
from trinorm.tuning.tunable import Tunable


def candidates(key: Key, facts: DeviceFacts) -> list[Config]:
    configs = [Config(64, 64, 4, 4), Config(128, 64, 8, 3), Config(64, 32, 4, 2), Config(32, 64, 4, 2)]
    if key.arithmetic == "ieee":
        configs = configs[2:]
    return fitting(configs, key, facts, query_tiles=2, key_tiles=2)


TUNABLE = Tunable("attention.bias_backward", Key, candidates)


def new_shares(plan: Plan, problem: Problem, tiles: int, places: int) -> Tensor:
    """As many shares `[batch, head, query, key]` as keep the programs' places busiest, with `tiles` programs each."""
    batch, rows, heads, queries, _ = problem.q.shape
    # A program's start and end take about as long as eight rows.
    count = min(range(1, 33), key=lambda count: ceil_div(tiles * count, places) * (ceil_div(rows, count) + 8))
    return plan.new((count, batch, heads, queries, problem.k.shape[3]), torch.float32)


def bias_backward(plan: Plan, problem: Problem, upstream: Upstream) -> Tensor:
    """Shares, whose sum is the gradient."""
    config = configure(plan, TUNABLE, problem.key)
    batch, _, heads, queries, _ = problem.q.shape
    tiles = batch * heads * ceil_div(queries, config.queries) * ceil_div(problem.k.shape[3], config.keys)
    shares = new_shares(plan, problem, tiles, plan.facts.sm_count * 12 // config.warps)
    plan.launch(
        bias_backward_kernel,
        (tiles, len(shares)),
        *(
            problem.q,
            problem.k,
            problem.v,
            problem.bias,
            problem.keys.bias,
            upstream.gradient,
            upstream.vectors,
            shares,
        ),
        **settings(plan, problem, config, gradient=upstream.gradient),
        padded_queries=upstream.vectors.shape[4],
        share_size=shares.stride(0),
    )
    return shares


@triton.jit(do_not_specialize=[*SIZES, "share_size"])
def bias_backward_kernel(
    Q, K, V, Bias, KeyBias, Gradient, Vectors, Shares,
    rows, heads, queries, keys, padded_queries, padded_keys, share_size, scale,
    q_strides, k_strides, v_strides, gradient_strides, bias_strides, bias_width,
    D: tl.constexpr, PADDED_D: tl.constexpr, ALIGNMENT: tl.constexpr, PRECISION: tl.constexpr,
    BIAS_ALIGNMENT: tl.constexpr, BLOCK_QUERIES: tl.constexpr, BLOCK_KEYS: tl.constexpr,
):  # fmt: skip
    query_tiles, key_tiles = tl.cdiv(queries, BLOCK_QUERIES), tl.cdiv(keys, BLOCK_KEYS)
    strip, start = tl.program_id(0) // key_tiles, tl.program_id(0) % key_tiles * BLOCK_KEYS
    plane, first = locate_line(strip // query_tiles, 1, heads), strip % query_tiles * BLOCK_QUERIES
    bias_plane = plane_of(Bias, bias_strides, plane, queries, bias_width, BIAS_ALIGNMENT)
    bias = load_bias(bias_plane, first, start, BLOCK_QUERIES, BLOCK_KEYS)
    query, key = first + tl.arange(0, BLOCK_QUERIES), start + tl.arange(0, BLOCK_KEYS)
    d_bias = tl.zeros([BLOCK_QUERIES, BLOCK_KEYS], tl.float32)
    for row in range(tl.program_id(1), rows, tl.num_programs(1)):
        line = (plane[0], tl.cast(row, tl.int64), plane[2])
        q = load_tile(channels_of(Q, q_strides, line, BLOCK_QUERIES, PADDED_D, ALIGNMENT), first, queries, D)
        k = load_tile(channels_of(K, k_strides, line, BLOCK_KEYS, PADDED_D, ALIGNMENT), start, keys, D)
        v = load_tile(channels_of(V, v_strides, line, BLOCK_KEYS, PADDED_D, ALIGNMENT), start, keys, D)
        gradient_tiles = channels_of(Gradient, gradient_strides, line, BLOCK_QUERIES, PADDED_D, ALIGNMENT)
        gradient = load_tile(gradient_tiles, first, queries, D)
        logarithm, expected = load_vectors(
            Vectors, line_number(line, rows, heads), padded_queries, first, BLOCK_QUERIES
        )
        key_bias = tl.load(KeyBias + (line[0] * rows + row) * padded_keys + key)
        logits = to_logits(tl.dot(q, k.T, input_precision=PRECISION), bias, scale) + key_bias[None, :]
        excess = tl.dot(gradient, v.T, input_precision=PRECISION) - expected[:, None]
        d_bias += exponential(logits - logarithm[:, None]) * excess
    Shares += (
        tl.program_id(1).to(tl.int64) * share_size + ((plane[0] * heads + plane[2]) * queries + query[:, None]) * keys
    )
    tl.store(Shares + key[None, :], d_bias, (query < queries)[:, None] & (key < keys)[None, :])

"""The forward pass, portable. A program first tries its queries with no running maximum, and redoes them if that fails.

`statistics` is `[batch, row, head, 2, query]`: what was subtracted from a query's logits, and the sum of its weights.
"""

import triton
import triton.language as tl
from torch import Tensor

from trinorm.blocks.triton.softmax import (
    LOWEST,
    add_keys,
    add_keys_safely,
    final_total,
    is_trusted,
    new_totals,
    to_logits,
)
from trinorm.ops.attention.problem import Key, Problem
from trinorm.ops.attention.triton.tiles import (
    SIZES,
    Config,
    at_least_one,
    channels_of,
    fitting,
    line_number,
    load_bias,
    load_tile,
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
    long, square, small = Config(128, 32, 4, 3), Config(64, 64, 4, 2), Config(32, 32, 2, 2)
    if key.arithmetic == "ieee" or key.head_size > 32:
        # Three TF32 products, or wide heads, leave no registers for many queries in a warp.
        configs = [square, Config(128, 64, 8, 2), Config(64, 32, 4, 2), small]
    else:
        configs = [long, Config(64, 32, 2, 2), Config(64, 64, 4, 3), Config(128, 64, 8, 2), small]
    return fitting(configs, key, facts, query_tiles=0, key_tiles=2)


TUNABLE = Tunable("attention.forward", Key, candidates)


def forward(plan: Plan, problem: Problem, out: Tensor, statistics: Tensor | None) -> None:
    config = configure(plan, TUNABLE, problem.key)
    # The weights of fp16 have too little range to do without a maximum.
    _launch(plan, problem, out, statistics, config, "safe" if problem.arithmetic == "float16" else "quick")


def repair(plan: Plan, problem: Problem, out: Tensor, statistics: Tensor) -> None:
    """Redo the queries for which another kernel, which had no running maximum, left a sum that cannot be trusted."""
    _launch(plan, problem, out, statistics, Config(64, 64, 4, 2), "repair")


def _launch(plan: Plan, problem: Problem, out: Tensor, statistics: Tensor | None, config: Config, mode: str) -> None:
    tiles = 1 if mode == "repair" else ceil_div(out.shape[3], config.queries)
    pointers = (problem.q, problem.k, problem.v, problem.bias, problem.keys.bias, problem.keys.spans, out, statistics)
    grid = (out.shape[:3].numel() * tiles,)
    plan.launch(attention_kernel, grid, *pointers, **settings(plan, problem, config, out=out), MODE=mode)


@triton.jit
def sweep(q, first, source, scale, SAFE: tl.constexpr, D: tl.constexpr, PRECISION: tl.constexpr):
    """The weighted values of all keys, the sums of the weights, and what was subtracted from the logits."""
    key_tiles, value_tiles, bias_plane, KeyBias, keys, end = source
    BLOCK_KEYS: tl.constexpr = key_tiles[0].shape[0]
    out, total = tl.zeros(q.shape, tl.float32), tl.zeros([q.shape[0]], tl.float32) if SAFE else new_totals(q)
    top = tl.full([q.shape[0]], LOWEST if SAFE else 0.0, tl.float32)
    for start in range(0, at_least_one(end), BLOCK_KEYS):
        products = tl.dot(q, load_tile(key_tiles, start, keys, D).T, input_precision=PRECISION)
        bias = load_bias(bias_plane, first, start, q.shape[0], BLOCK_KEYS)
        logits = to_logits(products, bias, tl.load(KeyBias + start + tl.arange(0, BLOCK_KEYS))[None, :], scale)
        values = load_tile(value_tiles, start, keys, D)
        if SAFE:
            out, total, top = add_keys_safely(logits, values, out, total, top, PRECISION)
        else:
            out, total = add_keys(logits, values, out, total, PRECISION)
    return out, total if SAFE else final_total(total), top


@triton.jit
def mean_value(value_tiles, keys, D: tl.constexpr):
    total = tl.zeros(value_tiles[0].shape, tl.float32)
    for start in tl.range(0, keys, total.shape[0], num_stages=3):
        total += load_tile(value_tiles, start, keys, D).to(tl.float32)
    return tl.sum(total, 0)[None, :] / keys


@triton.jit
def has_doubts(total, first, queries):
    doubts = ((first + tl.arange(0, total.shape[0]) < queries) & ~is_trusted(total)).to(tl.int32)
    # For Blackwell, Triton 3.6 fails to compile a product that is reduced along one axis and then along the other.
    return tl.max(doubts[:, None]) > 0


@triton.jit
def load_totals(Statistics, first, queries, BLOCK: tl.constexpr):
    query = first + tl.arange(0, BLOCK)
    return tl.load(Statistics + queries + query, query < queries, 1.0)


@triton.jit
def attend(
    query_tiles, out_tiles, Statistics, first, queries, source, scale,
    QUICK: tl.constexpr, D: tl.constexpr, PRECISION: tl.constexpr,
):  # fmt: skip
    q = load_tile(query_tiles, first, queries, D)
    out, total, top = sweep(q, first, source, scale, not QUICK, D, PRECISION)
    if has_doubts(total, first, queries):
        if QUICK:
            out, total, top = sweep(q, first, source, scale, True, D, PRECISION)
        if tl.max((total == 0).to(tl.int32), 0) > 0:
            out = tl.where((total == 0)[:, None], mean_value(source[1], source[4], D), out)
    store_tile(out_tiles, first, queries, out * (1 / tl.where(total == 0, 1.0, total))[:, None], D)
    if Statistics is not None:
        query = first + tl.arange(0, q.shape[0])
        tl.store(Statistics + query, top, query < queries)
        tl.store(Statistics + queries + query, total, query < queries)


@triton.jit(do_not_specialize=SIZES)
def attention_kernel(
    Q, K, V, Bias, KeyBias, Spans, Out, Statistics, rows, heads, queries, keys, padded_keys, scale,
    q_strides, k_strides, v_strides, out_strides, bias_strides, bias_width,
    D: tl.constexpr, PADDED_D: tl.constexpr, ALIGNMENT: tl.constexpr, PRECISION: tl.constexpr, MODE: tl.constexpr,
    BIAS_ALIGNMENT: tl.constexpr, BLOCK_QUERIES: tl.constexpr, BLOCK_KEYS: tl.constexpr,
):  # fmt: skip
    tiles = 1 if MODE == "repair" else tl.cdiv(queries, BLOCK_QUERIES)
    line = locate_line(tl.program_id(0) // tiles, rows, heads)
    row = line[0] * rows + line[1]
    end = tl.load(Spans + 2 * row + 1)
    query_tiles = channels_of(Q, q_strides, line, BLOCK_QUERIES, PADDED_D, ALIGNMENT)
    out_tiles = channels_of(Out, out_strides, line, BLOCK_QUERIES, PADDED_D, ALIGNMENT)
    key_tiles = channels_of(K, k_strides, line, BLOCK_KEYS, PADDED_D, ALIGNMENT)
    value_tiles = channels_of(V, v_strides, line, BLOCK_KEYS, PADDED_D, ALIGNMENT)
    bias_plane = plane_of(Bias, bias_strides, line, queries, bias_width, BIAS_ALIGNMENT)
    source = (key_tiles, value_tiles, bias_plane, KeyBias + row * padded_keys, keys, end)
    if Statistics is not None:
        Statistics += line_number(line, rows, heads) * 2 * queries

    if MODE != "repair":
        first = tl.program_id(0) % tiles * BLOCK_QUERIES
        attend(query_tiles, out_tiles, Statistics, first, queries, source, scale, MODE == "quick", D, PRECISION)
    elif end == 0:
        mean = tl.broadcast_to(mean_value(value_tiles, keys, D), (BLOCK_QUERIES, PADDED_D))
        for first in range(0, queries, BLOCK_QUERIES):
            store_tile(out_tiles, first, queries, mean, D)
            query = first + tl.arange(0, BLOCK_QUERIES)
            tl.store(Statistics + queries + query, 0.0, query < queries)
    else:
        for run in range(0, queries, 1024):
            if has_doubts(load_totals(Statistics, run, queries, 1024), run, queries):
                for first in range(run, tl.minimum(run + 1024, queries), BLOCK_QUERIES):
                    if has_doubts(load_totals(Statistics, first, queries, BLOCK_QUERIES), first, queries):
                        attend(query_tiles, out_tiles, Statistics, first, queries, source, scale, False, D, PRECISION)

"""The forward pass, portable: the softmax with a running maximum."""

import triton
import triton.language as tl
from torch import Tensor

from trinorm.blocks.triton.softmax import add_keys, new_softmax, to_logits
from trinorm.ops.attention.problem import Key, Problem
from trinorm.ops.attention.triton.mean import has_none, mean_value
from trinorm.ops.attention.triton.tiles import (
    SIZES,
    Config,
    at_least_one,
    channels_of,
    common_span,
    fitting,
    line_number,
    load_bias,
    load_tile,
    locate_lines,
    masked,
    most_rows,
    over_lines,
    plane_of,
    row_number,
    settings,
    span_of,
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
        deep = Config(64, 64, 4, 3)
        best = square if most_rows(key) > 1 else deep if key.is_narrow else long
        configs = list(dict.fromkeys([best, long, Config(64, 32, 2, 2), deep, Config(128, 64, 8, 2), small]))
    return fitting(configs, key, facts, query_tiles=0, key_tiles=2, rows=most_rows(key))


TUNABLE = Tunable("attention.forward", Key, candidates)


def forward(plan: Plan, problem: Problem, out: Tensor, statistics: Tensor | None) -> None:
    config = configure(plan, TUNABLE, problem.key)
    grid, grouping = over_lines(plan, problem, config, ceil_div(out.shape[3], config.queries))
    plan.launch(
        attention_kernel,
        grid,
        *(problem.q, problem.k, problem.v, problem.bias, problem.keys.bias, problem.keys.spans, out, statistics),
        **settings(plan, problem, config, out=out),
        **grouping,
    )


@triton.jit(do_not_specialize=SIZES)
def attention_kernel(
    Q, K, V, Bias, KeyBias, Spans, Out, Statistics, rows, heads, queries, keys, padded_keys, scale,
    q_strides, k_strides, v_strides, out_strides, bias_strides, bias_width,
    D: tl.constexpr, PADDED_D: tl.constexpr, ALIGNMENT: tl.constexpr, PRECISION: tl.constexpr, ROWS: tl.constexpr,
    BIAS_ALIGNMENT: tl.constexpr, BLOCK_QUERIES: tl.constexpr, BLOCK_KEYS: tl.constexpr,
):  # fmt: skip
    tiles = tl.cdiv(queries, BLOCK_QUERIES)
    lines, first = locate_lines(tl.program_id(0) // tiles, rows, heads, ROWS), tl.program_id(0) % tiles * BLOCK_QUERIES
    plain, end = common_span(Spans, lines, rows)
    bias_plane = plane_of(Bias, bias_strides, lines[0], queries, bias_width, BIAS_ALIGNMENT)
    held, swept, softmaxes = (), (), ()
    for row in tl.static_range(ROWS):
        q = load_tile(channels_of(Q, q_strides, lines[row], BLOCK_QUERIES, PADDED_D, ALIGNMENT), first, queries, D)
        Keys = channels_of(K, k_strides, lines[row], BLOCK_KEYS, PADDED_D, ALIGNMENT)
        Values = channels_of(V, v_strides, lines[row], BLOCK_KEYS, PADDED_D, ALIGNMENT)
        swept = swept + ((Keys, Values, KeyBias + row_number(lines[row], rows) * padded_keys),)
        held, softmaxes = held + (q,), softmaxes + (new_softmax(q),)

    for start in range(0, at_least_one(end), BLOCK_KEYS):
        bias, added = load_bias(bias_plane, first, start, BLOCK_QUERIES, BLOCK_KEYS), ()
        for row in tl.static_range(ROWS):
            key_tiles, value_tiles, RowBias = swept[row]
            products = tl.dot(held[row], load_tile(key_tiles, start, keys, D).T, input_precision=PRECISION)
            logits = masked(to_logits(products, bias, scale), RowBias, start, plain)
            added = added + (add_keys(softmaxes[row], logits, load_tile(value_tiles, start, keys, D), PRECISION),)
        softmaxes = added

    for row in tl.static_range(ROWS):
        out, total, top = softmaxes[row]
        out *= (1 / tl.where(total == 0, 1.0, total))[:, None]
        if has_none(total):
            mean = mean_value(swept[row][1], swept[row][2], span_of(Spans, lines[row], rows)[3], keys, D)
            out = tl.where((total == 0)[:, None], mean, out)
        out_tiles = channels_of(Out, out_strides, lines[row], BLOCK_QUERIES, PADDED_D, ALIGNMENT)
        store_tile(out_tiles, first, queries, out, D)
        if Statistics is not None:
            query = first + tl.arange(0, BLOCK_QUERIES)
            Tops = Statistics + line_number(lines[row], rows, heads) * 2 * queries + query
            tl.store(Tops, top, query < queries)
            tl.store(Tops + queries, total, query < queries)

"""The forward pass, portable: the softmax with a running maximum."""

import triton
import triton.language as tl
from torch import Tensor

from trinorm.blocks.triton.overlap import follow, overlapping
from trinorm.blocks.triton.softmax import add_keys, new_softmax, to_logits
from trinorm.ops.attention.problem import Key, Problem
from trinorm.ops.attention.triton.mean import averaged
from trinorm.ops.attention.triton.tiles import (
    SIZES,
    Config,
    at_least_one,
    channels_of,
    common_span,
    filling,
    fitting,
    gated,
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
        if _suits_two_programs(key, facts):
            configs.insert(0, Config(128, 64, 8, 3))
    else:
        deep = Config(64, 64, 4, 3)
        best = square if most_rows(key) > 1 else deep if key.is_narrow else long
        configs = list(dict.fromkeys([best, long, Config(64, 32, 2, 2), deep, Config(128, 64, 8, 2), small]))
    return fitting(configs, key, facts, query_tiles=0, key_tiles=2, rows=most_rows(key))


def _suits_two_programs(key: Key, facts: DeviceFacts) -> bool:
    """Whether a multiprocessor holds two of eight warps each, if the assembler is kept to 128 registers."""
    is_16_bit = key.arithmetic in ("bfloat16", "float16") and not key.wide_bias
    return is_16_bit and key.head_size == 64 and facts.capability == 90


TUNABLE = Tunable("attention.forward", Key, candidates)


def forward(plan: Plan, problem: Problem, out: Tensor, statistics: Tensor | None, gate: Tensor | None = None) -> None:
    """The result is multiplied by the sigmoid of a `gate`, which has q's strides."""
    config = filling(plan, problem, configure(plan, TUNABLE, problem.key))
    grid, grouping = over_lines(plan, problem, config, ceil_div(out.shape[3], config.queries))
    if _suits_two_programs(problem.key, plan.facts) and config.warps == 8:
        grouping["maxnreg"] = 128
    plan.launch(
        attention_kernel,
        grid,
        *(problem.q, problem.k, problem.v, problem.bias, problem.keys.bias, problem.keys.spans, out, statistics),
        gate,
        **settings(plan, problem, config, out=out),
        **grouping,
        **({"OVERLAPS": False} if gate is None else overlapping(plan.facts)),
    )


@triton.jit(do_not_specialize=SIZES)
def attention_kernel(
    Q, K, V, Bias, KeyBias, Spans, Out, Statistics, Gate, rows, heads, queries, keys, padded_keys, scale,
    q_strides, k_strides, v_strides, out_strides, bias_strides, bias_width,
    D: tl.constexpr, PADDED_D: tl.constexpr, ALIGNMENT: tl.constexpr, PRECISION: tl.constexpr, ROWS: tl.constexpr,
    BIAS_ALIGNMENT: tl.constexpr, BLOCK_QUERIES: tl.constexpr, BLOCK_KEYS: tl.constexpr, OVERLAPS: tl.constexpr,
):  # fmt: skip
    follow(OVERLAPS)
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
        out = averaged(out, total, swept[row][1], swept[row][2], Spans, lines[row], rows, keys, D)
        out = gated(out, Gate, q_strides, lines[row], first, queries, D, ALIGNMENT)
        out_tiles = channels_of(Out, out_strides, lines[row], BLOCK_QUERIES, PADDED_D, ALIGNMENT)
        store_tile(out_tiles, first, queries, out, D)
        if Statistics is not None:
            query = first + tl.arange(0, BLOCK_QUERIES)
            Tops = Statistics + line_number(lines[row], rows, heads) * 2 * queries + query
            tl.store(Tops, top, query < queries)
            tl.store(Tops + queries, total, query < queries)

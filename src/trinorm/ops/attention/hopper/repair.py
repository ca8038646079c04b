"""Hopper's forward kernel gives a total of zero to the queries that it cannot serve. This one serves them.

Either their logits are all -inf, or their values are so huge that the sums overflowed.
"""

import triton
import triton.language as tl
from torch import Tensor

from trinorm.blocks.triton.overlap import follow
from trinorm.blocks.triton.softmax import add_keys, new_softmax, to_logits
from trinorm.ops.attention.problem import Problem
from trinorm.ops.attention.triton.mean import has_none, mean_value
from trinorm.ops.attention.triton.tiles import (
    SIZES,
    Config,
    channels_of,
    is_inside,
    line_number,
    load_bias,
    load_tile,
    locate_line,
    masked,
    plane_of,
    row_number,
    settings,
    span_of,
)
from trinorm.runtime.plan.record import Plan
from trinorm.runtime.sizes import ceil_div

# A program looks at this many lines at once. They lie far apart, since rows of padding come in runs.
LINES = tl.constexpr(4)


def repair(plan: Plan, problem: Problem, out: Tensor, statistics: Tensor) -> None:
    lines = out.shape[:3].numel()
    plan.launch(
        repair_kernel,
        (ceil_div(lines, LINES.value),),
        *(problem.q, problem.k, problem.v, problem.bias, problem.keys.bias, problem.keys.spans, out, statistics),
        lines=lines,
        launch_pdl=True,
        **settings(plan, problem, Config(64, 64, 4, 1), out=out),
    )


@triton.jit
def unserved_lines(Statistics, lines, queries):
    """A bit for each of this program's lines."""
    index = tl.program_id(0) + tl.arange(0, LINES) * tl.num_programs(0)
    Totals = Statistics + (index.to(tl.int64) * 2 + 1) * queries
    least = tl.full([LINES, 1024], 1.0, tl.float32)
    for first in range(0, queries, 1024):
        query = first + tl.arange(0, 1024)[None, :]
        least = tl.minimum(least, tl.load(Totals[:, None] + query, (index < lines)[:, None] & (query < queries), 1.0))
    return tl.sum((tl.min(least, 1) == 0).to(tl.int32) << tl.arange(0, LINES))


@triton.jit(do_not_specialize=[*SIZES, "lines"])
def repair_kernel(
    Q, K, V, Bias, KeyBias, Spans, Out, Statistics, lines, rows, heads, queries, keys, padded_keys, scale,
    q_strides, k_strides, v_strides, out_strides, bias_strides, bias_width,
    D: tl.constexpr, PADDED_D: tl.constexpr, ALIGNMENT: tl.constexpr, PRECISION: tl.constexpr,
    BIAS_ALIGNMENT: tl.constexpr, BLOCK_QUERIES: tl.constexpr, BLOCK_KEYS: tl.constexpr,
):  # fmt: skip
    follow(True)
    unserved = unserved_lines(Statistics, lines, queries)
    for bit in range(LINES):
        if unserved >> bit & 1:
            # Heads come first here, as in the statistics.
            batch, head, row = locate_line(tl.program_id(0) + bit * tl.num_programs(0), heads, rows)
            line = (batch, row, head)
            begin, stop, end, kept = span_of(Spans, line, rows)
            RowBias = KeyBias + row_number(line, rows) * padded_keys
            mean = mean_value(channels_of(V, v_strides, line, 128, PADDED_D, ALIGNMENT), RowBias, kept, keys, D)
            Tops = Statistics + line_number(line, rows, heads) * 2 * queries
            bias_plane = plane_of(Bias, bias_strides, line, queries, bias_width, BIAS_ALIGNMENT)
            query_tiles = channels_of(Q, q_strides, line, BLOCK_QUERIES, PADDED_D, ALIGNMENT)
            key_tiles = channels_of(K, k_strides, line, BLOCK_KEYS, PADDED_D, ALIGNMENT)
            value_tiles = channels_of(V, v_strides, line, BLOCK_KEYS, PADDED_D, ALIGNMENT)
            tiles, step = channels_of(Out, out_strides, line, BLOCK_QUERIES, PADDED_D, ALIGNMENT)
            for first in range(0, queries, BLOCK_QUERIES):
                query = first + tl.arange(0, BLOCK_QUERIES)
                if kept == 0:
                    tl.store(tiles + first * step, mean, is_inside(tiles, first, queries, D))
                elif has_none(tl.load(Tops + queries + query, query < queries, 1.0)):
                    q = load_tile(query_tiles, first, queries, D)
                    softmax = new_softmax(q)
                    for start in range(0, end, BLOCK_KEYS):
                        products = tl.dot(q, load_tile(key_tiles, start, keys, D).T)
                        bias = load_bias(bias_plane, first, start, BLOCK_QUERIES, BLOCK_KEYS)
                        logits = masked(to_logits(products, bias, scale), RowBias, start, (begin, stop))
                        softmax = add_keys(softmax, logits, load_tile(value_tiles, start, keys, D), PRECISION)
                    out, total, top = softmax
                    out = tl.where(total[:, None] == 0, mean, out / total[:, None])
                    tl.store(tiles + first * step, out, is_inside(tiles, first, queries, D))
                    tl.store(Tops + query, top, query < queries)
                    tl.store(Tops + queries + query, total, query < queries)

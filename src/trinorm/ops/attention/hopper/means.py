"""Hopper's forward kernel leaves the queries whose logits are all -inf. This one, in plain Triton, fills them in."""

import triton
import triton.language as tl
from torch import Tensor

from trinorm.ops.attention.problem import Problem
from trinorm.ops.attention.triton.mean import has_none, mean_value
from trinorm.ops.attention.triton.tiles import (
    SIZES,
    channels_of,
    is_inside,
    layout_settings,
    line_number,
    locate_line,
    row_number,
    span_of,
)
from trinorm.runtime.plan.record import Plan


def fill_in_means(plan: Plan, problem: Problem, out: Tensor, statistics: Tensor) -> None:
    batch, rows, heads, queries, head_size = out.shape
    plan.launch(
        means_kernel,
        (batch * rows * heads,),
        *(problem.v, problem.keys.bias, problem.keys.spans, statistics, out),
        rows=rows,
        heads=heads,
        queries=queries,
        keys=problem.k.shape[3],
        padded_keys=problem.keys.bias.shape[2],
        **layout_settings(v=problem.v, out=out),
        D=head_size,
        PADDED_D=problem.padded_head_size,
    )


@triton.jit
def load_totals(Totals, first, queries, BLOCK: tl.constexpr):
    query = first + tl.arange(0, BLOCK)
    return tl.load(Totals + query, query < queries, 1.0)


@triton.jit(do_not_specialize=SIZES)
def means_kernel(
    V, KeyBias, Spans, Statistics, Out, rows, heads, queries, keys, padded_keys, v_strides, out_strides,
    D: tl.constexpr, PADDED_D: tl.constexpr, ALIGNMENT: tl.constexpr,
):  # fmt: skip
    BLOCK: tl.constexpr = 128
    line = locate_line(tl.program_id(0), rows, heads)
    row, Totals = row_number(line, rows), Statistics + (line_number(line, rows, heads) * 2 + 1) * queries
    is_needed = False
    for first in range(0, queries, 1024):
        is_needed |= has_none(load_totals(Totals, first, queries, 1024))
    if is_needed:
        value_tiles = channels_of(V, v_strides, line, BLOCK, PADDED_D, ALIGNMENT)
        mean = mean_value(value_tiles, KeyBias + row * padded_keys, span_of(Spans, line, rows)[3], keys, D)
        tiles, step = channels_of(Out, out_strides, line, BLOCK, PADDED_D, ALIGNMENT)
        for first in range(0, queries, BLOCK):
            is_empty = (load_totals(Totals, first, queries, BLOCK) == 0)[:, None]
            tl.store(tiles + first * step, mean, is_empty & is_inside(tiles, first, queries, D))

"""The first step of the backward pass: all that the other steps need to know of each query."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from trinorm.blocks.triton.linear import dot_precision, to_operand
from trinorm.blocks.triton.softmax import exponential
from trinorm.ops.attention.problem import PADDING, Problem, Upstream
from trinorm.ops.attention.triton.mean import keys_in_mean
from trinorm.ops.attention.triton.tiles import (
    SIZES,
    channels_of,
    layout_settings,
    line_number,
    load_tile,
    locate_line,
    span_of,
    store_tile,
)
from trinorm.runtime.plan.record import Plan
from trinorm.runtime.sizes import round_up


def read_upstream(
    plan: Plan, problem: Problem, out: Tensor, statistics: Tensor, gradient: Tensor, operand: Tensor
) -> Upstream:
    """The output's `gradient` is written to `operand`, which may be the same tensor."""
    batch, rows, heads, queries, head_size = out.shape
    vectors = plan.new((batch, rows, heads, 2, round_up(queries, PADDING)), torch.float32)
    spread = plan.new((batch, rows, heads, problem.padded_head_size), torch.float32)
    plan.launch(
        upstream_kernel,
        (batch * rows * heads,),
        *(out, statistics, problem.keys.spans, gradient, operand, vectors, spread),
        rows=rows,
        heads=heads,
        queries=queries,
        keys=problem.k.shape[3],
        **layout_settings(out=out, gradient=gradient, operand=operand),
        padded_queries=vectors.shape[4],
        IN_PLACE=operand is gradient,
        D=head_size,
        PADDED_D=problem.padded_head_size,
        PRECISION=dot_precision(problem.arithmetic, plan.facts),
        BLOCK=min(PADDING, 4096 // problem.padded_head_size),
    )
    return Upstream(operand, vectors, spread)


@triton.jit(do_not_specialize=SIZES)
def upstream_kernel(
    Out, Statistics, Spans, Gradient, Operand, Vectors, Spread, rows, heads, queries, keys, padded_queries,
    out_strides, gradient_strides, operand_strides,
    D: tl.constexpr, PADDED_D: tl.constexpr, ALIGNMENT: tl.constexpr, PRECISION: tl.constexpr, BLOCK: tl.constexpr,
    IN_PLACE: tl.constexpr,
):  # fmt: skip
    # Heads come first here, since they often share lines of memory.
    batch, head, row = locate_line(tl.program_id(0), heads, rows)
    line = (batch, row, head)
    number = line_number(line, rows, heads)
    out_tiles = channels_of(Out, out_strides, line, BLOCK, PADDED_D, ALIGNMENT)
    gradient_tiles = channels_of(Gradient, gradient_strides, line, BLOCK, PADDED_D, ALIGNMENT)
    operand_tiles = channels_of(Operand, operand_strides, line, BLOCK, PADDED_D, ALIGNMENT)
    spread = tl.zeros([BLOCK, PADDED_D], tl.float32)
    for first in range(0, padded_queries, BLOCK):
        query = first + tl.arange(0, BLOCK)
        top = tl.load(Statistics + number * 2 * queries + query, query < queries, 0.0)
        total = tl.load(Statistics + (number * 2 + 1) * queries + query, query < queries, 0.0)
        out = load_tile(out_tiles, first, queries, D).to(tl.float32)
        gradient = load_tile(gradient_tiles, first, queries, D).to(tl.float32)
        has_no_key = total == 0
        spread += tl.where(has_no_key[:, None], gradient, 0.0)
        total = tl.where(has_no_key, 1.0, total)
        logarithm = top + tl.log(total)
        # Beside a huge maximum the sum's logarithm is rounded away, and the gradient makes up for that.
        correction = tl.where(has_no_key, 0.0, exponential(logarithm - top) / total)
        operand = to_operand(gradient * correction[:, None], Operand.dtype.element_ty, PRECISION)
        if not IN_PLACE or tl.max((operand.to(tl.float32) != gradient).to(tl.int32)) > 0:
            store_tile(operand_tiles, first, queries, operand, D)
        Vector = Vectors + number * 2 * padded_queries + query
        tl.store(Vector, tl.where(has_no_key, float("inf"), logarithm))
        tl.store(Vector + padded_queries, tl.sum(operand.to(tl.float32) * out, 1))
    share = tl.sum(spread, 0) / keys_in_mean(span_of(Spans, line, rows)[3], keys)
    tl.store(Spread + number * PADDED_D + tl.arange(0, PADDED_D), share)

"""The forward pass on Hopper, with no running maximum. The portable kernel then repairs the queries that needed one.

The exponentials set the pace, so a logit takes little else: one FMA, and half a conversion. The tensor cores add up
the weights, as they were rounded, in a product with columns of ones.
"""

from dataclasses import dataclass

from torch import Tensor

from trinorm.blocks.hopper.layouts import indices
from trinorm.blocks.hopper.linear import new_sum
from trinorm.blocks.hopper.staging import publish
from trinorm.ops.attention.hopper.sweep import (
    Config,
    count_steps,
    drop_held,
    finished,
    fitting,
    launch_sweep,
    left_of,
    line_number,
    locate,
    read_bias,
    row_bias,
    run,
    start_products,
    store_block,
    store_strides,
    sweep,
    swept_block,
    take_held,
    to_logits,
    zeros,
)
from trinorm.ops.attention.problem import Key, Problem
from trinorm.runtime.device import DeviceFacts
from trinorm.runtime.gluon import Blocks, gl, gluon, warpgroup_mma, warpgroup_mma_wait
from trinorm.runtime.plan.record import Plan
from trinorm.runtime.sizes import round_up
from trinorm.tuning.store import configure
from trinorm.tuning.tunable import Tunable


@dataclass(frozen=True)
class ForwardKey(Key):
    suits_four: bool  # whether four workers would be idle no more than three


def candidates(key: ForwardKey, facts: DeviceFacts) -> list[Config]:
    three, four = Config(3, 2, 64, True), Config(4, 2, 32, True)
    narrow = [four, three] if key.suits_four else [three, four]
    return fitting(narrow if key.head_size <= 32 else [Config(2, 2, 64, True)], key, facts, held=1)


TUNABLE = Tunable("attention.hopper_forward", ForwardKey, candidates)


def forward(plan: Plan, problem: Problem, out: Tensor, statistics: Tensor) -> None:
    suits_four = round_up(out.shape[3], 4 * 64) <= round_up(out.shape[3], 3 * 64)
    config = configure(plan, TUNABLE, ForwardKey(**vars(problem.key), suits_four=suits_four))
    key_bias = Blocks(problem.keys.bias, (1, 4, config.step))
    tensors = ([problem.q], [problem.k, problem.v], key_bias, out, statistics)
    launch_sweep(plan, attention_hopper_kernel, problem, config, *tensors, out_strides=store_strides(out))


@gluon.jit
def add_values(weights, values, out, totals, ones):
    out = warpgroup_mma(left_of(values, weights), values, out, is_async=True)
    return out, warpgroup_mma(left_of(ones, weights), ones, totals, is_async=True)


@gluon.jit
def add_keys(given, sums, ring, MASKED: gl.constexpr, WORKER: gl.constexpr, S: gl.constexpr):
    """`sums` has each row's weighted values, and last the sums of all their weights.

    While one row takes its exponentials, the tensor cores have the next row's logits and the last one's values.
    """
    q, swept, biases, vectors, ones, scale = given
    products = start_products(q[0], swept_block(swept, ring, 0, 0, S))
    bias = read_bias(biases, ring, WORKER, S)
    outs, totals, weights = (), sums[S.rows], bias
    for row in gl.static_range(S.rows + 1):
        if row < S.rows:
            addend = row_bias(bias, vectors, ring, row, MASKED, S)
            logits = to_logits(warpgroup_mma_wait(0, deps=[products]), addend, scale)
        if row + 1 < S.rows:
            products = start_products(q[row + 1], swept_block(swept, ring, row + 1, 0, S))
        if row > 0:
            values = swept_block(swept, ring, row - 1, 1, S)
            out, totals = add_values(weights, values, sums[row - 1], totals, ones.index(row - 1).permute((1, 0)))
            outs += (out,)
        if row < S.rows:
            weights = gl.exp2(logits).to(swept.dtype)
    return finished(outs + (totals,), ())


@gluon.jit
def forward_worker(tensors, memory, tiles, more, WORKER: gl.constexpr, S: gl.constexpr):
    Q = tensors[0][0]
    Out, Statistics, out_strides, scale, ones = more
    held, swept, biases, vectors, held_ring, ring = memory
    held_ring, ring = held_ring.for_consumer(), ring.for_consumer()
    for tile in range(gl.program_id(0), tiles, gl.num_programs(0)):
        place = locate(tile, Q, S)
        steps = count_steps(tensors, place, S, WORKER)
        given = (take_held(held, held_ring, 1, WORKER, S), swept, biases, vectors, ones, scale)
        sums, ring = sweep(add_keys, given, zeros(S.rows, Q) + (new_sum(64, 8),), ring, steps, WORKER, S)
        held_ring = drop_held(held_ring, S)

        totals, queries = sums[S.rows], Q.shape[3]
        query = place[3] + WORKER * 64 + indices(totals, 0)
        column = indices(totals, 1)[None, :]
        for row in gl.static_range(S.rows):
            total = gl.sum(gl.where(column == 2 * row, totals, 0.0), 1)
            share = gl.convert_layout(1 / total, gl.SliceLayout(1, sums[0].type.layout), assert_trivial=True)
            store_block(Out, out_strides, place, row, query, sums[row] * share[:, None], Q, S)
        # Each row's sum is in two columns. The first of them stands for the maximum, which is zero.
        row = column // 2
        inside = (query < queries)[:, None] & (row < S.rows) & (place[1] + row < Q.shape[1])
        offsets = (line_number(place, row, Q) * 2 + column % 2) * queries + query[:, None]
        gl.store(Statistics + offsets, gl.where(column % 2 == 1, totals, 0.0), inside)


@gluon.jit(do_not_specialize=["tiles"])
def attention_hopper_kernel(Q, K, V, Bias, KeyBias, Spans, Out, Statistics, tiles, scale, out_strides, S: gl.constexpr):
    ones = gl.allocate_shared_memory(Q.dtype, [S.rows, 8, S.step], gl.NVMMASharedLayout(2 * S.step, 16, rank=2))
    LAYOUT: gl.constexpr = gl.BlockedLayout([1, 2], [2, 16], [4, 1], [1, 0])
    column = gl.arange(0, 8, layout=gl.SliceLayout(1, LAYOUT))[:, None] + gl.zeros([8, S.step], gl.int32, LAYOUT)
    for row in gl.static_range(S.rows):
        ones.index(row).store(gl.where(column // 2 == row, 1.0, 0.0).to(Q.dtype))
    publish()
    run(forward_worker, ((Q,), (K, V), Bias, KeyBias, Spans), tiles, (Out, Statistics, out_strides, scale, ones), S)

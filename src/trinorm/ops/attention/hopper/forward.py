"""The forward pass on Hopper: the softmax with a running maximum.

A worker waits for its products and for its queries' maxima, so it takes several to keep the exponentials going. Each
has one row, or four would not have the registers. The tensor cores add up the weights, in a product with ones.
"""

import torch
from torch import Tensor

from trinorm.blocks.hopper.layouts import product_layout
from trinorm.blocks.hopper.linear import new_sum
from trinorm.blocks.hopper.staging import publish
from trinorm.blocks.triton.softmax import COARSE, LOG2E, LOWEST
from trinorm.ops.attention.hopper.means import fill_in_means
from trinorm.ops.attention.hopper.sweep import (
    Config,
    RowConfig,
    count_steps,
    drop_held,
    exponential,
    finished,
    fitting,
    launch_sweep,
    left_of,
    line_number,
    locate,
    masked,
    read_bias,
    run,
    start_products,
    store_block,
    store_strides,
    sweep,
    swept_block,
    take_held,
    to_logits,
)
from trinorm.ops.attention.problem import Key, Problem
from trinorm.runtime.device import DeviceFacts
from trinorm.runtime.gluon import Blocks, gl, gluon, warpgroup_mma, warpgroup_mma_wait
from trinorm.runtime.plan.record import Plan
from trinorm.tuning.store import configure
from trinorm.tuning.tunable import Tunable


def candidates(key: Key, facts: DeviceFacts) -> list[Config]:
    configs = [RowConfig(4, 2, 64, True)]
    return fitting(configs if key.head_size <= 32 else [RowConfig(3, 1, 64, True), *configs], key, facts, held=1)


TUNABLE = Tunable("attention.hopper_forward", Key, candidates)


def forward(plan: Plan, problem: Problem, out: Tensor, statistics: Tensor | None) -> None:
    statistics = plan.new(problem.statistics_shape, torch.float32) if statistics is None else statistics
    config = configure(plan, TUNABLE, problem.key)
    key_bias = Blocks(problem.keys.bias, (1, 4, config.step))
    tensors = ([problem.q], [problem.k, problem.v], key_bias, out, statistics)
    launch_sweep(plan, attention_hopper_kernel, problem, config, *tensors, out_strides=store_strides(out))
    fill_in_means(plan, problem, out, statistics)


@gluon.jit
def along(vector, block):
    """A value for each query, in the layout of this block's rows."""
    return gl.convert_layout(vector, gl.SliceLayout(1, block.type.layout), assert_trivial=True)


@gluon.jit
def weights_of(logits, top):
    """As the portable one."""
    factor = gl.where(gl.abs(top) < COARSE, LOG2E, 1.0)[:, None]
    offset = gl.broadcast(top[:, None] * factor * -1.0, logits)[0]
    return gl.exp2(gl.fma(logits, gl.broadcast(factor, logits)[0], offset))


@gluon.jit
def add_keys(given, softmax, ring, MASKED: gl.constexpr, WORKER: gl.constexpr, S: gl.constexpr):
    q, swept, biases, vectors, ones, scale = given
    out, totals, top = softmax
    ROW: gl.constexpr = WORKER // S.blocks
    products = start_products(q, swept_block(swept, ring, ROW, 0, S))
    bias = read_bias(biases, ring, WORKER, S)
    products = warpgroup_mma_wait(0, deps=[products])
    logits = masked(to_logits(products, bias, scale), vectors, ring, ROW, MASKED, S)
    # In two stages, which gives each thread four short chains of comparisons.
    peaks = gl.max(logits.reshape([64, S.step // 8, 8]), 1)
    higher = gl.maximum(top, along(gl.max(peaks, 1), logits))
    shrink, weights = exponential(top - higher), weights_of(logits, higher)
    out, totals = out * along(shrink, out)[:, None], totals * along(shrink, totals)[:, None]
    values = swept_block(swept, ring, ROW, 1, S)
    out = warpgroup_mma(left_of(values, weights), values, out, is_async=True)
    totals = warpgroup_mma(left_of(ones, weights), ones, totals, is_async=True)
    return finished((out, totals), ()) + (higher,)


@gluon.jit
def forward_worker(tensors, memory, tiles, more, WORKER: gl.constexpr, S: gl.constexpr):
    Q = tensors[0][0]
    Out, Statistics, out_strides, scale, ones = more
    held, swept, biases, vectors, held_ring, ring = memory
    held_ring, ring = held_ring.for_consumer(), ring.for_consumer()
    ROW: gl.constexpr = WORKER // S.blocks
    QUERIES: gl.constexpr = gl.SliceLayout(1, product_layout(64, S.step))
    for tile in range(gl.program_id(0), tiles, gl.num_programs(0)):
        place = locate(tile, Q, S)
        steps = count_steps(tensors, place, S, WORKER)
        given = (take_held(held, held_ring, 1, WORKER, S)[0], swept, biases, vectors, ones.permute((1, 0)), scale)
        softmax = (new_sum(64, Q.block_type.shape[4]), new_sum(64, 8), gl.full([64], LOWEST, gl.float32, QUERIES))
        softmax, ring = sweep(add_keys, given, softmax, ring, steps, WORKER, S)
        held_ring = drop_held(held_ring, S)

        out, totals, top = softmax
        query = place[3] + WORKER % S.blocks * 64 + gl.arange(0, 64, layout=QUERIES)
        total = gl.convert_layout(gl.max(totals, 1), QUERIES, assert_trivial=True)
        store_block(Out, out_strides, place, ROW, query, out * along(1 / total, out)[:, None], Q, S)
        Tops = Statistics + line_number(place, ROW, Q) * 2 * Q.shape[3] + query
        inside = (query < Q.shape[3]) & (place[1] + ROW < Q.shape[1])
        gl.store(Tops, top, inside)
        gl.store(Tops + Q.shape[3], total, inside)


@gluon.jit(do_not_specialize=["tiles"])
def attention_hopper_kernel(Q, K, V, Bias, KeyBias, Spans, Out, Statistics, tiles, scale, out_strides, S: gl.constexpr):
    ones = gl.full([8, S.step], 1.0, Q.dtype, gl.BlockedLayout([1, 2], [2, 16], [4, 1], [1, 0]))
    ones = gl.allocate_shared_memory(Q.dtype, [8, S.step], gl.NVMMASharedLayout(2 * S.step, 16, rank=2), ones)
    publish()
    run(forward_worker, ((Q,), (K, V), Bias, KeyBias, Spans), tiles, (Out, Statistics, out_strides, scale, ones), S)

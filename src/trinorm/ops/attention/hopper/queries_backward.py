"""The gradient of q on Hopper."""

from typing import Any

from torch import Tensor

from trinorm.blocks.hopper.layouts import product_layout
from trinorm.ops.attention.hopper.sweep import (
    Config,
    drop_tile,
    exponential,
    finished,
    fitting,
    launch_sweep,
    left_of,
    line_number,
    masked,
    read_bias,
    run,
    start_products,
    store_block,
    store_strides,
    sweep,
    swept_block,
    take_tile,
    to_logits,
    zeros,
)
from trinorm.ops.attention.problem import Key, Problem, Upstream
from trinorm.runtime.device import DeviceFacts
from trinorm.runtime.gluon import Blocks, gl, gluon, warpgroup_mma, warpgroup_mma_wait
from trinorm.runtime.plan.record import Plan
from trinorm.tuning.store import configure
from trinorm.tuning.tunable import Tunable


def candidates(key: Key, facts: DeviceFacts) -> list[Config]:
    narrow = [Config(2, 2, 64, True), Config(3, 1, 64, True)]
    return fitting(narrow if key.head_size <= 32 else [Config(2, 1, 64, False)], key, facts, held=2)


TUNABLE = Tunable("attention.hopper_queries_backward", Key, candidates)


def queries_backward(plan: Plan, problem: Problem, upstream: Upstream, dq: Tensor) -> None:
    config = configure(plan, TUNABLE, problem.key)
    key_bias = Blocks(problem.keys.bias, (1, 4, config.step))
    tensors = ([problem.q, upstream.gradient], [problem.k, problem.v], key_bias, upstream.vectors, dq)
    sizes: dict[str, Any] = {"padded_queries": upstream.vectors.shape[4], "dq_strides": store_strides(dq)}
    launch_sweep(plan, queries_backward_hopper_kernel, problem, config, *tensors, **sizes)


@gluon.jit
def add_keys(given, dq, ring, MASKED: gl.constexpr, WORKER: gl.constexpr, S: gl.constexpr):
    held, columns, swept, biases, vectors, scale = given
    products = start_products(held[0], swept_block(swept, ring.slot, 0, 0, S))
    d_weights = start_products(held[1], swept_block(swept, ring.slot, 0, 1, S))
    bias, started = read_bias(biases, ring, WORKER, S), ()
    for row in gl.static_range(S.rows):
        logarithm, expected = columns[row]
        logits = to_logits(warpgroup_mma_wait(2 if row > 0 else 1, deps=[products]), bias, scale)
        weights = exponential(masked(logits, vectors, ring, row, MASKED, S) - logarithm)
        excess = warpgroup_mma_wait(1 if row > 0 else 0, deps=[d_weights]) - expected
        k = swept_block(swept, ring.slot, row, 0, S)
        d_logits = left_of(k, weights * excess)
        if row + 1 < S.rows:
            products = start_products(held[2 * row + 2], swept_block(swept, ring.slot, row + 1, 0, S))
            d_weights = start_products(held[2 * row + 3], swept_block(swept, ring.slot, row + 1, 1, S))
        started += (warpgroup_mma(d_logits, k, dq[row], is_async=True),)
    return finished(started, (d_logits,))


@gluon.jit
def queries_worker(tensors, memory, tiles, more, WORKER: gl.constexpr, S: gl.constexpr):
    Q = tensors[0][0]
    Vectors, DQ, padded_queries, dq_strides, scale = more
    held, swept, biases, vectors, held_ring, ring = memory
    held_ring, ring = held_ring.for_consumer(), ring.for_consumer()
    for _ in range(gl.program_id(0), tiles, gl.num_programs(0)):
        place, steps, blocks = take_tile(tensors[0], held, held_ring, WORKER, S)
        columns = ()
        query = place[3] + WORKER * 64 + gl.arange(0, 64, layout=gl.SliceLayout(1, product_layout(64, S.step)))
        for row in gl.static_range(S.rows):
            Vector = Vectors + line_number(place, row, Q) * 2 * padded_queries + query
            inside = (query < padded_queries) & (place[1] + row < Q.shape[1])
            columns += ((gl.load(Vector, inside)[:, None], gl.load(Vector + padded_queries, inside)[:, None]),)
        given = (blocks, columns, swept, biases, vectors, scale)
        dq, ring = sweep(add_keys, given, zeros(S.rows, Q), ring, steps, WORKER, S)
        held_ring = drop_tile(held_ring)
        for row in gl.static_range(S.rows):
            store_block(DQ, dq_strides, place, row, query, dq[row] * scale, Q, S)


@gluon.jit(do_not_specialize=["tiles"])
def queries_backward_hopper_kernel(
    Q, Gradient, K, V, Bias, KeyBias, Spans, Vectors, DQ, tiles, scale, padded_queries, dq_strides, S: gl.constexpr
):
    more = (Vectors, DQ, padded_queries, dq_strides, scale)
    run(queries_worker, ((Q, Gradient), (K, V), Bias, KeyBias, Spans), tiles, more, S)

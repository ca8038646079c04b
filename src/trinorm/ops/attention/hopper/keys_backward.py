"""The gradients of k and v on Hopper. Blocks of logits are `[key, query]`, so a mask only picks the results to keep."""

from typing import Any

from torch import Tensor

from trinorm.blocks.hopper.layouts import indices
from trinorm.ops.attention.hopper.sweep import (
    Config,
    drop_tile,
    exponential,
    finished,
    fitting,
    launch_sweep,
    left_of,
    line_number,
    read_bias,
    read_vector,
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
    narrow = [Config(3, 1, 64, True), Config(4, 1, 32, True), Config(2, 2, 64, False)]
    return fitting(narrow if key.head_size <= 32 else [Config(2, 1, 64, False)], key, facts, held=2)


TUNABLE = Tunable("attention.hopper_keys_backward", Key, candidates)


def keys_backward(plan: Plan, problem: Problem, upstream: Upstream, dk: Tensor, dv: Tensor) -> None:
    """The problem's bias is `[batch, head, key, query]` here, and its mask is binary."""
    config, key_bias = configure(plan, TUNABLE, problem.key), problem.keys.bias
    vectors = Blocks(upstream.vectors, (1, 1, 1, 2, config.step))
    tensors = ([problem.k, problem.v], [problem.q, upstream.gradient], vectors, key_bias, upstream.spread, dk, dv)
    sizes: dict[str, Any] = {
        "padded_keys": key_bias.shape[2],
        "dk_strides": store_strides(dk),
        "dv_strides": store_strides(dv),
    }
    launch_sweep(plan, keys_backward_hopper_kernel, problem, config, *tensors, holds_keys=True, **sizes)


@gluon.jit
def add_queries(given, sums, ring, MASKED: gl.constexpr, WORKER: gl.constexpr, S: gl.constexpr):
    """`sums` has the gradients of v and of k for each row."""
    held, swept, biases, vectors, scale = given
    VECTORS: gl.constexpr = S.slots * S.rows * 2
    products = start_products(held[0], swept_block(swept, ring.slot, 0, 0, S))
    d_weights = start_products(held[1], swept_block(swept, ring.slot, 0, 1, S))
    bias, started = read_bias(biases, ring, WORKER, S), ()
    for row in gl.static_range(S.rows):
        logarithm = read_vector(vectors, (ring.slot * S.rows + row) * 2, VECTORS, S.step)
        logits = to_logits(warpgroup_mma_wait(2 if row > 0 else 1, deps=[products]), bias, scale)
        weights = exponential(logits - logarithm)
        q, gradient = swept_block(swept, ring.slot, row, 0, S), swept_block(swept, ring.slot, row, 1, S)
        dv = warpgroup_mma(left_of(gradient, weights), gradient, sums[2 * row], is_async=True)
        expected = read_vector(vectors, (ring.slot * S.rows + row) * 2 + 1, VECTORS, S.step)
        excess = warpgroup_mma_wait(2 if row > 0 else 1, deps=[d_weights]) - expected
        d_logits = left_of(q, weights * excess)
        if row + 1 < S.rows:
            products = start_products(held[2 * row + 2], swept_block(swept, ring.slot, row + 1, 0, S))
            d_weights = start_products(held[2 * row + 3], swept_block(swept, ring.slot, row + 1, 1, S))
        started += (dv, warpgroup_mma(d_logits, q, sums[2 * row + 1], is_async=True))
    return finished(started, ())


@gluon.jit
def keys_worker(tensors, memory, tiles, more, WORKER: gl.constexpr, S: gl.constexpr):
    K, Spans = tensors[0][0], tensors[4]
    KeyBias, Spread, DK, DV, padded_keys, dk_strides, dv_strides, scale = more
    held, swept, biases, vectors, held_ring, ring = memory
    held_ring, ring = held_ring.for_consumer(), ring.for_consumer()
    PADDED_D: gl.constexpr = K.block_type.shape[4]
    for _ in range(gl.program_id(0), tiles, gl.num_programs(0)):
        place, steps, blocks = take_tile(tensors[0], held, held_ring, WORKER, S)
        given = (blocks, swept, biases, vectors, scale)
        sums, ring = sweep(add_queries, given, zeros(2 * S.rows, K), ring, steps, WORKER, S)
        held_ring = drop_tile(held_ring)

        key, ends = place[3] + WORKER * 64 + indices(sums[0], 0), ()
        for row in gl.static_range(S.rows):
            has_row = place[1] + row < K.shape[1]
            number = place[0].to(gl.int64) * K.shape[1] + place[1] + row
            spread = gl.load(Spread + line_number(place, row, K) * PADDED_D + indices(sums[0], 1), has_row)
            key_bias = gl.load(KeyBias + number * padded_keys + key, has_row & (key < padded_keys))
            ends += ((key_bias, spread, gl.load(Spans + 4 * number + 3, has_row)),)
        for row in gl.static_range(S.rows):
            is_kept = (ends[row][0] == 0)[:, None]
            is_in_mean = is_kept | (ends[row][2] == 0)
            dv = gl.where(is_kept, sums[2 * row], 0.0) + gl.where(is_in_mean, ends[row][1][None, :], 0.0)
            dk = gl.where(is_kept, sums[2 * row + 1] * scale, 0.0)
            store_block(DV, dv_strides, place, row, key, dv, K, S)
            store_block(DK, dk_strides, place, row, key, dk, K, S)


@gluon.jit(do_not_specialize=["tiles"])
def keys_backward_hopper_kernel(
    K, V, Q, Gradient, Bias, Vectors, Spans, KeyBias, Spread, DK, DV, tiles, scale, padded_keys, dk_strides, dv_strides,
    S: gl.constexpr,
):  # fmt: skip
    more = (KeyBias, Spread, DK, DV, padded_keys, dk_strides, dv_strides, scale)
    run(keys_worker, ((K, V), (Q, Gradient), Bias, Vectors, Spans), tiles, more, S)

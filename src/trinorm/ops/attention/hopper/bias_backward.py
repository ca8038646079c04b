"""The gradient of the bias on Hopper. Two workers keep a block of it each, and add a share of the rows in order."""

from dataclasses import dataclass

from torch import Tensor

from trinorm.blocks.hopper.layouts import CHANNELS, PLAIN, ROWS, as_matrix, new_buffers
from trinorm.blocks.hopper.linear import new_sum
from trinorm.blocks.hopper.ring import keep_barriers, new_ring
from trinorm.ops.attention.hopper.sweep import exponential, read_vector, release_after_loads, start_products, to_logits
from trinorm.ops.attention.problem import Key, Problem, Upstream
from trinorm.ops.attention.triton.bias_backward import new_shares
from trinorm.runtime.device import DeviceFacts
from trinorm.runtime.gluon import Blocks, Constants, gl, gluon, reinterpret, tma_load, warpgroup_mma_wait
from trinorm.runtime.plan.record import Plan
from trinorm.runtime.sizes import ceil_div
from trinorm.tuning.store import configure
from trinorm.tuning.tunable import Tunable


@dataclass(frozen=True)
class Config:
    rows: int  # in a slot


@dataclass(frozen=True)
class Slots(Constants):
    rows: int
    count: int


def candidates(key: Key, facts: DeviceFacts) -> list[Config]:
    return [Config(2), Config(1)] if key.head_size <= 32 else [Config(1)]


TUNABLE = Tunable("attention.hopper_bias_backward", Key, candidates)


def bias_backward(plan: Plan, problem: Problem, upstream: Upstream) -> Tensor:
    """Shares, whose sum is the gradient."""
    config, channels = configure(plan, TUNABLE, problem.key), problem.padded_head_size
    batch, _, heads, queries, _ = problem.q.shape
    tiles = batch * heads * ceil_div(queries, 128) * ceil_div(problem.k.shape[3], 64)
    shares = new_shares(plan, problem, tiles, plan.facts.sm_count)
    row_bytes = (128 + 64) * (4 * channels + 8)
    plan.launch(
        bias_backward_hopper_kernel,
        (tiles, len(shares)),
        *[Blocks(tensor, (1, 1, 1, 64, channels)) for tensor in (problem.q, upstream.gradient, problem.k, problem.v)],
        Blocks(upstream.vectors, (1, 1, 1, 2, 64)),
        Blocks(problem.keys.bias, (1, 1, 64)),
        *(problem.bias, problem.keys.spans, shares),
        bias_strides=problem.bias.stride()[:3],
        scale=problem.scale,
        S=Slots(config.rows, min(6, (plan.facts.shared_memory - 8192) // (config.rows * row_bytes))),
    )
    return shares


@gluon.jit
def locate(Q, K):
    """This program's batch, head, first query and first key."""
    strips, tiles = gl.cdiv(Q.shape[3], 128), gl.cdiv(K.shape[3], 64)
    strip = gl.program_id(0) // tiles
    plane = strip // strips
    return plane // Q.shape[2], plane % Q.shape[2], strip % strips * 128, gl.program_id(0) % tiles * 64


@gluon.jit
def load_rows(tensors, memory, place, end_row, S: gl.constexpr):
    Q, Gradient, K, V, Vectors, KeyBias = tensors
    lefts, rights, columns, key_biases, ring = memory
    batch, head, first, start = place
    ring = ring.for_producer()
    ROW_BYTES: gl.constexpr = 6 * Q.block_type.nbytes + 2 * Vectors.block_type.nbytes + KeyBias.block_type.nbytes
    for group in range(gl.program_id(1) * S.rows, end_row, S.rows * gl.num_programs(1)):
        ready = ring.claim(S.rows * ROW_BYTES)
        for offset in range(S.rows):
            row, line = group + offset, ring.slot * S.rows + offset
            for worker in gl.static_range(2):
                index, query = 2 * line + worker, first + 64 * worker
                tma_load(Q, [batch, row, head, query, 0], ready, lefts.index(2 * index))
                tma_load(Gradient, [batch, row, head, query, 0], ready, lefts.index(2 * index + 1))
                tma_load(Vectors, [batch, row, head, 0, query], ready, columns.index(index))
            tma_load(K, [batch, row, head, start, 0], ready, rights.index(2 * line))
            tma_load(V, [batch, row, head, start, 0], ready, rights.index(2 * line + 1))
            tma_load(KeyBias, [batch, row, start], ready, key_biases.index(line))
        ring = ring.next()


@gluon.jit
def start_row(lefts, rights, line, WORKER: gl.constexpr):
    """The products of q and k, and of the gradient and v."""
    left, right = 2 * (2 * line + WORKER), 2 * line
    products = start_products(as_matrix(lefts.index(left)), as_matrix(rights.index(right)))
    return products, start_products(as_matrix(lefts.index(left + 1)), as_matrix(rights.index(right + 1)))


@gluon.jit
def add_rows(bias, memory, end_row, scale, MASKED: gl.constexpr, WORKER: gl.constexpr, S: gl.constexpr):
    lefts, rights, columns, key_biases, ring = memory
    ring, total = ring.for_consumer(), new_sum(64, 64)
    columns = reinterpret(columns, gl.float32, [S.count * S.rows * 4, 64], PLAIN)
    for group in range(gl.program_id(1) * S.rows, end_row, S.rows * gl.num_programs(1)):
        ring.wait()
        products, d_weights = start_row(lefts, rights, ring.slot * S.rows, WORKER)
        for offset in gl.static_range(S.rows):
            line = ring.slot * S.rows + offset
            logarithm = columns.index(2 * (2 * line + WORKER)).load(ROWS)[:, None]
            logarithm = gl.where(group + offset < end_row, logarithm, float("inf"))
            expected = columns.index(2 * (2 * line + WORKER) + 1).load(ROWS)[:, None]
            logits = to_logits(warpgroup_mma_wait(1, deps=[products]), bias, scale)
            if MASKED:
                logits += read_vector(key_biases, line, S.count * S.rows, 64)
            weights = exponential(logits - logarithm)
            total = gl.fma(weights, warpgroup_mma_wait(0, deps=[d_weights]) - expected, total)
            if offset + 1 < S.rows:
                products, d_weights = start_row(lefts, rights, line + 1, WORKER)
        release_after_loads(ring)
        ring = ring.next()
    return total


@gluon.jit
def bias_worker(more, memory, place, end_row, WORKER: gl.constexpr, S: gl.constexpr):
    Q, K, Bias, Shares, bias_strides, scale, is_plain = more
    batch, head, first, start = place
    queries, keys = Q.shape[3], K.shape[3]
    query = (first + WORKER * 64 + gl.arange(0, 64, layout=ROWS)).to(gl.int64)[:, None]
    key = start + gl.arange(0, 64, layout=CHANNELS)[None, :]
    inside = (query < queries) & (key < keys)
    Bias += batch.to(gl.int64) * bias_strides[0] + head.to(gl.int64) * bias_strides[1] + query * bias_strides[2]
    bias = gl.load(Bias + key, inside, 0.0).to(gl.float32)
    if is_plain:
        total = add_rows(bias, memory, end_row, scale, False, WORKER, S)
    else:
        total = add_rows(bias, memory, end_row, scale, True, WORKER, S)
    Shares += (((gl.program_id(1).to(gl.int64) * Q.shape[0] + batch) * Q.shape[2] + head) * queries + query) * keys
    gl.store(Shares + key, total, inside)


@gluon.jit
def survey(Spans, rows, start, stop):
    """Whether no row masks a key from `start` to `stop`, and the end of the rows that keep one from `start` on.

    A row without keys needs no mask: the logarithms of its sums are infinite.
    """
    LAYOUT: gl.constexpr = gl.BlockedLayout([4], [32], [4], [0])
    masks, end_row = gl.zeros([512], gl.int32, LAYOUT), gl.zeros([512], gl.int32, LAYOUT)
    for first in range(0, rows, 512):
        row = first + gl.arange(0, 512, layout=LAYOUT)
        Span, inside = Spans + 4 * row, row < rows
        end = gl.load(Span + 2, inside, 0)
        is_cut = (gl.load(Span, inside, 0) > start) | (gl.load(Span + 1, inside, 0) < stop)
        masks, end_row = gl.where(is_cut & (end > 0), 1, masks), gl.where(end > start, row + 1, end_row)
    return gl.max(masks, 0) == 0, gl.max(end_row, 0)


@gluon.jit
def bias_backward_hopper_kernel(
    Q, Gradient, K, V, Vectors, KeyBias, Bias, Spans, Shares, bias_strides, scale, S: gl.constexpr
):
    LINES: gl.constexpr = S.count * S.rows
    buffers = (new_buffers(Q, 4 * LINES), new_buffers(K, 2 * LINES), new_buffers(Vectors, 2 * LINES))
    memory, place = buffers + (new_buffers(KeyBias, LINES), new_ring(S.count, 2)), locate(Q, K)
    # Columns past the last key are never stored, so they need no mask.
    stop = gl.minimum(place[3] + 64, K.shape[3])
    is_plain, end_row = survey(Spans + 4 * place[0].to(gl.int64) * Q.shape[1], Q.shape[1], place[3], stop)
    more = (Q, K, Bias, Shares, bias_strides, scale, is_plain)
    gl.warp_specialize(
        [
            (bias_worker, (more, memory, place, end_row, 0, S)),
            (bias_worker, (more, memory, place, end_row, 1, S)),
            (load_rows, ((Q, Gradient, K, V, Vectors, KeyBias), memory, place, end_row, S)),
        ],
        [4, 1],
        [232, 40],
    )
    keep_barriers(memory)

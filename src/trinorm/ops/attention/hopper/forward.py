"""The forward pass on Hopper.

Its time goes with the number of instructions, so a step takes no maximum. A query's weights are relative to its *top*,
the largest logit of its first step, and may be far above one. Only a warp that finds one too large moves its tops, and
takes that step's exponentials again. The tensor cores add up the weights, in a product with ones.
"""

import torch
from torch import Tensor

from trinorm.blocks.hopper.layouts import as_matrix, new_buffers, product_layout
from trinorm.blocks.hopper.linear import new_sum
from trinorm.blocks.hopper.scheduler import release_next_kernel
from trinorm.blocks.hopper.staging import publish, wait_for_staging
from trinorm.blocks.triton.softmax import COARSE, LOG2E, LOWEST
from trinorm.ops.attention.hopper.repair import repair
from trinorm.ops.attention.hopper.sweep import (
    TURN_BARRIERS,
    Config,
    RowConfig,
    exponential,
    finished,
    fitting,
    launch_sweep,
    left_of,
    line_number,
    masked,
    meet,
    read_bias,
    read_label,
    release,
    run,
    start_products,
    swept_block,
    take_tile,
    to_logits,
)
from trinorm.ops.attention.problem import Key, Problem
from trinorm.runtime.backend import triton_version
from trinorm.runtime.device import DeviceFacts
from trinorm.runtime.gluon import (
    Blocks,
    barrier,
    gl,
    gluon,
    tma_store,
    tma_store_wait,
    warpgroup_mma,
    warpgroup_mma_wait,
)
from trinorm.runtime.plan.record import Plan
from trinorm.tuning.store import configure
from trinorm.tuning.tunable import Tunable

# A weight may be this many powers of two above one. That leaves fp32 room for the sums of values up to 1e5 at least.
HEADROOM = 100
# After a mere copy of the weights, Triton 3.9 makes one for each product, and runs out of registers.
IS_COPY = gl.constexpr(str(triton_version()).startswith(("3.6.", "3.7.", "3.8.")))
UNPAIR = gl.constexpr("mov.b32 $0, $1;" if IS_COPY else "{ .reg .b32 z; mov.u32 z, %ctaid.y; xor.b32 $0, $1, z; }")


def candidates(key: Key, facts: DeviceFacts) -> list[Config]:
    configs = [RowConfig(4, 2, 64, True)] if key.head_size <= 32 else [RowConfig(n, 1, 64, True) for n in (3, 2)]
    return fitting(configs, key, facts, held=1)


TUNABLE = Tunable("attention.hopper_forward", Key, candidates)


def forward(plan: Plan, problem: Problem, out: Tensor, statistics: Tensor | None) -> None:
    statistics = plan.new(problem.statistics_shape, torch.float32) if statistics is None else statistics
    config = configure(plan, TUNABLE, problem.key)
    key_bias = Blocks(problem.keys.bias, (1, 4, config.step))
    results = (Blocks(out, (1, 1, 1, 64, problem.padded_head_size)), statistics)
    launch_sweep(
        plan, attention_hopper_kernel, problem, config, [problem.q], [problem.k, problem.v], key_bias, *results
    )
    repair(plan, problem, out, statistics)


@gluon.jit
def along(vector, block):
    """A value for each query, in the layout of this block's rows."""
    return gl.convert_layout(vector, gl.SliceLayout(1, block.type.layout), assert_trivial=True)


@gluon.jit
def weights_of(logits, factor, offset):
    """In pairs of bf16 values, which the compiler would take apart and put together again at each branch."""
    factor, offset = gl.broadcast(factor[:, None], logits)[0], gl.broadcast(offset[:, None], logits)[0]
    even, odd = gl.exp2(gl.fma(logits, factor, offset)).reshape([64, logits.shape[1] // 2, 2]).split()
    return gl.inline_asm_elementwise("cvt.rn.bf16x2.f32 $0, $1, $2;", "=r,r,r", [odd, even], gl.int32, True, 1)


@gluon.constexpr_function
def _vote(pairs):
    """The text and its constraints. Positive floats have the order of their bits, and NaN comes last."""
    limit = hex(((127 + HEADROOM) << 7) * 0x10001)
    maxima = " ".join([f"max.u16x2 top, top, ${pairs + index};" for index in range(pairs)])
    test = f"mov.b32 top, {limit}; {maxima} setp.ne.u32 p, top, {limit}; vote.sync.any.pred too_large, p, -1;"
    return f"{{ .reg .b32 top; .reg .pred p; {test} }}", ",".join(["=r"] * pairs + ["r"] * pairs)


@gluon.jit
def is_too_large(weights):
    """Whether any of this warp's is. Only a named register can take a scalar out of a tensor's assembly."""
    PAIRS: gl.constexpr = weights.shape[1] // 2
    gl.inline_asm_elementwise(_vote(PAIRS)[0], _vote(PAIRS)[1], [weights], gl.int32, False, PAIRS)
    return gl.inline_asm_elementwise("selp.b32 $0, 1, 0, too_large;", "=r", [], gl.int32, False, 1) != 0


@gluon.jit
def move_tops(sums, top, logits):
    """The weights and the sums beside tops that no logit exceeds; those tops; and the next steps' offsets."""
    # In two stages, which gives each thread four short chains of comparisons.
    peaks = gl.max(logits.reshape([64, logits.shape[1] // 8, 8]), 1)
    higher = gl.maximum(top, along(gl.max(peaks, 1), logits))
    shrink, is_fine = exponential(top - higher), gl.abs(higher) < COARSE
    sums = (sums[0] * along(shrink, sums[0])[:, None], sums[1] * along(shrink, sums[1])[:, None])
    # As in the portable `weights_of`. A coarse top must be the maximum, so its offset makes every step come here.
    factor = gl.where(is_fine, LOG2E, 1.0)
    offset = higher * factor * -1.0
    return weights_of(logits, factor, offset), sums, higher, gl.where(is_fine, offset, float("inf"))


@gluon.jit
def start_values(given, sums, weights, slot, WORKER: gl.constexpr, S: gl.constexpr):
    values, ones = swept_block(given[0], slot, WORKER // S.blocks, 1, S), given[3]
    twice = gl.join(weights, weights).reshape([64, S.step])
    twice = gl.convert_layout(twice, product_layout(64, S.step), assert_trivial=True)
    single = gl.inline_asm_elementwise(UNPAIR, "=r,r,r", [twice], gl.bfloat16, IS_COPY, 2)
    out = warpgroup_mma(left_of(values, single), values, sums[0], is_async=True)
    return out, warpgroup_mma(left_of(ones, single), ones, sums[1], is_async=True)


@gluon.jit
def next_logits(given, q, sums, weights, ring, last, WORKER: gl.constexpr, S: gl.constexpr, has_last=1):
    """The logits of the ring's slot, and the sums with the `last` slot's weights and values.

    The workers start their products in turn, which keeps them out of step. So only the first waits for the slot.
    """
    swept, biases, _, _, scale = given
    if WORKER == 0:
        ring.wait()
    meet("sync", TURN_BARRIERS + WORKER, 256)
    products = start_products(q, swept_block(swept, ring.slot, WORKER // S.blocks, 0, S))
    started = start_values(given, sums, weights, last, WORKER, S)
    meet("arrive", TURN_BARRIERS + (WORKER + 1) % S.workers, 256)
    bias = read_bias(biases, ring, WORKER, S)
    logits = to_logits(warpgroup_mma_wait(2, deps=[products]), bias, scale)
    sums = finished(started, ())
    release(last, S, has_last)
    return logits, sums


@gluon.jit
def attend(given, q, logits, ring, steps, WORKER: gl.constexpr, S: gl.constexpr):
    """From a tile's first logits to its last weights, which are not yet in the sums."""
    begin, stop, count = steps[0][0], steps[0][1], steps[2]
    if (begin > 0) | (stop < 1):
        logits = masked(logits, given[2], ring, WORKER // S.blocks, True, S)
    top = gl.full([64], LOWEST, gl.float32, gl.SliceLayout(1, logits.type.layout))
    sums, weights = (new_sum(64, q.shape[1]), new_sum(64, 8)), gl.zeros_like(weights_of(logits, top, top))
    # Triton takes a mere copy of a variable for the same one, and would not see the loop change it.
    factor, offset, last, ring = gl.full_like(top, LOG2E), gl.zeros_like(top), ring.slot + 0, ring.next()
    must_move, step = True, 1
    # The first step shares this `move_tops`, which keeps it in the cache of instructions.
    while must_move | (step < count):
        if must_move:
            weights, sums, top, offset = move_tops(sums, top, logits)
        # Whatever its registers hold. Zeros would have to be written.
        logits = gl.inline_asm_elementwise("", "=r,n", [new_sum(64, S.step).to(gl.int32)], gl.float32, False, 1)
        must_move, end = False, gl.where(step >= begin, gl.minimum(stop, count), 0)
        while (step < end) & ~must_move:
            logits, sums = next_logits(given, q, sums, weights, ring, last, WORKER, S)
            weights = weights_of(logits, factor, offset)
            must_move, last, ring, step = is_too_large(weights), ring.slot, ring.next(), step + 1
        if (step < count) & ~must_move:
            logits, sums = next_logits(given, q, sums, weights, ring, last, WORKER, S)
            logits = masked(logits, given[2], ring, WORKER // S.blocks, True, S)
            weights = weights_of(logits, factor, offset)
            must_move, last, ring, step = is_too_large(weights), ring.slot, ring.next(), step + 1
    return weights, sums, top, last, ring


@gluon.jit
def store_tile(results, label, sums, top, WORKER: gl.constexpr, S: gl.constexpr):
    Out, Statistics, staging = results
    place, ROW = read_label(label), WORKER // S.blocks
    first, total = place[3] + WORKER % S.blocks * 64, along(gl.max(sums[1], 1), sums[0])
    out = sums[0] * (1 / total)[:, None]
    wait_for_staging(0)
    as_matrix(staging.index(WORKER)).store(out.to(Out.dtype))
    publish()
    tma_store(Out, [place[0], place[1] + ROW, place[2], first, 0], staging.index(WORKER))
    # Only an infinity or NaN leaves a trace in a product with zero.
    total = gl.where(gl.sum(out * 0.0, 1) == 0, total, 0.0)
    query = first + gl.arange(0, 64, layout=top.type.layout)
    Tops = Statistics + line_number(place, ROW, Out) * 2 * Out.shape[3] + query
    inside = (query < Out.shape[3]) & (place[1] + ROW < Out.shape[1])
    gl.store(Tops, top, inside)
    gl.store(Tops + Out.shape[3], gl.convert_layout(total, top.type.layout, assert_trivial=True), inside)


@gluon.jit
def forward_worker(tensors, memory, tiles, more, WORKER: gl.constexpr, S: gl.constexpr):
    """A tile's last products start with the next one's first."""
    held, swept, biases, vectors, held_ring, ring = memory
    results, given = more[0], (swept, biases, vectors, more[1].permute((1, 0)), more[2])
    held_ring, ring = held_ring.for_consumer(), ring.for_consumer()
    sums, last = (new_sum(64, swept.shape[5]), new_sum(64, 8)), ring.slot + 0
    top = gl.zeros([64], gl.float32, gl.SliceLayout(1, product_layout(64, S.step)))
    weights = gl.zeros_like(weights_of(new_sum(64, S.step), top, top))
    if S.workers - 1 == WORKER:
        meet("arrive", TURN_BARRIERS, 256)
    for tile in range(gl.program_id(0), tiles, gl.num_programs(0)):
        steps, blocks = take_tile(tensors[0], held, held_ring, WORKER, S)[1:]
        logits, sums = next_logits(given, blocks[0], sums, weights, ring, last, WORKER, S, tile - gl.program_id(0))
        if tile != gl.program_id(0):
            store_tile(results, held[1].index(1 - held_ring.slot), sums, top, WORKER, S)
            held_ring.release_previous()
            barrier()  # Triton would put it in the loop
        weights, sums, top, last, ring = attend(given, blocks[0], logits, ring, steps, WORKER, S)
        held_ring = held_ring.next()
    sums = finished(start_values(given, sums, weights, last, WORKER, S), ())
    store_tile(results, held[1].index(1 - held_ring.slot), sums, top, WORKER, S)
    tma_store_wait(0)


@gluon.jit(do_not_specialize=["tiles"])
def attention_hopper_kernel(Q, K, V, Bias, KeyBias, Spans, Out, Statistics, tiles, scale, S: gl.constexpr):
    ones = gl.full([8, S.step], 1.0, Q.dtype, gl.BlockedLayout([1, 2], [2, 16], [4, 1], [1, 0]))
    ones = gl.allocate_shared_memory(Q.dtype, [8, S.step], gl.NVMMASharedLayout(2 * S.step, 16, rank=2), ones)
    publish()
    release_next_kernel()
    gl.inline_asm_elementwise(".reg .pred too_large;", "=r", [], gl.int32, False, 1)
    results = (Out, Statistics, new_buffers(Out, S.workers))
    run(forward_worker, ((Q,), (K, V), Bias, KeyBias, Spans), tiles, (results, ones, scale), S)

"""The last stage on Hopper: norm of the channel-first product, output gate from x, and output projection.

A worker holds both norms in registers, and makes y a block at a time. Each block takes x's place in shared memory,
where it finds the residual. The maps stay in shared memory if they fit, and else one warp streams them from L2.
"""

from dataclasses import dataclass

from trinorm.blocks.hopper.launching import BLOCK_BYTES, pair_blocks, registers
from trinorm.blocks.hopper.layouts import BLOCK, THREADS, as_matrix, new_buffers, product_layout, widen
from trinorm.blocks.hopper.linear import start_linear, stream_matrix, streamed_linear, to_operand, with_bias
from trinorm.blocks.hopper.loader import load_matrix, open_loader
from trinorm.blocks.hopper.norm import read_normalized_tile
from trinorm.blocks.hopper.product import stays_in_l2
from trinorm.blocks.hopper.ring import new_barriers, new_ring
from trinorm.blocks.hopper.scale import load_scale
from trinorm.blocks.hopper.scheduler import (
    locate,
    new_boards,
    open_queue,
    run_fed_workers,
    run_workers,
    wait_for_earlier_kernels,
)
from trinorm.blocks.hopper.staging import publish
from trinorm.blocks.hopper.tiles import corner, prefetch_vector
from trinorm.ops.triangle_multiply.hopper.configs import (
    FinishConfig,
    FinishShape,
    block_size,
    finish_constants,
    finish_settings,
    operand_size,
    plane_blocks,
    streams_weights,
)
from trinorm.ops.triangle_multiply.hopper.planes import PLANES, opening_of, prefetch_pairs
from trinorm.ops.triangle_multiply.packing import Key
from trinorm.ops.triangle_multiply.stages import Finish
from trinorm.runtime.device import DeviceFacts
from trinorm.runtime.gluon import (
    Blocks,
    gl,
    gluon,
    mbarrier,
    reinterpret,
    tma_store,
    tma_store_wait,
    warpgroup_mma_wait,
)
from trinorm.runtime.plan.record import Plan
from trinorm.runtime.sizes import ceil_div
from trinorm.tuning.store import configure
from trinorm.tuning.tunable import Tunable


@dataclass(frozen=True)
class Shape(FinishShape):
    follows_product: bool  # whether t is the only input that the kernel ahead writes
    discards_t: bool
    workers: int
    x_tiles: int  # buffers for each worker. With one, the next tile waits in L2 until y has left
    weights: int  # blocks in shared memory
    slots: int  # of their ring. None if all stay


def _room_for_weights(key: Key, config: FinishConfig, facts: DeviceFacts) -> int:
    tile = (config.staging * key.width * block_size(key.dtype) + key.hidden * operand_size(key)) // 64
    return (facts.shared_memory // BLOCK_BYTES // config.blocks - config.workers * tile) // operand_size(key)


def _all_weights(key: Key) -> int:
    return key.width * (key.hidden + (key.hidden if key.gate_before else key.width)) // 64**2


def candidates(key: Key, facts: DeviceFacts) -> list[FinishConfig]:
    size = operand_size(key)
    if max(key.width, key.hidden) * size > 256 or block_size(key.out_dtype) > block_size(key.dtype):
        return []
    if streams_weights(key):
        config = FinishConfig(1, 2, 1)
        return [config] if not key.gate_before and _room_for_weights(key, config, facts) * size >= 8 else []
    # Blocks run one copy of the code, where three workers would overflow the instruction cache. Workers share weights.
    configs = [FinishConfig(3, 1, 2), FinishConfig(2, 1, 2), FinishConfig(2, 1, 1), FinishConfig(1, 2, 2)]
    return [config for config in configs if _room_for_weights(key, config, facts) >= _all_weights(key)]


TUNABLE = Tunable("triangle.finish_hopper", Key, candidates)


def launch(plan: Plan, stage: Finish) -> None:
    packed, x, t, _, scale, y, _, spends_t = stage
    config, settings = configure(plan, TUNABLE, key := packed.key(x, y)), finish_settings(stage)
    streams, weights, slots = streams_weights(key), _all_weights(key), 0
    if streams:
        in_slot = 2 if operand_size(key) == 1 and key.width % 128 == key.hidden % 128 == 0 else 1
        slots = _room_for_weights(key, config, plan.facts) // in_slot
        weights, settings["evict_first"] = slots * in_slot, ()
    matrices = Blocks(packed.inputs, (64, 64)), Blocks(packed.output, (64, 64))
    plan.launch(
        finish_hopper_kernel,
        (min(plan.facts.sm_count * config.blocks, ceil_div(settings["tiles"], config.workers)),),
        *(pair_blocks(x), x, plane_blocks(t), t, *matrices, packed.vectors, scale, pair_blocks(y)),
        **settings | {"maxnreg": registers(config.blocks * config.workers + streams)},
        eps=packed.options.eps,
        S=Shape(
            **finish_constants(stage),
            follows_product=spends_t,
            discards_t=spends_t and stays_in_l2(t) and not streams,
            workers=config.workers,
            x_tiles=config.staging,
            weights=weights,
            slots=slots,
        ),
    )


@gluon.jit
def discard(Spent, T, place, S: gl.constexpr):
    """Drop a tile of t from L2, one 128-byte line for each channel, so that it is never written to DRAM."""
    channel = gl.arange(0, 128, layout=THREADS) % (64 * S.t_blocks)
    Spent += place[0] * T.strides[0] + place[1] * T.strides[1] + place[2]
    # Only in rows of whole lines does each line belong to one tile.
    gl.inline_asm_elementwise(
        "{ .reg .pred p; setp.eq.u32 p, $2, 0; @p discard.global.L2 [$1], 128; } // $0",
        "=r,l,r,~{memory}", [Spent + channel * T.strides[2], T.shape[3] & 63], gl.int32, False, 1,
    )  # fmt: skip


@gluon.jit
def stream_weights(arguments, WORKER: gl.constexpr, S: gl.constexpr):
    Inputs, Output, weights, ring = arguments[0]
    ring = ring.for_producer()
    for _ in range(gl.program_id(0) * S.workers, arguments[1][0], gl.num_programs(0) * S.workers):
        for number in range(S.x_blocks):
            ring = stream_matrix(Inputs, 4 * S.t_blocks + number, weights, ring, 1, S.x_blocks)
            ring = stream_matrix(Output, number, weights, ring, 1, S.t_blocks)


@gluon.jit
def start_map(operands, weights, first, ring, S: gl.constexpr):
    """Start one block of a map's result. Returns the ring's new position too."""
    if S.slots:
        return streamed_linear(operands, weights, ring)
    else:
        return start_linear(operands, weights, first), ring


@gluon.jit
def result_of(total, RUNNING: gl.constexpr, Bias, S: gl.constexpr):
    if not S.slots:
        total = warpgroup_mma_wait(RUNNING, deps=[total])
    return with_bias(gl.convert_layout(total, BLOCK, assert_trivial=True), Bias, S.has_bias)


@gluon.jit
def finish_worker(arguments, WORKER: gl.constexpr, S: gl.constexpr):
    maps, sizes, tensors, scale_strides, epsilons, memory = arguments
    Inputs, Output, weights, ring = maps
    X, Pairs, T, Spent, Vectors, Scale, Y = tensors
    tiles, tiles_per_row = sizes
    x_buffers, t_buffers, barriers, boards = memory
    xs = open_loader(X, x_buffers, barriers.index(2 * WORKER), S.x_tiles * WORKER, S.x_blocks)
    ts = open_loader(T, t_buffers, barriers.index(2 * WORKER + 1), WORKER, S.t_blocks, PLANES)
    SHRINK: gl.constexpr = X.block_type.nbytes // Y.block_type.nbytes
    y_buffers = reinterpret(x_buffers, Y.dtype, [SHRINK * x_buffers.shape[0], 1, 1, 64, 64], Y.layout)
    queue, ring = open_queue(Vectors + S.counter, tiles, boards, WORKER, S.slots > 0), ring.for_consumer()
    PRODUCT: gl.constexpr = product_layout(64, 64, 4, T.dtype.primitive_bitwidth)
    # The halved norm gives halved gates, as `opening_of` takes them.
    NormIn, GateBias = Vectors + (S.halves + S.norm_in), Vectors + (S.halves + S.gate_bias)
    NormOut, OutBias = Vectors + S.norm_out, Vectors + S.out_bias
    FIRST_GATE: gl.constexpr = S.x_blocks * S.t_blocks

    tile = queue.first_tile()
    following = locate(tile, Y.shape[1], tiles_per_row)
    xs.request(following, queue.has(tile))
    if not S.slots and WORKER == 0:
        mbarrier.expect(ring.full.index(0), S.weights * Output.block_type.nbytes)
        load_matrix(Output, 0, weights, ring.full.index(0), S.x_blocks, S.t_blocks)
        GATES: gl.constexpr = S.t_blocks if S.gate_before else S.x_blocks
        load_matrix(Inputs, 4 * S.t_blocks, weights, ring.full.index(0), GATES, S.x_blocks, FIRST_GATE)
    prefetch_vector(NormIn, 128 * S.x_blocks)
    prefetch_vector(NormOut, 128 * S.t_blocks)
    if S.follows_product:
        wait_for_earlier_kernels()
    ts.request(following, queue.has(tile))
    while queue.has(tile):
        place, ticket = following, tile if S.slots else queue.take()
        ts.wait()
        u, ts = read_normalized_tile(ts, NormOut, epsilons[1], T.dtype, PRODUCT), ts.next()
        tile = queue.redeem(ticket)
        following = locate(tile, Y.shape[1], tiles_per_row)
        ts.request(following, queue.has(tile))
        if S.discards_t:
            discard(Spent, T, place, S)
        xs.wait()
        if S.x_tiles == 2:
            tma_store_wait(0)
            xs.swapped().request(following, queue.has(tile))
        z, xs = read_normalized_tile(xs, NormIn, epsilons[0], T.dtype, PRODUCT, WAITS=False), xs.next()

        if not S.slots:
            ring.wait()
        if S.gate_before:
            plain, u = u, ()
            for index in gl.static_range(S.t_blocks):
                gate, ring = start_map(z, weights, FIRST_GATE + index * S.x_blocks, ring, S)
                opening = opening_of(result_of(gate, 0, GateBias + index * 64, S), T.dtype)
                u = u + (to_operand(widen(gl.convert_layout(plain[index], BLOCK)) * opening, T.dtype, PRODUCT),)
        for number in range(S.x_blocks):
            if S.x_tiles == 1:
                # Asking for the next x any earlier costs a call 2% on an H100.
                if number == S.x_blocks - 1:
                    prefetch_pairs(Pairs, X, following, S.x_blocks)
            if not S.gate_before:
                gate, ring = start_map(z, weights, FIRST_GATE + number * S.x_blocks, ring, S)
            out, ring = start_map(u, weights, number * S.t_blocks, ring, S)
            if not S.gate_before:
                opening = opening_of(result_of(gate, S.t_blocks, GateBias + number * 64, S), T.dtype)
            y = result_of(out, 0, OutBias + number * 64, S)
            if not S.gate_before:
                y *= opening
            if S.scale_form:
                y *= load_scale(Scale, scale_strides, place, Y.shape, y, number * 64, S.scale_form)
            if S.add_input:
                y += widen(xs.read_block(number))
            buffer = y_buffers.index(SHRINK * (xs.worker * S.x_blocks + number))
            as_matrix(buffer).store(y.to(Y.dtype))
            publish()
            tma_store(Y, corner(place, number * 64), buffer)
        if S.x_tiles == 2:
            xs = xs.swapped()
        else:
            tma_store_wait(0)
            xs.request(following, queue.has(tile))
    tma_store_wait(0)


@gluon.jit(do_not_specialize=["tiles", "tiles_per_row", "scale_batch", "scale_row"])
def finish_hopper_kernel(
    X, Pairs, T, Spent, Inputs, Output, Vectors, Scale, Y,
    tiles, tiles_per_row, scale_batch, scale_row, scale_column, eps, t_eps, S: gl.constexpr,
):  # fmt: skip
    # Weights that stay are a ring's only slot, which is never released.
    maps = Inputs, Output, new_buffers(Inputs, S.weights), new_ring(S.slots if S.slots else 1, S.workers)
    buffers = new_buffers(X, S.workers * S.x_tiles * S.x_blocks), new_buffers(T, S.workers * S.t_blocks)
    memory = buffers + (new_barriers(2 * S.workers), new_boards(S.workers))
    # Workers cannot be passed None, so an absent scale gets a stand-in that they never touch.
    tensors = (X, Pairs, T, Spent, Vectors, Scale if S.scale_form else Vectors, Y)
    scale_strides = (scale_batch, scale_row, scale_column)
    arguments = (maps, (tiles, tiles_per_row), tensors, scale_strides, (eps, t_eps), memory)
    if not S.follows_product:
        wait_for_earlier_kernels()
    if S.slots:
        run_fed_workers(finish_worker, stream_weights, arguments, S)
    else:
        run_workers(finish_worker, arguments, S.workers, S)

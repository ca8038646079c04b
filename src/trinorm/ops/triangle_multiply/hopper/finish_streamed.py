"""The last stage on Hopper for TF32, and for 16-bit widths from 128 to 256, with the gate after the projection.

A worker first turns x into the gate, which it keeps in registers, and then t into y. So x and t take turns in its
buffers, each arriving during the other's products. One warp streams both maps from L2 through a ring.
"""

from dataclasses import dataclass

from trinorm.blocks.hopper.launching import BLOCK_BYTES, THREE_WARPGROUPS, pair_blocks
from trinorm.blocks.hopper.layouts import halves, new_buffers, product_layout
from trinorm.blocks.hopper.linear import stream_matrix, streamed_linear, to_operand, with_bias
from trinorm.blocks.hopper.loader import open_loader
from trinorm.blocks.hopper.norm import read_normalized, statistics
from trinorm.blocks.hopper.ring import new_barriers, new_ring
from trinorm.blocks.hopper.scale import load_scale
from trinorm.blocks.hopper.scheduler import locate, run_fed_workers, wait_for_earlier_kernels
from trinorm.blocks.hopper.staging import open_staging
from trinorm.blocks.hopper.tiles import load_block, rows_inside
from trinorm.ops.triangle_multiply.hopper.configs import (
    FinishShape,
    block_size,
    finish_constants,
    finish_settings,
    operand_size,
    plane_blocks,
)
from trinorm.ops.triangle_multiply.hopper.planes import PLANES, streamed_openings
from trinorm.ops.triangle_multiply.packing import Key
from trinorm.ops.triangle_multiply.stages import Finish
from trinorm.runtime.device import DeviceFacts
from trinorm.runtime.gluon import Blocks, barrier, gl, gluon, tma_store_wait
from trinorm.runtime.plan.record import Plan
from trinorm.runtime.sizes import ceil_div
from trinorm.tuning.store import configure
from trinorm.tuning.tunable import Tunable


@dataclass(frozen=True)
class Config:
    staging: int  # output buffers for each worker


@dataclass(frozen=True)
class StreamedFinishShape(FinishShape):
    buffers: int  # for each worker
    groups: int  # of 128 rows, in either map
    staging: int
    slots: int


def weight_slots(key: Key, config: Config, facts: DeviceFacts) -> int:
    size = operand_size(key)
    worker = max(key.width, key.hidden) // 64 * size + config.staging * block_size(key.out_dtype)
    return (facts.shared_memory // BLOCK_BYTES - 2 * worker) // (2 * size)


def candidates(key: Key, facts: DeviceFacts) -> list[Config]:
    size = operand_size(key)
    if key.gate_before or max(key.width, key.hidden) * size > 256:
        return []
    return [config for config in (Config(2), Config(1)) if weight_slots(key, config, facts) * size >= 8]


TUNABLE = Tunable("triangle.finish_streamed_hopper", Key, candidates)


def launch(plan: Plan, stage: Finish) -> None:
    packed, x, t, _, scale, y, _, _ = stage
    config, settings = configure(plan, TUNABLE, key := packed.key(x, y)), finish_settings(stage)
    matrices = Blocks(packed.inputs, (128, 64)), Blocks(packed.output, (128, 64))
    plan.launch(
        finish_streamed_hopper_kernel,
        (min(plan.facts.sm_count, ceil_div(settings["tiles"], 2)),),
        *(pair_blocks(x), x, plane_blocks(t), *matrices, packed.vectors, scale, pair_blocks(y)),
        # The weights come as the tiles do, and must stay in L2.
        **settings | {"maxnreg": THREE_WARPGROUPS, "evict_first": ()},
        eps=packed.options.eps,
        S=StreamedFinishShape(
            **finish_constants(stage),
            buffers=max(packed.width, packed.hidden) // 64,
            groups=ceil_div(packed.width, 128),
            staging=config.staging,
            slots=weight_slots(key, config, plan.facts),
        ),
    )


@gluon.jit
def stream_weights(arguments, WORKER: gl.constexpr, S: gl.constexpr):
    Inputs, Output, weights, ring = arguments[0]
    ring = ring.for_producer()
    for _ in range(gl.program_id(0) * 2, arguments[1][0], gl.num_programs(0) * 2):
        ring = stream_matrix(Inputs, 2 * S.t_blocks, weights, ring, S.groups, S.x_blocks)
        ring = stream_matrix(Output, 0, weights, ring, S.groups, S.t_blocks)


@gluon.jit
def receive_operand(loader, Norm, eps):
    """The norm of the arriving tile, after which the buffers are free."""
    dtype: gl.constexpr = loader.buffers.dtype
    loader.wait()
    stats, blocks = statistics(loader, eps), ()
    for index in gl.static_range(loader.blocks):
        block = read_normalized(loader, index, stats, Norm)
        blocks = blocks + (to_operand(block, dtype, product_layout(64, 128, 4, dtype.primitive_bitwidth)),)
    barrier()
    return blocks


@gluon.jit
def finish_worker(arguments, WORKER: gl.constexpr, S: gl.constexpr):
    maps, sizes, tensors, x_strides, scale_strides, epsilons, memory = arguments
    X, Residual, T, Vectors, Scale, Y = tensors
    tiles, tiles_per_row = sizes
    buffers, y_buffers, barriers = memory
    xs = open_loader(X, buffers[WORKER], barriers.index(2 * WORKER), 0, S.x_blocks)
    ts = open_loader(T, buffers[WORKER], barriers.index(2 * WORKER + 1), 0, S.t_blocks, PLANES)
    ys = open_staging(Y, y_buffers, WORKER, S.staging)
    weights, ring, stride = maps[2], maps[3].for_consumer(), gl.num_programs(0) * 2
    NormIn, GateBias = Vectors + (S.halves + S.norm_in), Vectors + (S.halves + S.gate_bias)
    NormOut, OutBias = Vectors + S.norm_out, Vectors + S.out_bias

    following = locate(gl.program_id(0) * 2 + WORKER, Y.shape[1], tiles_per_row)
    xs.request(following, True)
    for tile in range(gl.program_id(0) * 2, tiles, stride):
        place = following
        z, xs = receive_operand(xs, NormIn, epsilons[0]), xs.next()
        ts.request(place, True)
        opening, next_opening, ring = streamed_openings(z, weights, ring, GateBias, 1, T.dtype, S)

        following = locate(tile + stride + WORKER, Y.shape[1], tiles_per_row)
        u, ts = receive_operand(ts, NormOut, epsilons[1]), ts.next()
        xs.request(following, tile + stride < tiles)
        for group in range(S.groups):
            total, ring = streamed_linear(u, weights, ring)
            for half in gl.static_range(2):
                # The last group may have one block. A second then reads where the first does, and stores nothing.
                number = gl.minimum(2 * group + half, S.x_blocks - 1)
                y = with_bias(halves(total)[half], OutBias + number * 64, S.has_bias)
                y *= halves(opening)[half].to(gl.float32)
                if S.scale_form:
                    y *= load_scale(Scale, scale_strides, place, Y.shape, y, number * 64, S.scale_form)
                if S.add_input:
                    y += load_block(Residual, x_strides, place, rows_inside(Y, place), number).to(gl.float32)
                ys = ys.send(place, group * 128 + half * 64, y)
            opening = next_opening
    tma_store_wait(0)


@gluon.jit(do_not_specialize=["tiles", "tiles_per_row", "scale_batch", "scale_row"])
def finish_streamed_hopper_kernel(
    X, Residual, T, Inputs, Output, Vectors, Scale, Y,
    tiles, tiles_per_row, x_batch, x_row, x_column, scale_batch, scale_row, scale_column, eps, t_eps, S: gl.constexpr,
):  # fmt: skip
    maps = Inputs, Output, new_buffers(Inputs, S.slots), new_ring(S.slots, 2)
    memory = (new_buffers(X, S.buffers), new_buffers(X, S.buffers)), new_buffers(Y, 2 * S.staging), new_barriers(4)
    # Workers cannot be passed None, so an absent scale gets a stand-in that they never touch.
    tensors = (X, Residual, T, Vectors, Scale if S.scale_form else Vectors, Y)
    x_strides, scale_strides = (x_batch, x_row, x_column), (scale_batch, scale_row, scale_column)
    arguments = (maps, (tiles, tiles_per_row), tensors, x_strides, scale_strides, (eps, t_eps), memory)
    wait_for_earlier_kernels()
    run_fed_workers(finish_worker, stream_weights, arguments, S)

"""The last stage on Hopper for widths above 128, where the first stage has stored the output gate."""

from dataclasses import dataclass

from trinorm.blocks.hopper.launching import BLOCK_BYTES, pair_blocks
from trinorm.blocks.hopper.layouts import BLOCK, new_buffers
from trinorm.blocks.hopper.linear import start_linear, to_operand, with_bias
from trinorm.blocks.hopper.loader import load_matrix, open_loader
from trinorm.blocks.hopper.norm import center, normalized_block
from trinorm.blocks.hopper.ring import new_barriers
from trinorm.blocks.hopper.scale import load_scale
from trinorm.blocks.hopper.scheduler import TileQueue, locate, new_boards, run_workers, wait_for_earlier_kernels
from trinorm.blocks.hopper.staging import open_staging
from trinorm.blocks.hopper.tiles import load_block, rows_inside
from trinorm.blocks.triton.tiles import named_strides
from trinorm.ops.triangle_multiply.hopper.configs import (
    FinishConfig,
    FinishShape,
    block_size,
    finish_constants,
    finish_settings,
    operand_size,
    plane_blocks,
)
from trinorm.ops.triangle_multiply.hopper.planes import PLANES
from trinorm.ops.triangle_multiply.packing import Key
from trinorm.ops.triangle_multiply.stages import Finish
from trinorm.runtime.device import DeviceFacts
from trinorm.runtime.gluon import Blocks, barrier, gl, gluon, mbarrier, tma_store_wait, warpgroup_mma_wait
from trinorm.runtime.plan.record import Plan
from trinorm.runtime.sizes import ceil_div
from trinorm.tuning.store import configure
from trinorm.tuning.tunable import Tunable


@dataclass(frozen=True)
class WideFinishShape(FinishShape):
    gate_buffers: int  # a gate as wide as x arrives a block at a time, which leaves room for a second worker
    workers: int
    staging: int


def candidates(key: Key, facts: DeviceFacts) -> list[FinishConfig]:
    width, hidden = key.width // 64, key.hidden // 64
    configs = [FinishConfig(1, workers, staging) for workers in (2, 1) for staging in (2, 1)]
    if hidden > 4 or operand_size(key) > 1:
        return []
    tile = hidden + (hidden if key.gate_before else 1)
    room = facts.shared_memory // BLOCK_BYTES - width * hidden
    return [each for each in configs if each.workers * (tile + each.staging * block_size(key.out_dtype)) <= room]


TUNABLE = Tunable("triangle.finish_hopper", Key, candidates)


def launch(plan: Plan, stage: Finish) -> None:
    packed, x, t, gates, scale, y, _, _ = stage
    assert gates is not None
    config, settings = configure(plan, TUNABLE, packed.key(x, y)), finish_settings(stage)
    plan.launch(
        finish_wide_hopper_kernel,
        (min(plan.facts.sm_count * config.blocks, ceil_div(settings["tiles"], config.workers)),),
        *(plane_blocks(gates), x, plane_blocks(t), Blocks(packed.output, (64, 64)), packed.vectors, scale),
        pair_blocks(y),
        **settings | named_strides("x", x),
        S=WideFinishShape(
            **finish_constants(stage),
            gate_buffers=packed.hidden // 64 if packed.options.gate_before else 1,
            workers=config.workers,
            staging=config.staging,
        ),
    )


@gluon.jit
def receive(loader, next_place, next_block, wanted):
    """Move blocks into registers, and request the next ones in their place."""
    loader.wait()
    tile = loader.read()
    barrier()
    loader.request(next_place, wanted, next_block)
    return tile, loader.next()


@gluon.jit
def finish_worker(arguments, WORKER: gl.constexpr, S: gl.constexpr):
    tensors, sizes, x_strides, scale_strides, t_eps, memory = arguments
    Gates, Residual, T, Output, Vectors, Scale, Y = tensors
    tiles, tiles_per_row = sizes
    weights, gate_buffers, t_buffers, y_buffers, barriers, boards = memory
    gates = open_loader(Gates, gate_buffers, barriers.index(2 * WORKER), WORKER, S.gate_buffers, PLANES)
    ts = open_loader(T, t_buffers, barriers.index(2 * WORKER + 1), WORKER, S.t_blocks, PLANES)
    ys = open_staging(Y, y_buffers, WORKER, S.staging)
    queue = TileQueue(Vectors + S.counter, tiles, boards, WORKER)
    weights_ready = barriers.index(2 * S.workers)

    tile = queue.first_tile()
    following = locate(tile, Y.shape[1], tiles_per_row)
    ts.request(following, tile < tiles)
    gates.request(following, tile < tiles)
    if WORKER == 0:
        mbarrier.expect(weights_ready, S.x_blocks * S.t_blocks * Output.block_type.nbytes)
        load_matrix(Output, 0, weights, weights_ready, S.x_blocks, S.t_blocks)
    while tile < tiles:
        place, ticket = following, queue.take()
        ts.wait()
        centered, rstd = center(ts.read(), t_eps)
        tile = queue.redeem(ticket)
        following, more = locate(tile, Y.shape[1], tiles_per_row), tile < tiles
        ts.request(following, more)
        if S.gate_before:
            factors, gates = receive(gates, following, 0, more)
        ts = ts.next()
        u = ()
        for index in gl.static_range(S.t_blocks):
            block = normalized_block(centered, rstd, Vectors + S.norm_out, index)
            if S.gate_before:
                block *= factors[index].to(gl.float32)
            u = u + (to_operand(block, T.dtype, BLOCK),)

        mbarrier.wait(weights_ready, 0)
        for number in range(S.x_blocks):
            product = start_linear(u, weights, number * S.t_blocks)
            if S.add_input:
                residual = load_block(Residual, x_strides, place, rows_inside(Y, place), number)
            if not S.gate_before:
                last, ahead = number == S.x_blocks - 1, ()
                for axis in gl.static_range(3):
                    ahead = ahead + (gl.where(last, following[axis], place[axis]),)
                factors, gates = receive(gates, ahead, gl.where(last, 0, number + 1), more | ~last)
            y = with_bias(warpgroup_mma_wait(0, deps=[product]), Vectors + S.out_bias + number * 64, S.has_bias)
            if not S.gate_before:
                y *= factors[0].to(gl.float32)
            if S.scale_form:
                y *= load_scale(Scale, scale_strides, place, Y.shape, y, number * 64, S.scale_form)
            if S.add_input:
                y += residual.to(gl.float32)
            ys = ys.send(place, number * 64, y)
    tma_store_wait(0)


@gluon.jit(do_not_specialize=["tiles", "tiles_per_row", "scale_batch", "scale_row"])
def finish_wide_hopper_kernel(
    Gates, Residual, T, Output, Vectors, Scale, Y,
    tiles, tiles_per_row, x_batch, x_row, x_column, scale_batch, scale_row, scale_column, t_eps, S: gl.constexpr,
):  # fmt: skip
    memory = (
        new_buffers(Output, S.x_blocks * S.t_blocks),
        new_buffers(Gates, S.workers * S.gate_buffers),
        new_buffers(T, S.workers * S.t_blocks),
        new_buffers(Y, S.workers * S.staging),
        new_barriers(2 * S.workers + 1),
        new_boards(S.workers),
    )
    tensors = (Gates, Residual, T, Output, Vectors, Scale if S.scale_form else Vectors, Y)
    x_strides, scale_strides = (x_batch, x_row, x_column), (scale_batch, scale_row, scale_column)
    wait_for_earlier_kernels()
    run_workers(finish_worker, (tensors, (tiles, tiles_per_row), x_strides, scale_strides, t_eps, memory), S.workers, S)

"""The last stage on Hopper for widths above 128, where the first stage has stored the output gate."""

from dataclasses import dataclass

from trinorm.ops.triangle_multiply.hopper.blocks import (
    BLOCK,
    center,
    load_residual,
    locate,
    new_barriers,
    new_boards,
    new_buffers,
    normalized_block,
    pairs_inside,
    read_planes,
    redeem_ticket,
    request_matrix,
    request_planes,
    send,
    start_linear,
    take_ticket,
    to_operand,
    wait_for_earlier_kernels,
    with_bias,
)
from trinorm.runtime.gluon import Constants, barrier, gl, gluon, mbarrier, tma_store_wait, warpgroup_mma_wait


@dataclass(frozen=True)
class WideFinishShape(Constants):
    x_blocks: int
    t_blocks: int
    gate_buffers: int  # a gate as wide as x arrives a block at a time, which leaves room for a second worker
    gate_before: bool
    add_input: bool
    has_bias: bool
    norm_out_offset: int  # into the vectors, as are the next two
    out_bias_offset: int
    counter_offset: int
    workers: int
    staging: int


@gluon.jit
def request(Planes, place, first_block, buffers, ready, wanted, WORKER: gl.constexpr, COUNT: gl.constexpr):
    mbarrier.expect(ready, COUNT * Planes.block_type.nbytes, pred=wanted)
    request_planes(Planes, place, first_block, buffers, WORKER * COUNT, ready, wanted, COUNT)


@gluon.jit
def receive(Planes, next_place, next_block, buffers, ready, phase, more, WORKER: gl.constexpr, COUNT: gl.constexpr):
    """Move blocks into registers, and request the next ones in their place."""
    mbarrier.wait(ready, phase)
    tile = read_planes(buffers, WORKER * COUNT, COUNT)
    barrier()
    request(Planes, next_place, next_block, buffers, ready, more, WORKER, COUNT)
    return tile


@gluon.jit
def finish_worker(tensors, sizes, x_strides, t_eps, memory, WORKER: gl.constexpr, S: gl.constexpr):
    Gates, Residual, T, Output, Vectors, Y = tensors
    tiles, tiles_per_row = sizes
    weights, gates, ts, staging, barriers, boards = memory
    gate_ready, t_ready = barriers.index(2 * WORKER), barriers.index(2 * WORKER + 1)
    weights_ready = barriers.index(2 * S.workers)

    tile = gl.program_id(0) * S.workers + WORKER
    place = locate(tile, Y.shape[1], tiles_per_row)
    request(T, place, 0, ts, t_ready, tile < tiles, WORKER, S.t_blocks)
    request(Gates, place, 0, gates, gate_ready, tile < tiles, WORKER, S.gate_buffers)
    if WORKER == 0:
        mbarrier.expect(weights_ready, S.x_blocks * S.t_blocks * Output.block_type.nbytes)
        request_matrix(Output, 0, weights, 0, weights_ready, S.x_blocks, S.t_blocks)
    phase, gate_phase, sent = gl.to_tensor(0), gl.to_tensor(0), gl.to_tensor(0)
    while tile < tiles:
        batch, row, start = place
        ticket = take_ticket(Vectors + S.counter_offset, tiles)
        mbarrier.wait(t_ready, phase)
        centered, rstd = center(read_planes(ts, WORKER * S.t_blocks, S.t_blocks), t_eps)
        tile = redeem_ticket(ticket, boards.index(WORKER), S.workers)
        place, more = locate(tile, Y.shape[1], tiles_per_row), tile < tiles
        request(T, place, 0, ts, t_ready, more, WORKER, S.t_blocks)
        if S.gate_before:
            factors = receive(Gates, place, 0, gates, gate_ready, phase, more, WORKER, S.gate_buffers)
        phase ^= 1
        u = ()
        for index in gl.static_range(S.t_blocks):
            block = normalized_block(centered, rstd, Vectors + S.norm_out_offset, index)
            if S.gate_before:
                block *= factors[index].to(gl.float32)
            u = u + (to_operand(block, T.dtype, BLOCK),)

        mbarrier.wait(weights_ready, 0)
        for number in range(S.x_blocks):
            product = start_linear(u, weights, number * S.t_blocks)
            if S.add_input:
                inside = pairs_inside(Y, (batch, row, start))
                residual = load_residual(Residual, x_strides, (batch, row, start), inside, number)
            if not S.gate_before:
                last = number == S.x_blocks - 1
                ahead = gl.where(last, place[0], batch), gl.where(last, place[1], row), gl.where(last, place[2], start)
                block_ahead, wanted = gl.where(last, 0, number + 1), more | ~last
                factor = receive(Gates, ahead, block_ahead, gates, gate_ready, gate_phase, wanted, WORKER, 1)[0]
                gate_phase ^= 1
            y = with_bias(warpgroup_mma_wait(0, deps=[product]), Vectors + S.out_bias_offset + number * 64, S.has_bias)
            if not S.gate_before:
                y *= factor.to(gl.float32)
            if S.add_input:
                y += residual.to(gl.float32)
            sent = send(Y, [batch, row, start, number * 64], y, staging, WORKER, sent, False, S.staging)
    tma_store_wait(0)


@gluon.jit(do_not_specialize=["tiles", "tiles_per_row"])
def finish_wide_hopper_kernel(
    Gates, Residual, T, Spent, Inputs, Output, Vectors, Y, tiles, tiles_per_row, x_batch, x_row, x_column, eps, t_eps,
    S: gl.constexpr,
):  # fmt: skip
    memory = (
        new_buffers(Output, S.x_blocks * S.t_blocks),
        new_buffers(Gates, S.workers * S.gate_buffers),
        new_buffers(T, S.workers * S.t_blocks),
        new_buffers(Y, S.workers * S.staging),
        new_barriers(2 * S.workers + 1, 1),
        new_boards(S.workers),
    )
    tensors, sizes = (Gates, Residual, T, Output, Vectors, Y), (tiles, tiles_per_row)
    x_strides = (x_batch, x_row, x_column)
    wait_for_earlier_kernels()
    if S.workers == 1:
        finish_worker(tensors, sizes, x_strides, t_eps, memory, 0, S)
    else:
        gl.warp_specialize(
            [
                (finish_worker, (tensors, sizes, x_strides, t_eps, memory, 0, S)),
                (finish_worker, (tensors, sizes, x_strides, t_eps, memory, 1, S)),
            ],
            [4],
            [248],
        )

"""The last stage on Hopper: norm of the channel-first product, output gate and output projection.

The gate's `Source` is x where the gate is computed here, and otherwise the planes that the first stage stored.
"""

from dataclasses import dataclass

from trinorm.runtime.gluon import Constants, barrier, gl, gluon, mbarrier, tma_load, tma_store_wait, warpgroup_mma_wait
from trinorm.triangle.kernels.hopper.blocks import (
    BLOCK,
    CHANNELS,
    PAIRS,
    center,
    claim_tile,
    locate,
    new_barriers,
    normalize,
    normalized_block,
    per_channel,
    read_pairs,
    read_planes,
    request_pairs,
    request_planes,
    run_workers,
    send,
    start_linear,
    tanh,
    to_operand,
    wait_for_earlier_kernels,
)


@dataclass(frozen=True)
class FinishShape(Constants):
    x_blocks: int
    t_blocks: int
    gate_blocks: int
    source_blocks: int
    stored_gate: bool
    gate_before: bool
    add_input: bool
    has_bias: bool
    norm_in_offset: int  # into the vectors, halved wherever `tanh` needs that, as are the next three
    norm_out_offset: int
    out_bias_offset: int
    gate_bias_offset: int
    counter_offset: int
    dynamic: int
    workers: int
    staging: int


@gluon.jit
def request(Tensor, place, first_block, buffers, first, ready, wanted, COUNT: gl.constexpr, PLANES: gl.constexpr):
    mbarrier.expect(ready, COUNT * Tensor.block_type.nbytes, pred=wanted)
    if PLANES:
        request_planes(Tensor, place, first_block, buffers, first, ready, wanted, COUNT)
    else:
        request_pairs(Tensor, place, first_block, buffers, first, ready, wanted, COUNT)


@gluon.jit
def receive(
    Tensor, next_place, next_block, buffers, first, ready, phase, more, COUNT: gl.constexpr, PLANES: gl.constexpr
):
    """Move a tile into registers, and request the next one in its place."""
    mbarrier.wait(ready, phase)
    if PLANES:
        tile = read_planes(buffers, first, COUNT)
    else:
        tile = read_pairs(buffers, first, COUNT)
    barrier()
    request(Tensor, next_place, next_block, buffers, first, ready, more, COUNT, PLANES)
    return tile


@gluon.jit
def start_gate(z, weights, index, S: gl.constexpr):
    return start_linear(z, weights, (S.t_blocks + index) * S.x_blocks, gl.zeros([64, 64], gl.float32, BLOCK))


@gluon.jit
def apply_gate(half_value, half_gate, Vectors, index, S: gl.constexpr):
    if S.has_bias:
        half_gate += per_channel(Vectors + S.gate_bias_offset + index * 64)
    return half_value * tanh(half_gate) + half_value


@gluon.jit
def output_block(u, gate_source, weights, Vectors, X, inside, index, S: gl.constexpr):
    """64 channels of the result. `gate_source` is the normalized input, or these channels of the stored gate."""
    if S.add_input:
        residual = gl.load(X + (index * 64 + gl.arange(0, 64, layout=CHANNELS))[None, :], mask=inside)
    y = start_linear(u, weights, index * S.t_blocks, gl.zeros([64, 64], gl.float32, BLOCK))
    if S.gate_before or S.stored_gate:
        y = warpgroup_mma_wait(0, deps=[y])
    else:
        y, gate = warpgroup_mma_wait(0, deps=[y, start_gate(gate_source, weights, index, S)])
    if S.has_bias:
        y += per_channel(Vectors + S.out_bias_offset + index * 64)
    if not S.gate_before:
        if S.stored_gate:
            y *= gate_source[0].to(gl.float32)
        else:
            y = apply_gate(y, gate, Vectors, index, S)
    if S.add_input:
        y += residual.to(gl.float32)
    return y


@gluon.jit
def finish_worker(arguments, worker: gl.constexpr, S: gl.constexpr):
    Source, X, T, Vectors, Y, sizes, eps, t_eps, buffers, barriers = arguments
    tiles, tiles_per_row, x_batch, x_row, x_column = sizes
    weights, sources, ts, staging = buffers
    source_ready, t_ready = barriers.index(2 * worker), barriers.index(2 * worker + 1)
    SOURCE: gl.constexpr = worker * S.source_blocks
    stride = gl.num_programs(0) * S.workers
    tile = gl.program_id(0) * S.workers + worker

    place = locate(tile, Y.shape[1], tiles_per_row)
    request(Source, place, 0, sources, SOURCE, source_ready, tile < tiles, S.source_blocks, S.stored_gate)
    request(T, place, 0, ts, worker * S.t_blocks, t_ready, tile < tiles, S.t_blocks, True)
    phase, gate_phase, sent = gl.to_tensor(0), gl.to_tensor(0), gl.to_tensor(0)
    while tile < tiles:
        batch, row, start = place
        if S.dynamic == 2:
            mbarrier.wait(source_ready, phase)
        if S.dynamic > 0:
            tile = claim_tile(Vectors + S.counter_offset, tiles, stride)
        else:
            tile += stride
        place, more = locate(tile, Y.shape[1], tiles_per_row), tile < tiles
        source = ()
        if S.gate_before or not S.stored_gate:
            source = receive(
                Source, place, 0, sources, SOURCE, source_ready, phase, more, S.source_blocks, S.stored_gate
            )
        if not S.stored_gate:
            source = normalize(source, Vectors + S.norm_in_offset, eps, T.dtype, BLOCK)
        centered, rstd = center(
            receive(T, place, 0, ts, worker * S.t_blocks, t_ready, phase, more, S.t_blocks, True), t_eps
        )
        phase ^= 1

        mbarrier.wait(barriers.index(2 * S.workers), 0)
        u = ()
        for index in gl.static_range(S.t_blocks):
            block = normalized_block(centered, rstd, Vectors + S.norm_out_offset, index)
            if S.gate_before:
                if S.stored_gate:
                    block *= source[index].to(gl.float32)
                else:
                    gate = warpgroup_mma_wait(0, deps=[start_gate(source, weights, index, S)])
                    block = apply_gate(block, gate, Vectors, index, S)
            u = u + (to_operand(block, T.dtype, BLOCK),)

        column = (start + gl.arange(0, 64, layout=PAIRS))[:, None]
        Rows = X + batch.to(gl.int64) * x_batch + row.to(gl.int64) * x_row + column.to(gl.int64) * x_column
        # Unrolled, this loop spills.
        for number in range(S.x_blocks):
            gate_source = source
            if S.stored_gate and not S.gate_before:
                # A gate as wide as x arrives a block at a time, which leaves room for another worker.
                last = number == S.x_blocks - 1
                ahead = gl.where(last, place[0], batch), gl.where(last, place[1], row), gl.where(last, place[2], start)
                block_ahead, wanted = gl.where(last, 0, number + 1), more | ~last
                gate_source = receive(
                    Source, ahead, block_ahead, sources, SOURCE, source_ready, gate_phase, wanted, 1, True
                )
                gate_phase ^= 1
            y = output_block(u, gate_source, weights, Vectors, Rows, column < Y.shape[2], number, S)
            sent = send(Y, [batch, row, start, number * 64], y, staging, worker, sent, False, S.staging)
    tma_store_wait(0)


@gluon.jit(do_not_specialize=["tiles", "tiles_per_row"])
def finish_hopper_kernel(
    Source,
    X,
    T,
    Inputs,
    Output,
    Vectors,
    Y,
    tiles,
    tiles_per_row,
    x_batch,
    x_row,
    x_column,
    eps,
    t_eps,
    S: gl.constexpr,
):
    OUT_BLOCKS: gl.constexpr = S.x_blocks * S.t_blocks
    GATE_BLOCKS: gl.constexpr = 0 if S.stored_gate else S.gate_blocks * S.x_blocks
    weights = gl.allocate_shared_memory(Output.dtype, [OUT_BLOCKS + GATE_BLOCKS, 64, 64], Output.layout)
    source_buffers = gl.allocate_shared_memory(Source.dtype, [S.workers * S.source_blocks, 1, 1, 64, 64], Source.layout)
    t_buffers = gl.allocate_shared_memory(T.dtype, [S.workers * S.t_blocks, 1, 1, 64, 64], T.layout)
    staging = gl.allocate_shared_memory(Y.dtype, [S.workers * S.staging, 1, 1, 64, 64], Y.layout)
    barriers = new_barriers(2 * S.workers + 1, 1)
    wait_for_earlier_kernels()

    ready = barriers.index(2 * S.workers)
    mbarrier.expect(ready, (OUT_BLOCKS + GATE_BLOCKS) * Output.block_type.nbytes)
    for index in range(OUT_BLOCKS):
        tma_load(Output, [index // S.t_blocks * 64, index % S.t_blocks * 64], ready, weights.index(index))
    if not S.stored_gate:
        for index in range(GATE_BLOCKS):
            corner = [(4 * S.t_blocks + index // S.x_blocks) * 64, index % S.x_blocks * 64]
            tma_load(Inputs, corner, ready, weights.index(OUT_BLOCKS + index))

    sizes, buffers = (tiles, tiles_per_row, x_batch, x_row, x_column), (weights, source_buffers, t_buffers, staging)
    run_workers(finish_worker, (Source, X, T, Vectors, Y, sizes, eps, t_eps, buffers, barriers), S)

"""The last stage on Hopper: norm of the channel-first product, output gate and output projection.

The gate's `Source` is x where the gate is computed here, and otherwise the planes that the first stage stored.
"""

from dataclasses import dataclass

from trinorm.runtime.gluon import barrier, gl, gluon, mbarrier, tma_load, tma_store_wait, warpgroup_mma_wait
from trinorm.triangle.kernels.hopper.blocks import (
    BLOCK,
    CHANNELS,
    PAIRS,
    center,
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
class FinishShape:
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
    workers: int
    staging: int

    def mangle(self) -> str:
        return "_".join(str(int(value)) for value in vars(self).values())


@gluon.jit
def request_tile(Source, T, place, source_buffers, t_buffers, ready, wanted, worker, S: gl.constexpr):
    mbarrier.expect(ready, S.source_blocks * Source.block_type.nbytes + S.t_blocks * T.block_type.nbytes, pred=wanted)
    request_planes(T, place, t_buffers, worker * S.t_blocks, ready, wanted, S.t_blocks)
    if S.stored_gate:
        request_planes(Source, place, source_buffers, worker * S.source_blocks, ready, wanted, S.source_blocks)
    else:
        request_pairs(Source, place, 0, source_buffers, worker * S.source_blocks, ready, wanted, S.source_blocks)


@gluon.jit
def start_gate(z, weights, index, S: gl.constexpr):
    return start_linear(z, weights, (S.t_blocks + index) * S.x_blocks, gl.zeros([64, 64], gl.float32, BLOCK))


@gluon.jit
def apply_gate(half_value, half_gate, Vectors, index, S: gl.constexpr):
    if S.has_bias:
        half_gate += per_channel(Vectors + S.gate_bias_offset + index * 64)
    return half_value * tanh(half_gate) + half_value


@gluon.jit
def finish_worker(arguments, worker, S: gl.constexpr):
    Source, X, T, Vectors, Y, sizes, eps, t_eps, buffers, barriers = arguments
    tiles, tiles_per_row, x_batch, x_row, x_column = sizes
    weights, source_buffers, t_buffers, staging = buffers
    weights_ready, ready = barriers.index(S.workers), barriers.index(worker)
    stride = gl.num_programs(0) * S.workers
    first = gl.program_id(0) * S.workers + worker

    place = locate(first, Y.shape[1], tiles_per_row)
    request_tile(Source, T, place, source_buffers, t_buffers, ready, first < tiles, worker, S)
    phase, sent = gl.to_tensor(0), gl.to_tensor(0)
    for tile in range(first, tiles, stride):
        batch, row, start = place
        mbarrier.wait(ready, phase)
        phase ^= 1
        if S.stored_gate:
            gates = read_planes(source_buffers, worker * S.source_blocks, S.source_blocks)
        else:
            x = read_pairs(source_buffers, worker * S.source_blocks, S.source_blocks)
        t = read_planes(t_buffers, worker * S.t_blocks, S.t_blocks)
        barrier()
        place = locate(tile + stride, Y.shape[1], tiles_per_row)
        request_tile(Source, T, place, source_buffers, t_buffers, ready, tile + stride < tiles, worker, S)

        if not S.stored_gate:
            z = normalize(x, Vectors + S.norm_in_offset, eps, T.dtype, BLOCK)
        mbarrier.wait(weights_ready, 0)
        centered, rstd = center(t, t_eps)
        u = ()
        for index in gl.static_range(S.t_blocks):
            block = normalized_block(centered, rstd, Vectors + S.norm_out_offset, index)
            if S.gate_before:
                if S.stored_gate:
                    block *= gates[index].to(gl.float32)
                else:
                    gate = warpgroup_mma_wait(0, deps=[start_gate(z, weights, index, S)])
                    block = apply_gate(block, gate, Vectors, index, S)
            u = u + (to_operand(block, T.dtype, BLOCK),)

        for index in gl.static_range(S.x_blocks):
            if S.add_input:
                column = start + gl.arange(0, 64, layout=PAIRS)
                offset = batch.to(gl.int64) * x_batch + row.to(gl.int64) * x_row + column.to(gl.int64) * x_column
                channel = index * 64 + gl.arange(0, 64, layout=CHANNELS)
                residual = gl.load(X + offset[:, None] + channel[None, :], mask=(column < Y.shape[2])[:, None])
            y = start_linear(u, weights, index * S.t_blocks, gl.zeros([64, 64], gl.float32, BLOCK))
            if S.gate_before or S.stored_gate:
                y = warpgroup_mma_wait(0, deps=[y])
            else:
                y, gate = warpgroup_mma_wait(0, deps=[y, start_gate(z, weights, index, S)])
            if S.has_bias:
                y += per_channel(Vectors + S.out_bias_offset + index * 64)
            if not S.gate_before:
                if S.stored_gate:
                    y *= gates[index].to(gl.float32)
                else:
                    y = apply_gate(y, gate, Vectors, index, S)
            if S.add_input:
                y += residual.to(gl.float32)
            send(
                Y,
                [batch, row, start, index * 64],
                staging.index(worker * S.staging + sent % S.staging),
                y,
                False,
                S.staging,
            )
            sent += 1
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
    barriers = new_barriers(S.workers + 1, 1)
    wait_for_earlier_kernels()

    ready = barriers.index(S.workers)
    mbarrier.expect(ready, (OUT_BLOCKS + GATE_BLOCKS) * Output.block_type.nbytes)
    for index in range(OUT_BLOCKS):
        tma_load(Output, [index // S.t_blocks * 64, index % S.t_blocks * 64], ready, weights.index(index))
    if not S.stored_gate:
        for index in range(GATE_BLOCKS):
            corner = [(4 * S.t_blocks + index // S.x_blocks) * 64, index % S.x_blocks * 64]
            tma_load(Inputs, corner, ready, weights.index(OUT_BLOCKS + index))

    sizes, buffers = (tiles, tiles_per_row, x_batch, x_row, x_column), (weights, source_buffers, t_buffers, staging)
    run_workers(finish_worker, (Source, X, T, Vectors, Y, sizes, eps, t_eps, buffers, barriers), S)

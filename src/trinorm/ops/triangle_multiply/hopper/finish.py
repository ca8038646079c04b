"""The last stage on Hopper for widths up to 128: norm of the channel-first product, output gate and projection.

The gate is computed from x, and its product runs while the worker normalizes t.
"""

from dataclasses import dataclass

from trinorm.ops.triangle_multiply.hopper.blocks import (
    THREADS,
    as_matrix,
    center,
    load_residual,
    locate,
    new_barriers,
    new_boards,
    new_buffers,
    normalize,
    normalized_block,
    pairs_inside,
    prefetch,
    product_layout,
    publish_staging,
    read_pairs,
    read_planes,
    redeem_ticket,
    request_matrix,
    request_pairs,
    request_planes,
    split_blocks,
    start_linear,
    take_ticket,
    tanh,
    to_operand,
    wait_for_earlier_kernels,
    wait_for_staging,
    with_bias,
)
from trinorm.runtime.gluon import Constants, gl, gluon, mbarrier, tma_store, tma_store_wait, warpgroup_mma_wait


@dataclass(frozen=True)
class FinishShape(Constants):
    x_blocks: int
    t_blocks: int
    gate_before: bool
    add_input: bool
    has_bias: bool
    norm_in_offset: int  # into the vectors, halved wherever `tanh` needs that, as are the next four
    norm_out_offset: int
    out_bias_offset: int
    gate_bias_offset: int
    counter_offset: int
    follows_product: bool  # whether t is the only input that the kernel ahead writes
    discards_t: bool
    workers: int


@gluon.jit
def request_tile(X, T, place, xs, ts, ready, wanted, WORKER: gl.constexpr, S: gl.constexpr):
    mbarrier.expect(ready, S.x_blocks * X.block_type.nbytes + S.t_blocks * T.block_type.nbytes, pred=wanted)
    request_pairs(X, place, 0, xs, WORKER * S.x_blocks, ready, wanted, S.x_blocks)
    request_planes(T, place, 0, ts, WORKER * S.t_blocks, ready, wanted, S.t_blocks)


@gluon.jit
def discard(Spent, T, place, S: gl.constexpr):
    """Drop a tile of t from L2, one 128-byte line for each channel, so that it is never written to DRAM."""
    channel = gl.arange(0, 128, layout=THREADS) % (64 * S.t_blocks)
    Spent += place[0] * T.strides[0] + place[1] * T.strides[1] + place[2]
    gl.inline_asm_elementwise(
        "discard.global.L2 [$1], 128; // $0", "=r,l,~{memory}", [Spent + channel * T.strides[2]], gl.int32, False, 1
    )


@gluon.jit
def gate_factors(total, Biases, HAS_BIAS: gl.constexpr):
    halves, factors = split_blocks(total), ()
    for index in gl.static_range(len(halves)):
        factors = factors + (tanh(with_bias(halves[index], Biases + index * 64, HAS_BIAS)),)
    return factors


@gluon.jit
def finish_worker(tensors, sizes, x_strides, epsilons, memory, WORKER: gl.constexpr, S: gl.constexpr):
    X, Residual, T, Spent, Inputs, Output, Vectors, Y = tensors
    tiles, tiles_per_row = sizes
    gate_weights, out_weights, xs, ts, staging, barriers, boards = memory
    ready, weights_ready = barriers.index(WORKER), barriers.index(S.workers)
    GATES: gl.constexpr = Inputs.block_type.shape[0]

    tile = gl.program_id(0) * S.workers + WORKER
    place = locate(tile, Y.shape[1], tiles_per_row)
    if not S.follows_product:
        wait_for_earlier_kernels()
    mbarrier.expect(ready, S.x_blocks * X.block_type.nbytes + S.t_blocks * T.block_type.nbytes, pred=tile < tiles)
    request_pairs(X, place, 0, xs, WORKER * S.x_blocks, ready, tile < tiles, S.x_blocks)
    if WORKER == 0:
        mbarrier.expect(weights_ready, S.x_blocks * Inputs.block_type.nbytes + S.t_blocks * Output.block_type.nbytes)
        request_matrix(Inputs, 256 * S.t_blocks // GATES, gate_weights, 0, weights_ready, 1, S.x_blocks)
        request_matrix(Output, 0, out_weights, 0, weights_ready, 1, S.t_blocks)
    prefetch(Vectors + S.norm_in_offset, 128 * (S.x_blocks + S.t_blocks))
    if S.follows_product:
        wait_for_earlier_kernels()
    request_planes(T, place, 0, ts, WORKER * S.t_blocks, ready, tile < tiles, S.t_blocks)
    phase = gl.to_tensor(0)
    while tile < tiles:
        batch, row, start = place
        ticket = take_ticket(Vectors + S.counter_offset, tiles)
        mbarrier.wait(ready, phase)
        phase ^= 1
        x = read_pairs(xs, WORKER * S.x_blocks, S.x_blocks)
        z = normalize(x, Vectors + S.norm_in_offset, epsilons[0], T.dtype, product_layout(4, GATES))
        mbarrier.wait(weights_ready, 0)
        gate = start_linear(z, gate_weights, 0)
        t = read_planes(ts, WORKER * S.t_blocks, S.t_blocks)
        tile = redeem_ticket(ticket, boards.index(WORKER), S.workers)
        place = locate(tile, Y.shape[1], tiles_per_row)
        request_tile(X, T, place, xs, ts, ready, tile < tiles, WORKER, S)

        if S.discards_t:
            discard(Spent, T, (batch, row, start), S)
        centered, rstd = center(t, epsilons[1])
        gate = warpgroup_mma_wait(0, deps=[gate])
        if S.gate_before:
            factors = gate_factors(gate, Vectors + S.gate_bias_offset, S.has_bias)
        u = ()
        for index in gl.static_range(S.t_blocks):
            block = normalized_block(centered, rstd, Vectors + S.norm_out_offset, index)
            if S.gate_before:
                block = block * factors[index] + block
            u = u + (to_operand(block, T.dtype, product_layout(4, 64 * S.x_blocks)),)
        product = start_linear(u, out_weights, 0)
        if S.add_input:
            residuals, inside = (), pairs_inside(Y, (batch, row, start))
            for index in gl.static_range(S.x_blocks):
                residuals = residuals + (load_residual(Residual, x_strides, (batch, row, start), inside, index),)
        if not S.gate_before:
            factors = gate_factors(gate, Vectors + S.gate_bias_offset, S.has_bias)

        wait_for_staging(0)
        outputs = split_blocks(warpgroup_mma_wait(0, deps=[product]))
        for index in gl.static_range(S.x_blocks):
            y = with_bias(outputs[index], Vectors + S.out_bias_offset + index * 64, S.has_bias)
            if not S.gate_before:
                y = y * factors[index] + y
            if S.add_input:
                y += residuals[index].to(gl.float32)
            as_matrix(staging.index(WORKER * S.x_blocks + index)).store(y.to(Y.dtype))
        publish_staging()
        for index in gl.static_range(S.x_blocks):
            tma_store(Y, [batch, row, start, index * 64], staging.index(WORKER * S.x_blocks + index))
    tma_store_wait(0)


@gluon.jit(do_not_specialize=["tiles", "tiles_per_row"])
def finish_hopper_kernel(
    X, Residual, T, Spent, Inputs, Output, Vectors, Y, tiles, tiles_per_row, x_batch, x_row, x_column, eps, t_eps,
    S: gl.constexpr,
):  # fmt: skip
    memory = (
        new_buffers(Inputs, S.x_blocks),
        new_buffers(Output, S.t_blocks),
        new_buffers(X, S.workers * S.x_blocks),
        new_buffers(T, S.workers * S.t_blocks),
        new_buffers(Y, S.workers * S.x_blocks),
        new_barriers(S.workers + 1, 1),
        new_boards(S.workers),
    )
    tensors, sizes = (X, Residual, T, Spent, Inputs, Output, Vectors, Y), (tiles, tiles_per_row)
    x_strides, epsilons = (x_batch, x_row, x_column), (eps, t_eps)
    if S.workers == 1:
        finish_worker(tensors, sizes, x_strides, epsilons, memory, 0, S)
    else:
        gl.warp_specialize(
            [
                (finish_worker, (tensors, sizes, x_strides, epsilons, memory, 0, S)),
                (finish_worker, (tensors, sizes, x_strides, epsilons, memory, 1, S)),
            ],
            [4],
            [248],
        )

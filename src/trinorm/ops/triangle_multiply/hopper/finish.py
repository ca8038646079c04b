"""The last stage on Hopper for widths up to 128: norm of the channel-first product, output gate and projection.

The gate is computed from x, and its product runs while the worker normalizes t.
"""

from dataclasses import dataclass

from trinorm.blocks.hopper.activations import tanh
from trinorm.blocks.hopper.launching import pair_blocks
from trinorm.blocks.hopper.layouts import THREADS, new_buffers, product_layout, split_blocks
from trinorm.blocks.hopper.linear import start_linear, to_operand, with_bias
from trinorm.blocks.hopper.loader import load_matrix, open_loader
from trinorm.blocks.hopper.norm import center, normalize, normalized_block
from trinorm.blocks.hopper.product import stays_in_l2
from trinorm.blocks.hopper.ring import new_barriers
from trinorm.blocks.hopper.scale import load_scale
from trinorm.blocks.hopper.scheduler import TileQueue, locate, new_boards, run_workers, wait_for_earlier_kernels
from trinorm.blocks.hopper.staging import open_staging, publish, wait_for_staging
from trinorm.blocks.hopper.tiles import load_block, prefetch_vector, rows_inside
from trinorm.ops.triangle_multiply.hopper.configs import (
    FinishConfig,
    FinishShape,
    block_size,
    finish_constants,
    finish_fits,
    finish_settings,
    plane_blocks,
)
from trinorm.ops.triangle_multiply.hopper.planes import PLANES
from trinorm.ops.triangle_multiply.packing import Key
from trinorm.ops.triangle_multiply.stages import Finish
from trinorm.runtime.device import DeviceFacts
from trinorm.runtime.gluon import Blocks, gl, gluon, mbarrier, tma_store_wait, warpgroup_mma_wait
from trinorm.runtime.plan.record import Plan
from trinorm.runtime.sizes import ceil_div
from trinorm.tuning.store import configure
from trinorm.tuning.tunable import Tunable


@dataclass(frozen=True)
class ResidentFinishShape(FinishShape):
    follows_product: bool  # whether t is the only input that the kernel ahead writes
    discards_t: bool
    workers: int


def candidates(key: Key, facts: DeviceFacts) -> list[FinishConfig]:
    width, hidden = key.width // 64, key.hidden // 64
    # Two blocks run one copy of the code, which the instruction cache rewards. Two workers share the weights.
    configs = [FinishConfig(2, 1, width), FinishConfig(1, 2, width)] if hidden <= 2 else []
    weights, tile = width * (hidden + (hidden if key.gate_before else width)), hidden + width * block_size(key.dtype)
    return [config for config in configs if finish_fits(key, config, weights, tile, facts)]


TUNABLE = Tunable("triangle.finish_hopper", Key, candidates)


def launch(plan: Plan, stage: Finish) -> None:
    packed, x, t, _, scale, y, _, spends_t = stage
    config, settings = configure(plan, TUNABLE, packed.key(x, y)), finish_settings(stage)
    matrices = Blocks(packed.inputs, (packed.gate_width, 64)), Blocks(packed.output, (packed.width, 64))
    plan.launch(
        finish_hopper_kernel,
        (min(plan.facts.sm_count * config.blocks, ceil_div(settings["tiles"], config.workers)),),
        *(pair_blocks(x), x, plane_blocks(t), t, *matrices, packed.vectors, scale, pair_blocks(y)),
        **settings,
        eps=packed.options.eps,
        S=ResidentFinishShape(
            **finish_constants(stage),
            follows_product=spends_t,
            discards_t=spends_t and stays_in_l2(t),
            workers=config.workers,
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
def gate_factors(total, Biases, HAS_BIAS: gl.constexpr):
    blocks, factors = split_blocks(total), ()
    for index in gl.static_range(len(blocks)):
        factors = factors + (tanh(with_bias(blocks[index], Biases + index * 64, HAS_BIAS)),)
    return factors


@gluon.jit
def finish_worker(arguments, WORKER: gl.constexpr, S: gl.constexpr):
    tensors, sizes, x_strides, scale_strides, epsilons, memory = arguments
    X, Residual, T, Spent, Inputs, Output, Vectors, Scale, Y = tensors
    tiles, tiles_per_row = sizes
    gate_weights, out_weights, x_buffers, t_buffers, y_buffers, barriers, boards = memory
    ready, weights_ready = barriers.index(WORKER), barriers.index(S.workers)
    xs = open_loader(X, x_buffers, ready, WORKER, S.x_blocks)
    ts = open_loader(T, t_buffers, ready, WORKER, S.t_blocks, PLANES)
    ys = open_staging(Y, y_buffers, WORKER, S.x_blocks)
    queue = TileQueue(Vectors + S.counter, tiles, boards, WORKER)
    GATES: gl.constexpr = Inputs.block_type.shape[0]
    # `tanh` needs halves of the gate, and of whatever the gate multiplies.
    NormIn, NormOut = Vectors + (S.halves + S.norm_in), Vectors + (S.halves + S.norm_out)
    GateBias, OutBias = Vectors + (S.halves + S.gate_bias), Vectors + (S.out_bias + (0 if S.gate_before else S.halves))

    tile = queue.first_tile()
    following = locate(tile, Y.shape[1], tiles_per_row)
    if not S.follows_product:
        wait_for_earlier_kernels()
    xs.expect_with(ts, tile < tiles)
    xs.load(following, tile < tiles)
    if WORKER == 0:
        mbarrier.expect(weights_ready, S.x_blocks * Inputs.block_type.nbytes + S.t_blocks * Output.block_type.nbytes)
        load_matrix(Inputs, 256 * S.t_blocks // GATES, gate_weights, weights_ready, 1, S.x_blocks)
        load_matrix(Output, 0, out_weights, weights_ready, 1, S.t_blocks)
    prefetch_vector(NormIn, 128 * (S.x_blocks + S.t_blocks))
    if S.follows_product:
        wait_for_earlier_kernels()
    ts.load(following, tile < tiles)
    while tile < tiles:
        place, ticket = following, queue.take()
        xs.wait()
        xs = xs.next()
        z = normalize(xs.read(), NormIn, epsilons[0], T.dtype, product_layout(64, GATES))
        mbarrier.wait(weights_ready, 0)
        gate = start_linear(z, gate_weights, 0)
        t = ts.read()
        tile = queue.redeem(ticket)
        following = locate(tile, Y.shape[1], tiles_per_row)
        xs.expect_with(ts, tile < tiles)
        xs.load(following, tile < tiles)
        ts.load(following, tile < tiles)

        if S.discards_t:
            discard(Spent, T, place, S)
        centered, rstd = center(t, epsilons[1])
        gate = warpgroup_mma_wait(0, deps=[gate])
        if S.gate_before:
            factors = gate_factors(gate, GateBias, S.has_bias)
        u = ()
        for index in gl.static_range(S.t_blocks):
            block = normalized_block(centered, rstd, NormOut, index)
            if S.gate_before:
                block = block * factors[index] + block
            u = u + (to_operand(block, T.dtype, product_layout(64, 64 * S.x_blocks)),)
        product = start_linear(u, out_weights, 0)
        if S.add_input:
            residuals, inside = (), rows_inside(Y, place)
            for index in gl.static_range(S.x_blocks):
                residuals = residuals + (load_block(Residual, x_strides, place, inside, index),)
        if not S.gate_before:
            factors = gate_factors(gate, GateBias, S.has_bias)

        wait_for_staging(0)
        outputs = split_blocks(warpgroup_mma_wait(0, deps=[product]))
        for index in gl.static_range(S.x_blocks):
            y = with_bias(outputs[index], OutBias + index * 64, S.has_bias)
            if not S.gate_before:
                y = y * factors[index] + y
            if S.scale_form:
                y *= load_scale(Scale, scale_strides, place, Y.shape, y, index * 64, S.scale_form)
            if S.add_input:
                y += residuals[index].to(gl.float32)
            ys.put(index, y)
        publish()
        for index in gl.static_range(S.x_blocks):
            ys.store(index, place, index * 64)
    tma_store_wait(0)


@gluon.jit(do_not_specialize=["tiles", "tiles_per_row", "scale_batch", "scale_row"])
def finish_hopper_kernel(
    X, Residual, T, Spent, Inputs, Output, Vectors, Scale, Y,
    tiles, tiles_per_row, x_batch, x_row, x_column, scale_batch, scale_row, scale_column, eps, t_eps, S: gl.constexpr,
):  # fmt: skip
    memory = (
        new_buffers(Inputs, S.x_blocks),
        new_buffers(Output, S.t_blocks),
        new_buffers(X, S.workers * S.x_blocks),
        new_buffers(T, S.workers * S.t_blocks),
        new_buffers(Y, S.workers * S.x_blocks),
        new_barriers(S.workers + 1),
        new_boards(S.workers),
    )
    # Workers cannot be passed None, so an absent scale gets a stand-in that they never touch.
    tensors = (X, Residual, T, Spent, Inputs, Output, Vectors, Scale if S.scale_form else Vectors, Y)
    x_strides, scale_strides = (x_batch, x_row, x_column), (scale_batch, scale_row, scale_column)
    arguments = (tensors, (tiles, tiles_per_row), x_strides, scale_strides, (eps, t_eps), memory)
    run_workers(finish_worker, arguments, S.workers, S)

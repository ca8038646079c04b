"""The last stage on Hopper: the gate, the output projection, the update's scale and the residual sum."""

from dataclasses import dataclass
from typing import Any

from torch import Tensor

from trinorm.blocks.hopper.activations import sigmoid
from trinorm.blocks.hopper.launching import pair_blocks
from trinorm.blocks.hopper.layouts import new_buffers, product_layout, split_blocks, widen
from trinorm.blocks.hopper.linear import new_sum, start_linear, to_operand, with_bias
from trinorm.blocks.hopper.loader import load_matrix, open_loader
from trinorm.blocks.hopper.norm import normalize
from trinorm.blocks.hopper.ring import new_barriers
from trinorm.blocks.hopper.scale import load_scale, scale_form
from trinorm.blocks.hopper.scheduler import TileQueue, locate, new_boards, run_workers, wait_for_earlier_kernels
from trinorm.blocks.hopper.staging import open_staging, publish, wait_for_staging
from trinorm.blocks.hopper.tiles import prefetch_vector
from trinorm.blocks.triton.tiles import named_strides
from trinorm.ops.triangle_attention.hopper.tiles import Widths, tiled, widths_of
from trinorm.ops.triangle_attention.packing import Packed
from trinorm.runtime.gluon import Blocks, gl, gluon, mbarrier, tma_store_wait, warpgroup_mma, warpgroup_mma_wait
from trinorm.runtime.plan.record import Plan


@dataclass(frozen=True)
class Ending(Widths):
    has_out_bias: bool
    scale_form: int
    add_input: bool


def finish(plan: Plan, x: Tensor, attended: Tensor, scale: Tensor | None, packed: Packed, y: Tensor) -> None:
    """`y` may be `x`."""
    grid, settings = tiled(plan, x, packed.options.eps)
    forms: dict[str, Any] = {"has_out_bias": packed.out_bias is not None, "scale_form": scale_form(scale)}
    plan.launch(
        attention_finish_hopper_kernel,
        grid,
        *(pair_blocks(x), pair_blocks(attended), Blocks(packed.maps, (packed.hidden, 64))),
        *(Blocks(packed.out, (64, x.shape[3])), packed.norm),
        # Workers cannot be passed None, so what is absent gets a stand-in that they never touch.
        *(packed.norm if each is None else each for each in (packed.map_biases, packed.out_bias, scale)),
        *(packed.counter, pair_blocks(y)),
        **settings,
        **named_strides("scale", scale),
        S=Ending(**widths_of(x, packed), **forms, add_input=packed.options.add_input),
    )


@gluon.jit
def attention_finish_worker(arguments, WORKER: gl.constexpr, S: gl.constexpr):
    tensors, sizes, scale_strides, memory = arguments
    X, Attended, Maps, Out, Norm, Biases, OutBias, Scale, Counter, Y = tensors
    tiles, tiles_per_row, eps = sizes
    gate_weights, out_weights, x_buffers, value_buffers, y_buffers, barriers, boards = memory
    ready, weights_ready = barriers.index(WORKER), barriers.index(2)
    UNITS: gl.constexpr = S.hidden // 64
    xs, values = (
        open_loader(X, x_buffers, ready, WORKER, S.blocks),
        open_loader(Attended, value_buffers, ready, WORKER, UNITS),
    )
    ys, queue = open_staging(Y, y_buffers, WORKER, S.blocks), TileQueue(Counter, tiles, boards, WORKER)

    tile = queue.first_tile()
    following = locate(tile, X.shape[1], tiles_per_row)
    wait_for_earlier_kernels()
    xs.expect_with(values, tile < tiles)
    xs.load(following, tile < tiles)
    values.load(following, tile < tiles)
    if WORKER == 0:
        mbarrier.expect(weights_ready, S.blocks * Maps.block_type.nbytes + UNITS * Out.block_type.nbytes)
        load_matrix(Maps, 3, gate_weights, weights_ready, 1, S.blocks)
        load_matrix(Out, 0, out_weights, weights_ready, UNITS, 1)
    prefetch_vector(Norm, 128 * S.blocks)
    while tile < tiles:
        place, ticket = following, queue.take()
        xs.wait()
        xs = xs.next()
        x = xs.read()
        z = normalize(x, Norm, eps, Maps.dtype, product_layout(64, S.hidden))
        mbarrier.wait(weights_ready, 0)
        started = start_linear(z, gate_weights, 0)
        attended = values.read()
        tile = queue.redeem(ticket)
        following = locate(tile, X.shape[1], tiles_per_row)
        xs.expect_with(values, tile < tiles)
        xs.load(following, tile < tiles)
        values.load(following, tile < tiles)

        gates, gated, total = split_blocks(warpgroup_mma_wait(0, deps=[started])), (), new_sum(64, 64 * S.blocks)
        for index in gl.static_range(UNITS):
            gate = sigmoid(with_bias(gates[index], Biases + 3 * S.hidden + 64 * index, S.has_biases))
            gated = gated + (to_operand(gate * widen(attended[index]), Maps.dtype, product_layout(64, 64 * S.blocks)),)
        for index in gl.static_range(UNITS):
            total = warpgroup_mma(gated[index], out_weights.index(index), total, use_acc=index > 0, is_async=True)
        wait_for_staging(0)
        outputs = split_blocks(warpgroup_mma_wait(0, deps=[total]))
        for index in gl.static_range(S.blocks):
            y = with_bias(outputs[index], OutBias + 64 * index, S.has_out_bias)
            if S.scale_form:
                y *= load_scale(Scale, scale_strides, place, Y.shape, y, 64 * index, S.scale_form)
            ys.put(index, y + widen(x[index]) if S.add_input else y)
        publish()
        for index in gl.static_range(S.blocks):
            ys.store(index, place, 64 * index)
    tma_store_wait(0)


@gluon.jit(do_not_specialize=["tiles", "tiles_per_row", "scale_batch", "scale_row", "scale_column"])
def attention_finish_hopper_kernel(
    X, Attended, Maps, Out, Norm, Biases, OutBias, Scale, Counter, Y,
    tiles, tiles_per_row, scale_batch, scale_row, scale_column, eps, S: gl.constexpr,
):  # fmt: skip
    memory = (
        new_buffers(Maps, S.blocks),
        new_buffers(Out, S.hidden // 64),
        new_buffers(X, 2 * S.blocks),
        new_buffers(Attended, 2 * S.hidden // 64),
        new_buffers(Y, 2 * S.blocks),
        new_barriers(3),
        new_boards(2),
    )
    tensors = (X, Attended, Maps, Out, Norm, Biases, OutBias, Scale, Counter, Y)
    arguments = (tensors, (tiles, tiles_per_row, eps), (scale_batch, scale_row, scale_column), memory)
    run_workers(attention_finish_worker, arguments, 2, S)

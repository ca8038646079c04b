"""The first stage on Hopper: the norm, and then q, k and v, or the bias, or both."""

from dataclasses import dataclass

from torch import Tensor

from trinorm.blocks.hopper.launching import pair_blocks
from trinorm.blocks.hopper.layouts import indices, new_buffers, product_layout, split_blocks
from trinorm.blocks.hopper.linear import start_linear, with_bias
from trinorm.blocks.hopper.loader import load_matrix, open_loader
from trinorm.blocks.hopper.norm import normalize
from trinorm.blocks.hopper.ring import new_barriers
from trinorm.blocks.hopper.scheduler import TileQueue, locate, new_boards, run_workers, wait_for_earlier_kernels
from trinorm.blocks.hopper.staging import open_staging
from trinorm.blocks.hopper.tiles import prefetch_vector
from trinorm.ops.triangle_attention.hopper.tiles import Widths, tiled, widths_of
from trinorm.ops.triangle_attention.packing import MOST_HOPPER_HEADS, Packed
from trinorm.runtime.gluon import Blocks, gl, gluon, mbarrier, tma_store_wait, warpgroup_mma_wait
from trinorm.runtime.plan.record import Plan


@dataclass(frozen=True)
class Projection(Widths):
    maps: int  # three, or none
    heads: int  # of the bias, or none
    staging: int


def project(plan: Plan, x: Tensor, packed: Packed, qkv: Tensor | None, pair: Tensor | None) -> None:
    """`pair` is `[batch, head, row, column]`, and its columns are padded to a multiple of 16."""
    grid, settings = tiled(plan, x, packed.options.eps)
    maps, heads = 3 * (qkv is not None), 0 if pair is None else pair.shape[1]
    of_pair = Blocks(packed.maps[4 * packed.hidden :], (MOST_HOPPER_HEADS, 64))
    # Workers cannot be passed None, so what is absent gets a stand-in that they never touch.
    plan.launch(
        attention_project_hopper_kernel,
        grid,
        *(pair_blocks(x), Blocks(packed.maps, (packed.hidden, 64)) if maps else of_pair, of_pair, packed.norm),
        *(packed.norm if packed.map_biases is None else packed.map_biases, packed.counter),
        *(of_pair if qkv is None else pair_blocks(qkv), packed.norm if pair is None else pair),
        **settings,
        S=Projection(
            **widths_of(x, packed), maps=maps, heads=heads, staging=(4 if x.itemsize == 2 else 3) if maps else 1
        ),
    )


@gluon.jit
def store_bias(Pair, product, Biases, place, shape, S: gl.constexpr):
    rows, padded = shape[1], gl.cdiv(shape[2], 16).to(gl.int64) * 16
    column, head = (place[2] + indices(product, 0))[:, None], indices(product, 1)[None, :]
    if S.has_biases:
        product += gl.load(Biases + head)
    Pair += ((place[0] * S.heads + head).to(gl.int64) * rows + place[1]) * padded + column
    gl.store(Pair, gl.where(column < shape[2], product, 0.0), (column < padded) & (head < S.heads))


@gluon.jit
def attention_project_worker(arguments, WORKER: gl.constexpr, S: gl.constexpr):
    tensors, sizes, memory = arguments
    X, Maps, PairMap, Norm, Biases, Counter, QKV, Pair = tensors
    tiles, tiles_per_row, eps = sizes
    weights, pair_weights, x_buffers, qkv_buffers, barriers, boards = memory
    xs, weights_ready = open_loader(X, x_buffers, barriers.index(WORKER), WORKER, S.blocks), barriers.index(2)
    staging, queue = open_staging(QKV, qkv_buffers, WORKER, S.staging), TileQueue(Counter, tiles, boards, WORKER)
    OF_PAIR: gl.constexpr = product_layout(64, PairMap.block_type.shape[0])

    tile = queue.first_tile()
    following = locate(tile, X.shape[1], tiles_per_row)
    wait_for_earlier_kernels()
    xs.request(following, tile < tiles)
    if WORKER == 0:
        mbarrier.expect(weights_ready, S.blocks * (S.maps * Maps.block_type.nbytes + PairMap.block_type.nbytes))
        load_matrix(PairMap, 0, pair_weights, weights_ready, 1, S.blocks)
        load_matrix(Maps, 0, weights, weights_ready, S.maps, S.blocks)
    prefetch_vector(Norm, 128 * S.blocks)
    while tile < tiles:
        place, ticket = following, queue.take()
        xs.wait()
        xs = xs.next()
        z = normalize(xs.read(), Norm, eps, Maps.dtype, product_layout(64, Maps.block_type.shape[0]))
        tile = queue.redeem(ticket)
        following = locate(tile, X.shape[1], tiles_per_row)
        xs.request(following, tile < tiles)

        mbarrier.wait(weights_ready, 0)
        if S.heads:
            operands = ()
            for index in gl.static_range(S.blocks):
                operands = operands + (gl.convert_layout(z[index], gl.DotOperandLayout(0, OF_PAIR, 2), True),)
            bias = warpgroup_mma_wait(0, deps=[start_linear(operands, pair_weights, 0)])
            store_bias(Pair, bias, Biases + 4 * S.hidden, place, X.shape, S)
        if S.maps:
            for turn in range(S.maps):
                results = split_blocks(warpgroup_mma_wait(0, deps=[start_linear(z, weights, turn * S.blocks)]))
                for index in gl.static_range(len(results)):
                    channel = turn * S.hidden + 64 * index
                    staging = staging.send(place, channel, with_bias(results[index], Biases + channel, S.has_biases))
    tma_store_wait(0)


@gluon.jit(do_not_specialize=["tiles", "tiles_per_row"])
def attention_project_hopper_kernel(
    X, Maps, PairMap, Norm, Biases, Counter, QKV, Pair, tiles, tiles_per_row, eps, S: gl.constexpr
):
    memory = (
        new_buffers(Maps, 3 * S.blocks),
        new_buffers(PairMap, S.blocks),
        new_buffers(X, 2 * S.blocks),
        new_buffers(QKV, 2 * S.staging),
        new_barriers(3),
        new_boards(2),
    )
    tensors = (X, Maps, PairMap, Norm, Biases, Counter, QKV, Pair)
    run_workers(attention_project_worker, (tensors, (tiles, tiles_per_row, eps), memory), 2, S)

"""The gradients on Hopper that sum over hidden units: those of x and of the norm. `down`'s bias comes along."""

from torch import Tensor

from trinorm.blocks.hopper.layouts import PLAIN, indices, new_buffers, product_layout, widen
from trinorm.blocks.hopper.linear import new_sum, start_product, to_operand
from trinorm.blocks.hopper.norm import affine, load_norm, spread, standardize, through_standardize
from trinorm.blocks.hopper.ring import keep_barriers
from trinorm.blocks.hopper.scheduler import wait_for_earlier_kernels
from trinorm.blocks.hopper.staging import open_staging
from trinorm.blocks.hopper.tiles import load_mask, prefetch_tile
from trinorm.ops.transition.hopper.chunks import (
    add_product,
    load_tile,
    new_chunks,
    rounds,
    rows_before,
    split_maps,
    store_tile,
    stream_chunks,
    streaming_launch,
)
from trinorm.ops.transition.hopper.hidden import map_gradients
from trinorm.ops.transition.matrices import Matrices
from trinorm.ops.transition.packing import Packed, new_shares
from trinorm.ops.transition.reference import Options
from trinorm.runtime.gluon import Blocks, barrier, gl, gluon, tma_store_wait, warpgroup_mma_wait
from trinorm.runtime.plan.record import Plan, Tensors


def input_gradient(
    plan: Plan, rows: Matrices, packed: Packed, options: Options, trains: bool
) -> tuple[Tensor, Tensor, Tensors]:
    """Writes dx. If it `trains`, also what it returns: z, `mask * dy`, and the shares of the vectors' gradients."""
    (x, mask, dy, dx), width, dtype = rows, rows.x.shape[1], packed.maps.dtype
    plan.require(dtype.itemsize == 2, "its backward pass needs bfloat16 or float16 arithmetic")
    plan.require(dy.shape[1] == width <= 128, "its backward pass needs x and the result equally wide, up to 128")
    grid, weights, settings = streaming_launch(
        plan, rows, packed, options, workers=2, chunk=32, worker_bytes=2 * 64 * width * 2
    )
    z = plan.new(x.shape if trains else (1, width), dtype)
    upstream = plan.new(x.shape, dtype) if trains and (mask is not None or dy.dtype != dtype) else None
    norm, down_bias = new_shares(plan, 8 * grid[0], packed.norm, packed.down_bias)
    plan.launch(
        transition_input_gradient_kernel,
        grid,
        *(x, dy, dx, Blocks(z, (64, width)), Blocks(z if upstream is None else upstream, (64, width))),
        *(norm, down_bias, *weights),
        **settings,
        TRAINS=trains,
        WRITES_UPSTREAM=upstream is not None,
    )
    shares = {"norm_weight": norm[:, 0], "norm_bias": norm[:, 1], "down_bias": down_bias}
    return z, dy if upstream is None else upstream, shares


@gluon.jit
def column_sums(values):
    """Each warp's own, as `[32, C / 8]` with the columns in order, so that no warp waits for another.

    Eight threads hold a column. In each step a thread hands half of its columns to one of them, and gets as many back.
    """
    values = gl.sum(values.reshape([4, 2, 8, values.shape[1]]), 1).reshape([32, values.shape[1]])
    for step in gl.static_range(3):
        left, right = values.reshape([32, 2, values.shape[1] // 2]).permute((0, 2, 1)).split()
        keeps_left = (indices(left, 0) & (4 >> step) == 0)[:, None]
        values = gl.where(keeps_left, left, right) + gl.inline_asm_elementwise(
            "shfl.sync.bfly.b32 $0, $1, $2, 31, -1;", "=r,r,r",
            [gl.where(keeps_left, right, left), gl.to_tensor(16 >> step)], gl.float32, False, 1,
        )  # fmt: skip
    return values


@gluon.jit
def store_sums(Shares, step, WORKER: gl.constexpr, sums):
    """A share for each warp."""
    part = indices(sums, 0)[:, None]
    share = 8 * gl.program_id(0) + 4 * WORKER + part // 8
    gl.store(Shares + share * step + part % 8 * sums.shape[1] + indices(sums, 1)[None, :], sums)


@gluon.jit
def side_by_side(gradients):
    """As the maps lie in a chunk."""
    joined = gradients[0]
    if len(gradients) == 2:
        joined = gl.join(joined, gradients[1]).permute((0, 2, 1)).reshape([64, 2 * joined.shape[1]])
    return joined


@gluon.jit
def input_gradient_worker(
    tensors, sizes, norm, chunks, memory,
    WORKER: gl.constexpr, S: gl.constexpr, TRAINS: gl.constexpr, WRITES_UPSTREAM: gl.constexpr,
):  # fmt: skip
    X, DY, DX, Z, Upstream, NormShares, BiasShares, Mask, MapBiases = tensors
    rows, x_step, mask_step, y_step, eps = sizes
    C: gl.constexpr = S.width
    TILE: gl.constexpr = product_layout(64, C)
    x_hat_buffer, staging = memory[0].index(WORKER), open_staging(Z, memory[1], WORKER, 1)
    d_weight = column_sums(new_sum(64, C))
    d_bias, d_down_bias = d_weight, d_weight

    chunks = chunks.start()
    first, stride = rounds(S)
    for start in range(first, rows, stride):
        row = start + 64 * WORKER
        inside = rows_before(rows, row, C)
        x = load_tile(X, x_step, row, rows, C)
        upstream = load_tile(DY, y_step, row, rows, C)
        if S.has_mask:
            upstream = widen(upstream) * load_mask(Mask, (mask_step,), (row,), inside).to(gl.float32)[:, None]
        upstream = to_operand(upstream, Z.dtype, product_layout(64, S.chunk))
        if WRITES_UPSTREAM:
            staging.to(Upstream).send((row,), 0, gl.convert_layout(upstream, TILE, assert_trivial=True))
        # Matrices past the end must add zeros to the sums, and with eps = 0 they would become NaN.
        x_hat, rstd = standardize(x, gl.where(inside, eps, 1.0), 1)
        x_hat_buffer.store(x_hat.to(Z.dtype))
        z = to_operand(affine(x_hat, norm, 1), Z.dtype, product_layout(64, S.chunk * S.maps))
        if TRAINS:
            staging.send((row,), 0, gl.convert_layout(z, TILE, assert_trivial=True))
            if S.has_down_bias:
                d_down_bias += column_sums(widen(gl.convert_layout(upstream, TILE, assert_trivial=True)))

        dz = new_sum(64, C)
        for unit in range(0, S.hidden, S.chunk):
            # Any earlier, and other tiles would push them out of L2 again.
            if unit == gl.maximum(S.hidden - 4 * S.chunk, 0):
                prefetch_tile(X, (x_step,), (row + stride,), rows, C)
                prefetch_tile(DY, (y_step,), (row + stride,), rows, C)
                if S.add_input:
                    prefetch_tile(DY, (y_step,), (row,), rows, C)
            started = chunks.start_maps(z), start_product(upstream, chunks.down().permute((1, 0)))
            product, d_hidden = warpgroup_mma_wait(0, deps=started)
            gradients = map_gradients(split_maps(product, MapBiases + unit, S), d_hidden, Z.dtype, S.relu)
            dz = add_product(dz, side_by_side(gradients), chunks.maps())
            chunks = chunks.release()

        if TRAINS:
            d_weight += column_sums(dz * widen(x_hat_buffer.load(TILE)))
            d_bias += column_sums(dz)
        dx = through_standardize(dz * spread(norm[0], dz, 1), x_hat_buffer.load(TILE), rstd, 1)
        if S.add_input:
            dx += widen(load_tile(DY, y_step, row, rows, C))
        store_tile(DX, C, row, rows, dx)

    store_sums(NormShares, 2 * C, WORKER, d_weight)
    store_sums(NormShares + C, 2 * C, WORKER, d_bias)
    if S.has_down_bias:
        store_sums(BiasShares, C, WORKER, d_down_bias)
    tma_store_wait(0)


@gluon.jit(do_not_specialize=["rows"])
def transition_input_gradient_kernel(
    X, DY, DX, Z, Upstream, NormShares, BiasShares, Norm, Mask, MapBiases, DownBias, Maps, Down,
    rows, x_step, mask_step, y_step, eps, S: gl.constexpr, TRAINS: gl.constexpr, WRITES_UPSTREAM: gl.constexpr,
):  # fmt: skip
    chunks, memory = new_chunks(Maps, Down, S), (new_buffers(Z, 2), new_buffers(Z, 2))
    wait_for_earlier_kernels()
    norm = load_norm(Norm, S.width, PLAIN)
    barrier()
    tensors = X, DY, DX, Z, Upstream, NormShares, BiasShares, Mask, MapBiases
    sizes = rows, x_step, mask_step, y_step, eps
    gl.warp_specialize(
        [
            (input_gradient_worker, (tensors, sizes, norm, chunks, memory, 0, S, TRAINS, WRITES_UPSTREAM)),
            (input_gradient_worker, (tensors, sizes, norm, chunks, memory, 1, S, TRAINS, WRITES_UPSTREAM)),
            (stream_chunks, (Maps, Down, chunks, rows, S)),
        ],
        [4, 1],
        [240, 24],
    )
    keep_barriers(chunks.ring)

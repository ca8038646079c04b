"""The first stage's backward on Hopper for C = H = 256, for both sides. A worker holds its tile of dz in registers."""

from dataclasses import dataclass

from trinorm.blocks.hopper.activations import sigmoid
from trinorm.blocks.hopper.launching import pair_blocks
from trinorm.blocks.hopper.layouts import BLOCK, halves, side_by_side, widen
from trinorm.blocks.hopper.linear import as_operand, new_sum, with_bias
from trinorm.blocks.hopper.loader import open_loader
from trinorm.blocks.hopper.norm import statistics
from trinorm.blocks.hopper.scheduler import locate, run_fed_workers, wait_for_earlier_kernels
from trinorm.blocks.hopper.staging import open_staging, wait_for_staging
from trinorm.blocks.hopper.tiles import load_block, load_mask, rows_inside
from trinorm.blocks.triton.tiles import named_strides
from trinorm.ops.triangle_multiply.hopper.configs import PackedShape, packed_constants, plane_blocks
from trinorm.ops.triangle_multiply.hopper.planes import PLANES
from trinorm.ops.triangle_multiply.hopper.streamed_backward import (
    BLOCKS,
    SIZES,
    WIDTH,
    Sweep,
    input_gradient,
    new_memory,
    normalize_in_place,
    operand_in,
    rotated,
    send_gradients,
    start_norm_backward,
    stream_weights,
    through_gate,
)
from trinorm.ops.triangle_multiply.rows import SIDE_MAPS
from trinorm.ops.triangle_multiply.stages import ProjectBackward
from trinorm.runtime.gluon import (
    Blocks,
    barrier,
    gl,
    gluon,
    tma_store_wait,
    warpgroup_mma,
    warpgroup_mma_wait,
)
from trinorm.runtime.plan.record import Plan


@dataclass(frozen=True)
class StreamedProjectBackwardShape(PackedShape):
    has_mask: bool
    has_residual: bool
    sums_norm: bool


def launch(plan: Plan, stage: ProjectBackward) -> None:
    packed, x, mask, gradient_of, dz, residual, dx, totals = stage
    d_sides = gradient_of("left"), gradient_of("right")
    sweep = Sweep(plan, packed, x, d_sides[0], "norm_in", [packed.width, 4 * packed.hidden], totals)
    pointers = [*map(pair_blocks, (x, dz, dx)), *map(plane_blocks, d_sides), Blocks(packed.inputs, (128, 64))]
    shape = StreamedProjectBackwardShape(
        **packed_constants(packed),
        has_mask=mask is not None,
        has_residual=residual is not None,
        sums_norm=sweep.sums_norm,
    )
    for block, (z, d_maps) in sweep.blocks:
        sweep.launch(
            project_backward_streamed_hopper_kernel,
            block,
            (*pointers, packed.vectors, mask, residual),
            (z, d_maps),
            **named_strides("factor", mask),
            **named_strides("residual", residual),
            eps=packed.options.eps,
            S=shape,
        )
        sweep.sums.add(block, SIDE_MAPS, d_maps, z)
    sweep.write_totals()


@gluon.jit
def apply_group(z, weights, ring):
    """The product with the ring's next slots, which stay full for `add_transposed`."""
    total = new_sum(64, 128)
    for index in gl.static_range(BLOCKS):
        ring.wait()
        block = weights.index(ring.slot).permute((1, 0))
        total, ring = warpgroup_mma(z[index], block, total, use_acc=index > 0, is_async=True), ring.next()
    return warpgroup_mma_wait(0, deps=[total])


@gluon.jit
def add_transposed(dz, gradient, weights, ring):
    started, added, ahead = (), (), ring
    for index in gl.static_range(BLOCKS):
        started = started + (warpgroup_mma(gradient, weights.index(ahead.slot), dz[index], is_async=True),)
        ahead = ahead.next()
    for index in gl.static_range(BLOCKS):
        added = added + (warpgroup_mma_wait(BLOCKS - 1 - index, deps=[started[index], gradient])[0],)
        ring.release()
        ring = ring.next()
    return added, ring


@gluon.jit
def project_backward_worker(arguments, WORKER: gl.constexpr, S: gl.constexpr):
    maps, sizes, tensors, mask_strides, residual_strides, eps, memory = arguments
    X, DZ, DX, DA, DB, Vectors, Mask, Residual, Z, DMaps, Shares = tensors
    tiles, first, tiles_per_row, padded_rows = sizes
    buffers, upstream_buffers, staging_buffers, barriers = memory
    xs = open_loader(X, buffers, barriers.index(3 * WORKER), WORKER, BLOCKS)
    dzs = open_loader(DZ, staging_buffers, barriers.index(3 * WORKER + 1), WORKER, 2)
    das = open_loader(DA, upstream_buffers, barriers.index(3 * WORKER + 2), WORKER, 1, PLANES)
    dbs = open_loader(DB, upstream_buffers, barriers.index(3 * WORKER + 2), WORKER, 1, PLANES)
    staging = open_staging(DX, staging_buffers, WORKER, 2)
    weights, ring, stride = maps[1], maps[2].for_consumer(), gl.num_programs(0) * 2
    NormIn = Vectors + S.norm_in

    following = locate(first + gl.program_id(0) * 2 + WORKER, padded_rows, tiles_per_row)
    xs.request(following, True)
    for tile in range(gl.program_id(0) * 2, tiles, stride):
        place, row = following, (tile + WORKER) * 64
        inside = rows_inside(X, place)
        mask = load_mask(Mask, mask_strides, place, inside, S.has_mask)
        das.request(place, True)
        # dz comes through the staging buffers, half at a time.
        wait_for_staging(0)
        dzs.request(place, True)
        dz = ()
        # With eps = 0, the padding would become NaN.
        xs.wait()
        stats = statistics(xs, gl.where(inside, eps, 1.0))
        dzs.wait()
        earlier, dzs = dzs.read(), dzs.next()
        barrier()  # every warp has read what the buffers held
        dzs.request(place, True, 2)
        normalize_in_place(xs, stats, NormIn, Z, row)
        xs = xs.next()
        dzs.wait()
        earlier, dzs, mask = earlier + dzs.read(), dzs.next(), mask.to(gl.float32)[:, None]
        for index in gl.static_range(BLOCKS):
            dz = dz + (widen(earlier[index]),)
        for group in range(2 * BLOCKS):
            value, gate = halves(apply_group(operand_in(xs), weights, ring))
            das.wait()
            upstream, das = widen(das.read_block(0)) * mask, das.next()
            if X.dtype == gl.float16:
                # A masked pair's gradient can overflow, and then its product with zero is not zero.
                upstream = gl.where(mask == 0, 0.0, upstream)
            Biases = Vectors + S.biases + group * 128
            value, gate = with_bias(value, Biases, S.has_bias), with_bias(gate, Biases + 64, S.has_bias)
            d_value, d_gate = through_gate(upstream, value, sigmoid(gate), X.dtype)
            channel = group // BLOCKS * WIDTH + group * 64
            send_gradients(staging, DMaps, channel, d_value, DMaps, channel + WIDTH, d_gate, row)
            das.request(place, group + 1 < BLOCKS, group + 1)
            dbs.request(place, (group + 1) // BLOCKS == 1, group + 1 - BLOCKS)
            xs.request(place, group + 1 == 2 * BLOCKS)
            dz, ring = add_transposed(dz, as_operand(side_by_side(d_value, d_gate), X.dtype, BLOCK), weights, ring)

        dz, means = start_norm_backward(dz, xs, stats, NormIn, Shares, staging, S.sums_norm)
        for index in range(BLOCKS):
            dx, dz = input_gradient(dz[0], means, xs, index, stats, NormIn), rotated(dz)
            if S.has_residual:
                dx += widen(load_block(Residual, residual_strides, place, inside, index))
            staging = staging.send(place, index * 64, dx)
        xs, following = xs.next(), locate(first + tile + stride + WORKER, padded_rows, tiles_per_row)
        xs.request(following, tile + stride < tiles)
    tma_store_wait(0)


@gluon.jit(do_not_specialize=[*SIZES, "factor_column"])
def project_backward_streamed_hopper_kernel(
    X, DZ, DX, DA, DB, Inputs, Vectors, Mask, Residual, Z, DMaps, Shares,
    tiles, first, tiles_per_row, padded_rows, factor_batch, factor_row, factor_column,
    residual_batch, residual_row, residual_column, eps, S: gl.constexpr,
):  # fmt: skip
    slots, memory = new_memory(X, Inputs)
    # Workers cannot be passed None, so what is absent gets a stand-in that they never touch.
    optional = Mask if S.has_mask else Vectors, Residual if S.has_residual else Vectors
    tensors, sizes = (
        (X, DZ, DX, DA, DB, Vectors) + optional + (Z, DMaps, Shares),
        (tiles, first, tiles_per_row, padded_rows),
    )
    strides = (factor_batch, factor_row, factor_column), (residual_batch, residual_row, residual_column)
    wait_for_earlier_kernels()
    run_fed_workers(
        project_backward_worker, stream_weights, ((Inputs,) + slots, sizes, tensors) + strides + (eps, memory), S
    )

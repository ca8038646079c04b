"""The first stage on Hopper for widths up to 128: norm, projections, gates and mask, written channel-first.

A *group* is 128 rows of the packed weights: 64 values and their gates. All groups stay in shared memory. A tile is one
or two *runs* of 64 pairs; with two, each plane gets 256 bytes at a time, which DRAM takes 6% faster than 128.
"""

from dataclasses import dataclass

from trinorm.ops.triangle_multiply.hopper.blocks import (
    DOUBLE,
    as_matrix,
    gated_values,
    load_mask,
    locate,
    new_barriers,
    new_boards,
    new_buffers,
    normalize,
    pairs_inside,
    prefetch,
    publish_staging,
    read_pairs,
    redeem_ticket,
    request_matrix,
    request_pairs,
    start_linear,
    take_ticket,
    wait_for_earlier_kernels,
    wait_for_staging,
)
from trinorm.runtime.gluon import Constants, gl, gluon, mbarrier, tma_store, tma_store_wait, warpgroup_mma_wait


@dataclass(frozen=True)
class ProjectShape(Constants):
    x_blocks: int
    first_group: int
    groups: int
    norm_offset: int  # into the vectors, as are the next two
    bias_offset: int
    counter_offset: int
    has_bias: bool
    has_mask: bool
    runs: int
    staging: int


@gluon.jit
def request_tile(X, place, buffers, first, ready, wanted, S: gl.constexpr):
    mbarrier.expect(ready, S.x_blocks * X.block_type.nbytes, pred=wanted)
    request_pairs(X, place, 0, buffers, first, ready, wanted, S.x_blocks)


@gluon.jit
def project_worker(tensors, sizes, mask_strides, eps, memory, WORKER: gl.constexpr, S: gl.constexpr):
    X, Mask, Inputs, Vectors, Planes = tensors
    tiles, tiles_per_row, padded_rows = sizes
    weights, x_buffers, staging, barriers, boards = memory
    x_ready, weights_ready = barriers.index(WORKER), barriers.index(2)

    tile = gl.program_id(0) * 2 + WORKER
    place = locate(tile, padded_rows, tiles_per_row, 64 * S.runs)
    request_tile(X, place, x_buffers, WORKER * S.x_blocks, x_ready, tile < tiles, S)
    # x was complete before the weights were packed, so only what follows has to wait for them.
    wait_for_earlier_kernels()
    if WORKER == 0:
        mbarrier.expect(weights_ready, S.groups * S.x_blocks * Inputs.block_type.nbytes)
        request_matrix(Inputs, S.first_group, weights, 0, weights_ready, S.groups, S.x_blocks)
    prefetch(Vectors + S.norm_offset, 128 * S.x_blocks)
    phase = gl.to_tensor(0)
    while tile < tiles:
        batch, row, start = place
        ticket = take_ticket(Vectors + S.counter_offset, tiles)
        insides, masks, z = (), (), ()
        for run in gl.static_range(S.runs):
            insides = insides + (pairs_inside(X, (batch, row, start + 64 * run)),)
            masks = masks + (load_mask(Mask, mask_strides, (batch, row, start + 64 * run), insides[run], S.has_mask),)
        for run in gl.static_range(S.runs):
            # The second wait returns at once. Its branch keeps the assembler from mixing the two runs, which spills.
            mbarrier.wait(x_ready, phase)
            x = read_pairs(x_buffers, WORKER * S.x_blocks, S.x_blocks, 64 * run)
            # Padding must become zero, and with eps = 0 its empty rows would become NaN.
            z = z + (normalize(x, Vectors + S.norm_offset, gl.where(insides[run], eps, 1.0), Planes.dtype, DOUBLE),)
        phase ^= 1
        tile = redeem_ticket(ticket, boards.index(WORKER), 2)
        place = locate(tile, padded_rows, tiles_per_row, 64 * S.runs)
        request_tile(X, place, x_buffers, WORKER * S.x_blocks, x_ready, tile < tiles, S)

        mbarrier.wait(weights_ready, 0)
        # Unrolled, with each product started a step ahead, this loop is slower: it overflows the instruction cache.
        for group in range(S.groups):
            started, results = (), ()
            for run in gl.static_range(S.runs):
                started = started + (start_linear(z[run], weights, group * S.x_blocks),)
            for run in gl.static_range(S.runs):
                total = warpgroup_mma_wait((S.runs - 1 - run) * S.x_blocks, deps=[started[run]])
                Biases = Vectors + S.bias_offset + (S.first_group + group) * 128
                results = results + (gated_values(total, Biases, masks[run], S.has_bias).to(Planes.dtype),)
            buffer = staging.index(WORKER * S.staging + group % S.staging)
            wait_for_staging(S.staging - 1)
            for run in gl.static_range(S.runs):
                as_matrix(buffer).slice(64 * run, 64, dim=1).permute((1, 0)).store(results[run])
            publish_staging()
            tma_store(Planes, [batch, row, group * 64, start], buffer)
    tma_store_wait(0)


@gluon.jit(do_not_specialize=["tiles", "tiles_per_row", "padded_rows", "mask_batch", "mask_row", "mask_column"])
def project_hopper_kernel(
    X, Mask, Inputs, Vectors, Planes, Gates,
    tiles, tiles_per_row, padded_rows, mask_batch, mask_row, mask_column, eps, S: gl.constexpr,
):  # fmt: skip
    gl.static_assert(S.groups % S.staging == 0)
    weights = new_buffers(Inputs, S.groups * S.x_blocks)
    memory = (
        weights,
        new_buffers(X, 2 * S.x_blocks),
        new_buffers(Planes, 2 * S.staging),
        new_barriers(3, 1),
        new_boards(2),
    )
    # Workers cannot be passed None, so an absent mask gets a stand-in that they never touch.
    tensors = (X, Mask if S.has_mask else Vectors, Inputs, Vectors, Planes)
    sizes, mask_strides = (tiles, tiles_per_row, padded_rows), (mask_batch, mask_row, mask_column)
    gl.warp_specialize(
        [
            (project_worker, (tensors, sizes, mask_strides, eps, memory, 0, S)),
            (project_worker, (tensors, sizes, mask_strides, eps, memory, 1, S)),
        ],
        [4],
        [248],
    )

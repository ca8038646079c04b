"""The first stage on Hopper: norm, projections, gates and mask, written channel-first.

A *group* is 128 rows of the packed weights: 64 values and their gates, or 128 output gates. Its columns fill one *slot*
of shared memory for each block of x. Where all groups fit, they are loaded once. Otherwise one more warp streams them
through a ring of slots, from L2, once for each round of the two workers.
"""

from dataclasses import dataclass

from trinorm.runtime.gluon import (
    Constants,
    barrier,
    gl,
    gluon,
    mbarrier,
    tma_load,
    tma_store_wait,
    warpgroup_mma,
    warpgroup_mma_wait,
)
from trinorm.triangle.kernels.hopper.blocks import (
    DOUBLE,
    next_slot,
    product_layout,
    PAIRS,
    claim_tile,
    locate,
    new_barriers,
    normalize,
    per_channel,
    read_pairs,
    request_pairs,
    run_workers,
    send,
    start_linear,
    tanh,
    to_operand,
    wait_for_earlier_kernels,
)


@dataclass(frozen=True)
class ProjectShape(Constants):
    x_blocks: int
    first_group: int
    groups: int  # of values
    first_gate_group: int
    gate_groups: int
    norm_offset: int  # into the halved vectors, as is the next
    bias_offset: int
    counter_offset: int
    dynamic: int
    has_bias: bool
    has_mask: bool
    workers: int
    warps: int
    staging: int
    parts: int
    slots: int
    streams: bool


@gluon.jit
def request_weights(Inputs, step, slot, ready, S: gl.constexpr):
    group = step // S.x_blocks
    group += gl.where(group < S.groups, S.first_group, S.first_gate_group - S.groups)
    tma_load(Inputs, [group * 128, step % S.x_blocks * 64], ready, slot)


@gluon.jit
def stream_weights(Inputs, weights, full, empty, tiles, S: gl.constexpr):
    slot = 0
    phase = 1  # a new barrier counts as having passed this phase
    for _ in range(gl.program_id(0) * S.workers, tiles, gl.num_programs(0) * S.workers):
        for step in range((S.groups + S.gate_groups) * S.x_blocks):
            mbarrier.wait(empty.index(slot), phase)
            mbarrier.expect(full.index(slot), Inputs.block_type.nbytes)
            request_weights(Inputs, step, weights.index(slot), full.index(slot), S)
            slot, phase = next_slot(slot, phase, S.slots)


@gluon.jit
def multiply_group(z, weights, full, empty, group, slot, phase, S: gl.constexpr):
    """Both halves of a group's product, and the ring's new position."""
    BLOCK: gl.constexpr = product_layout(S.warps, 64)
    total = gl.zeros([16 * S.warps, 128], gl.float32, product_layout(S.warps, 128))
    if S.streams:
        previous = slot
        for index in gl.static_range(S.x_blocks):
            mbarrier.wait(full.index(slot), phase)
            total = warpgroup_mma(
                z[index], weights.index(slot).permute((1, 0)), total, use_acc=index > 0, is_async=True
            )
            if index > 0:
                warpgroup_mma_wait(1, deps=[z[index - 1]])
                mbarrier.arrive(empty.index(previous))
            previous = slot
            slot, phase = next_slot(slot, phase, S.slots)
        total = warpgroup_mma_wait(0, deps=[total])
        mbarrier.arrive(empty.index(previous))
    else:
        total = warpgroup_mma_wait(0, deps=[start_linear(z, weights, group * S.x_blocks, total)])
    low, high = total.reshape([16 * S.warps, 2, 64]).permute((0, 2, 1)).split()
    return (
        gl.convert_layout(low, BLOCK, assert_trivial=True),
        gl.convert_layout(high, BLOCK, assert_trivial=True),
        slot,
        phase,
    )


@gluon.jit
def request_part(X, place, part, x_buffers, worker, ready, wanted, S: gl.constexpr):
    PART: gl.constexpr = S.x_blocks // S.parts
    barrier()  # every warp has read what the buffers held
    mbarrier.expect(ready, PART * X.block_type.nbytes, pred=wanted)
    request_pairs(X, place, part * PART, x_buffers, worker * PART, ready, wanted, PART)


@gluon.jit
def nth_block(held, x_buffers, first, INDEX: gl.constexpr):
    if INDEX < len(held):
        block = held[INDEX]
    else:
        block = read_pairs(x_buffers, first + INDEX - len(held), 1)[0]
    return block.to(gl.float32)


@gluon.jit
def normalize_wide(held, x_buffers, first, ready, phase, Norm, eps, dtype: gl.constexpr, S: gl.constexpr):
    """`normalize` for a tile that would fill the registers: the blocks after `held` are read twice from their buffers."""
    mean, squares = gl.zeros([64], gl.float32, PAIRS), gl.zeros([64], gl.float32, PAIRS)
    for index in gl.static_range(S.x_blocks):
        # Chan's update, from the block's own mean and squared deviations.
        block = nth_block(held, x_buffers, first, index)
        block_mean = gl.sum(block, axis=1) * (1 / 64)
        block -= block_mean[:, None]
        shift = block_mean - mean
        mean += shift * (1 / (index + 1))
        squares += gl.sum(block * block, axis=1) + shift * shift * (64 * index / (index + 1))
    rstd = gl.rsqrt(squares * (1 / (64 * S.x_blocks)) + eps)
    barrier()  # keeps the compiler from holding on to the first reading
    operands = ()
    for index in gl.static_range(S.x_blocks):
        # This wait returns at once. Its branch keeps the assembler from starting all loads early, which spills.
        mbarrier.wait(ready, phase)
        block = (nth_block(held, x_buffers, first, index) - mean[:, None]) * rstd[:, None]
        block = block * per_channel(Norm + index * 64) + per_channel(Norm + (S.x_blocks + index) * 64)
        operands = operands + (to_operand(block, dtype, DOUBLE),)
    return operands


@gluon.jit
def project_worker(arguments, worker: gl.constexpr, S: gl.constexpr):
    X, Mask, Vectors, Planes, Gates, sizes, eps, buffers, barriers = arguments
    tiles, tiles_per_row, padded_rows, mask_batch, mask_row, mask_column = sizes
    weights, x_buffers, staging = buffers
    full, empty, x_barriers = barriers
    PART: gl.constexpr = S.x_blocks // S.parts
    ready = x_barriers.index(worker)
    stride = gl.num_programs(0) * S.workers
    # Workers that share a ring must do equally many rounds, even if the last one is empty.
    end = tiles + worker if S.streams else tiles

    tile = gl.program_id(0) * S.workers + worker
    place = locate(tile, padded_rows, tiles_per_row)
    request_part(X, place, 0, x_buffers, worker, ready, tile < end, S)
    x_phase, slot, phase, sent = gl.to_tensor(0), gl.to_tensor(0), gl.to_tensor(0), gl.to_tensor(0)
    while tile < end:
        batch, row, start = place
        if S.dynamic == 1:
            tile = claim_tile(Vectors + S.counter_offset, tiles, stride)
        elif S.dynamic == 0:
            tile += stride
        column = start + gl.arange(0, 16 * S.warps, layout=gl.SliceLayout(1, product_layout(S.warps, 64)))
        inside = (batch < X.shape[0]) & (row < X.shape[1]) & (column < X.shape[2])
        if S.has_mask:
            offset = batch.to(gl.int64) * mask_batch + row.to(gl.int64) * mask_row + column.to(gl.int64) * mask_column
            mask = gl.load(Mask + offset, mask=inside, other=0)
        else:
            mask = inside

        x = ()
        for part in gl.static_range(1, S.parts):
            mbarrier.wait(ready, x_phase)
            x_phase ^= 1
            x = x + read_pairs(x_buffers, worker * PART, PART)
            request_part(X, place, part, x_buffers, worker, ready, True, S)
        mbarrier.wait(ready, x_phase)
        x_phase ^= 1
        # Padding must become zero, and with eps = 0 its empty rows would become NaN.
        row_eps = gl.where(inside, eps, 1.0)
        if S.dynamic != 2:
            place = locate(tile, padded_rows, tiles_per_row)
        if S.dynamic == 2:
            thread = gl.arange(0, 32 * S.warps, layout=gl.BlockedLayout([1], [32], [S.warps], [0]))
            Counter = (Vectors + S.counter_offset).to(gl.pointer_type(gl.int32)) + 0 * thread
            tickets = gl.atomic_add(Counter, 0 * thread + 1, mask=thread == 0, sem="relaxed")
            x = x + read_pairs(x_buffers, worker * PART, PART)
            z = normalize(x, Vectors + S.norm_offset, row_eps, Planes.dtype, product_layout(S.warps, 128))
            gl.store(Counter, 0, mask=(thread == 0) & (tickets == tiles - 1))
            tile = stride + gl.max(gl.where(thread == 0, tickets, 0), 0)
            place = locate(tile, padded_rows, tiles_per_row)
            request_part(X, place, 0, x_buffers, worker, ready, tile < end, S)
        elif S.x_blocks <= 4:
            x = x + read_pairs(x_buffers, worker * PART, PART)
            request_part(X, place, 0, x_buffers, worker, ready, tile < end, S)
            z = normalize(x, Vectors + S.norm_offset, row_eps, Planes.dtype, product_layout(S.warps, 128))
        else:
            z = normalize_wide(
                x, x_buffers, worker * PART, ready, x_phase ^ 1, Vectors + S.norm_offset, row_eps, Planes.dtype, S
            )
            request_part(X, place, 0, x_buffers, worker, ready, tile < end, S)
        mask = mask.to(gl.float32)[:, None]

        if not S.streams:
            mbarrier.wait(full.index(0), 0)
        for group in range(S.groups):
            value, gate, slot, phase = multiply_group(z, weights, full, empty, group, slot, phase, S)
            if S.has_bias:
                Biases = Vectors + S.bias_offset + (S.first_group + group) * 128
                value, gate = value + per_channel(Biases), gate + per_channel(Biases + 64)
            gated = value * (tanh(gate) * mask + mask)
            sent = send(Planes, [batch, row, group * 64, start], gated, staging, worker, sent, True, S.staging)
        if S.gate_groups > 0:
            for group in range(S.gate_groups):
                low, high, slot, phase = multiply_group(z, weights, full, empty, S.groups + group, slot, phase, S)
                for half in gl.static_range(2):
                    gate = (low, high)[half]
                    if S.has_bias:
                        gate += per_channel(Vectors + S.bias_offset + (S.first_gate_group + group) * 128 + half * 64)
                    corner = [batch, row, group * 128 + half * 64, start]
                    sent = send(Gates, corner, 0.5 * tanh(gate) + 0.5, staging, worker, sent, True, S.staging)
    tma_store_wait(0)


@gluon.jit(do_not_specialize=["tiles", "tiles_per_row", "padded_rows", "mask_batch", "mask_row", "mask_column"])
def project_hopper_kernel(
    X, Mask, Inputs, Vectors, Planes, Gates,
    tiles, tiles_per_row, padded_rows, mask_batch, mask_row, mask_column, eps, S: gl.constexpr,
):  # fmt: skip
    weights = gl.allocate_shared_memory(Inputs.dtype, [S.slots, 128, 64], Inputs.layout)
    x_buffers = gl.allocate_shared_memory(
        X.dtype, [S.workers * S.x_blocks // S.parts, 1, 1, 16 * S.warps, 64], X.layout
    )
    staging = gl.allocate_shared_memory(Planes.dtype, [S.workers * S.staging, 1, 1, 64, 16 * S.warps], Planes.layout)
    full = new_barriers(S.slots if S.streams else 1, 1)
    empty = new_barriers(S.slots if S.streams else 1, S.workers)
    x_barriers = new_barriers(S.workers, 1)
    wait_for_earlier_kernels()

    sizes = (tiles, tiles_per_row, padded_rows, mask_batch, mask_row, mask_column)
    # Workers cannot be passed None, so what is absent gets a stand-in that they never touch.
    arguments = (
        X,
        Mask if S.has_mask else Vectors,
        Vectors,
        Planes,
        Gates if S.gate_groups else Planes,
        sizes,
        eps,
        (weights, x_buffers, staging),
        (full, empty, x_barriers),
    )
    if S.streams:
        gl.warp_specialize(
            [
                (project_worker, (arguments, 0, S)),
                (project_worker, (arguments, 1, S)),
                (stream_weights, (Inputs, weights, full, empty, tiles, S)),
            ],
            [4, 1],
            [240, 24],
        )
    else:
        mbarrier.expect(full.index(0), S.slots * Inputs.block_type.nbytes)
        for step in range(S.slots):
            request_weights(Inputs, step, weights.index(step), full.index(0), S)
        run_workers(project_worker, arguments, S)

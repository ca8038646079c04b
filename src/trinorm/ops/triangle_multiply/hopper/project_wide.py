"""The first stage on Hopper for widths above 128, where it also stores the output gate.

A *group* is 128 rows of the packed weights: 64 values and their gates, or 128 output gates. Its columns fill one *slot*
of shared memory for each block of x. The groups do not all fit, so one warp streams them from L2 through a ring of
slots, once for each round of the two workers.
"""

from dataclasses import dataclass

from trinorm.ops.triangle_multiply.hopper.blocks import (
    DOUBLE,
    PAIRS,
    gated_values,
    load_mask,
    locate,
    new_barriers,
    new_buffers,
    next_slot,
    normalize,
    pairs_inside,
    per_channel,
    read_pairs,
    request_pairs,
    send,
    split_blocks,
    tanh,
    to_operand,
    wait_for_earlier_kernels,
    with_bias,
)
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


@dataclass(frozen=True)
class WideProjectShape(Constants):
    x_blocks: int
    first_group: int
    groups: int  # of values
    first_gate_group: int
    gate_groups: int
    norm_offset: int  # into the vectors, as is the next
    bias_offset: int
    has_bias: bool
    has_mask: bool
    parts: int  # a tile of x arrives in this many steps
    staging: int
    slots: int


@gluon.jit
def stream_weights(Inputs, ring, tiles, S: gl.constexpr):
    weights, full, empty = ring
    slot, phase = gl.to_tensor(0), gl.to_tensor(1)  # a new barrier counts as having passed phase 1
    for _ in range(gl.program_id(0) * 2, tiles, gl.num_programs(0) * 2):
        for step in range((S.groups + S.gate_groups) * S.x_blocks):
            group = step // S.x_blocks
            group += gl.where(group < S.groups, S.first_group, S.first_gate_group - S.groups)
            mbarrier.wait(empty.index(slot), phase)
            mbarrier.expect(full.index(slot), Inputs.block_type.nbytes)
            tma_load(Inputs, [group * 128, step % S.x_blocks * 64], full.index(slot), weights.index(slot))
            slot, phase = next_slot(slot, phase, S.slots)


@gluon.jit
def multiply_group(z, ring, slot, phase, S: gl.constexpr):
    """The product with the next group, and the ring's new position."""
    weights, full, empty = ring
    total = gl.zeros([64, 128], gl.float32, DOUBLE)
    previous = slot
    for index in gl.static_range(S.x_blocks):
        mbarrier.wait(full.index(slot), phase)
        total = warpgroup_mma(z[index], weights.index(slot).permute((1, 0)), total, use_acc=index > 0, is_async=True)
        if index > 0:
            warpgroup_mma_wait(1, deps=[z[index - 1]])
            mbarrier.arrive(empty.index(previous))
        previous = slot
        slot, phase = next_slot(slot, phase, S.slots)
    total = warpgroup_mma_wait(0, deps=[total])
    mbarrier.arrive(empty.index(previous))
    return total, slot, phase


@gluon.jit
def request_part(X, place, part, x_buffers, first, ready, wanted, S: gl.constexpr):
    PART: gl.constexpr = S.x_blocks // S.parts
    barrier()  # every warp has read what the buffers held
    mbarrier.expect(ready, PART * X.block_type.nbytes, pred=wanted)
    request_pairs(X, place, part * PART, x_buffers, first, ready, wanted, PART)


@gluon.jit
def nth_block(held, x_buffers, first, INDEX: gl.constexpr):
    if len(held) > INDEX:
        block = held[INDEX]
    else:
        block = read_pairs(x_buffers, first + INDEX - len(held), 1)[0]
    return block.to(gl.float32)


@gluon.jit
def normalize_in_two_readings(held, x_buffers, first, ready, phase, Norm, eps, dtype: gl.constexpr, S: gl.constexpr):
    """`normalize` for a tile that would fill the registers. The blocks after `held` are read from their buffers."""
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
def project_worker(tensors, sizes, mask_strides, eps, ring, memory, WORKER: gl.constexpr, S: gl.constexpr):
    X, Mask, Vectors, Planes, Gates = tensors
    tiles, tiles_per_row, padded_rows = sizes
    x_buffers, staging, barriers = memory
    ready = barriers.index(WORKER)
    PART: gl.constexpr = S.x_blocks // S.parts
    FIRST: gl.constexpr = WORKER * PART
    stride = gl.num_programs(0) * 2

    place = locate(gl.program_id(0) * 2 + WORKER, padded_rows, tiles_per_row)
    request_part(X, place, 0, x_buffers, FIRST, ready, True, S)
    x_phase, slot, phase, sent = gl.to_tensor(0), gl.to_tensor(0), gl.to_tensor(0), gl.to_tensor(0)
    # The workers share the ring, so both do every round, even if the last one is empty for the second.
    for tile in range(gl.program_id(0) * 2, tiles, stride):
        batch, row, start = place
        inside = pairs_inside(X, place)
        mask = load_mask(Mask, mask_strides, place, inside, S.has_mask)
        x = ()
        for part in gl.static_range(1, S.parts):
            mbarrier.wait(ready, x_phase)
            x_phase ^= 1
            x = x + read_pairs(x_buffers, FIRST, PART)
            request_part(X, place, part, x_buffers, FIRST, ready, True, S)
        mbarrier.wait(ready, x_phase)
        # Padding must become zero, and with eps = 0 its empty rows would become NaN.
        Norm, row_eps = Vectors + S.norm_offset, gl.where(inside, eps, 1.0)
        if S.x_blocks <= 4:
            z = normalize(x + read_pairs(x_buffers, FIRST, PART), Norm, row_eps, Planes.dtype, DOUBLE)
        else:
            z = normalize_in_two_readings(x, x_buffers, FIRST, ready, x_phase, Norm, row_eps, Planes.dtype, S)
        x_phase ^= 1
        place = locate(tile + stride + WORKER, padded_rows, tiles_per_row)
        request_part(X, place, 0, x_buffers, FIRST, ready, tile + stride < tiles, S)

        for group in range(S.groups):
            total, slot, phase = multiply_group(z, ring, slot, phase, S)
            gated = gated_values(total, Vectors + S.bias_offset + (S.first_group + group) * 128, mask, S.has_bias)
            sent = send(Planes, [batch, row, group * 64, start], gated, staging, WORKER, sent, True, S.staging)
        if S.gate_groups > 0:
            for group in range(S.gate_groups):
                total, slot, phase = multiply_group(z, ring, slot, phase, S)
                gates = split_blocks(total)
                for half in gl.static_range(2):
                    channel = group * 128 + half * 64
                    Biases = Vectors + S.bias_offset + S.first_gate_group * 128 + channel
                    gate = 0.5 * tanh(with_bias(gates[half], Biases, S.has_bias)) + 0.5
                    sent = send(Gates, [batch, row, channel, start], gate, staging, WORKER, sent, True, S.staging)
    tma_store_wait(0)


@gluon.jit(do_not_specialize=["tiles", "tiles_per_row", "padded_rows", "mask_batch", "mask_row", "mask_column"])
def project_wide_hopper_kernel(
    X, Mask, Inputs, Vectors, Planes, Gates,
    tiles, tiles_per_row, padded_rows, mask_batch, mask_row, mask_column, eps, S: gl.constexpr,
):  # fmt: skip
    ring = (new_buffers(Inputs, S.slots), new_barriers(S.slots, 1), new_barriers(S.slots, 2))
    memory = (new_buffers(X, 2 * S.x_blocks // S.parts), new_buffers(Planes, 2 * S.staging), new_barriers(2, 1))
    # Workers cannot be passed None, so what is absent gets a stand-in that they never touch.
    tensors = (X, Mask if S.has_mask else Vectors, Vectors, Planes, Gates if S.gate_groups else Planes)
    sizes, mask_strides = (tiles, tiles_per_row, padded_rows), (mask_batch, mask_row, mask_column)
    wait_for_earlier_kernels()
    gl.warp_specialize(
        [
            (project_worker, (tensors, sizes, mask_strides, eps, ring, memory, 0, S)),
            (project_worker, (tensors, sizes, mask_strides, eps, ring, memory, 1, S)),
            (stream_weights, (Inputs, ring, tiles, S)),
        ],
        [4, 1],
        [240, 24],
    )

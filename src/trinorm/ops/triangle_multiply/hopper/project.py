"""The first stage on Hopper: norm, projections, gates and mask, written channel-first. It can store the output gate.

A *group* is 128 rows of the packed weights: 64 values and their gates, or 128 output gates. The groups stay in shared
memory if they fit, and else one warp streams them from L2. A tile is one or two *runs* of 64 pairs; with two, each
plane gets 256 bytes at a time, which DRAM takes faster than 128.
"""

from dataclasses import dataclass

from trinorm.blocks.hopper.activations import tanh
from trinorm.blocks.hopper.launching import BLOCK_BYTES, pair_blocks, registers
from trinorm.blocks.hopper.layouts import as_matrix, halves, new_buffers, product_layout
from trinorm.blocks.hopper.linear import start_linear, stream_matrix, streamed_linear, to_tf32, with_bias
from trinorm.blocks.hopper.loader import load_matrix, open_loader
from trinorm.blocks.hopper.norm import normalize, normalize_in_two_readings
from trinorm.blocks.hopper.ring import new_barriers, new_ring
from trinorm.blocks.hopper.scheduler import (
    locate,
    new_boards,
    open_queue,
    run_fed_workers,
    run_workers,
    wait_for_earlier_kernels,
)
from trinorm.blocks.hopper.staging import open_staging, wait_for_staging
from trinorm.blocks.hopper.tiles import load_mask, prefetch_vector, rows_inside
from trinorm.blocks.triton.tiles import named_strides
from trinorm.ops.triangle_multiply.hopper.configs import (
    PackedShape,
    block_size,
    operand_size,
    packed_constants,
    plane_blocks,
    streams_weights,
    tiling,
)
from trinorm.ops.triangle_multiply.hopper.planes import PLANES, opening_of, prefetch_pairs
from trinorm.ops.triangle_multiply.packing import SIDES, Key
from trinorm.ops.triangle_multiply.stages import Project
from trinorm.runtime.device import DeviceFacts
from trinorm.runtime.gluon import Blocks, barrier, gl, gluon, mbarrier, tma_store_wait, warpgroup_mma_wait
from trinorm.runtime.plan.record import Plan
from trinorm.runtime.sizes import ceil_div
from trinorm.tuning.store import configure
from trinorm.tuning.tunable import Tunable

_FAST_MEMORY = 4000  # GB/s: an H200's, and not an H100's


@dataclass(frozen=True)
class Config:
    runs: int
    parts: int  # a run of x arrives in this many steps, through a buffer that much smaller
    staging: int  # output buffers for each worker


@dataclass(frozen=True)
class Shape(PackedShape):
    first_group: int
    groups: int  # of values
    gate_groups: int
    has_mask: bool
    workers: int
    runs: int
    parts: int
    staging: int
    slots: int  # of the weights' ring, each one group's columns for a block of x. None if all groups stay


def _room_for_weights(key: Key, config: Config, workers: int, facts: DeviceFacts) -> int:
    """In slots."""
    x_blocks, size = key.width // 64 * block_size(key.dtype) // config.parts, operand_size(key)
    buffers = workers * (x_blocks + config.runs * config.staging * size)
    return (facts.shared_memory // BLOCK_BYTES - buffers) // (2 * size)


def _resident_workers(key: Key, config: Config, facts: DeviceFacts) -> int:
    """As many as fit beside all the weights, or none."""
    slots = key.hidden // 32 * key.width // 64
    return next((count for count in (3, 2) if _room_for_weights(key, config, count, facts) >= slots), 0)


def candidates(key: Key, facts: DeviceFacts) -> list[Config]:
    if not streams_weights(key):
        # Two runs take more instructions, which only slower memory hides, and only for narrow pairs.
        lengths = (2, 1) if facts.bandwidth < _FAST_MEMORY and key.width == 64 else (1, 2)
        configs = [Config(runs, 1, staging) for runs in lengths for staging in (2, 1)]
        configs.sort(key=lambda config: (config.runs != lengths[0], -_resident_workers(key, config, facts)))
        return [config for config in configs if _resident_workers(key, config, facts)]
    # Beyond six blocks, a normalized tile leaves too few registers for the product.
    size, blocks = operand_size(key), key.width // 64
    parts = [count for count in (1, 2, 3, 5) if blocks % count == 0 and blocks * size <= 6]
    configs = [Config(1, count, staging) for count in parts for staging in (1, 2)]
    # A ring of under six slots starves the workers.
    configs.sort(key=lambda config: _room_for_weights(key, config, 2, facts) * size < 6)
    return [config for config in configs if _room_for_weights(key, config, 2, facts) * size >= 4]


TUNABLE = Tunable("triangle.project_hopper", Key, candidates)


def launch(plan: Plan, stage: Project) -> None:
    packed, x, mask, planes, gates, side = stage
    config = configure(plan, TUNABLE, key := packed.key(x, planes))
    streams, length = streams_weights(key), 64 * config.runs
    workers = 2 if streams else _resident_workers(key, config, plan.facts)
    settings = tiling(planes.shape[1:], length) | named_strides("mask", mask)
    plan.launch(
        project_hopper_kernel,
        (min(plan.facts.sm_count, ceil_div(settings["tiles"], workers)),),
        *(pair_blocks(x), x, mask, Blocks(packed.inputs, (128, 64)), packed.vectors),
        *(plane_blocks(planes, length), None if gates is None else plane_blocks(gates)),
        **settings,
        padded_rows=planes.shape[2],
        eps=packed.options.eps,
        S=Shape(
            **packed_constants(packed),
            **vars(config),
            first_group=SIDES[side][0] * packed.hidden // 64,
            groups=len(planes) // 64,
            gate_groups=0 if gates is None else ceil_div(packed.gate_width, 128),
            has_mask=mask is not None,
            workers=workers,
            slots=_room_for_weights(key, config, workers, plan.facts) if streams else 0,
        ),
        num_warps=4,
        maxnreg=registers(workers + streams),
    )


@gluon.jit
def stream_weights(arguments, WORKER: gl.constexpr, S: gl.constexpr):
    Inputs, weights, ring = arguments[0]
    ring = ring.for_producer()
    wait_for_earlier_kernels()
    for _ in range(gl.program_id(0) * S.workers, arguments[1][0], gl.num_programs(0) * S.workers):
        ring = stream_matrix(Inputs, S.first_group, weights, ring, S.groups, S.x_blocks)
        ring = stream_matrix(Inputs, 2 * S.t_blocks, weights, ring, S.gate_groups, S.x_blocks)


@gluon.jit
def receive_run(xs, place, Norm, eps, dtype: gl.constexpr, S: gl.constexpr):
    """The norm of a run whose first part is on its way, and the loader's new state."""
    PRODUCT: gl.constexpr = product_layout(64, 128, 4, dtype.primitive_bitwidth)
    x = ()
    for part in gl.static_range(1, S.parts):
        xs.wait()
        x, xs = x + xs.read(), xs.next()
        barrier()  # every warp has read what the buffers held
        xs.request(place, True, part * xs.blocks)
    xs.wait()
    if S.x_blocks <= 4:
        z = normalize(x + xs.read(), Norm, eps, dtype, PRODUCT, WAITS=S.runs * S.x_blocks > 2)
    else:
        z = normalize_in_two_readings(x, xs, Norm, eps, dtype, PRODUCT)
    return z, xs.next()


@gluon.jit
def masked_values(total, Biases, mask, dtype: gl.constexpr, HAS_BIAS: gl.constexpr):
    """From the halved product with a group."""
    value, gate = halves(total)
    value, gate = with_bias(value, Biases, HAS_BIAS), with_bias(gate, Biases + 64, HAS_BIAS)
    mask = mask.to(gl.float32)[:, None]
    if dtype == gl.float32:
        return to_tf32(value * opening_of(gate, dtype) * (2 * mask))
    else:
        return (value * (tanh(gate) * mask + mask)).to(dtype)


@gluon.jit
def project_worker(arguments, WORKER: gl.constexpr, S: gl.constexpr):
    maps, sizes, tensors, mask_strides, eps, memory = arguments
    Inputs, weights, ring = maps
    tiles, tiles_per_row, padded_rows = sizes
    X, Pairs, Mask, Vectors, Planes, Gates = tensors
    x_buffers, plane_buffers, barriers, boards = memory
    ring = ring.for_consumer()
    xs = open_loader(X, x_buffers, barriers.index(WORKER), WORKER, S.x_blocks // S.parts)
    planes = open_staging(Planes, plane_buffers, WORKER, S.staging, PLANES)
    queue = open_queue(Vectors + S.counter, tiles, boards, WORKER, S.slots > 0)
    Norm = Vectors + (S.halves + S.norm_in)

    tile = queue.first_tile()
    following = locate(tile, padded_rows, tiles_per_row, 64 * S.runs)
    prefetch_pairs(Pairs, X, following, S.x_blocks)
    wait_for_earlier_kernels()
    xs.request(following, queue.has(tile))
    if not S.slots and WORKER == 0:
        for group in range(S.groups):
            ready = ring.full.index(group)
            mbarrier.expect(ready, S.x_blocks * Inputs.block_type.nbytes)
            load_matrix(Inputs, S.first_group + group, weights, ready, 1, S.x_blocks, group * S.x_blocks)
    prefetch_vector(Norm, 128 * S.x_blocks)
    while queue.has(tile):
        place, ticket = following, tile if S.slots else queue.take()
        masks, z = (), ()
        for run in gl.static_range(S.runs):
            run_place = place[0], place[1], place[2] + 64 * run
            if run > 0:
                barrier()  # every warp has read what the buffers held
                xs.request(run_place, True)
            inside = rows_inside(X, run_place)
            masks = masks + (load_mask(Mask, mask_strides, run_place, inside, S.has_mask),)
            # Padding must become zero, and with eps = 0 its empty rows would become NaN.
            normalized, xs = receive_run(xs, run_place, Norm, gl.where(inside, eps, 1.0), Planes.dtype, S)
            z = z + (normalized,)
        tile = queue.redeem(ticket)
        following = locate(tile, padded_rows, tiles_per_row, 64 * S.runs)
        xs.request(following, queue.has(tile))
        if S.runs > 1:
            prefetch_pairs(Pairs, X, (following[0], following[1], following[2] + 64), S.x_blocks)

        for group in range(S.groups):
            Biases = Vectors + (S.halves + S.biases) + (S.first_group + group) * 128
            if not S.slots:
                mbarrier.wait(ring.full.index(group), 0)
            for run in gl.static_range(S.runs):
                if S.slots:
                    total, ring = streamed_linear(z[run], weights, ring)
                else:
                    total = warpgroup_mma_wait(0, deps=[start_linear(z[run], weights, group * S.x_blocks)])
                values = masked_values(total, Biases, masks[run], Planes.dtype, S.has_bias)
                if run == 0:
                    wait_for_staging(S.staging - 1)
                as_matrix(planes.buffer(planes.turn)).slice(64 * run, 64, dim=1).permute((1, 0)).store(values)
            planes = planes.dispatch(place, group * 64)
        if S.gate_groups > 0:
            for group in range(S.gate_groups):
                total, ring = streamed_linear(z[0], weights, ring)
                for half in gl.static_range(2):
                    channel = group * 128 + half * 64
                    gate = with_bias(halves(total)[half], Vectors + (S.halves + S.gate_bias) + channel, S.has_bias)
                    planes = planes.to(Gates).send(place, channel, opening_of(gate, Planes.dtype)).to(Planes)
    tma_store_wait(0)


@gluon.jit(do_not_specialize=["tiles", "tiles_per_row", "padded_rows", "mask_batch", "mask_row", "mask_column"])
def project_hopper_kernel(
    X, Pairs, Mask, Inputs, Vectors, Planes, Gates,
    tiles, tiles_per_row, padded_rows, mask_batch, mask_row, mask_column, eps,
    S: gl.constexpr,
):  # fmt: skip
    # Weights that stay have a slot for each group, which is never released.
    ring = new_ring(S.slots if S.slots else S.groups, S.workers)
    maps = Inputs, new_buffers(Inputs, S.slots if S.slots else S.groups * S.x_blocks), ring
    buffers = new_buffers(X, S.workers * S.x_blocks // S.parts), new_buffers(Planes, S.workers * S.staging)
    memory = buffers + (new_barriers(S.workers), new_boards(S.workers))
    # Workers cannot be passed None, so what is absent gets a stand-in that they never touch.
    tensors = (X, Pairs, Mask if S.has_mask else Vectors, Vectors, Planes, Gates if S.gate_groups else Planes)
    arguments = maps, (tiles, tiles_per_row, padded_rows), tensors, (mask_batch, mask_row, mask_column), eps, memory
    if S.slots:
        run_fed_workers(project_worker, stream_weights, arguments, S)
    else:
        run_workers(project_worker, arguments, S.workers, S)

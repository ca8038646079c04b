"""The first stage on Hopper for widths up to 128: norm, projections, gates and mask, written channel-first.

A *group* is 128 rows of the packed weights: 64 values and their gates. All groups stay in shared memory. A tile is one
or two *runs* of 64 pairs; with two, each plane gets 256 bytes at a time, which DRAM takes 6% faster than 128.
"""

from dataclasses import dataclass

from trinorm.blocks.hopper.launching import TWO_WARPGROUPS, pair_blocks
from trinorm.blocks.hopper.layouts import DOUBLE, as_matrix, new_buffers
from trinorm.blocks.hopper.linear import start_linear
from trinorm.blocks.hopper.loader import load_matrix, open_loader
from trinorm.blocks.hopper.norm import normalize
from trinorm.blocks.hopper.ring import new_barriers
from trinorm.blocks.hopper.scheduler import TileQueue, locate, new_boards, run_workers, wait_for_earlier_kernels
from trinorm.blocks.hopper.staging import open_staging, publish, wait_for_staging
from trinorm.blocks.hopper.tiles import load_mask, prefetch_vector, rows_inside
from trinorm.ops.triangle_multiply.hopper.configs import (
    ProjectConfig,
    ProjectShape,
    plane_blocks,
    project_constants,
    project_settings,
    weight_slots,
)
from trinorm.ops.triangle_multiply.hopper.planes import PLANES, gated_values
from trinorm.ops.triangle_multiply.packing import Key
from trinorm.ops.triangle_multiply.stages import Project
from trinorm.runtime.device import DeviceFacts
from trinorm.runtime.gluon import Blocks, gl, gluon, mbarrier, tma_store_wait, warpgroup_mma_wait
from trinorm.runtime.plan.record import Plan
from trinorm.runtime.sizes import ceil_div
from trinorm.tuning.store import configure
from trinorm.tuning.tunable import Tunable


@dataclass(frozen=True)
class ResidentProjectShape(ProjectShape):
    runs: int


def candidates(key: Key, facts: DeviceFacts) -> list[ProjectConfig]:
    configs = [ProjectConfig(runs, 1, staging) for runs in (2, 1) for staging in (2, 1)]
    return [config for config in configs if weight_slots(key, config, facts) >= key.hidden // 32 * key.width // 64]


TUNABLE = Tunable("triangle.project_hopper", Key, candidates)


def launch(plan: Plan, stage: Project) -> None:
    packed, x, mask, planes, _, _ = stage
    config = configure(plan, TUNABLE, packed.key(x, planes))
    length, staging = 64 * config.runs, min(config.staging, len(planes) // 64)
    settings = project_settings(stage, length)
    plan.launch(
        project_hopper_kernel,
        (min(plan.facts.sm_count, ceil_div(settings["tiles"], 2)),),
        *(pair_blocks(x, length), mask, Blocks(packed.inputs, (128, 64)), packed.vectors, plane_blocks(planes, length)),
        **settings,
        S=ResidentProjectShape(**project_constants(stage), runs=config.runs, staging=staging),
        maxnreg=TWO_WARPGROUPS,
    )


@gluon.jit
def project_worker(arguments, WORKER: gl.constexpr, S: gl.constexpr):
    tensors, sizes, mask_strides, eps, memory = arguments
    X, Mask, Inputs, Vectors, Planes = tensors
    tiles, tiles_per_row, padded_rows = sizes
    weights, x_buffers, plane_buffers, barriers, boards = memory
    xs = open_loader(X, x_buffers, barriers.index(WORKER), WORKER, S.x_blocks)
    planes = open_staging(Planes, plane_buffers, WORKER, S.staging, PLANES)
    queue = TileQueue(Vectors + S.counter, tiles, boards, WORKER)
    Norm, weights_ready = Vectors + (S.halves + S.norm_in), barriers.index(2)

    tile = queue.first_tile()
    following = locate(tile, padded_rows, tiles_per_row, 64 * S.runs)
    wait_for_earlier_kernels()
    xs.request(following, tile < tiles)
    if WORKER == 0:
        mbarrier.expect(weights_ready, S.groups * S.x_blocks * Inputs.block_type.nbytes)
        load_matrix(Inputs, S.first_group, weights, weights_ready, S.groups, S.x_blocks)
    prefetch_vector(Norm, 128 * S.x_blocks)
    while tile < tiles:
        place, ticket = following, queue.take()
        insides, masks, z = (), (), ()
        for run in gl.static_range(S.runs):
            run_place = place[0], place[1], place[2] + 64 * run
            insides = insides + (rows_inside(X, run_place),)
            masks = masks + (load_mask(Mask, mask_strides, run_place, insides[run], S.has_mask),)
        for run in gl.static_range(S.runs):
            # The second wait returns at once. Its branch keeps the assembler from mixing the two runs, which spills.
            xs.wait()
            # Padding must become zero, and with eps = 0 its empty rows would become NaN.
            z = z + (normalize(xs.read(64 * run), Norm, gl.where(insides[run], eps, 1.0), Planes.dtype, DOUBLE),)
        xs = xs.next()
        tile = queue.redeem(ticket)
        following = locate(tile, padded_rows, tiles_per_row, 64 * S.runs)
        xs.request(following, tile < tiles)

        mbarrier.wait(weights_ready, 0)
        # Unrolled, with each product started a step ahead, this loop is slower: it overflows the instruction cache.
        for group in range(S.groups):
            started, results = (), ()
            for run in gl.static_range(S.runs):
                started = started + (start_linear(z[run], weights, group * S.x_blocks),)
            for run in gl.static_range(S.runs):
                total = warpgroup_mma_wait((S.runs - 1 - run) * S.x_blocks, deps=[started[run]])
                Biases = Vectors + (S.halves + S.biases) + (S.first_group + group) * 128
                results = results + (gated_values(total, Biases, masks[run], Planes.dtype, S.has_bias),)
            buffer = planes.buffer(group % S.staging)
            wait_for_staging(S.staging - 1)
            for run in gl.static_range(S.runs):
                as_matrix(buffer).slice(64 * run, 64, dim=1).permute((1, 0)).store(results[run])
            publish()
            planes.store(group % S.staging, place, group * 64)
    tma_store_wait(0)


@gluon.jit(do_not_specialize=["tiles", "tiles_per_row", "padded_rows", "mask_batch", "mask_row", "mask_column"])
def project_hopper_kernel(
    X, Mask, Inputs, Vectors, Planes,
    tiles, tiles_per_row, padded_rows, mask_batch, mask_row, mask_column, eps, S: gl.constexpr,
):  # fmt: skip
    gl.static_assert(S.groups % S.staging == 0)
    memory = (
        new_buffers(Inputs, S.groups * S.x_blocks),
        new_buffers(X, 2 * S.x_blocks),
        new_buffers(Planes, 2 * S.staging),
        new_barriers(3),
        new_boards(2),
    )
    # Workers cannot be passed None, so an absent mask gets a stand-in that they never touch.
    tensors = (X, Mask if S.has_mask else Vectors, Inputs, Vectors, Planes)
    sizes, mask_strides = (tiles, tiles_per_row, padded_rows), (mask_batch, mask_row, mask_column)
    run_workers(project_worker, (tensors, sizes, mask_strides, eps, memory), 2, S)

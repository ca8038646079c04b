"""The first stage on Hopper for widths above 128 and for TF32. It can also store the output gate.

A *group* is 128 rows of the packed weights: 64 values and their gates, or 128 output gates. Its columns fill one *slot*
of shared memory for each block of x. The groups do not all fit, so one warp streams them from L2 through a ring of
slots, once for each round of the two workers.
"""

from dataclasses import dataclass

from trinorm.blocks.hopper.launching import THREE_WARPGROUPS, pair_blocks
from trinorm.blocks.hopper.layouts import halves, new_buffers, product_layout
from trinorm.blocks.hopper.linear import stream_matrix, streamed_linear, with_bias
from trinorm.blocks.hopper.loader import open_loader
from trinorm.blocks.hopper.norm import normalize, normalize_in_two_readings
from trinorm.blocks.hopper.ring import new_barriers, new_ring
from trinorm.blocks.hopper.scheduler import locate, run_fed_workers, wait_for_earlier_kernels
from trinorm.blocks.hopper.staging import open_staging
from trinorm.blocks.hopper.tiles import load_mask, rows_inside
from trinorm.ops.triangle_multiply.hopper.configs import (
    ProjectConfig,
    ProjectShape,
    operand_size,
    plane_blocks,
    project_constants,
    project_settings,
    weight_slots,
)
from trinorm.ops.triangle_multiply.hopper.planes import PLANES, gated_values, opening_of
from trinorm.ops.triangle_multiply.packing import Key
from trinorm.ops.triangle_multiply.stages import Project
from trinorm.runtime.device import DeviceFacts
from trinorm.runtime.gluon import Blocks, barrier, gl, gluon, tma_store_wait
from trinorm.runtime.plan.record import Plan
from trinorm.runtime.sizes import ceil_div
from trinorm.tuning.store import configure
from trinorm.tuning.tunable import Tunable


@dataclass(frozen=True)
class StreamedProjectShape(ProjectShape):
    first_gate_group: int
    gate_groups: int
    parts: int  # a tile of x arrives in this many steps
    slots: int


def candidates(key: Key, facts: DeviceFacts) -> list[ProjectConfig]:
    # Beyond six blocks, a normalized tile leaves too few registers for the product.
    size, blocks = operand_size(key), key.width // 64
    parts = [count for count in (1, 2, 3, 5) if blocks % count == 0 and blocks * size <= 6]
    configs = [ProjectConfig(1, count, staging) for count in parts for staging in (1, 2)]
    # A ring of under six slots starves the workers.
    configs.sort(key=lambda config: weight_slots(key, config, facts) * size < 6)
    return [config for config in configs if weight_slots(key, config, facts) * size >= 4]


TUNABLE = Tunable("triangle.project_hopper", Key, candidates)


def launch(plan: Plan, stage: Project) -> None:
    packed, x, mask, planes, gates, _ = stage
    config = configure(plan, TUNABLE, key := packed.key(x, planes))
    settings = project_settings(stage, 64)
    plan.launch(
        project_streamed_hopper_kernel,
        (min(plan.facts.sm_count, ceil_div(settings["tiles"], 2)),),
        *(pair_blocks(x), mask, Blocks(packed.inputs, (128, 64)), packed.vectors, plane_blocks(planes)),
        None if gates is None else plane_blocks(gates),
        **settings,
        S=StreamedProjectShape(
            **project_constants(stage),
            first_gate_group=packed.hidden // 32,
            gate_groups=0 if gates is None else ceil_div(packed.gate_width, 128),
            parts=config.parts,
            staging=config.staging,
            slots=weight_slots(key, config, plan.facts),
        ),
        maxnreg=THREE_WARPGROUPS,
    )


@gluon.jit
def stream_weights(arguments, WORKER: gl.constexpr, S: gl.constexpr):
    Inputs, weights, ring = arguments[0]
    ring = ring.for_producer()
    for _ in range(gl.program_id(0) * 2, arguments[1][0], gl.num_programs(0) * 2):
        ring = stream_matrix(Inputs, S.first_group, weights, ring, S.groups, S.x_blocks)
        ring = stream_matrix(Inputs, S.first_gate_group, weights, ring, S.gate_groups, S.x_blocks)


@gluon.jit
def request_part(xs, place, part, wanted):
    barrier()  # every warp has read what the buffers held
    xs.request(place, wanted, part * xs.blocks)


@gluon.jit
def project_worker(arguments, WORKER: gl.constexpr, S: gl.constexpr):
    maps, sizes, tensors, mask_strides, eps, memory = arguments
    X, Mask, Vectors, Planes, Gates = tensors
    tiles, tiles_per_row, padded_rows = sizes
    x_buffers, plane_buffers, barriers = memory
    xs = open_loader(X, x_buffers, barriers.index(WORKER), WORKER, S.x_blocks // S.parts)
    planes = open_staging(Planes, plane_buffers, WORKER, S.staging, PLANES)
    weights, ring, stride = maps[1], maps[2].for_consumer(), gl.num_programs(0) * 2
    PRODUCT: gl.constexpr = product_layout(64, 128, 4, Planes.dtype.primitive_bitwidth)

    following = locate(gl.program_id(0) * 2 + WORKER, padded_rows, tiles_per_row)
    request_part(xs, following, 0, True)
    for tile in range(gl.program_id(0) * 2, tiles, stride):
        place = following
        inside = rows_inside(X, place)
        mask = load_mask(Mask, mask_strides, place, inside, S.has_mask)
        x = ()
        for part in gl.static_range(1, S.parts):
            xs.wait()
            xs = xs.next()
            x = x + xs.read()
            request_part(xs, place, part, True)
        xs.wait()
        # Padding must become zero, and with eps = 0 its empty rows would become NaN.
        Norm, row_eps = Vectors + (S.halves + S.norm_in), gl.where(inside, eps, 1.0)
        if S.x_blocks <= 4:
            z = normalize(x + xs.read(), Norm, row_eps, Planes.dtype, PRODUCT)
        else:
            z = normalize_in_two_readings(x, xs, Norm, row_eps, Planes.dtype, PRODUCT)
        xs = xs.next()
        following = locate(tile + stride + WORKER, padded_rows, tiles_per_row)
        request_part(xs, following, 0, tile + stride < tiles)

        for group in range(S.groups):
            total, ring = streamed_linear(z, weights, ring)
            Biases = Vectors + (S.halves + S.biases) + (S.first_group + group) * 128
            planes = planes.send(place, group * 64, gated_values(total, Biases, mask, Planes.dtype, S.has_bias))
        if S.gate_groups > 0:
            for group in range(S.gate_groups):
                total, ring = streamed_linear(z, weights, ring)
                gates = halves(total)
                for half in gl.static_range(2):
                    channel = group * 128 + half * 64
                    Biases = Vectors + (S.halves + S.gate_bias) + channel
                    gate = opening_of(with_bias(gates[half], Biases, S.has_bias), Planes.dtype)
                    planes = planes.to(Gates).send(place, channel, gate).to(Planes)
    tma_store_wait(0)


@gluon.jit(do_not_specialize=["tiles", "tiles_per_row", "padded_rows", "mask_batch", "mask_row", "mask_column"])
def project_streamed_hopper_kernel(
    X, Mask, Inputs, Vectors, Planes, Gates,
    tiles, tiles_per_row, padded_rows, mask_batch, mask_row, mask_column, eps, S: gl.constexpr,
):  # fmt: skip
    maps = Inputs, new_buffers(Inputs, S.slots), new_ring(S.slots, 2)
    memory = (new_buffers(X, 2 * S.x_blocks // S.parts), new_buffers(Planes, 2 * S.staging), new_barriers(2))
    # Workers cannot be passed None, so what is absent gets a stand-in that they never touch.
    tensors = (X, Mask if S.has_mask else Vectors, Vectors, Planes, Gates if S.gate_groups else Planes)
    sizes, mask_strides = (tiles, tiles_per_row, padded_rows), (mask_batch, mask_row, mask_column)
    wait_for_earlier_kernels()
    run_fed_workers(project_worker, stream_weights, (maps, sizes, tensors, mask_strides, eps, memory), S)

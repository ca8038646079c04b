"""Turns shapes and a configuration into launches of the Hopper kernels."""

from typing import Any

from torch import Tensor

from trinorm.runtime.device import DeviceFacts
from trinorm.runtime.gluon import Blocks, DescriptorLaunch
from trinorm.runtime.sizes import ceil_div
from trinorm.triangle.configs import BLOCK_BYTES, PanelConfig, WorkerConfig, make_stage_key, weight_slots
from trinorm.triangle.kernels.hopper.finish import FinishShape, finish_hopper_kernel
from trinorm.triangle.kernels.hopper.multiply import MultiplyShape, multiply_hopper_kernel
from trinorm.triangle.kernels.hopper.project import ProjectShape, project_hopper_kernel
from trinorm.triangle.launches import SIDES, named_strides
from trinorm.triangle.packing import packed_shapes
from trinorm.triangle.spec import Spec

# The registers that each thread starts with, by the number of warpgroups.
_REGISTERS = {1: 255, 2: 248, 3: 168, 4: 128}


def pair_blocks(pairs: Tensor, length: int = 64) -> Blocks:
    return Blocks(pairs.shape, pairs.stride(), pairs.dtype, (1, 1, length, 64))


def plane_blocks(planes: Tensor, channels: int, length: int = 64) -> Blocks:
    """Planes as `[B, I, channels, J]`, so that a block is 64 channels of `length` pairs."""
    _, batch, rows, columns = planes.shape
    strides = (rows * columns, columns, batch * rows * columns, 1)
    return Blocks((batch, rows, channels, columns), strides, planes.dtype, (1, 1, 64, length))


def _matrix_blocks(spec: Spec, shape: tuple[int, int], rows: int) -> Blocks:
    return Blocks(shape, (shape[1], 1), spec.dtype, (rows, 64))


def _grid(tiles: int, config: WorkerConfig, facts: DeviceFacts) -> tuple[int]:
    return (min(facts.sm_count, ceil_div(tiles, config.workers)),)


def project(
    spec: Spec,
    facts: DeviceFacts,
    config: WorkerConfig,
    x: Tensor,
    mask: Tensor | None,
    planes: Tensor,
    gates: Tensor | None,
    side: str,
) -> DescriptorLaunch:
    channels, batch, rows, columns = planes.shape
    inputs_shape, _, (_, halves) = packed_shapes(spec)
    x_blocks, groups = spec.width // 64, channels // 64
    gate_groups = 0 if gates is None else ceil_div(spec.gate_width, 128)
    needed = (groups + gate_groups) * x_blocks
    slots = min(needed, weight_slots(make_stage_key(spec, x.dtype, spec.dtype, 0), config, facts))
    shape = ProjectShape(
        x_blocks=x_blocks,
        first_group=SIDES[side][0] * spec.hidden // 64,
        groups=groups,
        first_gate_group=spec.hidden // 32,
        gate_groups=gate_groups,
        norm_offset=halves,
        bias_offset=halves + 3 * spec.width + 2 * spec.hidden,
        counter_offset=halves - 1,
        dynamic=0 if slots < needed else config.dynamic,
        has_bias=spec.has_bias,
        has_mask=mask is not None,
        workers=config.workers,
        staging=config.staging,
        parts=config.parts,
        warps=config.warps,
        slots=slots,
        streams=slots < needed,
    )
    length = 16 * config.warps
    tiles = batch * rows * ceil_div(columns, length)
    gate_blocks = None if gates is None else plane_blocks(gates, spec.gate_width, length)
    return DescriptorLaunch(
        project_hopper_kernel,
        _grid(tiles, config, facts),
        facts,
        [
            pair_blocks(x, length),
            None,
            _matrix_blocks(spec, inputs_shape, 128),
            None,
            plane_blocks(planes, channels, length),
            gate_blocks,
        ],
        tiles=tiles,
        tiles_per_row=ceil_div(columns, length),
        padded_rows=rows,
        **named_strides("mask", mask),
        eps=spec.eps,
        S=shape,
        num_warps=config.warps,
        maxnreg=_REGISTERS[config.workers * config.warps // 4 + (slots < needed)],
        launch_pdl=True,
    )


class _FinishLaunch(DescriptorLaunch):
    def __call__(self, *pointers: Any) -> None:
        x, t, gates, *rest = pointers
        super().__call__(x if gates is None else gates, x, t, *rest)


def finish(
    spec: Spec, facts: DeviceFacts, config: WorkerConfig, x: Tensor, t: Tensor, y: Tensor, scale: float
) -> DescriptorLaunch:
    batch, rows, columns, _ = x.shape
    inputs_shape, output_shape, (_, halves) = packed_shapes(spec)
    stored = spec.stores_gate
    shape = FinishShape(
        x_blocks=spec.width // 64,
        t_blocks=spec.hidden // 64,
        gate_blocks=spec.gate_width // 64,
        source_blocks=(spec.hidden // 64 if spec.gate_before else 1) if stored else spec.width // 64,
        stored_gate=stored,
        gate_before=spec.gate_before,
        add_input=spec.add_input,
        has_bias=spec.has_bias,
        norm_in_offset=halves,
        norm_out_offset=(0 if stored else halves) + 2 * spec.width,
        out_bias_offset=(0 if stored or spec.gate_before else halves) + 2 * spec.width + 2 * spec.hidden,
        gate_bias_offset=halves + 3 * spec.width + 6 * spec.hidden,
        counter_offset=halves - 1,
        dynamic=config.dynamic,
        workers=config.workers,
        staging=config.staging,
    )
    tiles = batch * rows * ceil_div(columns, 64)
    source = plane_blocks(t, spec.gate_width) if stored else pair_blocks(x)
    matrices = _matrix_blocks(spec, inputs_shape, 64), _matrix_blocks(spec, output_shape, 64)
    return _FinishLaunch(
        finish_hopper_kernel,
        _grid(tiles, config, facts),
        facts,
        [source, None, plane_blocks(t, spec.hidden), *matrices, None, pair_blocks(y)],
        tiles=tiles,
        tiles_per_row=ceil_div(columns, 64),
        **named_strides("x", x),
        eps=spec.eps,
        t_eps=spec.eps * scale**2,
        S=shape,
        num_warps=4,
        maxnreg=_REGISTERS[config.workers],
        launch_pdl=True,
    )


def multiply(
    spec: Spec, facts: DeviceFacts, config: PanelConfig, left: Tensor, right: Tensor, out: Tensor, scale: float
) -> DescriptorLaunch:
    batch, rows, columns = out.shape
    left_transposed, right_transposed = left.stride(2) != 1, right.stride(2) != 1
    width = config.panels * config.panel_width
    # The staging buffer takes four blocks, and the barriers part of one more.
    slots = (facts.shared_memory // BLOCK_BYTES - 4) // (2 + width // 64)
    tiles = batch * ceil_div(rows, 128) * ceil_div(columns, width)

    def stored(matrices: Tensor, transposed: bool, height: int, length: int) -> Blocks:
        matrices, block = (matrices.mT, (1, length, height)) if transposed else (matrices, (1, height, length))
        return Blocks(matrices.shape, matrices.stride(), matrices.dtype, block)

    return DescriptorLaunch(
        multiply_hopper_kernel,
        (min(facts.sm_count, tiles),),
        facts,
        [
            stored(left, left_transposed, 128, 64),
            stored(right, right_transposed, 64, config.panel_width),
            stored(out, False, 128, 128),
        ],
        tiles=tiles,
        depth=left.shape[2],
        scale=scale,
        S=MultiplyShape(config.panels, config.panel_width, slots, left_transposed, right_transposed, scale != 1),
        num_warps=8,
        maxnreg=_REGISTERS[3],
        launch_pdl=True,
    )

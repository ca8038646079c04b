"""Turns shapes and a configuration into launches of the Hopper kernels."""

from typing import Any

from torch import Tensor

from trinorm.ops.triangle_multiply.hopper.finish import FinishShape, finish_hopper_kernel
from trinorm.ops.triangle_multiply.hopper.finish_wide import WideFinishShape, finish_wide_hopper_kernel
from trinorm.ops.triangle_multiply.hopper.multiply import MultiplyShape, multiply_hopper_kernel
from trinorm.ops.triangle_multiply.hopper.project import ProjectShape, project_hopper_kernel
from trinorm.ops.triangle_multiply.hopper.project_wide import WideProjectShape, project_wide_hopper_kernel
from trinorm.ops.triangle_multiply.hopper_configs import (
    BLOCK_BYTES,
    WIDEST_TILE,
    FinishConfig,
    PanelConfig,
    ProjectConfig,
    weight_slots,
)
from trinorm.ops.triangle_multiply.launches import SIDES, named_strides
from trinorm.ops.triangle_multiply.packing import packed_shapes
from trinorm.ops.triangle_multiply.spec import Spec
from trinorm.runtime.device import DeviceFacts
from trinorm.runtime.gluon import Blocks, Constants, DescriptorLaunch
from trinorm.runtime.sizes import ceil_div

# The registers that each thread starts with, when a multiprocessor holds this many warpgroups.
_TWO_WARPGROUPS, _THREE_WARPGROUPS = 248, 168


def _stays_in_l2(product: Tensor) -> bool:
    """Whether the next stage can find much of a product in the 50 MB of L2, if all else is evicted first.

    In longer rows, several blocks share each operand's tile, and one would evict it before the others have read it.
    """
    return product.nbytes <= 40e6 and product.shape[-1] <= WIDEST_TILE


def pair_blocks(pairs: Tensor, length: int = 64, depth: int = 64) -> Blocks:
    return Blocks(pairs.shape, pairs.stride(), pairs.dtype, (1, 1, length, depth))


def plane_blocks(planes: Tensor, channels: int, length: int = 64, depth: int = 64) -> Blocks:
    """Planes as `[B, I, channels, J]`, so that a block is `depth` channels of `length` pairs."""
    _, batch, rows, columns = planes.shape
    strides = (rows * columns, columns, batch * rows * columns, 1)
    return Blocks((batch, rows, channels, columns), strides, planes.dtype, (1, 1, depth, length))


def _matrix_blocks(spec: Spec, shape: tuple[int, int], rows: int) -> Blocks:
    return Blocks(shape, (shape[1], 1), spec.dtype, (rows, 64))


def project(
    spec: Spec,
    facts: DeviceFacts,
    config: ProjectConfig,
    x: Tensor,
    mask: Tensor | None,
    planes: Tensor,
    gates: Tensor | None,
    side: str,
) -> DescriptorLaunch:
    channels, batch, rows, columns = planes.shape
    inputs_shape, _, (_, halves) = packed_shapes(spec)
    common: dict[str, Any] = {
        "x_blocks": spec.width // 64,
        "first_group": SIDES[side][0] * spec.hidden // 64,
        "groups": channels // 64,
        "norm_offset": halves,
        "bias_offset": halves + 3 * spec.width + 2 * spec.hidden,
        "has_bias": spec.has_bias,
        "has_mask": mask is not None,
    }
    shape: Constants
    if spec.stores_gate:
        shape = WideProjectShape(
            **common,
            first_gate_group=spec.hidden // 32,
            gate_groups=0 if gates is None else ceil_div(spec.gate_width, 128),
            parts=config.parts,
            staging=config.staging,
            slots=weight_slots(spec.width * x.itemsize, config, facts),
        )
    else:
        staging = min(config.staging, channels // 64)
        shape = ProjectShape(**common, counter_offset=halves - 1, runs=config.runs, staging=staging)
    length = 64 * config.runs
    tiles = batch * rows * ceil_div(columns, length)
    written = plane_blocks(planes, channels, length), None if gates is None else plane_blocks(gates, spec.gate_width)
    return DescriptorLaunch(
        project_wide_hopper_kernel if spec.stores_gate else project_hopper_kernel,
        (min(facts.sm_count, ceil_div(tiles, 2)),),
        facts,
        [pair_blocks(x, length), None, _matrix_blocks(spec, inputs_shape, 128), None, *written],
        evict_first=(),
        tiles=tiles,
        tiles_per_row=ceil_div(columns, length),
        padded_rows=rows,
        **named_strides("mask", mask),
        eps=spec.eps,
        S=shape,
        num_warps=4,
        maxnreg=_THREE_WARPGROUPS if spec.stores_gate else _TWO_WARPGROUPS,
        launch_pdl=True,
    )


class _FinishLaunch(DescriptorLaunch):
    def __call__(self, *pointers: Any) -> None:
        x, t, gates, *rest = pointers
        super().__call__(x if gates is None else gates, x, t, t, *rest)


def finish(
    spec: Spec,
    facts: DeviceFacts,
    config: FinishConfig,
    x: Tensor,
    t: Tensor,
    y: Tensor,
    scale: float,
    keep_t: bool = True,
) -> DescriptorLaunch:
    batch, rows, columns, _ = x.shape
    inputs_shape, output_shape, (_, halves) = packed_shapes(spec)
    norm_out, out_bias = 2 * spec.width, 2 * spec.width + 2 * spec.hidden
    common: dict[str, Any] = {
        "x_blocks": spec.width // 64,
        "t_blocks": spec.hidden // 64,
        "gate_before": spec.gate_before,
        "add_input": spec.add_input,
        "has_bias": spec.has_bias,
        "counter_offset": halves - 1,
        "workers": config.workers,
    }
    shape: Constants
    matrices: tuple[Blocks | None, Blocks]
    if spec.stores_gate:
        gate_buffers = spec.hidden // 64 if spec.gate_before else 1
        shape = WideFinishShape(
            **common,
            gate_buffers=gate_buffers,
            norm_out_offset=norm_out,
            out_bias_offset=out_bias,
            staging=config.staging,
        )
        source, matrices = plane_blocks(t, spec.gate_width), (None, _matrix_blocks(spec, output_shape, 64))
    else:
        shape = FinishShape(
            **common,
            follows_product=not keep_t,
            # Only in such rows does each line of L2 belong to one tile.
            discards_t=not keep_t and _stays_in_l2(t) and t.shape[-1] % 64 == 0,
            norm_in_offset=halves,
            norm_out_offset=halves + norm_out,
            out_bias_offset=out_bias if spec.gate_before else halves + out_bias,
            gate_bias_offset=halves + 3 * spec.width + 6 * spec.hidden,
        )
        source = pair_blocks(x)
        matrices = _matrix_blocks(spec, inputs_shape, spec.gate_width), _matrix_blocks(spec, output_shape, spec.width)
    tiles = batch * rows * ceil_div(columns, 64)
    return _FinishLaunch(
        finish_wide_hopper_kernel if spec.stores_gate else finish_hopper_kernel,
        (min(facts.sm_count * config.blocks, ceil_div(tiles, config.workers)),),
        facts,
        [source, None, plane_blocks(t, spec.hidden), None, *matrices, None, pair_blocks(y)],
        evict_first=("loads", "stores") if _stays_in_l2(t) else (),
        tiles=tiles,
        tiles_per_row=ceil_div(columns, 64),
        **named_strides("x", x),
        eps=spec.eps,
        t_eps=spec.eps * scale**2,
        S=shape,
        num_warps=4,
        maxnreg=_TWO_WARPGROUPS,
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
        evict_first=("loads",) if _stays_in_l2(out) and columns <= width else (),
        tiles=tiles,
        depth=left.shape[2],
        scale=scale,
        S=MultiplyShape(
            panels=config.panels,
            panel_width=config.panel_width,
            slots=slots,
            left_transposed=left_transposed,
            right_transposed=right_transposed,
            scaled=scale != 1,
            deferred=config.panel_width == 256,
        ),
        num_warps=8,
        maxnreg=_THREE_WARPGROUPS,
        launch_pdl=True,
    )

"""Turns shapes into launches of the Hopper backward kernels, whose tiles are every channel of 64 pairs."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from trinorm.ops.triangle_multiply.backward.launches import Totals
from trinorm.ops.triangle_multiply.backward.sums import Sums, SumsLayout
from trinorm.ops.triangle_multiply.hopper.finish_backward import FinishBackwardShape, finish_backward_hopper_kernel
from trinorm.ops.triangle_multiply.hopper.project_backward import ProjectBackwardShape, project_backward_hopper_kernel
from trinorm.ops.triangle_multiply.hopper_launches import pair_blocks, plane_blocks
from trinorm.ops.triangle_multiply.launches import SIDES, named_strides
from trinorm.ops.triangle_multiply.spec import Spec
from trinorm.runtime.allocate import allocator
from trinorm.runtime.device import DeviceFacts
from trinorm.runtime.gluon import Blocks, DescriptorLaunch
from trinorm.runtime.sizes import ceil_div


def _pair_tiles(pairs: Tensor) -> Blocks:
    return pair_blocks(pairs, depth=pairs.shape[-1])


def _dz_tiles(spec: Spec, x: Tensor) -> Blocks:
    return _pair_tiles(torch.empty(x.shape, dtype=spec.dtype, device="meta"))


def _plane_tiles(planes: Tensor) -> Blocks:
    return plane_blocks(planes, len(planes), depth=len(planes))


def _launch(
    kernel: Any, facts: DeviceFacts, blocks: list[Blocks | None], lines: int, columns: int, warps: int, **settings: Any
) -> DescriptorLaunch:
    tiles = lines * ceil_div(columns, 64)
    # A multiprocessor has registers for eight of these warps.
    grid = (min(tiles, facts.sm_count * 8 // warps),)
    settings |= {"tiles": tiles, "tiles_per_row": ceil_div(columns, 64), "num_warps": warps, "launch_pdl": True}
    return DescriptorLaunch(kernel, grid, facts, blocks, **settings)


def _with_totals(launch: DescriptorLaunch, layout: SumsLayout) -> Callable[..., Sums]:
    """The launch, followed by the sum over its programs."""
    new_sums = allocator((launch.grid[0], sum(layout.lengths)), torch.float32, launch.facts.device)
    totals = Totals(layout, launch.grid[0], launch.facts)

    def run(*pointers: Tensor | None) -> Sums:
        partial_sums = new_sums() if layout.is_wanted else None
        launch(*pointers, partial_sums)
        return {} if partial_sums is None else totals(partial_sums)

    return run


def finish(
    spec: Spec, facts: DeviceFacts, x: Tensor, t: Tensor, dy: Tensor, scale: float, layout: SumsLayout
) -> Callable[..., Sums]:
    width, hidden = spec.width, spec.hidden
    _, batch, rows, columns = t.shape
    planes = _plane_tiles(t)
    launch = _launch(
        finish_backward_hopper_kernel,
        facts,
        [_pair_tiles(x), planes, _pair_tiles(dy), None, None, None, planes, _dz_tiles(spec, x), None],
        lines=batch * rows,
        columns=columns,
        warps=width // 16,
        eps=spec.eps,
        scale=scale,
        S=FinishBackwardShape(width, hidden, spec.has_bias, layout.is_wanted, sum(layout.lengths)),
    )
    run = _with_totals(launch, layout)
    return lambda x, t, dy, packed, dt, dz: run(x, t, dy, *packed, dt, dz)


def project(
    spec: Spec,
    facts: DeviceFacts,
    x: Tensor,
    mask: Tensor | None,
    planes: Tensor,
    residual: Tensor | None,
    dx: Tensor | None,
    side: str,
    layout: SumsLayout,
) -> Callable[..., Sums]:
    batch, rows, columns, width = x.shape
    launch = _launch(
        project_backward_hopper_kernel,
        facts,
        [_pair_tiles(x), None, _plane_tiles(planes), None, None, _dz_tiles(spec, x), None, None, None],
        lines=batch * rows,
        columns=columns,
        warps=spec.hidden // 16,
        **named_strides("mask", mask),
        **named_strides("residual", residual),
        side=SIDES[side][0],
        eps=spec.eps,
        S=ProjectBackwardShape(
            width, spec.hidden, spec.has_bias, layout.is_wanted, sum(layout.lengths), dx is not None
        ),
    )
    run = _with_totals(launch, layout)
    return lambda x, mask, planes, packed, *others: run(x, mask, planes, packed.inputs, packed.vectors, *others)

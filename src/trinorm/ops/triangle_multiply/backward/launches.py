"""Turns shapes and a configuration into launches of the portable backward kernels.

The operands of the weights' gradients would take three or four pair tensors. So a stage works through its tiles in
*rounds*, which share smaller operand buffers.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from trinorm.ops.triangle_multiply.backward.sums import Sums, SumsLayout
from trinorm.ops.triangle_multiply.configs import TileConfig
from trinorm.ops.triangle_multiply.launches import SIDES, dot_precision, named_strides, stage_settings
from trinorm.ops.triangle_multiply.packing import Packed, padded_widths
from trinorm.ops.triangle_multiply.spec import Spec
from trinorm.ops.triangle_multiply.triton.backward import (
    finish_backward_kernel,
    outer_products_kernel,
    project_backward_kernel,
)
from trinorm.ops.triangle_multiply.triton.totals import totals_kernel
from trinorm.runtime.allocate import allocator, empty
from trinorm.runtime.device import DeviceFacts
from trinorm.runtime.launch import Launch
from trinorm.runtime.sizes import ceil_div, next_power_of_two

# The operand buffers take three quarters of x's bytes, within these limits. Small rounds leave the card idle.
ROUND_BYTES = (48 << 20, 1 << 30)


class Totals:
    """From `[shares, length]` partial sums to each weight's gradient."""

    def __init__(self, layout: SumsLayout, shares: int, facts: DeviceFacts) -> None:
        length, first, second = sum(layout.lengths), layout.parts[0].shape, layout.parts[1].shape
        block_shares = min(next_power_of_two(shares), 64)
        self._launch = Launch(
            totals_kernel,
            (ceil_div(length, 4096 // block_shares),),
            facts,
            shares=shares,
            LENGTH=length,
            FIRST_ROWS=first[0],
            FIRST_COLUMNS=first[1],
            SECOND_ROWS=second[0],
            SECOND_COLUMNS=second[1],
            BLOCK_SHARES=block_shares,
            BLOCK=4096 // block_shares,
        )
        self._names = [part.name for part in layout.parts] + [""] * (6 - len(layout.parts))
        self._allocators = {
            part.name: allocator(part.shape, layout.dtype, facts.device) for part in layout.parts if part.is_written
        }

    def __call__(self, partial_sums: Tensor) -> Sums:
        sums = {name: new() for name, new in self._allocators.items()}
        self._launch(partial_sums, *map(sums.get, self._names))
        return sums


class _Rounds:
    """A stage's kernel, and after each round the products of operand buffers, given as pairs of indices."""

    def __init__(
        self,
        kernel: Any,
        spec: Spec,
        facts: DeviceFacts,
        x: Tensor,
        tiles: int,
        widths: Sequence[int],
        products: Sequence[tuple[int, int]],
        layout: SumsLayout,
        settings: dict[str, Any],
    ) -> None:
        pairs = settings["BLOCK_PAIRS"]
        budget = min(max(x.numel() * x.element_size() * 3 // 4, ROUND_BYTES[0]), ROUND_BYTES[1])
        most = ceil_div(tiles, ceil_div(tiles * pairs * sum(widths) * spec.dtype.itemsize, budget))
        self._spec, self._device, self._totals = spec, facts.device, Totals(layout, 1, facts)
        self._operand_shapes = [(most * pairs, width) for width in widths]
        self._vectors_shape = (most, sum(layout.lengths[2:]))
        self._products = products if layout.is_wanted else ()
        self._rounds = []
        for first in range(0, tiles, most):
            count = min(most, tiles - first)
            launches = [
                _outer_products(spec, facts, widths[left], widths[right], count * pairs, most * pairs, first > 0)
                for left, right in self._products
            ]
            self._rounds.append(
                (Launch(kernel, (count,), facts, first_tile=first, SUM=layout.is_wanted, **settings), launches)
            )
        self._matrix_shapes = [
            (launch.grid[1], widths[left], widths[right])
            for launch, (left, right) in zip(self._rounds[0][1], self._products, strict=True)
        ]

    def __call__(self, *pointers: Tensor | None) -> Sums:
        operands = [empty(shape, self._spec.dtype, self._device) for shape in self._operand_shapes]
        vectors, *matrices = (
            empty(shape, torch.float32, self._device) for shape in (self._vectors_shape, *self._matrix_shapes)
        )
        total: Tensor | None = None
        for stage, launches in self._rounds:
            stage(*pointers, *operands, vectors)
            for launch, (left, right), matrix in zip(launches, self._products, matrices, strict=True):
                launch(operands[left], operands[right], matrix)
            if launches:
                part = vectors[: stage.grid[0]].sum(0)
                total = part if total is None else total.add_(part)
        if total is None:
            return {}
        return self._totals(torch.cat([*(matrix.sum(0).flatten() for matrix in matrices), total]))


def _outer_products(
    spec: Spec, facts: DeviceFacts, rows: int, columns: int, pairs: int, most_pairs: int, accumulate: bool
) -> Launch:
    roomy = facts.shared_memory >= 160_000 or spec.dtype.itemsize == 2
    block_rows, block_columns = (128 if roomy and size % 128 == 0 else 64 for size in (rows, columns))
    blocks, depth = rows // block_rows * (columns // block_columns), 32
    shares = max(min(facts.sm_count // blocks, most_pairs // (8 * depth)), 1)
    return Launch(
        outer_products_kernel,
        (blocks, shares),
        facts,
        steps=pairs // depth,
        accumulate=int(accumulate),
        ROWS=rows,
        COLUMNS=columns,
        PRECISION=dot_precision(spec, facts),
        BLOCK_ROWS=block_rows,
        BLOCK_COLUMNS=block_columns,
        BLOCK_DEPTH=depth,
        num_warps=8 if block_rows == 128 else 4,
        num_stages=2 if facts.is_amd else 5 if spec.dtype.itemsize == 2 else 3,
    )


def _settings(spec: Spec, facts: DeviceFacts, config: TileConfig, x: Tensor, planes: Tensor) -> dict[str, Any]:
    width, hidden, _ = padded_widths(spec)
    # Each step through the channels waits for memory once, so steps are as long as registers and shared memory allow.
    longest = max(4096 // spec.dtype.itemsize * config.warps // config.pairs, 64)
    deepest = 32 if spec.dtype.itemsize == 4 else 128 if facts.shared_memory >= 160_000 else 64
    spans = {"SPAN_C": math.gcd(width, longest), "SPAN_H": math.gcd(hidden, longest), "DEEPEST": deepest}
    return stage_settings(spec, facts, config, x, planes) | spans


def finish(
    spec: Spec,
    facts: DeviceFacts,
    config: TileConfig,
    x: Tensor,
    t: Tensor,
    dy: Tensor,
    scale: float,
    layout: SumsLayout,
) -> Callable[..., Sums]:
    width, hidden, gate = padded_widths(spec)
    batch, rows, columns = *x.shape[:2], t.shape[3]
    rounds = _Rounds(
        finish_backward_kernel,
        spec,
        facts,
        x,
        tiles=batch * rows * ceil_div(columns, config.pairs),
        widths=(width, hidden, width, gate),
        products=((2, 1), (3, 0)),
        layout=layout,
        settings={
            **_settings(spec, facts, config, x, t),
            **named_strides("dy", dy),
            "scale": scale,
            "GATE_BEFORE": spec.gate_before,
        },
    )

    def run(x: Tensor, t: Tensor, dy: Tensor, packed: Packed, dt: Tensor, dz: Tensor) -> Sums:
        if rows < dt.shape[2]:
            dt[:, :, rows:].zero_()
        return rounds(x, t, dy, *packed, dt, dz)

    return run


def project(
    spec: Spec,
    facts: DeviceFacts,
    config: TileConfig,
    x: Tensor,
    mask: Tensor | None,
    planes: Tensor,
    residual: Tensor | None,
    dx: Tensor | None,
    side: str,
    layout: SumsLayout,
) -> Callable[..., Sums]:
    width, hidden, _ = padded_widths(spec)
    batch, rows, columns, _ = x.shape
    rounds = _Rounds(
        project_backward_kernel,
        spec,
        facts,
        x,
        tiles=batch * rows * ceil_div(columns, config.pairs),
        widths=(width, 2 * hidden),
        products=((1, 0),),
        layout=layout,
        settings={
            **_settings(spec, facts, config, x, planes),
            **named_strides("mask", mask),
            **named_strides("residual", residual),
            "side": SIDES[side][0],
        },
    )

    def run(x: Tensor, mask: Any, planes: Tensor, packed: Packed, dz: Tensor, residual: Any, dx: Any) -> Sums:
        return rounds(x, mask, planes, packed.inputs, packed.vectors, dz, residual, dx)

    return run

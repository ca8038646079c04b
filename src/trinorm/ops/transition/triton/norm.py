"""The steps before and after the products, where those have kernels of their own. Both are bound by memory."""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from trinorm.blocks.triton.linear import dot_precision
from trinorm.blocks.triton.norm import end_norm_backward, normalize_chunk, standardized, start_norm_backward, statistics
from trinorm.blocks.triton.operands import store_operand
from trinorm.blocks.triton.tiles import load_channels, store_channels
from trinorm.ops.transition.packing import Packed
from trinorm.ops.transition.reference import Options
from trinorm.ops.transition.rows import Rows
from trinorm.ops.transition.triton.steps import masked, tile_rows
from trinorm.runtime.plan.record import Plan
from trinorm.runtime.sizes import FEW_ROWS, ceil_div


def normalize(
    plan: Plan, rows: Rows, packed: Packed, options: Options, z: Tensor, upstream: Tensor | None = None
) -> None:
    """`z = LayerNorm(x)`, and in the backward pass `upstream = mask * dy`, as operands of products.

    It fills both buffers. Past the last row, `z` is finite and `upstream` is zero, so they add nothing to any gradient.
    """
    grid, settings = _tiled(plan, rows, len(z), packed, options)
    plan.launch(
        normalize_kernel,
        grid,
        *(rows.x, rows.mask, rows.y, packed.norm, z, upstream),
        **settings,
        OUT=rows.y.shape[1],
        PADDED_O=len(packed.down),
        PRECISION=dot_precision(options.arithmetic, plan.facts),
    )


def norm_backward(plan: Plan, dz: Tensor, rows: Rows, packed: Packed, options: Options, trains: bool) -> Any:
    """Writes dx, and overwrites dz. If it `trains`, returns each program's share of the norm's gradients."""
    grid, settings = _tiled(plan, rows, len(rows.x), packed, options)
    shares = plan.new((*grid, *packed.norm.shape), torch.float32)
    residual = rows.y if options.add_input else None
    plan.launch(norm_backward_kernel, grid, rows.x, dz, residual, packed.norm, rows.dx, shares, **settings, SUM=trains)
    return shares


def _tiled(plan: Plan, rows: Rows, count: int, packed: Packed, options: Options) -> tuple[tuple[int], dict[str, Any]]:
    block = 128 if not plan.facts.is_gpu else 8 if count <= FEW_ROWS else 32
    widths = {"C": rows.x.shape[1], "PADDED_C": packed.norm.shape[1], "SPAN": min(packed.norm.shape[1], 128)}
    return (ceil_div(count, block),), {**rows.sizes(), **widths, "eps": options.eps, "BLOCK_ROWS": block}


@triton.jit(do_not_specialize=["rows"])
def normalize_kernel(
    X, Mask, DY, Norm, Z, Upstream, rows, x_step, mask_step, y_step, eps,
    C: tl.constexpr, OUT: tl.constexpr, PADDED_C: tl.constexpr, PADDED_O: tl.constexpr, PRECISION: tl.constexpr,
    BLOCK_ROWS: tl.constexpr, SPAN: tl.constexpr,
):  # fmt: skip
    row, inside = tile_rows(rows, BLOCK_ROWS)
    X += row[:, None] * x_step
    # With eps = 0, rows past the end would become NaN.
    mean, rstd = statistics(X, 1, inside, tl.where(inside, eps, 1.0), C, SPAN)
    for start in range(0, PADDED_C, SPAN):
        channel = start + tl.arange(0, SPAN)
        z = normalize_chunk(X, 1, inside, Norm, mean, rstd, channel, C, PADDED_C)
        store_operand(Z, row, channel, z, PADDED_C, PRECISION)
    if Upstream is not None:
        for start in range(0, PADDED_O, 64):
            channel = start + tl.arange(0, 64)
            dy = load_channels(DY + row[:, None] * y_step, 1, inside, channel, OUT)
            store_operand(Upstream, row, channel, masked(dy, Mask, mask_step, row, inside), PADDED_O, PRECISION)


@triton.jit(do_not_specialize=["rows"])
def norm_backward_kernel(
    X, DZ, Residual, Norm, DX, Shares, rows, x_step, mask_step, y_step, eps,
    C: tl.constexpr, PADDED_C: tl.constexpr, SUM: tl.constexpr, BLOCK_ROWS: tl.constexpr, SPAN: tl.constexpr,
):  # fmt: skip
    row, inside = tile_rows(rows, BLOCK_ROWS)
    X, DZ = X + row[:, None] * x_step, DZ + row[:, None] * PADDED_C
    Shares += tl.program_id(0).to(tl.int64) * 2 * PADDED_C
    mean, rstd = statistics(X, 1, inside, tl.where(inside, eps, 1.0), C, SPAN)
    totals = tl.zeros_like(mean), tl.zeros_like(mean)
    for start in range(0, PADDED_C, SPAN):
        channel = start + tl.arange(0, SPAN)
        dz, x_hat = load_channels(DZ, 1, inside, channel, C), standardized(X, 1, inside, mean, rstd, channel, C)
        totals = start_norm_backward(dz, x_hat, Norm, Shares, DZ, 1, inside, channel, totals, C, PADDED_C, SUM)
    tl.debug_barrier()
    for start in range(0, C, SPAN):
        channel = start + tl.arange(0, SPAN)
        x_hat = standardized(X, 1, inside, mean, rstd, channel, C)
        dx = end_norm_backward(DZ, 1, inside, channel, x_hat, rstd, totals, C)
        if Residual is not None:
            dx += load_channels(Residual + row[:, None] * y_step, 1, inside, channel, C)
        store_channels(DX + row[:, None] * C, 1, inside, channel, dx, C)

"""From the shapes, strides and dtypes of a call to the launches that serve it."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from trinorm.ops.norm.formula import Formula, Wanted
from trinorm.ops.norm.layouts import LARGEST_SMALL_OFFSET, Layout, dense_layout, layout_of
from trinorm.ops.norm.tilings import REGISTERS, NormKey, Tiling, norm_key
from trinorm.runtime.allocate import allocator
from trinorm.runtime.backend import Runner
from trinorm.runtime.device import DeviceFacts
from trinorm.runtime.launch import Launch
from trinorm.runtime.sizes import ceil_div, next_power_of_two

ChooseTiling = Callable[[NormKey, DeviceFacts], Tiling]
_MOST_SEGMENTS = 256
# With fewer blocks of rows than this, a program's partial sums would be as much traffic as its rows.
_LEAST_BLOCKS = 4


def plan_forward(
    input: Tensor,
    residual: Tensor | None,
    formula: Formula,
    facts: DeviceFacts,
    choose: ChooseTiling,
    *,
    inplace: bool = False,
    statistics: bool = False,
) -> Runner:
    """`run(input, residual, weight, bias) -> (output, sum, statistics)`, for tensors laid out like these."""
    axis, dims = formula.input_axis, formula.dims
    dense, output_shape = dense_layout(input.shape, axis, dims), formula.output_shape(input.shape)
    x_layout = layout_of(input, axis, dims)
    r_layout = dense if residual is None else layout_of(residual, axis, dims)
    assert x_layout is not None and r_layout is not None
    y_layout = x_layout if inplace else dense_layout(output_shape, formula.output_axis, dims)
    s_layout = r_layout if inplace else dense
    layouts = {"x_layout": x_layout, "r_layout": r_layout, "y_layout": y_layout, "s_layout": s_layout}
    if residual is None and formula.sum_dtype is None:
        layouts["r_layout"] = layouts["s_layout"] = x_layout

    key = norm_key(x_layout, y_layout, _widest(input, residual), formula.center, residual is not None)
    tiling = choose(key, facts)
    settings = _settings(layouts, tiling, formula)
    settings |= {"eps": formula.eps, "REFINE": (formula.sum_dtype or input.dtype) == torch.float32}
    launch = (_streamed_forward if tiling.streamed else _resident_forward)(dense, tiling, facts, settings)

    new_output = _allocator(facts, output_shape, formula.out_dtype)
    new_sum = _allocator(facts, input.shape, formula.sum_dtype)
    new_statistics = _allocator(facts, formula.statistics_shape(input.shape), torch.float32 if statistics else None)

    def run(input: Tensor, residual: Tensor | None, weight: Tensor | None, bias: Tensor | None) -> tuple[Any, ...]:
        output = input if inplace else new_output()
        total = residual if inplace and residual is not None else new_sum and new_sum()
        row_statistics = new_statistics and new_statistics()
        launch(input, residual, weight, bias, output, total, row_statistics)
        return output, total, row_statistics

    return run


def plan_backward(
    grad_output: Tensor,
    grad_sum: Tensor | None,
    rows: Tensor,
    formula: Formula,
    wanted: Wanted,
    facts: DeviceFacts,
    choose: ChooseTiling,
) -> Runner:
    """`run(grad_output, grad_sum, rows, weight, statistics) -> gradients`, in `wanted`'s order.

    `rows` is what was normalized: the sum where the forward pass wrote one, else the input.
    """
    axis, dims = formula.input_axis, formula.dims
    dense = dense_layout(rows.shape, axis, dims)
    x_layout = layout_of(rows, axis, dims)
    dy_layout = layout_of(grad_output, formula.output_axis, dims)
    ds_layout = dense if grad_sum is None else layout_of(grad_sum, axis, dims)
    assert x_layout is not None and dy_layout is not None and ds_layout is not None
    layouts = {"x_layout": x_layout, "dy_layout": dy_layout, "ds_layout": ds_layout, "dx_layout": dense}

    tiling = choose(
        norm_key(x_layout, dy_layout, _widest(rows, grad_output, grad_sum), formula.center, grad_sum is not None), facts
    )
    settings = _settings(layouts, tiling, formula) | {"DY_CHANNEL_FIRST": dy_layout.is_transposed}
    if tiling.streamed:
        launch, part_count = _streamed_backward(dense, tiling, facts, settings)
    else:
        launch, part_count = _resident_backward(dense, grad_output.dtype, tiling, facts, settings)

    shapes = formula.gradient_shapes(rows.shape)
    new_gradients = [_allocator(facts, shape, dtype) for shape, dtype in zip(shapes, wanted, strict=True)]
    reduced = sum(dtype is not None for dtype in (wanted.weight, wanted.bias)) if part_count > 1 else 0
    new_parts = _allocator(facts, (part_count, dense.width), torch.float32)
    sum_partials = _sum_partials(part_count, dense.width, reduced, facts)

    def run(
        grad_output: Tensor, grad_sum: Tensor | None, rows: Tensor, weight: Tensor | None, statistics: Tensor
    ) -> tuple[Any, ...]:
        dx, dr, dw, db = [new and new() for new in new_gradients]
        # A single program's share is the whole gradient.
        parts = [g if g is None or not reduced else new_parts() for g in (dw, db)]
        launch(rows, weight, statistics, grad_output, grad_sum, dx, dr, *parts)
        if reduced:
            sum_partials(*parts, dw, db)
        return dx, dr, dw, db

    return run


def _widest(*loaded: Tensor | None) -> torch.dtype:
    return max((tensor.dtype for tensor in loaded if tensor is not None), key=lambda dtype: dtype.itemsize)


def _allocator(facts: DeviceFacts, shape: Sequence[int], dtype: torch.dtype | None) -> Any:
    """A function that returns a new contiguous tensor; None without a dtype."""
    return None if dtype is None else allocator(tuple(shape), dtype, facts.device)


def _settings(layouts: dict[str, Layout], tiling: Tiling, formula: Formula) -> dict[str, Any]:
    """Every value that the kernels of one pass have in common, by parameter name."""
    first = layouts["x_layout"]
    largest = max(2 * first.row_count, first.width, *(layout.last_offset for layout in layouts.values()))
    return {name: layout.argument for name, layout in layouts.items()} | {
        "row_count": first.row_count,
        "width": first.width,
        "weight_offset": formula.weight_offset,
        "CENTER": formula.center,
        "ROWS": tiling.rows,
        "BLOCK": tiling.block,
        "CHUNKS": ceil_div(first.width, tiling.block),
        "STAGES": tiling.stages,
        "SPREAD": 0 if any(layout.is_transposed for layout in layouts.values()) else tiling.rows,
        "X_CHANNEL_FIRST": first.is_transposed,
        "ALIGN": min(layout.alignment for layout in layouts.values()),
        "LARGE": largest > LARGEST_SMALL_OFFSET,
        "num_warps": tiling.warps,
    }


def _launch(kernel: Any, grid: Sequence[int], facts: DeviceFacts, settings: dict[str, Any], **more: Any) -> Launch:
    names = {*kernel.arg_names, "num_warps", "maxnreg"}
    return Launch(kernel, grid, facts, **{name: value for name, value in (settings | more).items() if name in names})


def _sum_partials(part_count: int, width: int, matrices: int, facts: DeviceFacts) -> Launch:
    """Adds up the rows of one or two `[part_count, width]` matrices."""
    from trinorm.ops.norm.triton.partials import norm_sum_partials

    rows, block = (8, 256) if part_count <= 32 else (64, 32) if width > 1024 else (256, 8)
    grid = (ceil_div(width, block), matrices)
    return Launch(norm_sum_partials, grid, facts, part_count=part_count, width=width, ROWS=rows, BLOCK=block)


def _resident_forward(dense: Layout, tiling: Tiling, facts: DeviceFacts, settings: dict[str, Any]) -> Runner:
    from trinorm.ops.norm.triton.resident import norm_forward

    # A bound method is quicker to call than its object.
    return _launch(norm_forward, (ceil_div(dense.row_count, tiling.rows),), facts, settings).__call__


def _resident_backward(
    dense: Layout, dtype: torch.dtype, tiling: Tiling, facts: DeviceFacts, settings: dict[str, Any]
) -> tuple[Runner, int]:
    from trinorm.ops.norm.triton.resident import norm_backward

    programs = min(ceil_div(dense.row_count, tiling.rows * _LEAST_BLOCKS), facts.sm_count * tiling.programs_per_sm)
    # The rows of dw that remain once each thread has added up its own. A thread holds 16 bytes side by side.
    side_by_side = 16 // dtype.itemsize
    if settings["DY_CHANNEL_FIRST"]:
        kept = tiling.rows // side_by_side
    else:
        kept = tiling.warps * facts.warp_size * side_by_side // tiling.block
    # Triton pipelines only loads of four bytes or more.
    prefetches = facts.capability > 0 and (tiling.prefetch or settings["ALIGN"] * dtype.itemsize < 4)
    more = {
        "KEPT": min(max(kept, 1), tiling.rows),
        "REREAD": tiling.reread,
        "DX_LIKE_X": settings["dx_layout"] == settings["x_layout"],
        "PREFETCH": next_power_of_two(dense.width) if prefetches else 0,
    }
    registers = REGISTERS // (tiling.programs_per_sm * tiling.warps * facts.warp_size) // 8 * 8
    if tiling.prefetch and facts.capability and registers < 256:
        # Programs that do not all fit at once would run in two waves.
        more["maxnreg"] = registers
    return _launch(norm_backward, (programs,), facts, settings, **more), programs


def _cut_rows(dense: Layout, tiling: Tiling, facts: DeviceFacts) -> tuple[tuple[int, int], int]:
    """The grid of row blocks by segments that fills the GPU, and the tiles in a segment."""
    row_blocks, tiles = ceil_div(dense.row_count, tiling.rows), ceil_div(dense.width, tiling.block)
    fitting = facts.sm_count * tiling.programs_per_sm // row_blocks
    span = ceil_div(tiles, max(min(fitting, _MOST_SEGMENTS), 1))
    return (row_blocks, ceil_div(tiles, span)), span


def _streamed_forward(dense: Layout, tiling: Tiling, facts: DeviceFacts, settings: dict[str, Any]) -> Runner:
    from trinorm.ops.norm.triton.streamed import norm_merge_moments, norm_segment_moments, norm_streamed_forward

    grid, span = _cut_rows(dense, tiling, facts)
    normalize = _launch(norm_streamed_forward, grid, facts, settings, span=span, CUT=grid[1] > 1)
    if grid[1] == 1:
        return normalize
    scan = _launch(norm_segment_moments, grid, facts, settings, span=span)
    segments = {"segment_count": grid[1], "segment_width": span * tiling.block, "SEGMENTS": _MOST_SEGMENTS}
    merge = _launch(norm_merge_moments, (dense.row_count,), facts, settings, num_warps=1, **segments)
    new_moments = _allocator(facts, (grid[1], 2, dense.row_count), torch.float32)
    new_statistics = _allocator(facts, (2, dense.row_count), torch.float32)

    def launch(input: Tensor, residual: Any, weight: Any, bias: Any, output: Tensor, total: Any, stats: Any) -> None:
        moments, stats = new_moments(), new_statistics() if stats is None else stats
        scan(input, residual, total, moments)
        merge(moments, stats)
        normalize(input, residual, weight, bias, output, total, stats)

    return launch


def _streamed_backward(
    dense: Layout, tiling: Tiling, facts: DeviceFacts, settings: dict[str, Any]
) -> tuple[Runner, int]:
    from trinorm.ops.norm.triton.streamed import norm_segment_sums, norm_streamed_backward

    grid, span = _cut_rows(dense, tiling, facts)
    tiles = ceil_div(dense.width, tiling.block)
    part_count = max(min(ceil_div(grid[0], _LEAST_BLOCKS), facts.sm_count * tiling.programs_per_sm // tiles), 1)
    scan = _launch(norm_segment_sums, grid, facts, settings, span=span)
    merge = _sum_partials(grid[1], 2 * dense.row_count, 1, facts)
    backward = _launch(norm_streamed_backward, (tiles, part_count), facts, settings)
    new_parts = _allocator(facts, (grid[1], 2, dense.row_count), torch.float32)
    new_sums = _allocator(facts, (2, dense.row_count), torch.float32)

    def launch(rows: Tensor, weight: Any, stats: Tensor, grad_output: Tensor, grad_sum: Any, *outputs: Any) -> None:
        sums = None
        if outputs[0] is not None:
            sums = parts = new_parts()
            scan(rows, weight, stats, grad_output, parts)
            if grid[1] > 1:
                sums = new_sums()
                merge(parts, None, sums, None)
        backward(rows, weight, stats, grad_output, grad_sum, *outputs, sums)

    return launch, part_count

"""What makes a row's result independent of its batch.

A row is added up in the order in which its columns are spread over threads. That follows from the configuration, and
from what Triton knows of the loaded tensors' alignment. So both are made to depend on the width and dtypes alone.
"""

import math
from dataclasses import replace
from typing import Any

from torch import Tensor

from trinorm.ops.norm.key import Key
from trinorm.ops.norm.layouts import kernel_layout
from trinorm.ops.norm.options import Options
from trinorm.ops.norm.triton.configs import Settings
from trinorm.runtime.plan.record import Plan
from trinorm.runtime.sizes import round_up


def evenly_aligned(plan: Plan, rows: Any, options: Options) -> Any:
    """The tensor, or a copy of it if other batches of these rows could be loaded in wider pieces or narrower ones."""
    if rows is None:
        return None
    layout, side = kernel_layout(rows, options.input_axis, options.dims), _channel_first(rows, options)
    if side != "input":
        is_even = rows.is_contiguous() or (side == "neither" and layout.col_stride == 1 and layout.alignment == 8)
        return rows if is_even and rows.data_ptr() % 16 == 0 else plan.copy(rows)
    col_stride, row_stride, *outer = layout.argument
    if row_stride == 1 and all(value % 16 == 0 for value in (rows.data_ptr(), col_stride, *outer)):
        return rows
    planes = plan.new((layout.width, round_up(layout.row_count, 16)), rows.dtype)[:, : layout.row_count]
    copied = planes.view(rows.movedim(options.input_axis, 0).shape).movedim(0, options.input_axis)
    plan.call(Tensor.copy_, copied, rows)
    return copied


def fixed_key(key: Key, x: Tensor, options: Options) -> Key:
    return replace(key, size="large", channel_first=_channel_first(x, options))


def fixed_settings(key: Key, settings: Settings) -> Settings:
    moves = key.channel_first != "neither"
    return {
        "ALIGN": 1 if moves else math.gcd(8, settings["width"]),
        "SPREAD": 0 if moves else settings["ROWS"],
        # How a row is cut into segments depends on how many rows there are.
        "whole_rows": True,
        # Whether a product is fused with a sum can depend on whether the statistics are stored too.
        "enable_fp_fusion": False,
    }


def _channel_first(x: Tensor, options: Options) -> str:
    """By the call, and not by the strides: a batch of one row is both."""
    last = x.dim() - options.dims
    return "output" if options.output_axis < last else "input" if options.input_axis < last else "neither"

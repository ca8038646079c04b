"""The buckets in which the norm's kernels are tuned."""

from dataclasses import dataclass

import torch
from torch import Tensor

from trinorm.ops.norm.layouts import kernel_layout
from trinorm.ops.norm.options import Options
from trinorm.runtime.arithmetic import dtype_name
from trinorm.runtime.sizes import next_power_of_two, round_up

# The elements of a typical call in each size bucket. A small call is bound by latency, a large one by bandwidth.
SIZES = {"small": 1 << 20, "large": 1 << 26}
_LARGEST_SMALL_BYTES = 8 << 20

WIDEST_RESIDENT = 32768


@dataclass(frozen=True)
class Key:
    width: int  # the widest in its bucket
    dtype: str
    center: bool
    residual: bool  # or, for the gated kernels, their gate
    channel_first: str  # "input", "output" or "neither"
    size: str

    @property
    def itemsize(self) -> int:
        return int(getattr(torch, self.dtype).itemsize)


def width_bucket(width: int) -> int:
    if width <= 128 or width > WIDEST_RESIDENT:
        return min(next_power_of_two(width), 4 * WIDEST_RESIDENT)
    return round_up(width, 128 if width <= 8192 else 2048)


def key_of(x: Tensor, y: Tensor | None, second: Tensor | None, options: Options, *, is_backward: bool) -> Key:
    """`y` and `second` are the output and the residual, or in the backward pass their gradients. A gate is second."""
    input = kernel_layout(x, options.input_axis, options.dims)
    y = torch.empty(options.output_shape(x.shape), device="meta", dtype=x.dtype) if y is None else y
    writes_channel_first = kernel_layout(y, options.output_axis, options.dims).is_transposed
    loaded = [tensor.dtype for tensor in (x, y if is_backward else None, second) if tensor is not None]
    return Key(
        width_bucket(input.width),
        dtype_name(max(loaded, key=lambda dtype: dtype.itemsize)),
        options.center,
        second is not None,
        "output" if writes_channel_first else "input" if input.is_transposed else "neither",
        "small" if x.nbytes <= _LARGEST_SMALL_BYTES else "large",
    )

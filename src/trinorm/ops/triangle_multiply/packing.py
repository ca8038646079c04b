"""The layout in which kernels read the weights. Each call packs them anew: optimizers change them in place."""

from typing import NamedTuple

import torch
from torch import Tensor

from trinorm.ops.triangle_multiply.spec import WIDTH_MULTIPLE, Spec
from trinorm.runtime.allocate import empty
from trinorm.runtime.sizes import round_up


class Packed(NamedTuple):
    """All widths are padded with zeros to a multiple of 64. Missing biases are zeros.

    `inputs` holds every linear map of the normalized input, `[4H + G, C]`. For each 64 channels of `left`, then of
    `right`, come their 64 rows and then their gate's 64 rows, so one product gives both. `out_gate`'s G rows follow.

    `vectors` is fp32: `norm_in`'s weight and bias, `norm_out`'s weight and bias, `out`'s bias, then a bias for each row
    of `inputs`. Its second row is half of its first, which saves the Hopper kernels' sigmoid two multiplications.
    The first row's last entry is their tile counter, which is zero between launches.
    """

    inputs: Tensor
    output: Tensor  # `out`, [C, H]
    vectors: Tensor


def padded_widths(spec: Spec) -> tuple[int, int, int]:
    """C, H and the output gate's width G."""
    width, hidden, gate = (round_up(size, WIDTH_MULTIPLE) for size in (spec.width, spec.hidden, spec.gate_width))
    return width, hidden, gate


def packed_shapes(spec: Spec) -> tuple[tuple[int, int], ...]:
    width, hidden, gate = padded_widths(spec)
    # The Hopper kernel reads the output gate's biases in pairs of 64, so there is room for one more group.
    return (4 * hidden + gate, width), (width, hidden), (2, 3 * width + 6 * hidden + gate + WIDTH_MULTIPLE)


def new_packed(shapes: tuple[tuple[int, int], ...], dtype: torch.dtype, device: torch.device) -> Packed:
    return Packed(
        empty(shapes[0], dtype, device), empty(shapes[1], dtype, device), empty(shapes[2], torch.float32, device)
    )

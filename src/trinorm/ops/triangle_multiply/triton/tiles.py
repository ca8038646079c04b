"""What the portable kernels have in common: their tiles, their settings and where the packed weights lie."""

from dataclasses import dataclass
from typing import Any

import triton
import triton.language as tl
from torch import Tensor

from trinorm.blocks.triton.linear import dot_precision, has_fast_sigmoid
from trinorm.blocks.triton.tiles import named_strides
from trinorm.ops.triangle_multiply.packing import Key, Packed
from trinorm.runtime.arithmetic import operand_dtype
from trinorm.runtime.device import DeviceFacts


@dataclass(frozen=True)
class Config:
    pairs: int
    channels: int
    warps: int
    stages: int


def forward_candidates(key: Key, facts: DeviceFacts) -> list[Config]:
    if operand_dtype(key.arithmetic).itemsize == 4:
        if facts.shared_memory < 160_000:
            return [Config(32, 32, 4, 1), Config(32, 16, 2, 1)]
        return [Config(64, 32, 4, 1), Config(64, 64, 4, 1), Config(128, 64, 8, 1)]
    small = [Config(64, 32, 4, 2), Config(64, 64, 4, 1)]
    if facts.shared_memory < 160_000:
        return small
    large = [Config(64, 64, 4, 2), Config(128, 64, 8, 2), Config(128, 32, 4, 2)]
    return small + large if facts.has_ampere_products else large + small


def layout_settings(packed: Packed, facts: DeviceFacts, x: Tensor, planes: Tensor) -> dict[str, Any]:
    width, hidden, _ = packed.padded
    return {
        "rows": x.shape[1],
        "columns": x.shape[2],
        "padded_rows": planes.shape[2],
        "padded_columns": planes.shape[3],
        "plane_size": planes.stride(0),
        "C": packed.width,
        "H": packed.hidden,
        "PADDED_C": width,
        "PADDED_H": hidden,
        "HAS_BIAS": packed.has_bias,
        "FAST_SIGMOID": has_fast_sigmoid(packed.options.arithmetic, facts),
    }


def stage_settings(packed: Packed, facts: DeviceFacts, config: Config, x: Tensor, planes: Tensor) -> dict[str, Any]:
    return {
        **layout_settings(packed, facts, x, planes),
        **named_strides("x", x),
        "eps": packed.options.eps,
        "PRECISION": dot_precision(packed.options.arithmetic, facts),
        "BLOCK_PAIRS": config.pairs,
        "BLOCK_OUT": config.channels,
        "num_warps": config.warps,
        "num_stages": config.stages,
    }


@triton.jit
def value_row(side, channel, PADDED_H: tl.constexpr):
    """Where a channel of `left` (side 0) or `right` (side 1) lies in the packed input maps. Its gate is 64 further."""
    return side * 2 * PADDED_H + channel // 64 * 128 + channel % 64


@triton.jit
def through_gate(upstream, value, opening):
    """The gradients of `value` and `gate`, from that of `value * opening`, where `opening = sigmoid(gate)`."""
    d_value = upstream * opening
    return d_value, d_value * value * (1 - opening)

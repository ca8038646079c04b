"""How a norm's rows are divided among programs and threads: the choices, and the rules that pick one."""

import dataclasses
from collections.abc import Collection
from dataclasses import dataclass

import torch

from trinorm.norm.layouts import Layout
from trinorm.runtime.device import DeviceFacts
from trinorm.runtime.sizes import next_power_of_two, round_up


@dataclass(frozen=True)
class NormKey:
    width: int
    dtype: str
    center: bool
    residual: bool
    transposed: bool
    size: str


@dataclass(frozen=True)
class Tiling:
    rows: int  # a tile's rows
    block: int  # a tile's columns
    warps: int
    streamed: bool = False  # whether a row passes through registers tile by tile, or stays there whole
    stages: int = 1  # how deep a loop's loads are pipelined
    programs_per_sm: int = 1  # the grid of a kernel that loops
    reread: bool = False
    flat: bool = False


SIZES = {"small": 1 << 20, "large": 1 << 26}


def width_bucket(width: int) -> int:
    return round_up(width, 128) if 128 < width <= 16384 else min(next_power_of_two(width), 1 << 17)


def norm_key(layouts: Collection[Layout], dtype: torch.dtype, center: bool, residual: bool) -> NormKey:
    first = next(iter(layouts))
    size = "small" if first.row_count * first.width <= 1 << 22 else "large"
    transposed = any(layout.is_transposed for layout in layouts)
    return NormKey(width_bucket(first.width), str(dtype).removeprefix("torch."), center, residual, transposed, size)


def forward_tiling(key: NormKey, facts: DeviceFacts) -> Tiling:
    if key.transposed:
        return Tiling(32, min(next_power_of_two(key.width), 128), 4, streamed=key.width > 512, programs_per_sm=2)
    if key.width > 8192:
        return Tiling(1, 4096, 8, streamed=True, programs_per_sm=2)
    if key.width <= 1024:
        block = min(key.width, 256) if key.width != 384 else 128
        return Tiling(min(1024 // block, 128), block, 4, programs_per_sm=2)
    return Tiling(1, 2048, 8)


def backward_tiling(key: NormKey, facts: DeviceFacts) -> Tiling:
    tiling = forward_tiling(key, facts)
    return tiling if key.transposed else dataclasses.replace(tiling, stages=3, programs_per_sm=2 if key.width <= 4096 else 1)


def forward_candidates(key: NormKey, facts: DeviceFacts) -> list[Tiling]:
    return [forward_tiling(key, facts)]


def backward_candidates(key: NormKey, facts: DeviceFacts) -> list[Tiling]:
    return [backward_tiling(key, facts)]

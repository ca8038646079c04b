"""Launch configurations of the portable forward kernels: what fits a card, and what to try first."""

from dataclasses import dataclass

import torch

from trinorm.ops.triangle_multiply.spec import OPERAND_DTYPES, WIDTH_MULTIPLE, Spec
from trinorm.runtime.device import DeviceFacts
from trinorm.runtime.sizes import round_up


@dataclass(frozen=True)
class StageKey:
    width: int  # both widths are rounded up to a multiple of 64
    hidden: int
    gate_before: bool
    dtype: str  # of x
    out_dtype: str  # of what the stage writes
    arithmetic: str
    large: bool  # whether there are more than 512² pairs


@dataclass(frozen=True)
class MultiplyKey:
    arithmetic: str
    transposed: int  # 1 if the left matrix is column-major, plus 2 if the right one is


@dataclass(frozen=True)
class TileConfig:
    pairs: int
    channels: int
    warps: int
    stages: int


@dataclass(frozen=True)
class MultiplyConfig:
    rows: int
    columns: int
    depth: int
    warps: int
    stages: int


def dtype_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def make_stage_key(spec: Spec, x_dtype: torch.dtype, out_dtype: torch.dtype, pairs: int) -> StageKey:
    width, hidden = round_up(spec.width, WIDTH_MULTIPLE), round_up(spec.hidden, WIDTH_MULTIPLE)
    names = dtype_name(x_dtype), dtype_name(out_dtype)
    return StageKey(width, hidden, spec.gate_before, *names, spec.arithmetic, pairs > 512**2)


def tile_candidates(key: StageKey, facts: DeviceFacts) -> list[TileConfig]:
    if OPERAND_DTYPES[key.arithmetic].itemsize == 4:
        if facts.shared_memory < 160_000:
            return [TileConfig(32, 32, 4, 1), TileConfig(32, 16, 2, 1)]
        return [TileConfig(64, 32, 4, 1), TileConfig(64, 64, 4, 1), TileConfig(128, 64, 8, 1)]
    small = [TileConfig(64, 32, 4, 2), TileConfig(64, 64, 4, 1)]
    if facts.shared_memory < 160_000:
        return small
    return [TileConfig(64, 64, 4, 2), TileConfig(128, 64, 8, 2), TileConfig(128, 32, 4, 2), *small]


def project_candidates(key: StageKey, facts: DeviceFacts) -> list[TileConfig]:
    """In 16 bits, the first stage writes faster in runs of 128 pairs."""
    return sorted(tile_candidates(key, facts), key=lambda config: config != TileConfig(128, 64, 8, 2))


def multiply_candidates(key: MultiplyKey, facts: DeviceFacts) -> list[MultiplyConfig]:
    small = [MultiplyConfig(64, 64, 32, 4, 2)]
    if facts.shared_memory < 160_000:
        return small
    large = [MultiplyConfig(128, 128, 32, 8, 3), MultiplyConfig(128, 64, 32, 4, 3)]
    # Three products of a right matrix that must first be transposed run half as fast again in the smaller tile.
    return [*(large[::-1] if key.arithmetic == "ieee" and key.transposed < 2 else large), *small]

"""What the stages around attention share. A program holds all the channels of a run of pairs, and sweeps over maps."""

from dataclasses import dataclass
from typing import Any

import triton
import triton.language as tl
from torch import Tensor

from trinorm.blocks.triton.linear import add_linear, dot_precision, start_sum, to_operand
from trinorm.blocks.triton.norm import normalize_whole
from trinorm.ops.triangle_attention.packing import Packed
from trinorm.runtime.arithmetic import operand_dtype
from trinorm.runtime.device import DeviceFacts
from trinorm.runtime.plan.record import Plan
from trinorm.runtime.sizes import ceil_div
from trinorm.tuning.store import configure
from trinorm.tuning.tunable import Tunable

SIZES = ["rows", "columns", "scale_batch", "scale_row"]


@dataclass(frozen=True)
class Key:
    arithmetic: str
    width: int  # padded


@dataclass(frozen=True)
class Config:
    pairs: int
    units: int  # the rows of a map in one step
    warps: int
    stages: int


def for_tf32(config: Config, key: Key, facts: DeviceFacts) -> list[Config]:
    """It fills more registers than `fitting` allows, and on Hopper is still a third quicker than any that does not."""
    return [config] if (key, facts.capability) == (Key("tf32", 128), 90) else []


def fitting(configs: list[Config], key: Key, facts: DeviceFacts, *, tiles: int, maps: int) -> list[Config]:
    """Those with room for this many tiles of pairs, and for a pipeline of this many maps. Else one that is smaller."""
    # Three TF32 products keep both parts of each operand.
    size, parts = operand_dtype(key.arithmetic).itemsize, 2 if key.arithmetic == "ieee" else 1

    def fits(config: Config) -> bool:
        step = config.units * (maps * key.width + config.pairs)
        held = (parts * tiles * config.pairs * key.width + (config.stages + parts - 1) * step) * size
        values_per_thread = config.pairs * key.width // (32 * config.warps)
        return held <= facts.shared_memory and values_per_thread <= 128 // size

    small = [Config(64, 32, 8, 2), Config(32, 32, 8, 2), Config(16, 16, 8, 2), Config(16, 16, 8, 1)]
    return list(filter(fits, configs)) or list(filter(fits, small))[:1]


def tiled(plan: Plan, tunable: Tunable[Key, Config], x: Tensor, packed: Packed) -> tuple[tuple[int], dict[str, Any]]:
    """The grid, and the settings that every stage takes."""
    (batch, rows, columns, width), arithmetic = x.shape, packed.options.arithmetic
    key = Key(arithmetic, packed.maps.shape[1])
    plan.require(tunable.candidates(key, plan.facts), f"{width} channels do not fit its kernels")
    config = configure(plan, tunable, key)
    return (batch * rows * ceil_div(columns, config.pairs),), {
        "rows": rows,
        "columns": columns,
        "x_strides": x.stride(),
        "eps": packed.options.eps,
        "C": width,
        "PADDED_C": key.width,
        "PRECISION": dot_precision(arithmetic, plan.facts),
        "BLOCK_PAIRS": config.pairs,
        "BLOCK_UNITS": config.units,
        "num_warps": config.warps,
        "num_stages": config.stages,
    }


@triton.jit
def pairs_at(Tensor, strides, place):
    return Tensor + (place[0] * strides[0] + place[1] * strides[1] + place[2] * strides[2])[:, None]


@triton.jit
def pair_number(place, rows, columns):
    return ((place[0] * rows + place[1]) * columns + place[2])[:, None]


@triton.jit
def normalized(
    X, strides, place, inside, Norm, eps, dtype: tl.constexpr,
    C: tl.constexpr, PADDED_C: tl.constexpr, PRECISION: tl.constexpr,
):  # fmt: skip
    # With eps = 0, padding would become NaN.
    z = normalize_whole(pairs_at(X, strides, place), strides[3], inside, Norm, tl.where(inside, eps, 1.0), C, PADDED_C)
    return to_operand(z, dtype, PRECISION)


@triton.jit
def apply_map(z, Maps, Biases, unit, PRECISION: tl.constexpr):
    total = start_sum(Biases, unit, z.shape[0], Biases is not None)
    return add_linear(total, z, Maps, unit, tl.arange(0, z.shape[1]), z.shape[1], PRECISION)

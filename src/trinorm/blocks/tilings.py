"""The configurations of the kernels that are one matrix product, with some steps after it."""

import math
from dataclasses import dataclass
from typing import Any

from trinorm.runtime.arithmetic import operand_dtype
from trinorm.runtime.device import DeviceFacts
from trinorm.runtime.plan.record import Plan
from trinorm.runtime.sizes import FEW_ROWS, ceil_div
from trinorm.tuning.store import configure
from trinorm.tuning.tunable import Tunable


@dataclass(frozen=True)
class Key:
    arithmetic: str
    products: int  # that a program holds at once
    few_rows: bool  # too few for large tiles to fill the card


@dataclass(frozen=True)
class Tiling:
    rows: int
    columns: int
    depth: int
    warps: int
    stages: int


def candidates(key: Key, facts: DeviceFacts) -> list[Tiling]:
    size = operand_dtype(key.arithmetic).itemsize
    depth, columns = 128 // size, 128 if key.products == 1 else 64
    large = [
        Tiling(128, columns, depth, 8, 3),
        Tiling(128, columns, depth, 4, 3),
        Tiling(128, 2 * columns, depth, 8, 3),
    ]
    small = [Tiling(64, 32, depth, 4, 4), Tiling(64, 64, depth, 4, 3), Tiling(64, 64, depth, 4, 2)]
    # With three sums, a large tile has a multiprocessor to itself, and nothing runs during its stores.
    many_rows = [*small[1:], *large, small[0]] if key.products == 3 else large + small[1:]

    def fits(tiling: Tiling) -> bool:
        stage = (tiling.rows + min(key.products, 2) * tiling.columns) * tiling.depth * size
        sums_per_thread = key.products * tiling.rows * tiling.columns // (32 * tiling.warps)
        is_split = key.arithmetic == "ieee"  # into two parts, for three TF32 products
        return (tiling.stages + 2 * is_split) * stage <= facts.shared_memory and sums_per_thread <= 128 >> is_split

    return list(filter(fits, small if key.few_rows else many_rows)) or [Tiling(32, 32, depth, 4, 2)]


def backward_candidates(key: Key, facts: DeviceFacts) -> list[Tiling]:
    """For a kernel that reads or writes several tiles after its product."""
    tilings = candidates(key, facts)
    # Two programs of four warps share a multiprocessor, so one's product hides the other's stores.
    return sorted(tilings, key=lambda tiling: tiling.warps) if facts.capability == 90 else tilings


def tiled(
    plan: Plan, tunable: Tunable[Key, Tiling], arithmetic: str, products: int, rows: int, columns: int
) -> tuple[tuple[int], dict[str, Any]]:
    """The grid and the settings for a result of this size."""
    tiling = configure(plan, tunable, Key(arithmetic, products, rows <= FEW_ROWS))
    block_columns = math.gcd(tiling.columns, columns)
    settings = {"BLOCK_ROWS": tiling.rows, "BLOCK_COLUMNS": block_columns, "BLOCK_DEPTH": tiling.depth}
    grid = (ceil_div(rows, tiling.rows) * (columns // block_columns),)
    return grid, {**settings, "num_warps": tiling.warps, "num_stages": tiling.stages}

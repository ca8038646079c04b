"""The configurations of the kernels that are one matrix product, with some steps after it."""

import math
from dataclasses import dataclass

from trinorm.blocks.rows.rows import Rows
from trinorm.runtime.arithmetic import operand_dtype
from trinorm.runtime.device import DeviceFacts
from trinorm.runtime.sizes import FEW_ROWS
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

    def settings(self, columns: int) -> dict[str, int]:
        """No tile crosses a multiple of `columns`."""
        sizes = {"BLOCK_ROWS": self.rows, "BLOCK_COLUMNS": math.gcd(self.columns, columns), "BLOCK_DEPTH": self.depth}
        return {**sizes, "num_warps": self.warps, "num_stages": self.stages}


# Each use of a step has its own, since the best tile depends on the widths and on what is stored.
Tuning = Tunable[Key, Tiling]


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


def tiling_for(rows: Rows, tuning: Tuning, products: int) -> Tiling:
    return configure(rows.plan, tuning, Key(rows.arithmetic, products, rows.count <= FEW_ROWS))


def tiled(rows: Rows, tuning: Tuning, products: int, columns: int) -> tuple[tuple[int], dict[str, int]]:
    """The grid and the settings for a result with this many columns."""
    settings = tiling_for(rows, tuning, products).settings(columns)
    tiles = rows.length // settings["BLOCK_ROWS"] * (columns // settings["BLOCK_COLUMNS"])
    return (tiles,), {**settings, "COLUMNS": columns}

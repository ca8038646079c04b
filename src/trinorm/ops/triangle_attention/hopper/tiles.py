"""What the stages around attention share on Hopper. Two workers take tiles from a queue, beside all weights."""

from dataclasses import dataclass
from typing import Any

from torch import Tensor

from trinorm.blocks.hopper.launching import TWO_WARPGROUPS
from trinorm.ops.triangle_attention.packing import Packed
from trinorm.runtime.gluon import Constants
from trinorm.runtime.plan.record import Plan
from trinorm.runtime.sizes import ceil_div


@dataclass(frozen=True)
class Widths(Constants):
    blocks: int  # of x
    hidden: int
    has_biases: bool


def widths_of(x: Tensor, packed: Packed) -> dict[str, Any]:
    return {"blocks": x.shape[3] // 64, "hidden": packed.hidden, "has_biases": packed.map_biases is not None}


def tiled(plan: Plan, x: Tensor, eps: float) -> tuple[tuple[int], dict[str, Any]]:
    """The grid, and the settings that every stage takes."""
    tiles_per_row = ceil_div(x.shape[2], 64)
    tiles = x.shape[0] * x.shape[1] * tiles_per_row
    launch = {"num_warps": 4, "maxnreg": TWO_WARPGROUPS, "launch_pdl": True}
    settings = {"tiles": tiles, "tiles_per_row": tiles_per_row, "eps": eps, **launch}
    return (min(plan.facts.sm_count, ceil_div(tiles, 2)),), settings

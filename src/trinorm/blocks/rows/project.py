"""Products that store plain sums. One launch serves all the maps that are ready, as narrow ones leave a card idle."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import torch
from torch import Tensor

from trinorm.blocks.rows.linear import launch_linear
from trinorm.blocks.rows.norm import convert
from trinorm.blocks.rows.operands import CHANNELS_MULTIPLE, Operand, depth_of, matrix_of, new_operand
from trinorm.blocks.rows.rows import Rows
from trinorm.blocks.rows.tilings import Tiling
from trinorm.blocks.rows.views import matrix
from trinorm.runtime.device import DeviceFacts
from trinorm.runtime.sizes import ceil_div, round_up
from trinorm.tuning.store import configure
from trinorm.tuning.tunable import Tunable

_SHALLOW = 256
# Up to this many rows, large tiles cannot fill a card.
_FEW_ROWS = 640


@dataclass(frozen=True)
class Key:
    arithmetic: str
    size: str  # "shallow" sums; else "few" or "many" rows
    is_joined: bool  # whether there are several maps


def candidates(key: Key, facts: DeviceFacts) -> list[Tiling]:
    entry = 2 if key.arithmetic in ("bfloat16", "float16") else 4
    step = 32 if key.arithmetic == "tf32" else 64
    large = [Tiling(128, 128, step, 8, 3), Tiling(64, 128, 32, 4, 3), Tiling(128, 128, 32, 8, 4)]
    small = [Tiling(64, 64, step, 4, 3), Tiling(64, 128, step, 4, 2), Tiling(64, 64, 32, 4, 3)]
    tilings = large + small if key.size == "many" and key.is_joined else small + large
    # With tensor memory, Triton 3.6 gives the three products of fp32 up to a stage more than it is asked for.
    spare = key.arithmetic == "ieee" and facts.has_tensor_memory
    return [
        each
        for each in tilings
        if (each.stages + spare) * (each.rows + each.columns) * each.depth * entry <= facts.shared_memory
    ]


# The name is the one that users' tables hold.
TUNABLE = Tunable("single_layer.project", Key, candidates)


class Joined(NamedTuple):
    """The weights of some maps as one operand, in which each has a multiple of 64 rows."""

    weights: Operand
    maps: int
    width: int  # of each map's result


def joined(rows: Rows, weights: Sequence[Tensor], factors: Sequence[Tensor | None] = ()) -> Joined:
    """They have one shape. Each call converts them anew, because optimizers change them in place, and a run once.

    With `factors`, each map's input channels are multiplied by its own, and each map takes a launch.
    """
    plan, (width, depth) = rows.plan, weights[0].shape
    dtype = weights[0].dtype if len({each.dtype for each in weights}) == 1 else torch.float32
    own = replace(rows, count=width, first=0, length=round_up(width, CHANNELS_MULTIPLE), pair_sizes=None)
    with plan.once():
        sources = [matrix(plan.dense(each) if each.dtype == dtype else plan.copy(each, dtype)) for each in weights]
        operand = new_operand(own, depth, len(weights))
        if not factors:
            convert(own, sources, operand)
        for index, factor in enumerate(factors):
            scale = None if factor is None else plan.dense(factor).expand(1, 1, width, depth)
            convert(own, [sources[index]], matrix_of(own, operand, index), scale)
    return Joined(operand, len(weights), width)


def project(rows: Rows, x: Operand, maps: Joined, bias: Tensor | None = None) -> tuple[Tensor, ...]:
    """Each map's result, `[row, channel]`, rounded for further products. The bias is the first map's.

    If `x` has several matrices, they serve equal groups of maps in turn.
    """
    results = rows.plan.new((rows.count, maps.maps, round_up(maps.width, CHANNELS_MULTIPLE)), rows.dtype)
    target = matrix(results.flatten(1)).for_products()
    launch_linear(rows, x, maps.weights, rows.plan.dense(bias), target, _tiling(rows, maps))
    return results[..., : maps.width].unbind(1)


def project_into(rows: Rows, x: Operand, one: Joined, result: Tensor, addend: Tensor | None = None) -> None:
    added = None if addend is None else matrix(addend.view(-1, one.width))
    launch_linear(rows, x, one.weights, None, matrix(result.view(-1, one.width)), _tiling(rows, one), addend=added)


def project_in_shares(rows: Rows, x: Operand, one: Joined) -> Tensor:
    """fp32 `[share, row, channel]`, which add up to the product. It has several where tiles are too few."""
    tiling = _tiling(rows, one)
    tiles = ceil_div(rows.count, tiling.rows) * ceil_div(one.width, tiling.columns)
    count = max(1, min(rows.plan.facts.sm_count * 8 // tiling.warps // tiles, depth_of(x) // _SHALLOW))
    shares = rows.plan.new((count, rows.count, one.width), torch.float32)
    launch_linear(rows, x, one.weights, None, matrix(shares[0]), tiling, shares=count)
    return shares


def _tiling(rows: Rows, maps: Joined) -> Tiling:
    size = "shallow" if depth_of(maps.weights) <= _SHALLOW else "few" if rows.count <= _FEW_ROWS else "many"
    return configure(rows.plan, TUNABLE, Key(rows.arithmetic, size, maps.maps > 1))

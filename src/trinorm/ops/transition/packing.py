"""The weights as the kernels read them: rounded to the arithmetic, and padded with zeros to whole tiles."""

import math
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from trinorm.blocks.rows.packing import padded
from trinorm.blocks.triton.pack import Piece, pack
from trinorm.ops.transition.reference import Options
from trinorm.runtime.arithmetic import operand_dtype
from trinorm.runtime.plan.record import Plan, Tensors
from trinorm.runtime.sizes import round_up


@dataclass(frozen=True)
class Key:
    """What the configurations of the fused kernels depend on."""

    width: int  # the wider of the input and the result, padded
    gated: bool
    arithmetic: str


class Packed(NamedTuple):
    """A *map* is `gate` or `up`. The one that is activated comes first."""

    norm: Tensor  # [2, C]: the weight and the bias, in fp32 as the other vectors
    maps: Tensor  # [1 or 2, H, C]
    map_biases: Tensor | None  # [1 or 2, H]
    down: Tensor  # [O, H], though it may lie transposed
    down_bias: Tensor | None  # [O]

    def key(self, options: Options) -> Key:
        return Key(max(self.maps.shape[2], len(self.down)), len(self.maps) == 2, options.arithmetic)


def pack_weights(plan: Plan, given: Tensors, options: Options, *, transpose_down: bool) -> Packed:
    names = map_names(gated=given["gate_weight"] is not None)
    count, hidden = len(names), round_up(len(given["up_weight"]), 64)
    width, out = padded(len(given["norm_weight"])), padded(len(given["down_weight"]))
    down_shape = (hidden, out) if transpose_down else (out, hidden)
    maps, down = _sections(plan, operand_dtype(options.arithmetic), (count, hidden, width), down_shape)
    norm, map_biases, down_bias = _sections(plan, torch.float32, (2, width), (count, hidden), (out,))

    pieces = [Piece(given["norm_weight"], norm[0]), Piece(given["norm_bias"], norm[1])]
    pieces += [Piece(given[f"{name}_weight"], maps[index]) for index, name in enumerate(names)]
    pieces += [Piece(given["down_weight"].T if transpose_down else given["down_weight"], down)]
    if has_map_biases := any(given[f"{name}_bias"] is not None for name in names):
        pieces += [Piece(given[f"{name}_bias"], map_biases[index]) for index, name in enumerate(names)]
    if has_down_bias := given["down_bias"] is not None:
        pieces += [Piece(given["down_bias"], down_bias)]
    pack(plan, pieces, options.arithmetic)
    down = down.T if transpose_down else down
    return Packed(norm, maps, map_biases if has_map_biases else None, down, down_bias if has_down_bias else None)


def new_shares(plan: Plan, count: int, *weights: Tensor | None) -> list[Tensor]:
    """Room for so many partial sums of each one's gradient. Workers take no None, so an absent one gets the first's."""
    present = [(count, *weight.shape) for weight in weights if weight is not None]
    first, *others = _sections(plan, torch.float32, *present)
    return [first, *(first if weight is None else others.pop(0) for weight in weights[1:])]


def map_names(*, gated: bool) -> tuple[str, ...]:
    return ("gate", "up") if gated else ("up",)


def _sections(plan: Plan, dtype: torch.dtype, *shapes: tuple[int, ...]) -> list[Tensor]:
    """Views of one buffer, since each allocation costs host time."""
    lengths = [math.prod(shape) for shape in shapes]
    parts = plan.new((sum(lengths),), dtype).split(lengths)
    return [part.view(shape) for part, shape in zip(parts, shapes, strict=True)]

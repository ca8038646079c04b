"""Linear maps' weights as operands. Each call packs them anew, in one launch."""

from collections.abc import Mapping
from typing import NamedTuple

import torch
from torch import Tensor

from trinorm.blocks.rows.operands import CHANNELS_MULTIPLE
from trinorm.blocks.triton.pack import Piece, pack
from trinorm.runtime.arithmetic import operand_dtype
from trinorm.runtime.plan.record import Plan, Tensors
from trinorm.runtime.sizes import next_power_of_two, round_up


class Linear(NamedTuple):
    weights: Tensor  # [out, in]
    bias: Tensor | None = None


def linears_of(given: Tensors, *layers: str) -> dict[str, Linear]:
    return {layer: Linear(given[f"{layer}_weight"], given[f"{layer}_bias"]) for layer in layers}


def padded(width: int) -> int:
    """Narrow rows are one tile wide, so that a kernel can hold them whole."""
    return max(CHANNELS_MULTIPLE, next_power_of_two(width)) if width <= 256 else round_up(width, 128)


def packed(plan: Plan, arithmetic: str, linears: Mapping[str, Linear]) -> dict[str, Linear]:
    """`padded` with zeros on both sides. The biases become fp32."""
    results, pieces = {}, []
    for layer, (weights, bias) in linears.items():
        target = plan.new([*map(padded, weights.shape)], operand_dtype(arithmetic))
        pieces.append(Piece(weights, target))
        if bias is not None:
            pieces.append(Piece(bias, bias := plan.new(target.shape[:1], torch.float32)))
        results[layer] = Linear(target, bias)
    pack(plan, pieces, arithmetic)
    return results

"""Models join one-hot codes and other features, and map the result. Here that is written once, as the map reads it."""

from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from trinorm.patch.deferral.steps import Operand, Step
from trinorm.runtime.sizes import round_up

# An operand, and its number of classes if it holds the indices of a one-hot code, or else zero.
Piece = tuple[Any, int]


def piece_of(operand: Operand) -> Piece:
    """For an operand of a concatenation along the last dimension."""
    source = operand.source
    if isinstance(source, Step) and source.name == "float":
        source = source.operands[0].source
    if isinstance(source, Step) and source.name == "one_hot":
        return Operand(source.operands[0].source, source.operands[0].axis), source.shape[-1]
    return Operand(operand.source, operand.axis), 0


def joined(pieces: Sequence[Piece], dtype: torch.dtype, multiple: int = 1) -> Tensor:
    """With zeros up to a multiple of the width."""
    (first, has_classes), widths = pieces[0], [classes or each.shape[-1] for each, classes in pieces]
    rows = first.shape if has_classes else first.shape[:-1]
    result = torch.zeros((*rows, round_up(sum(widths), multiple)), dtype=dtype, device=first.device)
    for (each, classes), part in zip(pieces, result[..., : sum(widths)].split(widths, -1), strict=True):
        if classes:
            part.scatter_(-1, each.unsqueeze(-1), 1)
        else:
            part.copy_(each)
    return result


def linear_of_joined(pieces: Sequence[Piece], dtype: torch.dtype, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """`dtype` is the product's. Tensor cores want rows of whole 16 bytes."""
    x = joined(pieces, dtype, 8)
    return F.linear(x, F.pad(weight, (0, x.shape[-1] - weight.shape[-1])), bias)

"""Between stages, values are *planes*: dense, channel-first `[channels, B, I, J]`, padded with zeros."""

import math
from collections.abc import Sequence

import torch.nn.functional as F
from torch import Tensor

from trinorm.runtime.sizes import round_up

# Of I and J. Unpadded, N = 1001 costs cuBLAS six times as much.
LENGTH_MULTIPLE = 16
# Up to this width any last stage computes the output gate from x. Above it, the first stage may store the gate.
WIDEST_RECOMPUTED_GATE = 128


def inference_multiple(length: int) -> int:
    """At some odd multiples of 16, cuBLAS is a fifth slower. Planes that are kept must have their released shapes."""
    return LENGTH_MULTIPLE * (2 if length > 512 else 1)


def planes_shape(channels: int, pairs_shape: Sequence[int], multiple: int = LENGTH_MULTIPLE) -> tuple[int, ...]:
    rows, columns = (round_up(size, multiple) for size in pairs_shape[-3:-1])
    return channels, math.prod(pairs_shape[:-3]), rows, columns


def to_planes(pairs: Tensor, shape: Sequence[int]) -> Tensor:
    planes = pairs.reshape(shape[1], *pairs.shape[-3:]).movedim(-1, 0)
    return F.pad(planes, (0, shape[3] - planes.shape[3], 0, shape[2] - planes.shape[2])).contiguous()


def backward_factors(dt: Tensor, other: Tensor, side: str, incoming: bool) -> tuple[Tensor, Tensor]:
    """Whose product is `da`, from `other = b` for the "left" side, or `db`, from `other = a` for the "right"."""
    if incoming:
        return other, dt.mT if side == "left" else dt
    return dt if side == "left" else dt.mT, other


def forward_factors(a: Tensor, b: Tensor, incoming: bool) -> tuple[Tensor, Tensor]:
    return (a.mT, b) if incoming else (a, b.mT)

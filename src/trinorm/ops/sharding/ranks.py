"""The ranks that share a pair tensor's rows, and all that they ask of each other."""

import math
from collections.abc import Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from trinorm.runtime.sizes import ceil_div


def shard_sizes(size: int, ranks: int) -> list[int]:
    """As DTensor cuts a dimension: full shards, then what remains, then empty ones."""
    full = ceil_div(size, ranks)
    return [max(min(full, size - rank * full), 0) for rank in range(ranks)]


class Ranks:
    """This process's place among the ranks of the DTensor `x`. `gather` and `trade` can be differentiated."""

    def __init__(self, x: Any) -> None:
        mesh = x.device_mesh
        self._group, self.rank = mesh.get_group(), mesh.get_local_rank()
        self.rows = shard_sizes(x.shape[-3], mesh.size())

    def start_all_to_all(self, received: Tensor, sent: Tensor, received_sizes: list[int], sent_sizes: list[int]) -> Any:
        return dist.all_to_all_single(received, sent, received_sizes, sent_sizes, group=self._group, async_op=True)

    def add_up(self, tensor: Tensor) -> None:
        dist.all_reduce(tensor, group=self._group)

    def gather(self, tensor: Tensor, dim: int) -> Tensor:
        """A dimension that is cut as the rows are becomes whole."""
        return self._join([tensor] * len(self.rows), dim)

    def trade(self, tensor: Tensor, sharded: int, whole: int) -> Tensor:
        """The dimension that is sharded becomes whole, and the other one sharded."""
        return self._join(tensor.split(self.rows, whole), sharded)

    def _join(self, parts: Sequence[Tensor], dim: int) -> Tensor:
        shape = parts[self.rank].shape
        shapes = [(*shape[:dim], size, *shape[dim:][1:]) for size in self.rows]
        return torch.cat(_AllToAll.apply(self, shapes, *parts), dim)


class _AllToAll(torch.autograd.Function):
    """Sends a part to each rank, and receives one of the given shape from each."""

    @staticmethod
    def forward(ctx: Any, ranks: Ranks, shapes: Sequence[Sequence[int]], *parts: Tensor) -> Any:
        ctx.ranks, ctx.shapes = ranks, [part.shape for part in parts]
        sent_sizes, sizes = [part.numel() for part in parts], [math.prod(shape) for shape in shapes]
        sent, received = parts[0].new_empty(sum(sent_sizes)), parts[0].new_empty(sum(sizes))
        for place, part in zip(sent.split(sent_sizes), parts, strict=True):
            place.view(part.shape).copy_(part)
        ranks.start_all_to_all(received, sent, sizes, sent_sizes).wait()
        return tuple(part.view(shape) for part, shape in zip(received.split(sizes), shapes, strict=True))

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> Any:
        return None, None, *_AllToAll.apply(ctx.ranks, ctx.shapes, *gradients)

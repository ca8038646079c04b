"""Checks of placements. But for the last, they read only what is the same on every rank, so all ranks raise alike."""

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed.tensor import DTensor, Replicate, Shard

from trinorm.ops.triangle_multiply.sharded.exchange import shard_sizes
from trinorm.ops.triangle_multiply.weights import NAMES, FlatWeights
from trinorm.runtime.dtensors import check_mesh, check_replicated, local_part


def check_placements(x: Tensor, mask: Tensor | None, weights: FlatWeights) -> None:
    if not isinstance(x, DTensor):
        name = next(n for n, t in zip(("mask", *NAMES), (mask, *weights), strict=True) if isinstance(t, DTensor))
        raise TypeError(f"{name} is a DTensor, expected a plain tensor to match x")
    mesh = x.device_mesh
    if mesh.ndim != 1:
        raise ValueError(
            f"x is on a mesh of shape {tuple(mesh.shape)}, expected a one-dimensional one, such as a slice mesh[name]"
        )
    members = mesh.mesh.tolist()
    if mesh.get_coordinate() is None:
        raise ValueError(f"x is on the ranks {members}, expected them to include this one, {dist.get_rank()}")
    if members != (ordered := dist.get_process_group_ranks(mesh.get_group())):
        raise ValueError(f"x's mesh has the ranks {members}, expected the order of its process group, {ordered}")
    if not _is_sharded(x, x.dim() - 3):
        raise ValueError(f"x has placements {x.placements}, expected its rows to be sharded: ({Shard(x.dim() - 3)!r},)")
    if isinstance(mask, DTensor):
        check_mesh("mask", mask, mesh, "x")
        if not _is_sharded(mask, mask.dim() - 2) and not mask.placements[0].is_replicate():
            raise ValueError(
                f"mask has placements {mask.placements}, expected ({Shard(mask.dim() - 2)!r},) or ({Replicate()!r},)"
            )
    if mask is not None and mask.requires_grad and torch.is_grad_enabled():
        raise ValueError("mask requires a gradient, which the sharded update does not give; pass mask.detach()")
    for name, weight in zip(NAMES, weights, strict=True):
        check_replicated(name, weight, mesh, "x")
    for name, tensor in zip(("x", "mask", *NAMES), (x, mask, *weights), strict=True):
        if isinstance(tensor, DTensor):
            _check_local_shape(name, tensor)


def _is_sharded(tensor: DTensor, dim: int) -> bool:
    [placement] = tensor.placements
    return type(placement) is Shard and placement.dim % tensor.dim() == dim


def _check_local_shape(name: str, tensor: DTensor) -> None:
    """`DTensor.from_local` believes whatever it is told."""
    [placement], mesh, expected = tensor.placements, tensor.device_mesh, list(tensor.shape)
    if isinstance(placement, Shard):
        expected[placement.dim] = shard_sizes(expected[placement.dim], mesh.size())[mesh.get_local_rank()]
    if (shape := list(local_part(tensor).shape)) != expected:
        raise ValueError(
            f"{name} has local shape {tuple(shape)}, expected {tuple(expected)}, "
            f"which is this rank's part of {tuple(tensor.shape)} as torch.chunk cuts it"
        )

"""Between a sharded call's DTensors and this rank's part of them."""

from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed.tensor import DTensor, Replicate, Shard

from trinorm.ops.sharding.ranks import Ranks, shard_sizes
from trinorm.runtime.plan.record import Tensors
from trinorm.runtime.torch.dtensors import check_mesh, check_replicated, from_dense_part, local_part
from trinorm.runtime.torch.overlap import check_writable
from trinorm.runtime.torch.tracing import needs_reference

# The inputs besides x that have rows, and in which dimension. All others are weights.
_ROWS = {"mask": -2, "update_scale": -3}


def check_call(name: str, inputs: Tensors, inplace: bool) -> None:
    _check_placements(inputs)
    if needs_reference(inputs.values()):
        raise RuntimeError(f"the sharded {name} cannot run under torch.func, forward-mode derivatives or jit.trace")
    if inplace:
        # The strides of the whole, because a rank without rows would find nothing wrong with its own.
        check_writable("x", inputs["x"], {})


def overwritten(x: DTensor) -> DTensor:
    """Let autograd see that this rank's rows have changed."""
    torch.autograd.graph.increment_version((x, local_part(x)))
    return x


def local_inputs(inputs: Tensors, ranks: Ranks) -> dict[str, Any]:
    """This rank's rows of x and of what goes with them, and its weights, with no gradient."""
    local, sizes, rank = {name: local_part(tensor) for name, tensor in inputs.items()}, ranks.rows, ranks.rank
    for name, dim in _ROWS.items():
        whole = inputs.get(name)
        if whole is None or (isinstance(whole, DTensor) and whole.placements[0].is_shard()):
            continue
        if whole.dim() >= -dim and whole.shape[dim] == sum(sizes):
            local[name] = local[name].narrow(dim, sum(sizes[:rank]), sizes[rank])
    return local


def placed_like(tensor: Tensor, local: Tensor) -> Tensor:
    if not isinstance(tensor, DTensor):
        return local
    return from_dense_part(local, tensor.device_mesh, tensor.placements, tensor.shape)


def _check_placements(inputs: Tensors) -> None:
    """But for the last, these checks read only what is the same on every rank, so all ranks raise alike."""
    x = inputs["x"]
    if not isinstance(x, DTensor):
        name = next(name for name, tensor in inputs.items() if isinstance(tensor, DTensor))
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
    for name, tensor in inputs.items():
        if name in _ROWS and tensor is not None:
            _check_factor(name, tensor, x)
        elif name != "x":
            check_replicated(name, tensor, mesh, "x")
    for name, tensor in inputs.items():
        if isinstance(tensor, DTensor):
            _check_local_shape(name, tensor)


def _check_factor(name: str, factor: Tensor, x: DTensor) -> None:
    dim = factor.dim() + _ROWS[name]
    if isinstance(factor, DTensor):
        check_mesh(name, factor, x.device_mesh, "x")
        allowed = [Shard(dim), Replicate()] if dim >= 0 and factor.shape[dim] == x.shape[-3] else [Replicate()]
        if not factor.placements[0].is_replicate() and not (len(allowed) > 1 and _is_sharded(factor, dim)):
            expected = " or ".join(f"({placement!r},)" for placement in allowed)
            raise ValueError(f"{name} has placements {factor.placements}, expected {expected}")
    if factor.requires_grad and torch.is_grad_enabled():
        raise ValueError(f"{name} requires a gradient, which a sharded call does not give; pass {name}.detach()")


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

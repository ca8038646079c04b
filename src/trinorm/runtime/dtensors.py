"""Between DTensors and their local parts. Import it only once a DTensor has been seen: torch's module loads slowly."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Placement

from trinorm.runtime.internals import arrived


def check_mesh(name: str, tensor: DTensor, mesh: DeviceMesh, owner: str) -> None:
    if tensor.device_mesh != mesh:
        raise ValueError(f"{name} is on {tensor.device_mesh}, expected {mesh} to match {owner}")


def check_replicated(name: str, tensor: Tensor | None, mesh: DeviceMesh, owner: str) -> None:
    """A plain tensor counts as replicated."""
    if isinstance(tensor, DTensor):
        check_mesh(name, tensor, mesh, owner)
        if not all(placement.is_replicate() for placement in tensor.placements):
            raise ValueError(f"{name} has placements {tensor.placements}, expected a plain or replicated tensor")


def local_part(tensor: Any) -> Any:
    """What this rank holds of a DTensor, with no gradient. Anything else is returned as it is."""
    with torch.no_grad():
        return arrived(tensor.to_local() if isinstance(tensor, DTensor) else tensor)


def from_dense_part(local: Tensor, mesh: DeviceMesh, placements: Sequence[Placement], shape: Sequence[int]) -> DTensor:
    """Given the whole shape, shards may be uneven and no rank has to ask another."""
    strides = [1]
    for size in reversed(shape[1:]):
        strides.insert(0, strides[0] * max(size, 1))
    return DTensor.from_local(local, mesh, placements, run_check=False, shape=torch.Size(shape), stride=tuple(strides))

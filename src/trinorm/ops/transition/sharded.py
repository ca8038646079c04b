"""The transition of a DTensor. Each rank does the rows that it holds, so only the weights' gradients are exchanged."""

from collections.abc import Sequence
from typing import Any

import torch
from torch.distributed.tensor import DTensor, Replicate

from trinorm.ops.transition.reference import Options
from trinorm.runtime.plan.record import Tensors
from trinorm.runtime.torch.dtensors import (
    check_mesh,
    check_replicated,
    check_rows,
    from_dense_part,
    shared_parts,
    watched,
)
from trinorm.runtime.torch.tie import Tied


def sharded(run: Tied, inputs: Tensors, options: Options, inplace: bool) -> Sequence[Any]:
    x, mask, *weights = inputs.values()
    check_rows(inputs, "x", [x.dim() - 1])
    for name in list(inputs)[2:]:
        check_replicated(name, inputs[name], x.device_mesh, "x")
    local_mask = None if mask is None else _own_rows(mask, x)
    y = run((x.to_local(), local_mask, *shared_parts(weights, x)), options, inplace)[0]
    if inplace:
        if not torch.compiler.is_compiling():
            torch.autograd.graph.increment_version(x)
        return [x]
    y = watched(y, [tensor for tensor in inputs.values() if isinstance(tensor, DTensor)])
    return [from_dense_part(y, x.device_mesh, x.placements, (*x.shape[:-1], y.shape[-1]))]


def _own_rows(mask: Any, x: DTensor) -> Any:
    mesh = x.device_mesh
    if not isinstance(mask, DTensor):
        mask = DTensor.from_local(mask, mesh, [Replicate()] * mesh.ndim, run_check=False)
    check_mesh("mask", mask, mesh, "x")
    full = mask.expand(x.shape[:-1])
    if not all(own.is_replicate() or own == of_x for own, of_x in zip(full.placements, x.placements, strict=True)):
        raise ValueError(f"mask has placements {mask.placements}, expected it replicated or sharded as x's rows are")
    return full.redistribute(mesh, x.placements).to_local()

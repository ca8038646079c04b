"""The norms of DTensors. Each rank normalizes the rows that it holds, so the forward pass needs no communication."""

from typing import Any

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor, Placement, Shard

from trinorm.ops.norm.options import Options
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


def norm(run: Tied, inputs: Tensors, options: Options, inplace: bool) -> tuple[Tensor, Tensor | None]:
    """The output and the sum."""
    input, residual, weight, bias, gate = inputs.values()
    check_rows(inputs, "input", range(options.input_axis - options.grouped, options.input_axis + options.dims))
    _check_others(inputs)
    mesh, placements = input.device_mesh, _output_placements(input, options)
    *rows, own_gate = [None if tensor is None else tensor.to_local() for tensor in (input, residual, gate)]
    output, total = run((*rows, *shared_parts((weight, bias), input), own_gate), options, inplace)[:2]

    if inplace and not torch.compiler.is_compiling():
        torch.autograd.graph.increment_version([tensor for tensor in (input, residual) if tensor is not None])
    if inplace and residual is not None:
        return input, residual
    if total is not None:
        total = from_dense_part(total, mesh, input.placements, input.shape)
    if inplace:
        return input, total
    output = watched(
        output, (input if total is None else total, weight, gate, bias if options.gating == "last" else None)
    )
    return from_dense_part(output, mesh, placements, options.output_shape(input.shape)), total


def _check_others(inputs: Tensors) -> None:
    input = inputs["input"]
    for name in ("residual", "gate"):
        if (tensor := inputs[name]) is not None:
            if not isinstance(tensor, DTensor):
                raise TypeError(f"{name} is a plain tensor, expected a DTensor to match input")
            check_mesh(name, tensor, input.device_mesh, "input")
            if tensor.placements != input.placements:
                raise ValueError(f"{name} has placements {tensor.placements}, expected input's {input.placements}")
    for name in ("weight", "bias"):
        check_replicated(name, inputs[name], input.device_mesh, "input")


def _output_placements(input: DTensor, options: Options) -> list[Placement]:
    order = options.output_shape(range(input.dim()))
    placements = list(input.placements)
    for index, placement in enumerate(input.placements):
        if not placement.is_replicate() and order[dim := _dim(placement, input)] != dim:
            if type(placement) is not Shard:
                raise ValueError(
                    f"input has placements {input.placements}, expected Shard or Replicate for this layout"
                )
            placements[index] = Shard(order.index(dim))
    return placements


def _dim(placement: Any, tensor: DTensor) -> int:
    return int(placement.dim % tensor.dim())

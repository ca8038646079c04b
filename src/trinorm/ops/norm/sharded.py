"""The norms of DTensors. Each rank normalizes the rows that it holds, so the forward pass needs no communication."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Placement, Shard

from trinorm.ops.norm.options import Options
from trinorm.runtime.dtensors import check_mesh, check_replicated, from_dense_part
from trinorm.runtime.internals import all_reduce
from trinorm.runtime.op import Tied
from trinorm.runtime.plans import Tensors


def norm(run: Tied, inputs: Tensors, options: Options, inplace: bool) -> tuple[Tensor, Tensor | None]:
    """The output and the sum."""
    input, residual, weight, bias = inputs.values()
    _check_placements(input, residual, weight, bias, options)
    mesh, placements = input.device_mesh, _output_placements(input, options)
    rows = [_local(tensor) for tensor in (input, residual)]
    vectors = [_local(tensor) for tensor in (weight, bias)]
    sharding = [dim for dim, placement in enumerate(input.placements) if not placement.is_replicate()]
    if sharding and torch.is_grad_enabled() and any(vector is not None and vector.requires_grad for vector in vectors):
        vectors = _Shared.apply(mesh, sharding, *vectors)
    output, total = run((*rows, *vectors), options, inplace)[:2]

    if inplace and not torch.compiler.is_compiling():
        torch.autograd.graph.increment_version([tensor for tensor in (input, residual) if tensor is not None])
    if inplace and residual is not None:
        return input, residual
    if total is not None:
        total = from_dense_part(total, mesh, input.placements, input.shape)
    if inplace:
        return input, total
    if output.requires_grad and not torch.compiler.is_compiling():
        output = _Watched.apply(output, (input if total is None else total, weight))
    return from_dense_part(output, mesh, placements, options.output_shape(input.shape)), total


class _Shared(torch.autograd.Function):
    """The weight and bias. Their gradients are added over the mesh's dimensions `sharding`, and then rounded."""

    @staticmethod
    def forward(ctx: Any, mesh: DeviceMesh, sharding: list[int], *vectors: Tensor | None) -> Any:
        ctx.mesh, ctx.sharding = mesh, sharding
        # Whether an unused output leads here at all depends on the back end, which may differ between ranks.
        ctx.set_materialize_grads(False)
        widened = [v if v is None else v.to(torch.promote_types(v.dtype, torch.float32), copy=True) for v in vectors]
        frozen = [wide for wide, needed in zip(widened, ctx.needs_input_grad[2:], strict=True) if not needed]
        ctx.mark_non_differentiable(*[wide for wide in frozen if wide is not None])
        return tuple(widened)

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor | None) -> Any:
        if torch.is_grad_enabled():
            raise RuntimeError(
                "a sharded norm's weights have no second derivative, so it cannot take create_graph=True"
            )
        present = [gradient for gradient in gradients if gradient is not None]
        if not present:
            return None, None, *gradients
        total = torch.stack(present)
        for dim in ctx.sharding:
            total = all_reduce(total, ctx.mesh, dim)
        sums = iter(total.unbind())
        return None, None, *(None if gradient is None else next(sums).clone() for gradient in gradients)


class _Watched(torch.autograd.Function):
    """Refuses a backward pass if a DTensor that it reads was changed in place, which a local part does not show."""

    @staticmethod
    def forward(ctx: Any, output: Tensor, read: Sequence[Tensor | None]) -> Tensor:
        ctx.save_for_backward(*read)
        return output.view_as(output)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> Any:
        _ = ctx.saved_tensors
        return gradient, None


def _local(tensor: Any) -> Any:
    return tensor.to_local() if isinstance(tensor, DTensor) else tensor


def _check_placements(input: Any, residual: Any, weight: Any, bias: Any, options: Options) -> None:
    if not isinstance(input, DTensor):
        named = {"residual": residual, "weight": weight, "bias": bias}
        name = next(name for name, tensor in named.items() if isinstance(tensor, DTensor))
        raise TypeError(f"{name} is a DTensor, expected a plain tensor to match input")
    normalized = range(options.input_axis, options.input_axis + options.dims)
    for placement in input.placements:
        if not placement.is_replicate() and (placement.is_partial() or _dim(placement, input) in normalized):
            raise ValueError(
                f"input has placements {input.placements}, expected each to replicate it or to shard a dimension "
                f"other than the normalized {list(normalized)}"
            )
    if residual is not None:
        if not isinstance(residual, DTensor):
            raise TypeError("residual is a plain tensor, expected a DTensor to match input")
        check_mesh("residual", residual, input.device_mesh, "input")
        if residual.placements != input.placements:
            raise ValueError(f"residual has placements {residual.placements}, expected input's {input.placements}")
    check_replicated("weight", weight, input.device_mesh, "input")
    check_replicated("bias", bias, input.device_mesh, "input")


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

"""Between DTensors and their local parts. Import it only once a DTensor has been seen: torch's module loads slowly."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Placement

from trinorm.runtime.internals import all_reduce, arrived


def check_mesh(name: str, tensor: DTensor, mesh: DeviceMesh, owner: str) -> None:
    if tensor.device_mesh != mesh:
        raise ValueError(f"{name} is on {tensor.device_mesh}, expected {mesh} to match {owner}")


def check_replicated(name: str, tensor: Tensor | None, mesh: DeviceMesh, owner: str) -> None:
    """A plain tensor counts as replicated."""
    if isinstance(tensor, DTensor):
        check_mesh(name, tensor, mesh, owner)
        if not all(placement.is_replicate() for placement in tensor.placements):
            raise ValueError(f"{name} has placements {tensor.placements}, expected a plain or replicated tensor")


def check_rows(inputs: Mapping[str, Any], owner: str, normalized: Sequence[int]) -> None:
    """For an operation on each row alone: the input `owner` is a DTensor of which every rank holds whole rows."""
    rows = inputs[owner]
    if not isinstance(rows, DTensor):
        name = next(name for name, tensor in inputs.items() if isinstance(tensor, DTensor))
        raise TypeError(f"{name} is a DTensor, expected a plain tensor to match {owner}")
    placement: Any
    for placement in rows.placements:
        if not placement.is_replicate() and (placement.is_partial() or placement.dim % rows.dim() in normalized):
            raise ValueError(
                f"{owner} has placements {rows.placements}, expected each to replicate it or to shard a dimension "
                f"other than the normalized {list(normalized)}"
            )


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


def shared_parts(weights: Sequence[Any], rows: DTensor) -> Sequence[Any]:
    """Plain or replicated weights, as plain ones whose gradients are added over the ranks that have different rows."""
    local = [weight.to_local() if isinstance(weight, DTensor) else weight for weight in weights]
    sharding = [dim for dim, placement in enumerate(rows.placements) if not placement.is_replicate()]
    if sharding and torch.is_grad_enabled() and any(weight is not None and weight.requires_grad for weight in local):
        return _Shared.apply(rows.device_mesh, sharding, *local)  # type: ignore[no-any-return]
    return local


def watched(output: Tensor, read: Sequence[Tensor | None]) -> Any:
    """A local output, whose backward pass is refused if a DTensor that it reads has since been changed in place."""
    return _Watched.apply(output, read) if output.requires_grad and not torch.compiler.is_compiling() else output


class _Shared(torch.autograd.Function):
    """Weights. Their gradients are added over the mesh's dimensions `sharding`, and then rounded."""

    @staticmethod
    def forward(ctx: Any, mesh: DeviceMesh, sharding: list[int], *weights: Tensor | None) -> Any:
        ctx.mesh, ctx.sharding = mesh, sharding
        # Whether an unused output leads here at all depends on the back end, which may differ between ranks.
        ctx.set_materialize_grads(False)
        widened = [w if w is None else w.to(torch.promote_types(w.dtype, torch.float32), copy=True) for w in weights]
        frozen = [wide for wide, needed in zip(widened, ctx.needs_input_grad[2:], strict=True) if not needed]
        ctx.mark_non_differentiable(*[wide for wide in frozen if wide is not None])
        return tuple(widened)

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor | None) -> Any:
        if torch.is_grad_enabled():
            raise RuntimeError(
                "a sharded call's weights have no second derivative, so it cannot take create_graph=True"
            )
        present = [gradient for gradient in gradients if gradient is not None]
        if not present:
            return None, None, *gradients
        total = torch.cat([gradient.flatten() for gradient in present])
        for dim in ctx.sharding:
            total = all_reduce(total, ctx.mesh, dim)
        sums = iter(total.split([gradient.numel() for gradient in present]))
        return None, None, *(None if each is None else next(sums).view(each.shape).clone() for each in gradients)


class _Watched(torch.autograd.Function):
    """A local part does not show its DTensor's changes, so this saves the DTensors too."""

    @staticmethod
    def forward(ctx: Any, output: Tensor, read: Sequence[Tensor | None]) -> Tensor:
        ctx.save_for_backward(*read)
        return output.view_as(output)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> Any:
        _ = ctx.saved_tensors
        return gradient, None

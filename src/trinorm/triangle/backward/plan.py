"""Chooses a back end for a backward pass, and runs the stages in order."""

import functools
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from trinorm.runtime.backend import Offer, Route, requested_backend
from trinorm.runtime.device import DeviceFacts, device_facts
from trinorm.runtime.plans import PlanCache
from trinorm.triangle import plan, reference
from trinorm.triangle.backward.stages import BackwardStages
from trinorm.triangle.backward.sums import Sums
from trinorm.triangle.packing import Packed
from trinorm.triangle.spec import Options, Spec
from trinorm.triangle.stages import Stages, batched
from trinorm.triangle.weights import NAMES, FlatWeights

_routes: PlanCache[Route] = PlanCache()


def backward(
    dy: Tensor,
    x: Tensor,
    mask: Tensor | None,
    weights: FlatWeights,
    kept: list[Tensor],
    options: Options,
    wanted: Sequence[bool],
) -> list[Tensor | None]:
    """The gradients of x and then of each weight, where wanted.

    `kept` holds the forward pass's planes, or nothing if they are to be computed again. It is emptied, so that each
    plane can be freed after its last use.
    """
    if x.numel() == 0:
        tensors: list[Any] = [x, *weights]
        return [tensor.new_zeros(tensor.shape) if want else None for tensor, want in zip(tensors, wanted, strict=True)]
    try:
        return route(x, plan.describe(x, weights, options))(dy, x, mask, weights, kept, options, wanted)
    except torch.OutOfMemoryError as error:
        raise torch.OutOfMemoryError(
            f"triangle_multiply's backward pass ran out of memory for x of shape {tuple(x.shape)}. With "
            f'memory="low", each call keeps only its input until its own backward pass. {error}'
        ) from error


def route(x: Tensor, spec: Spec) -> Route:
    aligned = plan.is_aligned(x)
    key = (spec, x.dtype, x.device, aligned, requested_backend())
    found = _routes.get(key)
    if found is None:
        facts = device_facts(x.device)
        recomputing = "hopper" if plan.route(x, spec).backend == "hopper" else "triton"
        offers: dict[str, Offer] = {"torch": lambda: _run_reference}
        for backend in ("hopper", "triton"):
            offers[backend] = obstacle(backend, spec, x.dtype, aligned, facts) or functools.partial(
                _kernel_runner, backend, recomputing, spec, facts
            )
        found = _routes.keep(key, Route("triangle_multiply's backward", facts, offers))
    return found


def obstacle(backend: str, spec: Spec, x_dtype: torch.dtype, aligned: bool, facts: DeviceFacts) -> str | None:
    """Why a kernel back end cannot serve this backward pass, or None if it can."""
    return plan.obstacle(backend, spec, x_dtype, aligned, facts)


def weight_gradients(sums: Sums, weights: FlatWeights, wanted: Sequence[bool]) -> list[Tensor | None]:
    """The wanted sums, each in its weight's dtype and with a storage of its own."""
    gradients = [
        weight.new_empty(weight.shape) if want and weight is not None else None
        for weight, want in zip(weights, wanted, strict=True)
    ]
    # One kernel copies them all, but only if their dtypes agree.
    for dtype in {gradient.dtype for gradient in gradients if gradient is not None}:
        group = {name: g for name, g in zip(NAMES, gradients, strict=True) if g is not None and g.dtype == dtype}
        torch._foreach_copy_(list(group.values()), [sums[name] for name in group])
    return gradients


def _kernel_runner(backend: str, recomputing: str, spec: Spec, facts: DeviceFacts) -> functools.partial[Any]:
    return functools.partial(_run_kernels, BackwardStages(backend, spec, facts), Stages(recomputing, spec, facts))


def _run_reference(
    dy: Tensor, x: Tensor, mask: Any, weights: FlatWeights, kept: list[Tensor], options: Options, wanted: Sequence[bool]
) -> list[Tensor | None]:
    kept.clear()
    with torch.no_grad():
        gradients = reference.gradients(dy, x, mask, weights, options, wanted)
    return [None if gradient is None else gradient.contiguous() for gradient in gradients]


def _run_kernels(
    stages: BackwardStages,
    recomputing: Stages,
    dy: Tensor,
    x: Tensor,
    mask: Tensor | None,
    weights: FlatWeights,
    kept: list[Tensor],
    options: Options,
    wanted: Sequence[bool],
) -> list[Tensor | None]:
    shape, spec, summing = x.shape, stages.spec, any(wanted[1:])
    x, mask = batched(x, mask)
    dy = dy.reshape(x.shape)
    scale = spec.product_scale(x.shape[1])
    packed = stages.forward.pack(weights)
    ab, t = kept or _recompute(recomputing, x, mask, packed, options.incoming, scale)
    kept.clear()

    dt, dz = torch.empty_like(t), stages.new_dz(x)
    sums = stages.finish(x, t, dy, packed, dt, dz, scale, summing)
    del t
    d_side = torch.empty_like(dt)
    stages.contract(dt, ab[spec.hidden :], d_side, "left", options.incoming)
    sums |= stages.project(x, mask, d_side, packed, "left", dz, summing)
    stages.contract(dt, ab[: spec.hidden], d_side, "right", options.incoming)
    del dt, ab
    dx = dz if dz.dtype == x.dtype else x.new_empty(x.shape)
    sums |= stages.project(x, mask, d_side, packed, "right", dz, summing, dx, dy if spec.add_input else None)
    if len(shape) != 4:
        dx = dx.view(shape)
    return [dx if wanted[0] else None, *weight_gradients(sums, weights, wanted[1:])]


def _recompute(
    stages: Stages, x: Tensor, mask: Tensor | None, packed: Packed, incoming: bool, scale: float
) -> tuple[Tensor, Tensor]:
    batch, length = x.shape[:2]
    ab, t = (stages.new_planes(sides * stages.spec.hidden, batch, length, length) for sides in (2, 1))
    stages.project(x, mask, packed, ab, None)
    stages.contract(*ab.chunk(2), t, incoming, scale)  # type: ignore[call-arg]
    return ab, t

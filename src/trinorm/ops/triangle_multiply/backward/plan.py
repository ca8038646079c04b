"""Chooses a back end for a backward pass, and runs the stages in order."""

import functools
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from trinorm.ops.triangle_multiply import plan, reference, self_check
from trinorm.ops.triangle_multiply.backward.stages import BackwardStages
from trinorm.ops.triangle_multiply.backward.sums import Sums
from trinorm.ops.triangle_multiply.packing import Packed
from trinorm.ops.triangle_multiply.spec import Options, Spec
from trinorm.ops.triangle_multiply.stages import Stages, batched
from trinorm.ops.triangle_multiply.weights import NAMES, FlatWeights
from trinorm.runtime.allocate import empty
from trinorm.runtime.backend import Offer, Route, Runner, requested_backend
from trinorm.runtime.device import DeviceFacts, device_facts
from trinorm.runtime.plans import PlanCache
from trinorm.tuning.tunable import scratch

HOPPER_WIDTHS = ((64, 64), (64, 128), (128, 128))

_routes: PlanCache[Route] = PlanCache()


def backward(
    dy: Tensor,
    x: Tensor,
    mask: Tensor | None,
    weights: FlatWeights,
    kept: list[Any],
    options: Options,
    wanted: Sequence[bool],
) -> list[Tensor | None]:
    """The gradients of x and then of each weight, where wanted.

    `kept` holds what is left of the forward pass's `ab`, `t` and packed weights, in this order; the rest is computed
    again. It is emptied, so that each plane can be freed after its last use.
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
                _kernel_runner, backend, recomputing, spec, x.dtype, facts
            )
        found = _routes.keep(key, Route("triangle_multiply's backward", facts, offers))
    return found


def obstacle(backend: str, spec: Spec, x_dtype: torch.dtype, aligned: bool, facts: DeviceFacts) -> str | None:
    """Why a kernel back end cannot serve this backward pass, or None if it can."""
    found = plan.obstacle(backend, spec, x_dtype, aligned, facts)
    if found is None and backend == "hopper" and (spec.width, spec.hidden) not in HOPPER_WIDTHS:
        return f"its registers hold the weights' gradients for C ≤ H ≤ 128, and C = {spec.width}, H = {spec.hidden}"
    return found


def weight_gradients(sums: Sums, weights: FlatWeights, wanted: Sequence[bool]) -> list[Tensor | None]:
    """The wanted sums, each in its weight's dtype and with a storage of its own."""
    gradients: list[Tensor | None] = []
    for name, weight, want in zip(NAMES, weights, wanted, strict=True):
        gradient = sums[name] if want else None
        if gradient is not None and weight is not None and (gradient.dtype != weight.dtype or gradient._is_view()):
            gradient = gradient.to(weight.dtype, copy=True, memory_format=torch.contiguous_format)
        gradients.append(gradient)
    return gradients


def _kernel_runner(backend: str, recomputing: str, spec: Spec, x_dtype: torch.dtype, facts: DeviceFacts) -> Runner:
    run = functools.partial(_run_kernels, BackwardStages(backend, spec, facts), Stages(recomputing, spec, facts))
    if backend == "hopper" and self_check.is_needed():
        checked, definition = (functools.partial(_run_on_scratch, runner, spec) for runner in (run, _run_reference))
        self_check.verify(checked, definition, spec, x_dtype, facts)
    return run


def _run_on_scratch(run: Runner, spec: Spec, x: Tensor, mask: Tensor, weights: FlatWeights, options: Options) -> Any:
    dy = scratch(*x.shape, dtype=spec.dtype, device=x.device, seed=22).to(options.out_dtype)
    return run(dy, x, mask, weights, [], options, [tensor is not None for tensor in (x, *weights)])


def _run_reference(
    dy: Tensor, x: Tensor, mask: Any, weights: FlatWeights, kept: list[Any], options: Options, wanted: Sequence[bool]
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
    kept: list[Any],
    options: Options,
    wanted: Sequence[bool],
) -> list[Tensor | None]:
    shape, spec = x.shape, stages.spec
    dtypes = {weight.dtype for weight, want in zip(weights, wanted[1:], strict=True) if want and weight is not None}
    summing, dtype = bool(dtypes), dtypes.pop() if len(dtypes) == 1 else torch.float32
    x, mask = batched(x, mask)
    if len(shape) != 4:
        dy = dy.reshape(x.shape)
    scale = spec.product_scale(x.shape[1])
    packed = kept[2] if len(kept) > 2 else stages.forward.pack(weights)
    ab, t = kept[:2] or _recompute(recomputing, x, mask, packed, options.incoming, scale)
    kept.clear()

    dt, dz = empty(t.shape, t.dtype, t.device), stages.new_dz(x)
    sums = stages.finish(x, t, dy, packed, dt, dz, scale, summing, dtype)
    del t
    d_side = empty(dt.shape, dt.dtype, dt.device)
    stages.contract(dt, ab[spec.hidden :], d_side, "left", options.incoming)
    sums |= stages.project(x, mask, d_side, packed, "left", dz, summing, dtype=dtype)
    stages.contract(dt, ab[: spec.hidden], d_side, "right", options.incoming)
    del dt, ab
    dx = dz if dz.dtype == x.dtype else empty(x.shape, x.dtype, x.device)
    sums |= stages.project(x, mask, d_side, packed, "right", dz, summing, dx, dy if spec.add_input else None, dtype)
    if len(shape) != 4:
        dx = dx.view(shape)
    return [dx if wanted[0] else None, *weight_gradients(sums, weights, wanted[1:])]


def _recompute(
    stages: Stages, x: Tensor, mask: Tensor | None, packed: Packed, incoming: bool, scale: float
) -> tuple[Tensor, Tensor]:
    batch, length = x.shape[:2]
    ab, t = (stages.new_planes(sides * stages.spec.hidden, batch, length, length) for sides in (2, 1))
    stages.project(x, mask, packed, ab, None)
    stages.contract(ab[: len(t)], ab[len(t) :], t, incoming, scale)
    return ab, t

"""Chooses a back end for a forward pass, and runs the stages in order."""

import functools
from typing import Any

import torch
from torch import Tensor

from trinorm.ops.triangle_multiply import blocked, reference, self_check
from trinorm.ops.triangle_multiply.hopper_configs import hopper_obstacle
from trinorm.ops.triangle_multiply.spec import Options, Spec, resolve_arithmetic
from trinorm.ops.triangle_multiply.stages import Stages, batched
from trinorm.ops.triangle_multiply.weights import NAMES, FlatWeights
from trinorm.runtime.allocate import empty
from trinorm.runtime.backend import Offer, Route, Runner, requested_backend
from trinorm.runtime.device import DeviceFacts, device_facts
from trinorm.runtime.overlap import check_writable
from trinorm.runtime.plans import PlanCache

WIDEST = 1024
_LINEAR_BIASES = [index for index, name in enumerate(NAMES) if name.endswith("_bias") and not name.startswith("norm")]
_HIDDEN = NAMES.index("norm_out_weight")

_routes: PlanCache[Route] = PlanCache()


def forward(
    x: Tensor,
    mask: Tensor | None,
    weights: FlatWeights,
    options: Options,
    inplace: bool = False,
    kept: list[Any] | None = None,
) -> Tensor:
    """The update of checked, real tensors, without gradients. Kernels leave `ab`, `t` and `Packed` in `kept`."""
    if inplace:
        check_writable("x", x, dict(zip(("mask", *NAMES), (mask, *weights), strict=True)))
    if x.numel() == 0:
        return x if inplace else x.new_empty(x.shape, dtype=options.out_dtype)
    try:
        return route(x, describe(x, weights, options))(x, mask, weights, options, inplace, kept)
    except torch.OutOfMemoryError as error:
        raise torch.OutOfMemoryError(
            f"triangle_multiply ran out of memory for x of shape {tuple(x.shape)}; x is unchanged. "
            f'memory="low" needs less, and with inplace=True least of all. {error}'
        ) from error


def describe(x: Tensor, weights: FlatWeights, options: Options) -> Spec:
    return Spec(
        x.shape[-1],
        weights[_HIDDEN].shape[0],  # type: ignore[union-attr]
        options.gate_before,
        options.eps,
        options.add_input,
        resolve_arithmetic(options.arithmetic, x.device),
        any([weights[index] is not None for index in _LINEAR_BIASES]),
    )


def route(x: Tensor, spec: Spec) -> Route:
    aligned = is_aligned(x)
    key = (spec, x.dtype, x.device, aligned, requested_backend())
    found = _routes.get(key)
    if found is None:
        facts = device_facts(x.device)
        offers: dict[str, Offer] = {"torch": lambda: _run_reference}
        for backend in ("hopper", "triton"):
            offers[backend] = obstacle(backend, spec, x.dtype, aligned, facts) or functools.partial(
                _kernel_runner, backend, spec, x.dtype, facts
            )
        found = _routes.keep(key, Route("triangle_multiply", facts, offers))
    return found


def is_aligned(x: Tensor) -> bool:
    """Whether the tensor memory accelerator can read and write `batched(x)`, given a width that it accepts."""
    return x.data_ptr() % 16 == 0 and (x.is_contiguous() or all(step and step % 8 == 0 for step in x.stride()[:-1]))


def obstacle(backend: str, spec: Spec, x_dtype: torch.dtype, aligned: bool, facts: DeviceFacts) -> str | None:
    """Why a kernel back end cannot serve this call, or None if it can."""
    if torch.float64 in (x_dtype, spec.dtype):
        return "its kernels do not compute in float64"
    if max(spec.width, spec.hidden) > WIDEST:
        return f"its kernels take widths up to {WIDEST}, and C = {spec.width}, H = {spec.hidden}"
    if backend != "hopper" or facts.capability != 90:
        return None
    if not aligned:
        return "x's rows do not start at multiples of 16 bytes"
    return hopper_obstacle(spec, x_dtype, facts) or (self_check.obstacle() if facts.device.type == "cuda" else None)


def _kernel_runner(backend: str, spec: Spec, x_dtype: torch.dtype, facts: DeviceFacts) -> Runner:
    run = functools.partial(_run_kernels, Stages(backend, spec, facts))
    if backend == "hopper" and self_check.is_needed():
        self_check.verify(
            lambda x, mask, weights, options: [run(x, mask, weights, options, False, None)],
            lambda *call: [reference.triangle_multiply(*call)],
            spec,
            x_dtype,
            facts,
        )
    return run


def _run_reference(
    x: Tensor, mask: Tensor | None, weights: FlatWeights, options: Options, inplace: bool, kept: Any
) -> Tensor:
    y = reference.triangle_multiply(x, mask, weights, options)
    return x.copy_(y) if inplace else y


def _run_kernels(
    stages: Stages, x: Tensor, mask: Tensor | None, weights: FlatWeights, options: Options, inplace: bool, kept: Any
) -> Tensor:
    pairs, pair_mask = batched(x, mask)
    # Where `batched` had to copy, the copy is ours to overwrite.
    is_view = pairs is x or pairs.data_ptr() == x.data_ptr()
    run = blocked.update if options.low_memory else functools.partial(_update_whole, kept=kept)
    y = run(stages, pairs, pair_mask, weights, options, pairs if inplace else None)
    if not inplace:
        return y if x.dim() == 4 else y.view(x.shape)
    if is_view:
        torch.autograd.graph.increment_version(x)
        return x
    return x.copy_(y.view(x.shape))


def _update_whole(
    stages: Stages, x: Tensor, mask: Tensor | None, weights: FlatWeights, options: Options, y: Tensor | None, kept: Any
) -> Tensor:
    spec = stages.spec
    batch, length = x.shape[:2]
    scale = spec.product_scale(length)
    ab = stages.new_planes(2 * spec.hidden, batch, length, length)
    gates = stages.new_gates(batch, length, length)
    packed = stages.pack(weights)
    stages.project(x, mask, packed, ab, gates)
    t = stages.new_planes(spec.hidden, batch, length, length)
    stages.contract(ab[: spec.hidden], ab[spec.hidden :], t, options.incoming, scale)
    planes = None if kept is None else [ab, t, packed]
    del ab  # unless it is kept, the result takes its place
    if y is None:
        y = empty(x.shape, options.out_dtype, stages.facts.device)
    stages.finish(x, t, gates, packed, y, scale, keep_t=kept is not None)
    if planes:
        kept.extend(planes)
    return y

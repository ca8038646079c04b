"""The back end for each pass over plain tensors, chosen once for each kind of call."""

from collections.abc import Hashable, Sequence
from typing import Any

import torch
from torch import Tensor

from trinorm.ops.norm import reference
from trinorm.ops.norm.formula import Formula, Wanted
from trinorm.ops.norm.layouts import layout_of
from trinorm.ops.norm.plan import plan_backward, plan_forward
from trinorm.ops.norm.tunables import BACKWARD, FORWARD
from trinorm.runtime.backend import Offer, Route, Runner, requested_backend
from trinorm.runtime.device import device_facts
from trinorm.runtime.overlap import check_writable
from trinorm.runtime.plans import PlanCache

_KERNEL_DTYPES = (torch.float16, torch.bfloat16, torch.float32)
_routes: PlanCache[Runner] = PlanCache()


def describe(tensor: Tensor | None) -> Hashable:
    """All that a plan may depend on."""
    return None if tensor is None else (tensor.shape, tensor.stride(), tensor.dtype, tensor.device, tensor.is_neg())


def forward(tensors: Sequence[Any], formula: Formula, *, statistics: bool = False) -> Route:
    """`run(input, residual, weight, bias) -> (output, sum, statistics)` for tensors like these four."""
    key = ("forward", *map(describe, tensors), formula, statistics, requested_backend())
    return _routes.get(key) or _routes.keep(key, _route_forward(tensors, formula, statistics, inplace=False))  # type: ignore[return-value]


def forward_inplace(tensors: Sequence[Any], formula: Formula) -> Runner:
    """The same, with the output written over `input` and the sum over `residual`."""
    key = ("inplace", *map(describe, tensors), formula, requested_backend())
    return _routes.get(key) or _routes.keep(key, _route_inplace(tensors, formula))


def backward(tensors: Sequence[Any], formula: Formula, wanted: Wanted) -> Runner:
    """`run(grad_output, grad_sum, rows, weight, statistics) -> gradients` for tensors like these five."""
    key = ("backward", *map(describe, tensors), formula, wanted, requested_backend())
    return _routes.get(key) or _routes.keep(key, _route_backward(tensors, formula, wanted))


def _route_forward(tensors: Sequence[Any], formula: Formula, statistics: bool, *, inplace: bool) -> Route:
    input, residual, weight, bias = tensors
    facts = device_facts(input.device)
    copied = [
        _is_unreadable(input, formula.input_axis, formula),
        _is_unreadable(residual, formula.input_axis, formula),
        _is_unreadable_vector(weight),
        _is_unreadable_vector(bias),
    ]
    x, r, *_ = _examples(tensors, copied)
    writes_through = inplace and not any(copied[:2])

    def by_reference(input: Tensor, residual: Any, weight: Any, bias: Any) -> tuple[Any, ...]:
        output, total = reference.norm(input, residual, weight, bias, formula)
        return output, total, reference.statistics(input if total is None else total, formula) if statistics else None

    def by_kernels() -> Runner:
        run = plan_forward(x, r, formula, facts, FORWARD.config, inplace=writes_through, statistics=statistics)
        run = _copying_in(run, copied)
        return _copying_back(run) if inplace and not writes_through else run

    def by_torch() -> Runner:
        return _copying_back(by_reference) if inplace else by_reference

    obstacle = _obstacle(
        *(tensor.dtype for tensor in tensors if tensor is not None), formula.out_dtype, formula.sum_dtype
    )
    triton: Offer = obstacle or (by_kernels if input.numel() else by_torch)
    return Route("the norm", facts, {"triton": triton, "torch": by_torch})


def _route_inplace(tensors: Sequence[Any], formula: Formula) -> Runner:
    route = _route_forward(tensors, formula, False, inplace=True)

    def run(input: Tensor, residual: Tensor | None, weight: Tensor | None, bias: Tensor | None) -> Any:
        check_writable("input", input, {"residual": residual, "weight": weight, "bias": bias})
        if residual is not None:
            check_writable("residual", residual, {"weight": weight, "bias": bias})
        results = route(input, residual, weight, bias)
        torch.autograd.graph.increment_version(input if residual is None else (input, residual))
        return results

    return run


def _route_backward(tensors: Sequence[Any], formula: Formula, wanted: Wanted) -> Route:
    grad_output, grad_sum, rows, weight, statistics = tensors
    facts = device_facts(rows.device)
    copied = [
        _is_unreadable(grad_output, formula.output_axis, formula),
        _is_unreadable(grad_sum, formula.input_axis, formula),
        _is_unreadable(rows, formula.input_axis, formula),
        _is_unreadable_vector(weight),
        _is_unreadable_vector(statistics),
    ]
    dy, ds, x, *_ = _examples(tensors, copied)

    def by_reference(grad_output: Tensor, grad_sum: Any, rows: Tensor, weight: Any, _: Tensor) -> tuple[Any, ...]:
        return reference.gradients(grad_output, grad_sum, rows, weight, formula, wanted)

    def by_kernels() -> Runner:
        return _copying_in(plan_backward(dy, ds, x, formula, wanted, facts, BACKWARD.config), copied)

    def by_torch() -> Runner:
        return by_reference

    obstacle = _obstacle(*(tensor.dtype for tensor in tensors if tensor is not None), *wanted)
    triton: Offer = obstacle or (by_kernels if rows.numel() else by_torch)
    return Route("the norm's backward", facts, {"triton": triton, "torch": by_torch})


def _obstacle(*dtypes: torch.dtype | None) -> str | None:
    other = next((dtype for dtype in dtypes if dtype is not None and dtype not in _KERNEL_DTYPES), None)
    return None if other is None else f"its kernels take float16, bfloat16 and float32, not {other}"


def _is_unreadable(tensor: Tensor | None, axis: int, formula: Formula) -> bool:
    return tensor is not None and (tensor.is_neg() or layout_of(tensor, axis, formula.dims) is None)


def _is_unreadable_vector(tensor: Tensor | None) -> bool:
    return tensor is not None and (tensor.is_neg() or not tensor.is_contiguous())


def _examples(tensors: Sequence[Any], copied: Sequence[bool]) -> list[Any]:
    """Stand-ins for the tensors as the kernels will get them. A cached plan must not keep the real ones alive."""
    return [
        None
        if tensor is None
        else torch.empty(tensor.shape, dtype=tensor.dtype, device="meta")
        if copy
        else torch.empty_strided(tensor.shape, tensor.stride(), dtype=tensor.dtype, device="meta")
        for tensor, copy in zip(tensors, copied, strict=True)
    ]


def _copying_in(run: Runner, copied: Sequence[bool]) -> Runner:
    if not any(copied):
        return run
    return lambda *tensors: run(
        *(
            tensor.clone(memory_format=torch.contiguous_format) if copy else tensor
            for tensor, copy in zip(tensors, copied, strict=True)
        )
    )


def _copying_back(run: Runner) -> Runner:
    def run_inplace(input: Tensor, residual: Tensor | None, weight: Any, bias: Any) -> tuple[Any, ...]:
        output, total, _ = run(input, residual, weight, bias)
        return input.copy_(output), total if residual is None else residual.copy_(total), None

    return run_inplace

"""The two passes: which tensors the kernels can read as they are, and where the results go."""

from typing import Any

import torch
from torch import Tensor

from trinorm.ops.norm.invariance import evenly_aligned
from trinorm.ops.norm.layouts import layout_of
from trinorm.ops.norm.options import Options
from trinorm.ops.norm.triton.backward import differentiate
from trinorm.ops.norm.triton.configs import BackwardPointers, ForwardPointers
from trinorm.ops.norm.triton.forward import normalize
from trinorm.runtime.backend import is_batch_invariant
from trinorm.runtime.plan.record import Plan, Tensors

_KERNEL_DTYPES = (torch.float16, torch.bfloat16, torch.float32)


def forward(plan: Plan, given: Tensors, results: Tensors, options: Options) -> None:
    _require_kernels(plan, *given.values(), *results.values())
    names = ("input", "residual", "gate")
    x, residual, gate = (_rows(plan, given[name], options.input_axis, options) for name in names)
    if is_invariant := is_batch_invariant():
        x, residual, gate = (evenly_aligned(plan, rows, options) for rows in (x, residual, gate))
    y, total = results["y"], results["sum"]
    if y is given["input"]:
        plan.write_back(y, y := x)
    if total is not None and total is given["residual"]:
        plan.write_back(total, total := residual)
    weight, bias = _vector(plan, given["weight"]), _vector(plan, given["bias"])
    normalize(
        plan, ForwardPointers(x, residual, gate, weight, bias, y, total, results["statistics"]), options, is_invariant
    )


def backward(plan: Plan, given: Tensors, results: Tensors, options: Options) -> None:
    _require_kernels(plan, *given.values(), *results.values())
    # The two are the same gradient, in two dtypes.
    dx, dr, *_ = *(results[name] for name in ("input", "residual") if results[name] is not None), None, None
    if given["grad_y"] is None:
        for gradient in (dx, dr):
            if gradient is not None:
                plan.call(Tensor.copy_, gradient, given["grad_sum"])
        return
    if dx is None and results["gate"] is not None and options.gating == "first":
        dx = plan.new(results["gate"].shape, results["gate"].dtype)
    names = (options.rows_name, "gate", "grad_sum")
    x, gate, ds = (_rows(plan, given.get(name), options.input_axis, options) for name in names)
    dy = _rows(plan, given["grad_y"], options.output_axis, options)
    weight, bias, statistics = (_vector(plan, given.get(name)) for name in ("weight", "bias", "statistics"))
    pointers = BackwardPointers(x, gate, weight, bias, statistics, dy, ds, dx, dr, results["gate"])
    differentiate(plan, pointers, results["weight"], results["bias"], options)


def _require_kernels(plan: Plan, *tensors: Tensor | None) -> None:
    plan.require(plan.backend == "triton", "it has no kernel for this operation")
    for dtype in (tensor.dtype for tensor in tensors if tensor is not None):
        plan.require(dtype in _KERNEL_DTYPES, f"its kernels take float16, bfloat16 and float32, not {dtype}")


def _rows(plan: Plan, tensor: Tensor | None, axis: int, options: Options) -> Any:
    if tensor is None:
        return None
    layout = layout_of(tensor, axis, options.dims)
    # The transposing tiles have no registers to spare for a gate or for groups.
    is_readable = layout and not (layout.is_transposed and (options.gating or options.grouped))
    return tensor if is_readable else plan.copy(tensor)


def _vector(plan: Plan, tensor: Tensor | None) -> Tensor | None:
    return tensor if tensor is None or tensor.is_contiguous() else plan.copy(tensor)

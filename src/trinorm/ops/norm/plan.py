"""The two passes: which tensors the kernels can read as they are, and where the results go."""

from typing import Any

import torch
from torch import Tensor

from trinorm.ops.norm.layouts import layout_of
from trinorm.ops.norm.options import Options
from trinorm.ops.norm.triton.backward import differentiate
from trinorm.ops.norm.triton.forward import normalize
from trinorm.runtime.plans import Plan, Tensors

_KERNEL_DTYPES = (torch.float16, torch.bfloat16, torch.float32)


def forward(plan: Plan, given: Tensors, results: Tensors, options: Options) -> None:
    _require_kernels(plan, *given.values(), *results.values())
    x, residual = (_rows(plan, given[name], options.input_axis, options) for name in ("input", "residual"))
    y, total = results["y"], results["sum"]
    if y is given["input"]:
        plan.write_back(y, y := x)
    if total is not None and total is given["residual"]:
        plan.write_back(total, total := residual)
    weight, bias = _vector(plan, given["weight"]), _vector(plan, given["bias"])
    normalize(plan, (x, residual, weight, bias, y, total, results["statistics"]), options)


def backward(plan: Plan, given: Tensors, results: Tensors, options: Options) -> None:
    _require_kernels(plan, *given.values(), *results.values())
    # The two are the same gradient, in two dtypes.
    dx, dr, *_ = *(results[name] for name in ("input", "residual") if results[name] is not None), None, None
    if given["grad_y"] is None:
        for gradient in (dx, dr):
            if gradient is not None:
                plan.call(Tensor.copy_, gradient, given["grad_sum"])
        return
    x, ds = (_rows(plan, given[name], options.input_axis, options) for name in (options.rows_name, "grad_sum"))
    dy = _rows(plan, given["grad_y"], options.output_axis, options)
    weight, statistics = _vector(plan, given["weight"]), _vector(plan, given["statistics"])
    differentiate(plan, (x, weight, statistics, dy, ds, dx, dr), results["weight"], results["bias"], options)


def _require_kernels(plan: Plan, *tensors: Tensor | None) -> None:
    plan.require(plan.backend == "triton", "it has no kernel for this operation")
    for dtype in (tensor.dtype for tensor in tensors if tensor is not None):
        plan.require(dtype in _KERNEL_DTYPES, f"its kernels take float16, bfloat16 and float32, not {dtype}")


def _rows(plan: Plan, tensor: Tensor | None, axis: int, options: Options) -> Any:
    return tensor if tensor is None or layout_of(tensor, axis, options.dims) else plan.copy(tensor)


def _vector(plan: Plan, tensor: Tensor | None) -> Tensor | None:
    return tensor if tensor is None or tensor.is_contiguous() else plan.copy(tensor)

"""From a call's arguments to its options, or to an error that names the argument."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from trinorm.ops.arguments import FLOAT_DTYPES
from trinorm.ops.norm.options import LAYOUTS, Options
from trinorm.runtime.internals import autocast_widens
from trinorm.runtime.plan.record import Tensors


def check(
    inputs: Tensors,
    autocast: torch.dtype | None,
    function: str,
    columns: Any,
    eps: float | None,
    weight_offset: float,
    out_dtype: torch.dtype | None,
    residual_dtype: torch.dtype | None,
    inplace: bool,
    gate_first: bool = False,
    gate_activation: str = "silu",
) -> Options:
    """`function` is the public function's name, and `columns` its `normalized_shape` or `layout`."""
    input, residual, weight, bias, gate = inputs.values()
    center, adds = "layer_norm" in function, function.startswith("add_")
    _check_tensor("input", input, None, complex_too=function == "rms_norm")
    if function == "layer_norm_transpose":
        dims, (input_axis, output_axis) = 1, _layout_axes(input, columns)
    else:
        dims = _trailing_dims(input, columns)
        input_axis = output_axis = input.dim() - dims
    first = bias if weight is None else weight
    may_group = function in ("layer_norm", "rms_norm") and input_axis > 0
    grouped = may_group and isinstance(first, Tensor) and first.dim() == dims + 1
    shape = tuple(input.shape[input_axis - grouped : input_axis + dims])
    for name, tensor, expected in (
        ("residual", residual, input.shape),
        ("weight", weight, shape),
        ("bias", bias, shape),
        ("gate", gate, input.shape),
    ):
        if tensor is not None:
            _check_tensor(name, tensor, input.device, complex_too=input.is_complex())
            if tuple(tensor.shape) != tuple(expected):
                raise ValueError(f"{name} has shape {tuple(tensor.shape)}, expected {tuple(expected)} to match input")
    if out_dtype is not None and not (isinstance(out_dtype, torch.dtype) and out_dtype.is_floating_point):
        raise TypeError(f"out_dtype is {out_dtype!r}, expected a floating-point dtype or None")
    if residual_dtype is not None and residual_dtype not in FLOAT_DTYPES:
        raise TypeError(f"residual_dtype is {residual_dtype!r}, expected float16, bfloat16, float32, float64 or None")
    if gate_activation not in ("silu", "sigmoid"):
        raise ValueError(f"gate_activation is {gate_activation!r}, expected 'silu' or 'sigmoid'")

    sum_dtype = residual_dtype
    if sum_dtype is None:
        sum_dtype = input.dtype if residual is None else torch.promote_types(input.dtype, residual.dtype)
    if out_dtype is None:
        is_widened = autocast and not adds and autocast_widens("layer_norm" if center else "rms_norm", input.device)
        out_dtype = torch.promote_types(input.dtype, torch.float32) if is_widened else input.dtype
    if eps is None and not center:
        eps = torch.finfo(torch.promote_types(sum_dtype, torch.float32)).eps
    # Without a residual the sum is the input itself, unless that is to be overwritten or converted.
    writes_sum = residual is not None or inplace or sum_dtype != input.dtype
    options = Options(
        dims,
        input_axis,
        output_axis,
        center,
        _number("eps", eps),
        _number("weight_offset", weight_offset),
        out_dtype,
        sum_dtype if writes_sum else None,
        "" if gate is None else "first" if gate_first else "last",
        gate_activation,
        grouped,
    )
    if inplace:
        _check_inplace(input, residual, options)
    return options


def _check_tensor(name: str, tensor: Any, device: torch.device | None, *, complex_too: bool) -> None:
    if not isinstance(tensor, Tensor):
        raise TypeError(f"{name} is {type(tensor).__name__}, expected a tensor")
    if tensor.dtype not in FLOAT_DTYPES and not (complex_too and tensor.is_complex()):
        raise TypeError(f"{name} has dtype {tensor.dtype}, expected float16, bfloat16, float32 or float64")
    if tensor.is_nested and tensor.layout == torch.strided:
        raise TypeError(f"{name} is a strided nested tensor, expected a dense or jagged one")
    if tensor.layout != torch.strided and not tensor.is_nested:
        raise TypeError(f"{name} has layout {tensor.layout}, expected a dense tensor")
    if device is not None and tensor.device != device:
        raise ValueError(f"{name} is on {tensor.device}, expected {device} to match input")


def _trailing_dims(input: Tensor, normalized_shape: Any) -> int:
    shape = tuple(normalized_shape) if isinstance(normalized_shape, Sequence) else (normalized_shape,)
    if len(shape) == 0:
        raise ValueError("normalized_shape is empty, expected at least one dimension")
    if len(shape) > input.dim() or tuple(input.shape[input.dim() - len(shape) :]) != shape:
        raise ValueError(f"normalized_shape is {shape}, expected the end of input's shape {tuple(input.shape)}")
    return len(shape)


def _layout_axes(input: Tensor, layout: Any) -> tuple[int, int]:
    if layout not in LAYOUTS:
        raise ValueError(f"layout is {layout!r}, expected one of {', '.join(LAYOUTS)}")
    source, target = layout.split("->")
    if input.dim() != len(source):
        raise ValueError(f"input has shape {tuple(input.shape)}, expected {len(source)} dimensions for layout {layout}")
    return source.index("d"), target.index("d")


def _number(name: str, value: Any) -> float:
    if not isinstance(value, (int, float)) and not hasattr(value, "__float__"):
        raise TypeError(f"{name} is {value!r}, expected a number")
    return float(value)


def _check_inplace(input: Tensor, residual: Tensor | None, options: Options) -> None:
    if options.out_dtype != input.dtype:
        raise ValueError(f"out_dtype is {options.out_dtype}, expected input's {input.dtype} with inplace=True")
    if residual is not None and options.sum_dtype != residual.dtype:
        raise ValueError(
            f"residual has dtype {residual.dtype}, expected the sum's {options.sum_dtype} with inplace=True; "
            "residual_dtype sets the sum's"
        )
    if residual is input:
        raise ValueError("residual overlaps input in memory, so inplace=True cannot write both")

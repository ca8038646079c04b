"""The public norm functions. All five are one operation."""

from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from trinorm.ops.norm import reference
from trinorm.ops.norm.cases import CASES
from trinorm.ops.norm.checks import check
from trinorm.ops.norm.options import Options
from trinorm.ops.norm.small_calls import REFUSALS, TOO_SMALL, suits_torch
from trinorm.runtime.attempt import before_reference, under_way
from trinorm.runtime.operation import Operation
from trinorm.runtime.plan.record import Shape, Tensors
from trinorm.runtime.signals import raise_if_interruption
from trinorm.runtime.torch.tie import tie


def layer_norm(
    input: Tensor,
    normalized_shape: int | Sequence[int],
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    eps: float = 1e-5,
    *,
    weight_offset: float = 0.0,
    out_dtype: torch.dtype | None = None,
    gate: Tensor | None = None,
    gate_first: bool = False,
    gate_activation: str = "silu",
) -> Tensor:
    """`torch.nn.functional.layer_norm`, scaled by `weight + weight_offset`.

    The weight and bias may have any floating dtype. The result has `out_dtype`, else the dtype that torch's would have.

    A `gate` has the input's shape. It gives `norm(input) * act(gate)`, or with `gate_first`, `norm(input * act(gate))`,
    where `act` is "silu" or "sigmoid". For groups, view the input as `[..., groups, width]` and the weight as
    `[groups, width]`.
    """
    shape = _as_tuple(normalized_shape)
    try:
        if gate is None and not weight_offset and suits_torch(input, shape, weight, bias, out_dtype, True):
            output, under_way.why_not = torch.layer_norm(input, shape, weight, bias, eps, False), TOO_SMALL
            return output
    except REFUSALS as error:
        raise_if_interruption(error)
    if type(input) is Tensor and input.is_nested and gate is None:
        return _nested_layer_norm(input, shape, weight, bias, eps, weight_offset, out_dtype)
    arguments = ("layer_norm", shape, eps, weight_offset, out_dtype, None, False, gate_first, gate_activation)
    return _run((input, None, weight, bias, gate), arguments)[0]


def rms_norm(
    input: Tensor,
    normalized_shape: int | Sequence[int],
    weight: Tensor | None = None,
    eps: float | None = None,
    *,
    weight_offset: float = 0.0,
    out_dtype: torch.dtype | None = None,
    gate: Tensor | None = None,
    gate_first: bool = False,
    gate_activation: str = "silu",
) -> Tensor:
    """`torch.nn.functional.rms_norm`, scaled by `weight + weight_offset`. The rest is as in `layer_norm`."""
    shape = _as_tuple(normalized_shape)
    try:
        if gate is None and not weight_offset and suits_torch(input, shape, weight, None, out_dtype, False):
            output, under_way.why_not = torch.rms_norm(input, shape, weight, eps), TOO_SMALL
            return output
    except REFUSALS as error:
        raise_if_interruption(error)
    arguments = ("rms_norm", shape, eps, weight_offset, out_dtype, None, False, gate_first, gate_activation)
    return _run((input, None, weight, None, gate), arguments)[0]


def add_layer_norm(
    input: Tensor,
    residual: Tensor | None,
    normalized_shape: int | Sequence[int],
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    eps: float = 1e-5,
    *,
    weight_offset: float = 0.0,
    out_dtype: torch.dtype | None = None,
    residual_dtype: torch.dtype | None = None,
    inplace: bool = False,
) -> tuple[Tensor, Tensor]:
    """`(layer_norm(s), s)` for `s = input + residual`, in one pass. Without a residual, `s` is `input`.

    `s` is rounded to `residual_dtype`, else the promoted dtype, before it is normalized. The output has `out_dtype`,
    else `input`'s, even under autocast. `inplace=True` writes the output over `input` and `s` over `residual`; it is
    refused where a gradient is needed.
    """
    shape = _as_tuple(normalized_shape)
    arguments = ("add_layer_norm", shape, eps, weight_offset, out_dtype, residual_dtype, inplace)
    results = _run((input, residual, weight, bias, None), arguments, inplace)
    return results[0], input if results[1] is None else results[1]


def add_rms_norm(
    input: Tensor,
    residual: Tensor | None,
    normalized_shape: int | Sequence[int],
    weight: Tensor | None = None,
    eps: float | None = None,
    *,
    weight_offset: float = 0.0,
    out_dtype: torch.dtype | None = None,
    residual_dtype: torch.dtype | None = None,
    inplace: bool = False,
) -> tuple[Tensor, Tensor]:
    """`(rms_norm(s), s)` for `s = input + residual`, in one pass. The options are `add_layer_norm`'s."""
    shape = _as_tuple(normalized_shape)
    arguments = ("add_rms_norm", shape, eps, weight_offset, out_dtype, residual_dtype, inplace)
    results = _run((input, residual, weight, None, None), arguments, inplace)
    return results[0], input if results[1] is None else results[1]


def layer_norm_transpose(
    input: Tensor,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    eps: float = 1e-5,
    *,
    layout: str,
    out_dtype: torch.dtype | None = None,
) -> Tensor:
    """LayerNorm over the dimension `d` of a layout such as "bnd->bdn", written contiguously in the new order.

    Dtypes are as in `layer_norm`.
    """
    arguments = ("layer_norm_transpose", layout, eps, 0.0, out_dtype, None, False)
    return _run((input, None, weight, bias, None), arguments)[0]


def _as_tuple(shape: Any) -> Any:
    """Anything else is left for the checks to name."""
    return (shape,) if type(shape) is int else tuple(shape) if type(shape) is list else shape


def _nested_layer_norm(
    input: Tensor, shape: Any, weight: Any, bias: Any, eps: float, weight_offset: float, out_dtype: torch.dtype | None
) -> Tensor:
    """`nn.TransformerEncoder` makes strided nested tensors, which have no shape. Only torch's LayerNorm takes them."""
    before_reference("the input is a nested tensor")
    if weight is not None and weight_offset:
        weight = weight + weight_offset
    output = F.layer_norm(input, shape, weight, bias, eps)
    return output if out_dtype is None else output.to(out_dtype)


def _shapes(inputs: Tensors, options: Options) -> dict[str, Shape | None]:
    shape = inputs["input"].shape
    return {
        "y": Shape(options.output_shape(shape), options.out_dtype),
        "sum": None if options.sum_dtype is None else Shape(shape, options.sum_dtype),
        "statistics": Shape(options.statistics_shape(shape), torch.float32),
    }


def _sharded(*arguments: Any) -> Sequence[Any]:
    from trinorm.ops.norm.sharded import norm

    return norm(*arguments)


NORM = Operation(
    name="norm",
    inputs=("input", "residual", "weight", "bias", "gate"),
    outputs=("y", "sum"),
    options=Options,
    check=check,
    shapes=_shapes,
    reference=reference.norm,
    planners="trinorm.ops.norm.plan",
    cases=CASES,
    kept=("statistics",),
    keep=reference.statistics,
    saved=lambda options: options.saved_names,
    gradients=reference.gradients,
    sum_of=("sum", "input", "residual"),
    overwrites={"y": "input", "sum": "residual"},
    sharded=_sharded,
)
_run = tie(NORM)

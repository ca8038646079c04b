"""The triangle update under cuEquivariance's and GPU MODE's signatures."""

from collections.abc import Mapping
from enum import Enum

import torch
from torch import Tensor

from trinorm.ops.arguments import check_pairs
from trinorm.ops.triangle_multiply.api import triangle_multiply
from trinorm.ops.triangle_multiply.weights import TriangleWeights


class TriMulPrecision(Enum):
    """cuEquivariance's."""

    NONE = -1
    DEFAULT = 0
    TF32 = 1
    TF32x3 = 2
    IEEE = 3
    MXFP8 = 4
    BFLOAT16 = 5


# By the enum's names. Our "ieee" is three TF32 products wherever the card has them, and we have nothing below 16 bits.
_OF_FP32 = {"NONE": None, "DEFAULT": None, "TF32": "tf32", "TF32X3": "ieee", "IEEE": "ieee"}
_OF_ANY_INPUT = {"BFLOAT16": "bfloat16", "MXFP8": "bfloat16", "FLOAT16": "float16"}


def triangle_multiplicative_update(
    x: Tensor,
    direction: str = "outgoing",
    mask: Tensor | None = None,
    norm_in_weight: Tensor | None = None,
    norm_in_bias: Tensor | None = None,
    p_in_weight: Tensor | None = None,
    p_in_bias: Tensor | None = None,
    g_in_weight: Tensor | None = None,
    g_in_bias: Tensor | None = None,
    norm_out_weight: Tensor | None = None,
    norm_out_bias: Tensor | None = None,
    p_out_weight: Tensor | None = None,
    p_out_bias: Tensor | None = None,
    g_out_weight: Tensor | None = None,
    g_out_bias: Tensor | None = None,
    eps: float = 1e-5,
    precision: Enum | str | None = None,
) -> Tensor:
    """cuEquivariance's function of this name, except that a missing projection weight is an error."""
    check_pairs(x)
    width = x.shape[-1]
    if p_in_weight is None or p_in_weight.dim() != 2 or p_in_weight.shape[0] % 2:
        came = None if p_in_weight is None else f"of shape {tuple(p_in_weight.shape)}"
        raise ValueError(f"p_in_weight is {came}, expected a tensor of shape (2H, {width})")
    hidden = p_in_weight.shape[0] // 2
    left, right = _required("p_in_weight", p_in_weight, 2 * hidden, width).chunk(2)
    left_gate, right_gate = _required("g_in_weight", g_in_weight, 2 * hidden, width).chunk(2)
    left_bias, right_bias = _halves("p_in_bias", p_in_bias, hidden)
    left_gate_bias, right_gate_bias = _halves("g_in_bias", g_in_bias, hidden)
    weights = TriangleWeights(
        norm_in_weight=x.new_ones(width) if norm_in_weight is None else norm_in_weight,
        norm_in_bias=norm_in_bias,
        left_weight=left,
        left_bias=left_bias,
        right_weight=right,
        right_bias=right_bias,
        left_gate_weight=left_gate,
        left_gate_bias=left_gate_bias,
        right_gate_weight=right_gate,
        right_gate_bias=right_gate_bias,
        norm_out_weight=x.new_ones(hidden) if norm_out_weight is None else norm_out_weight,
        norm_out_bias=norm_out_bias,
        out_weight=_required("p_out_weight", p_out_weight, width, hidden),
        out_bias=None if p_out_bias is None else _required("p_out_bias", p_out_bias, width),
        out_gate_weight=_required("g_out_weight", g_out_weight, width, width),
        out_gate_bias=None if g_out_bias is None else _required("g_out_bias", g_out_bias, width),
    )
    return triangle_multiply(x, weights, mask, direction=direction, eps=eps, precision=_our_precision(precision, x))


def custom_kernel(data: tuple[Tensor, Tensor, Mapping[str, Tensor], Mapping[str, int]]) -> Tensor:
    """The entry point of GPU MODE's TriMul task. Its tolerance allows fp16 products, but not bf16."""
    x, mask, named, _ = data
    weights = TriangleWeights(
        norm_in_weight=named["norm.weight"],
        norm_in_bias=named["norm.bias"],
        left_weight=named["left_proj.weight"],
        right_weight=named["right_proj.weight"],
        left_gate_weight=named["left_gate.weight"],
        right_gate_weight=named["right_gate.weight"],
        norm_out_weight=named["to_out_norm.weight"],
        norm_out_bias=named["to_out_norm.bias"],
        out_weight=named["to_out.weight"],
        out_gate_weight=named["out_gate.weight"],
    )
    return triangle_multiply(x, weights, mask, gate="before", precision="float16")


def _our_precision(precision: Enum | str | None, x: Tensor) -> str | None:
    """A choice among ways to multiply fp32 leaves 16-bit input and autocast alone."""
    name = precision.name if isinstance(precision, Enum) else "NONE" if precision is None else precision
    choices = _OF_FP32 | _OF_ANY_INPUT
    if not isinstance(name, str) or name.upper() not in choices:
        raise ValueError(f"precision is {precision!r}, expected None or one of {', '.join(choices)}")
    is_fp32 = x.dtype == torch.float32 and (x.is_meta or not torch.is_autocast_enabled(x.device.type))
    return (choices if is_fp32 else _OF_ANY_INPUT).get(name.upper())


def _required(name: str, tensor: Tensor | None, *shape: int) -> Tensor:
    if tensor is None or tensor.shape != shape:
        came = None if tensor is None else f"of shape {tuple(tensor.shape)}"
        raise ValueError(f"{name} is {came}, expected a tensor of shape {shape}")
    return tensor


def _halves(name: str, bias: Tensor | None, hidden: int) -> tuple[Tensor | None, ...]:
    return (None, None) if bias is None else _required(name, bias, 2 * hidden).chunk(2)

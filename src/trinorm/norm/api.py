"""The public norm functions."""

from collections.abc import Sequence

import torch
from torch import Tensor

from trinorm.norm import reference
from trinorm.norm.formula import Formula


def _norm(input, residual, shape, weight, bias, center, eps, offset, out_dtype, sum_dtype=None, inplace=False):  # type: ignore
    shape = (shape,) if isinstance(shape, int) else tuple(shape)
    if tuple(input.shape[-len(shape) :]) != shape:
        raise ValueError(f"input has shape {tuple(input.shape)}, expected it to end in normalized_shape {shape}")
    if eps is None:
        eps = torch.finfo(torch.promote_types(input.dtype, torch.float32)).eps
    if out_dtype is None and sum_dtype is None and center and input.is_cuda and torch.is_autocast_enabled("cuda"):
        out_dtype = torch.promote_types(input.dtype, torch.float32)
    axis = input.dim() - len(shape)
    formula = Formula(len(shape), axis, axis, center, eps, offset, out_dtype or input.dtype, sum_dtype)
    y, s = reference.norm(input, residual, weight, bias, formula)
    return (input.copy_(y), residual.copy_(s)) if inplace else (y, s)


def layer_norm(
    input: Tensor,
    normalized_shape: int | Sequence[int],
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    eps: float = 1e-5,
    *,
    weight_offset: float = 0.0,
    out_dtype: torch.dtype | None = None,
) -> Tensor:
    return _norm(input, None, normalized_shape, weight, bias, True, eps, weight_offset, out_dtype)[0]


def rms_norm(
    input: Tensor,
    normalized_shape: int | Sequence[int],
    weight: Tensor | None = None,
    eps: float | None = None,
    *,
    weight_offset: float = 0.0,
    out_dtype: torch.dtype | None = None,
) -> Tensor:
    return _norm(input, None, normalized_shape, weight, None, False, eps, weight_offset, out_dtype)[0]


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
    sum_dtype = residual_dtype or (input.dtype if residual is None else torch.result_type(input, residual))
    return _norm(
        input, residual, normalized_shape, weight, bias, True, eps, weight_offset, out_dtype, sum_dtype, inplace
    )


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
    sum_dtype = residual_dtype or (input.dtype if residual is None else torch.result_type(input, residual))
    return _norm(
        input, residual, normalized_shape, weight, None, False, eps, weight_offset, out_dtype, sum_dtype, inplace
    )


def layer_norm_transpose(
    input: Tensor,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    eps: float = 1e-5,
    *,
    layout: str,
    out_dtype: torch.dtype | None = None,
) -> Tensor:
    source, target = layout.split("->")
    formula = Formula(1, source.index("d"), target.index("d"), True, eps, 0.0, out_dtype or input.dtype, None)
    return reference.norm(input, None, weight, bias, formula)[0]

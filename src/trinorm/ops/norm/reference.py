"""The definition of the norms in plain torch operations, computed in fp32 or better and rounded once."""

import torch
import torch.nn.functional as F
from torch import Tensor

from trinorm.ops.norm.formula import Formula, Wanted


def norm(
    input: Tensor, residual: Tensor | None, weight: Tensor | None, bias: Tensor | None, formula: Formula
) -> tuple[Tensor, Tensor | None]:
    """The output, and the sum where the formula has one. Both are new and contiguous."""
    total = None
    if formula.sum_dtype is not None:
        if residual is not None:
            exact = torch.promote_types(torch.promote_types(input.dtype, residual.dtype), formula.sum_dtype)
            input = input.to(exact) + residual.to(exact)
        input = total = input.to(formula.sum_dtype, copy=residual is None).contiguous()

    rows = _columns_last(input, formula.input_axis, formula)
    shape = formula.normalized_shape(input.shape)
    scale = _scale(weight, rows.dtype, formula)
    if formula.center:
        output = F.layer_norm(rows, shape, scale, None if bias is None else bias.to(rows.dtype), formula.eps)
    else:
        output = F.rms_norm(rows, list(shape), scale, formula.eps)
    return _columns_to(formula.output_axis, output.to(formula.out_dtype), formula), total


def statistics(rows: Tensor, formula: Formula) -> Tensor:
    """What the backward kernels need to know of each row."""
    _, mean, rstd = _standardize(_columns_last(rows, formula.input_axis, formula), formula)
    return torch.stack([rstd.flatten(), mean.flatten()][: 1 + formula.center]).float()


def gradients(
    grad_output: Tensor, grad_sum: Tensor | None, rows: Tensor, weight: Tensor | None, formula: Formula, wanted: Wanted
) -> tuple[Tensor | None, ...]:
    """The gradients in `wanted`'s order, as differentiable functions of every tensor here."""
    dims = tuple(range(-formula.dims, 0))
    x_hat, _, rstd = _standardize(_columns_last(rows, formula.input_axis, formula), formula)
    dy = _columns_last(grad_output, formula.output_axis, formula).to(x_hat.dtype)
    scale = _scale(weight, x_hat.dtype, formula)
    gradient = dy if scale is None else dy * scale
    dx = gradient - x_hat * (gradient * x_hat).mean(dims, keepdim=True)
    if formula.center:
        dx = dx - gradient.mean(dims, keepdim=True)
    dx = _columns_to(formula.input_axis, dx * rstd, formula)
    if grad_sum is not None:
        dx = dx + grad_sum
    shape = formula.normalized_shape(rows.shape)
    exact = (dx, dx, (dy * x_hat).sum_to_size(shape), dy.sum_to_size(shape))
    return tuple(
        None if dtype is None else value.to(dtype, copy=True).contiguous()
        for value, dtype in zip(exact, wanted, strict=True)
    )


def _standardize(rows: Tensor, formula: Formula) -> tuple[Tensor, Tensor, Tensor]:
    dims = tuple(range(-formula.dims, 0))
    mean = rows.mean(dims, keepdim=True)
    deviations = rows - mean if formula.center else rows
    rstd = torch.rsqrt(deviations.square().mean(dims, keepdim=True) + formula.eps)
    return deviations * rstd, mean, rstd


def _scale(weight: Tensor | None, dtype: torch.dtype, formula: Formula) -> Tensor | None:
    if weight is None:
        return None
    return weight.to(dtype) + formula.weight_offset if formula.weight_offset else weight.to(dtype)


def _columns_last(tensor: Tensor, axis: int, formula: Formula) -> Tensor:
    if axis + formula.dims != tensor.dim():
        tensor = tensor.movedim(axis, -1)
    least = torch.float64 if formula.out_dtype == torch.float64 else torch.float32
    return tensor.to(torch.promote_types(tensor.dtype, least) if tensor.dtype.itemsize > 1 else least)


def _columns_to(axis: int, tensor: Tensor, formula: Formula) -> Tensor:
    return (tensor.movedim(-1, axis) if axis + formula.dims != tensor.dim() else tensor).contiguous()

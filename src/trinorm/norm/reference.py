"""The definition of the norms in plain torch operations."""

import torch
from torch import Tensor

from trinorm.norm.formula import Formula


def norm(
    input: Tensor, residual: Tensor | None, weight: Tensor | None, bias: Tensor | None, formula: Formula
) -> tuple[Tensor, Tensor | None]:
    """The output, and the sum where the formula has one. Both are contiguous."""
    total = None
    if formula.sum_dtype is not None:
        if residual is not None:
            exact = torch.promote_types(torch.promote_types(input.dtype, residual.dtype), formula.sum_dtype)
            input = input.to(exact) + residual.to(exact)
        input = total = input.to(formula.sum_dtype).contiguous()

    moves = formula.dims == 1
    rows = input.movedim(formula.input_axis, -1) if moves else input
    rows = rows.to(torch.promote_types(torch.promote_types(rows.dtype, formula.out_dtype), torch.float32))
    dims = tuple(range(-formula.dims, 0))
    if formula.center:
        rows = rows - rows.mean(dims, keepdim=True)
    output = rows * torch.rsqrt((rows * rows).mean(dims, keepdim=True) + formula.eps)
    if weight is not None:
        weight = weight.to(torch.promote_types(weight.dtype, rows.dtype))
        output = output * (weight + formula.weight_offset if formula.weight_offset else weight)
    if bias is not None:
        output = output + bias
    output = output.to(formula.out_dtype)
    return (output.movedim(-1, formula.output_axis) if moves else output).contiguous(), total

"""The definition of the norms in plain torch operations, computed in fp32 or better and rounded once."""

from collections.abc import Mapping

import torch
import torch.nn.functional as F
from torch import Tensor

from trinorm.ops.norm.options import Options
from trinorm.runtime.arithmetic import autocast_dtype
from trinorm.runtime.plan.record import Shape, Tensors


def norm(inputs: Tensors, options: Options) -> Tensors:
    """The output, and the sum where the options have one. Both are new and contiguous."""
    source, weight, bias = _source(inputs, options), inputs["weight"], inputs["bias"]
    shape, total = options.normalized_shape(source.shape), None if options.sum_dtype is None else source
    if _torch_rounds_once(source, weight, bias, options):
        return {"y": F.layer_norm(source, shape, weight, bias, options.eps).contiguous(), "sum": total}
    rows = _rows(source, inputs, options)
    scale, shift = _scale(weight, rows.dtype, options), None if bias is None else bias.to(rows.dtype)
    affine = (None, None) if options.grouped else (scale, shift)
    if options.center:
        output = F.layer_norm(rows, shape, *affine, options.eps)
    else:
        output = F.rms_norm(rows, list(shape), affine[0], options.eps)
    if options.grouped:
        output = _scale_and_shift(output, scale, shift)
    if options.gating == "last":
        output = output * _activated(inputs["gate"], rows.dtype, options)
    return {"y": _columns_to(options.output_axis, output.to(options.out_dtype), options), "sum": total}


def statistics(inputs: Tensors, options: Options) -> Tensors:
    """What the backward kernels need to know of each row."""
    _, mean, rstd = _standardize(_rows(_source(inputs, options), inputs, options), options)
    return {"statistics": torch.stack([rstd.flatten(), mean.flatten()][: 1 + options.center]).float()}


def gradients(given: Tensors, options: Options, wanted: Mapping[str, Shape | None]) -> Tensors:
    """As differentiable functions of every given tensor."""
    rows, grad_y, grad_sum = given[options.rows_name], given["grad_y"], given["grad_sum"]
    exact = {"input": grad_sum, "residual": grad_sum}
    if grad_y is not None:
        dims, shape = tuple(range(-options.dims, 0)), options.weight_shape(rows.shape)
        x_hat, _, rstd = _standardize(_rows(rows, given, options), options)
        dy = _columns_last(grad_y, options.output_axis, options).to(x_hat.dtype)
        scale = _scale(given["weight"], x_hat.dtype, options)
        if options.gating == "last":
            exact["gate"] = (
                dy * _scale_and_shift(x_hat, scale, given["bias"]) * _slope(given["gate"], dy.dtype, options)
            )
            dy = dy * _activated(given["gate"], dy.dtype, options)
        gradient = dy if scale is None else dy * scale
        dx = gradient - x_hat * (gradient * x_hat).mean(dims, keepdim=True)
        if options.center:
            dx = dx - gradient.mean(dims, keepdim=True)
        dx = _columns_to(options.input_axis, dx * rstd, options)
        if options.gating == "first":
            exact["gate"] = dx * rows * _slope(given["gate"], dx.dtype, options)
            dx = dx * _activated(given["gate"], dx.dtype, options)
        if grad_sum is not None:
            dx = dx + grad_sum
        exact |= {"input": dx, "residual": dx, "weight": (dy * x_hat).sum_to_size(shape), "bias": dy.sum_to_size(shape)}
    return {name: exact[name].to(like.dtype, copy=True).contiguous() for name in exact if (like := wanted[name])}


def _source(inputs: Tensors, options: Options) -> Tensor:
    input, residual = inputs["input"], inputs["residual"]
    if options.sum_dtype is None:
        return input
    if residual is not None:
        exact = torch.promote_types(torch.promote_types(input.dtype, residual.dtype), options.sum_dtype)
        input = input.to(exact) + residual.to(exact)
    return input.to(options.sum_dtype, copy=residual is None).contiguous()


def _rows(source: Tensor, inputs: Tensors, options: Options) -> Tensor:
    """What is normalized, in fp32 or better."""
    rows = _columns_last(source, options.input_axis, options)
    return rows * _activated(inputs["gate"], rows.dtype, options) if options.gating == "first" else rows


def _activated(gate: Tensor, dtype: torch.dtype, options: Options) -> Tensor:
    return F.silu(gate.to(dtype)) if options.gate_activation == "silu" else gate.to(dtype).sigmoid()


def _slope(gate: Tensor, dtype: torch.dtype, options: Options) -> Tensor:
    gate = gate.to(dtype)
    # Not 1 - sigmoid, which cancels for a large gate.
    sigmoid, rest = gate.sigmoid(), (-gate).sigmoid()
    return sigmoid * (1 + gate * rest if options.gate_activation == "silu" else rest)


def _scale_and_shift(x_hat: Tensor, scale: Tensor | None, shift: Tensor | None) -> Tensor:
    scaled = x_hat if scale is None else x_hat * scale
    return scaled if shift is None else scaled + shift


def _torch_rounds_once(rows: Tensor, weight: Tensor | None, bias: Tensor | None, options: Options) -> bool:
    """Whether torch's LayerNorm serves as it is. Widening to fp32 and back doubles its time."""
    tensors = [tensor for tensor in (rows, weight, bias) if tensor is not None]
    return (
        options.center
        and not (options.weight_offset or options.gating or options.grouped)
        and options.input_axis == options.output_axis == rows.dim() - options.dims
        and all([tensor.dtype == options.out_dtype for tensor in tensors])
        # In 16 bits, its backward on a CPU rounds the weight's gradient after every row.
        and not (torch.is_grad_enabled() and any([tensor.requires_grad for tensor in tensors]))
        and autocast_dtype(rows) is None
    )


def _standardize(rows: Tensor, options: Options) -> tuple[Tensor, Tensor, Tensor]:
    dims = tuple(range(-options.dims, 0))
    mean = rows.mean(dims, keepdim=True)
    deviations = rows - mean if options.center else rows
    rstd = torch.rsqrt(deviations.square().mean(dims, keepdim=True) + options.eps)
    return deviations * rstd, mean, rstd


def _scale(weight: Tensor | None, dtype: torch.dtype, options: Options) -> Tensor | None:
    if weight is None:
        return None
    return weight.to(dtype) + options.weight_offset if options.weight_offset else weight.to(dtype)


def _columns_last(tensor: Tensor, axis: int, options: Options) -> Tensor:
    if axis + options.dims != tensor.dim():
        tensor = tensor.movedim(axis, -1)
    least = torch.float64 if options.out_dtype == torch.float64 else torch.float32
    return tensor.to(torch.promote_types(tensor.dtype, least) if tensor.dtype.itemsize > 1 else least)


def _columns_to(axis: int, tensor: Tensor, options: Options) -> Tensor:
    return (tensor.movedim(-1, axis) if axis + options.dims != tensor.dim() else tensor).contiguous()

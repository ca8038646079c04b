"""The layers that references are written in: plain torch operations that keep to a call's arithmetic."""

import contextlib
from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from trinorm.runtime.arithmetic import cublas_keeps_to, operand_dtype, tf32_is_allowed
from trinorm.runtime.plan.record import Tensors


def without_autocast(device: torch.device) -> contextlib.AbstractContextManager[object]:
    # The options already hold what autocast asked for, and an explicit precision overrides it.
    return contextlib.nullcontext() if device.type == "meta" else torch.autocast(device.type, enabled=False)


def product_dtype(arithmetic: str, device: torch.device) -> torch.dtype:
    # Torch has no way to turn TF32 off for one call, and a graph that is being compiled cannot read the setting.
    if arithmetic == "ieee" and device.type == "cuda" and (torch.compiler.is_compiling() or tf32_is_allowed(device)):
        return torch.float64
    return operand_dtype(arithmetic)


def layer_norm(x: Tensor, weights: Tensors, layer: str, eps: float, dtype: torch.dtype) -> Tensor:
    return normalized(x, weights[f"{layer}_weight"], weights[f"{layer}_bias"], eps, dtype)


def normalized(x: Tensor, weight: Tensor, bias: Tensor | None, eps: float, dtype: torch.dtype) -> Tensor:
    """In fp32 or better, and then rounded to `dtype`."""
    wide = torch.float64 if torch.float64 in (x.dtype, dtype) else torch.float32
    # Given 16 bits throughout, torch's own kernel already computes in fp32 and rounds once. Two conversions are saved.
    if x.dtype == dtype == weight.dtype and (bias is None or bias.dtype == dtype) and not torch.is_grad_enabled():
        wide = dtype
    return F.layer_norm(x.to(wide), x.shape[-1:], weight.to(wide), _cast(bias, wide), eps).to(dtype)


def linear(x: Tensor, weights: Tensors, layer: str) -> Tensor:
    return projected(x, weights[f"{layer}_weight"], weights.get(f"{layer}_bias"))


def projected(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """In `x`'s dtype."""
    weight, bias = weight.to(x.dtype), _cast(bias, x.dtype)
    if x.dtype == torch.float16 and x.is_cuda and (torch.compiler.is_compiling() or not cublas_keeps_to("float16")):
        return F.linear(x.float(), weight.float(), _cast(bias, torch.float32)).to(x.dtype)
    return F.linear(x, weight, bias)


def projected_together(x: Tensor, weights: Sequence[Tensor], biases: Sequence[Tensor | None] = ()) -> Sequence[Tensor]:
    """The results of maps of one shape, from one product. The biases are the first maps'."""
    bias, padded = None, [*biases, *[None] * (len(weights) - len(biases))]
    if any(each is not None for each in biases):
        bias = torch.cat([weights[0].new_zeros(weights[0].shape[0]) if each is None else each for each in padded])
    return projected(x, torch.cat([*weights]), bias).chunk(len(weights), -1)


def updated(x: Tensor | None, update: Tensor, scale: Tensor | None, dtype: torch.dtype) -> Tensor:
    """`x + scale * update`, without what is None."""
    if scale is not None:
        update = update * scale.to(torch.promote_types(update.dtype, torch.float32))
    return (update if x is None else x + update).to(dtype).contiguous()


def _cast(tensor: Tensor | None, dtype: torch.dtype) -> Tensor | None:
    return None if tensor is None else tensor.to(dtype)

"""The layers that references are written in: plain torch operations that keep to a call's arithmetic."""

import contextlib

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
    """With LAYER_weight and LAYER_bias, in fp32 or better, and then rounded to `dtype`."""
    weight, bias = weights[f"{layer}_weight"], weights[f"{layer}_bias"]
    wide = torch.float64 if torch.float64 in (x.dtype, dtype) else torch.float32
    # Given 16 bits throughout, torch's own kernel already computes in fp32 and rounds once. Two conversions are saved.
    if x.dtype == dtype == weight.dtype and (bias is None or bias.dtype == dtype) and not torch.is_grad_enabled():
        wide = dtype
    return F.layer_norm(x.to(wide), x.shape[-1:], weight.to(wide), _cast(bias, wide), eps).to(dtype)


def linear(x: Tensor, weights: Tensors, layer: str) -> Tensor:
    """With LAYER_weight and any LAYER_bias in `x`'s dtype."""
    weight, bias = weights[f"{layer}_weight"].to(x.dtype), _cast(weights.get(f"{layer}_bias"), x.dtype)
    if x.dtype == torch.float16 and x.is_cuda and (torch.compiler.is_compiling() or not cublas_keeps_to("float16")):
        return F.linear(x.float(), weight.float(), _cast(bias, torch.float32)).to(x.dtype)
    return F.linear(x, weight, bias)


def updated(x: Tensor | None, update: Tensor, scale: Tensor | None, dtype: torch.dtype) -> Tensor:
    """`x + scale * update`, without what is None."""
    if scale is not None:
        update = update * scale.to(torch.promote_types(update.dtype, torch.float32))
    return (update if x is None else x + update).to(dtype).contiguous()


def _cast(tensor: Tensor | None, dtype: torch.dtype) -> Tensor | None:
    return None if tensor is None else tensor.to(dtype)

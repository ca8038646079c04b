"""Attention in plain torch operations. The logits and the softmax have fp32 or better, as in the kernels."""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from trinorm.ops.layers import product_dtype, without_autocast
from trinorm.runtime.plan.record import Tensors


class Options(NamedTuple):
    scale: float
    additive_mask: bool  # whether the mask is a second bias, with an entry for each key
    arithmetic: str
    out_dtype: torch.dtype


def logits_of(
    q: Tensor, k: Tensor, bias: Tensor, mask: Tensor | None, scale: float, is_additive: bool = False
) -> Tensor:
    wide = torch.promote_types(q.dtype, torch.float32)
    logits = (q.to(wide) @ k.to(wide).mT) * scale + bias.to(wide)
    if mask is None:
        return logits
    return logits + mask.to(wide) if is_additive else logits.masked_fill(mask == 0, -math.inf)


def weighted_values(logits: Tensor, v: Tensor, mask: Tensor | None) -> Tensor:
    """Where the logits are all -inf, it is the mean of the kept keys' values. If no key is kept, it is that of all."""
    even = logits.new_zeros(())
    if mask is not None:
        is_masked = torch.atleast_1d(mask == 0)
        even = torch.where(is_masked & ~is_masked.all(-1, keepdim=True), -math.inf, even)
    return torch.where((logits == -math.inf).all(-1, keepdim=True), even, logits).softmax(-1) @ v.to(logits.dtype)


def statistics_of(logits: Tensor) -> Tensor:
    """What the forward kernels leave for the backward ones."""
    logits = logits.float()
    top = torch.nn.functional.pad(logits, (0, 1), value=torch.finfo(torch.float32).min).amax(-1)
    return torch.stack([top, (logits - top[..., None]).exp().sum(-1)], -2)


def _logits_and_values(inputs: Tensors, options: Options) -> tuple[Tensor, Tensor]:
    q, k, v = (inputs[name].to(product_dtype(options.arithmetic, inputs["q"].device)) for name in "qkv")
    return logits_of(q, k, inputs["bias"], inputs["mask"], options.scale, options.additive_mask), v


def reference(inputs: Tensors, options: Options) -> Tensors:
    mask = inputs["mask"]
    kept = mask != -math.inf if options.additive_mask and mask is not None else mask
    with without_autocast(inputs["q"].device):
        return {"y": weighted_values(*_logits_and_values(inputs, options), kept).to(options.out_dtype).contiguous()}


def keep(inputs: Tensors, options: Options) -> Tensors:
    with without_autocast(inputs["q"].device):
        return {"statistics": statistics_of(_logits_and_values(inputs, options)[0])}

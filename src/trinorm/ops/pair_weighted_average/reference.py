"""The definition, in plain torch operations: the `torch` back end, and the source of second derivatives."""

from typing import NamedTuple

import torch
from torch import Tensor

from trinorm.ops.layers import layer_norm, linear, product_dtype, updated, without_autocast
from trinorm.runtime.plan.record import Tensors


class Options(NamedTuple):
    eps: float
    mask_penalty: float | None
    add_input: bool
    arithmetic: str
    out_dtype: torch.dtype
    low_memory: bool


def pair_weighted_average(inputs: Tensors, options: Options) -> Tensors:
    m = inputs["m"]
    dtype = product_dtype(options.arithmetic, m.device)
    with without_autocast(m.device):
        normed = layer_norm(m, inputs, "norm", options.eps, dtype)
        logits = linear(layer_norm(inputs["z"], inputs, "pair_norm", options.eps, dtype), inputs, "pair")
        mixed = average(logits, linear(normed, inputs, "value"), inputs["mask"], options.mask_penalty)
        update = linear(linear(normed, inputs, "gate").sigmoid() * mixed, inputs, "out")
        addend = m.to(torch.promote_types(m.dtype, options.out_dtype)) if options.add_input else None
        return {"y": updated(addend, update, inputs["update_scale"], options.out_dtype)}


def average(logits: Tensor, values: Tensor, mask: Tensor | None, mask_penalty: float | None) -> Tensor:
    """From `[..., N, N, H]` and `[..., S, N, H * D]`."""
    logits = logits.to(torch.promote_types(logits.dtype, torch.float32))
    if mask is not None and mask_penalty is None:
        logits = logits.masked_fill(mask.unsqueeze(-1) == 0, torch.finfo(logits.dtype).min)
    elif mask is not None and mask_penalty is not None:
        logits = logits + (mask.unsqueeze(-1).to(logits.dtype) - 1) * mask_penalty
    weights, by_head = logits.softmax(-2).to(values.dtype), values.unflatten(-1, (logits.shape[-1], -1))
    return torch.einsum("...ijh,...sjhd->...sihd", weights, by_head).flatten(-2)

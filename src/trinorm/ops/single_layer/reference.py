"""The formula: gated attention with a pair bias, and with a condition, AdaLN, a transition and both residual sums."""

from collections.abc import Callable
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from trinorm.ops.attention.reference import logits_of, weighted_values
from trinorm.ops.layers import layer_norm, linear, product_dtype, updated, without_autocast
from trinorm.runtime.plans import Tensors

# From q, k, v, the bias and the mask, as `biased_attention` takes them.
Attend = Callable[[Tensor, Tensor, Tensor, Tensor, Tensor | None], Tensor]

# The maps of the transition whose results are multiplied. The first is activated, and only Boltz has the last.
FACTORS = ("activated", "up", "third")


class Options(NamedTuple):
    heads: int
    eps: float
    arithmetic: str
    out_dtype: torch.dtype


def _attend(q: Tensor, k: Tensor, v: Tensor, bias: Tensor, mask: Tensor | None) -> Tensor:
    return weighted_values(logits_of(q, k, bias, mask, q.shape[-1] ** -0.5), v).to(v.dtype)


def single_layer(inputs: Tensors, options: Options, attend: Attend = _attend) -> Tensors:
    x = inputs["x"]
    dtype = product_dtype(options.arithmetic, x.device)
    with without_autocast(x.device):
        if inputs["condition"] is None:
            z = x.to(dtype) if inputs["norm_weight"] is None else layer_norm(x, inputs, "norm", options.eps, dtype)
            return {"y": updated(None, _attention(z, inputs, options, attend), None, options.out_dtype)}
        condition = inputs["condition"].to(dtype)
        standardized = _standardized(inputs["condition"], options.eps, dtype)

        def adaptive_norm(x: Tensor, half: str) -> Tensor:
            s = (standardized * inputs[f"{half}_condition_weight"]).to(dtype)
            scale, shift = linear(s, inputs, f"{half}_scale").sigmoid(), linear(s, inputs, f"{half}_shift")
            return torch.addcmul(shift, scale, _standardized(x, options.eps, dtype)).to(dtype)

        update = _attention(adaptive_norm(x, "attention"), inputs, options, attend)
        x = torch.addcmul(x, linear(condition, inputs, "attention_opening").sigmoid(), update)
        update = _transition(adaptive_norm(x, "transition"), inputs)
        update = linear(condition, inputs, "transition_opening").sigmoid() * update
        mask = inputs["update_mask"]
        return {"y": updated(x, update, None if mask is None else mask.unsqueeze(-1), options.out_dtype)}


def _attention(z: Tensor, inputs: Tensors, options: Options, attend: Attend) -> Tensor:
    keys, pair, mask = z if inputs["keys"] is None else inputs["keys"].to(z.dtype), inputs["pair"], inputs["mask"]
    q, k, v = (
        linear(rows, inputs, name).unflatten(-1, (options.heads, -1)).transpose(-3, -2)
        for name, rows in (("query", z), ("key", keys), ("value", keys))
    )
    if inputs["pair_norm_weight"] is not None:
        pair = layer_norm(pair, inputs, "pair_norm", options.eps, z.dtype)
    if inputs["pair_weight"] is not None:
        pair = linear(pair.to(z.dtype), inputs, "pair")
    attended = attend(q, k, v, pair.movedim(-1, -3), None if mask is None else mask[..., None, None, :])
    return linear(linear(z, inputs, "gate").sigmoid() * attended.transpose(-3, -2).flatten(-2), inputs, "out")


def _transition(z: Tensor, inputs: Tensors) -> Tensor:
    hidden = F.silu(linear(z, inputs, "activated")) * linear(z, inputs, "up")
    return linear(hidden if inputs["third_weight"] is None else hidden * linear(z, inputs, "third"), inputs, "down")


def _standardized(x: Tensor, eps: float, dtype: torch.dtype) -> Tensor:
    return F.layer_norm(
        x.to(torch.float64 if torch.float64 in (x.dtype, dtype) else torch.float32), x.shape[-1:], eps=eps
    )

"""The formula: gated attention with a pair bias, and with a condition, AdaLN, a transition and both residual sums."""

import functools
from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from trinorm.ops.attention.reference import logits_of, weighted_values
from trinorm.ops.layers import layer_norm, linear, product_dtype, updated, without_autocast
from trinorm.runtime.plan.record import Tensors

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
    """A training step runs this too, and the host bounds it. So rows are matrices, and maps of one input are joined."""
    x, condition = inputs["x"], inputs["condition"]
    dtype = product_dtype(options.arithmetic, x.device)
    with without_autocast(x.device):
        if condition is None:
            z = x.to(dtype) if inputs["norm_weight"] is None else layer_norm(x, inputs, "norm", options.eps, dtype)
            return {"y": updated(None, _attention(z, inputs, options, attend), None, options.out_dtype)}
        rows, shape = condition.flatten(0, -2), (*condition.shape[:-1], x.shape[-1])

        def adaptive_norm(x: Tensor, half: str) -> Tensor:
            s = _normalized(rows, inputs[f"{half}_condition_weight"], options.eps, dtype).to(dtype)
            scale, shift = (linear(s, inputs, f"{half}_{name}").view(shape) for name in ("scale", "shift"))
            return torch.addcmul(shift, scale.sigmoid(), _normalized(x, None, options.eps, dtype)).to(dtype)

        first, second = _joined(rows.to(dtype), inputs, "attention_opening", "transition_opening")
        update = _attention(adaptive_norm(x, "attention"), inputs, options, attend)
        x = torch.addcmul(x, first.sigmoid().view(shape), update)
        activated, *factors = _joined(adaptive_norm(x, "transition"), inputs, *FACTORS)
        update = linear(functools.reduce(torch.mul, factors, F.silu(activated)), inputs, "down")
        mask = None if inputs["update_mask"] is None else inputs["update_mask"].unsqueeze(-1)
        return {"y": updated(x, second.sigmoid().view(shape) * update, mask, options.out_dtype)}


def _attention(z: Tensor, inputs: Tensors, options: Options, attend: Attend) -> Tensor:
    keys, pair, mask = inputs["keys"], inputs["pair"], inputs["mask"]
    if keys is None:
        q, gate, k, v = _joined(z, inputs, "query", "gate", "key", "value")
    else:
        q, gate, k, v = *_joined(z, inputs, "query", "gate"), *_joined(keys.to(z.dtype), inputs, "key", "value")
    q, k, v = (each.unflatten(-1, (options.heads, -1)).transpose(-3, -2) for each in (q, k, v))
    if inputs["pair_norm_weight"] is not None:
        pair = layer_norm(pair, inputs, "pair_norm", options.eps, z.dtype)
    if inputs["pair_weight"] is not None:
        pair = linear(pair.to(z.dtype), inputs, "pair")
    bias = pair.movedim(-1, -3).contiguous()
    attended = attend(q, k, v, bias, None if mask is None else mask[..., None, None, :])
    return linear(gate.sigmoid() * attended.transpose(-3, -2).flatten(-2), inputs, "out")


def _joined(x: Tensor, inputs: Tensors, *names: str) -> Sequence[Tensor]:
    """The results of those of these maps that exist, from one product. They have one width."""
    maps = [(inputs[f"{name}_weight"], inputs.get(f"{name}_bias")) for name in names]
    maps = [(weight, bias) for weight, bias in maps if weight is not None]
    joined = {"joined_weight": torch.cat([weight for weight, _ in maps])}
    if any(bias is not None for _, bias in maps):
        joined["joined_bias"] = torch.cat(
            [weight.new_zeros(len(weight)) if bias is None else bias for weight, bias in maps]
        )
    return linear(x, joined, "joined").chunk(len(maps), -1)


def _normalized(x: Tensor, weight: Tensor | None, eps: float, dtype: torch.dtype) -> Tensor:
    wide = torch.float64 if torch.float64 in (x.dtype, dtype) else torch.float32
    return F.layer_norm(x.to(wide), x.shape[-1:], None if weight is None else weight.to(wide), eps=eps)

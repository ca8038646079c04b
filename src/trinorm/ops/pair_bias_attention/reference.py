"""The formula. A training step runs it too, and the host bounds that, so the maps of one input are joined."""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from trinorm.ops.attention.api import biased_attention
from trinorm.ops.attention.reference import logits_of, weighted_values
from trinorm.ops.layers import (
    layer_norm,
    normalized,
    product_dtype,
    projected,
    projected_together,
    updated,
    without_autocast,
)
from trinorm.ops.pair_bias_attention.weights import AttentionWeights
from trinorm.runtime.plan.record import Tensors

# From q, k, v, the bias and the mask, as `biased_attention` takes them.
Core = Callable[[Tensor, Tensor, Tensor, Tensor, Tensor | None], Tensor]


class Options(NamedTuple):
    heads: int
    eps: float
    arithmetic: str
    out_dtype: torch.dtype


class Context(NamedTuple):
    """What the queries attend to."""

    pair: Tensor
    mask: Tensor | None
    keys: Tensor | None

    @classmethod
    def among(cls, tensors: Tensors) -> "Context":
        return cls(tensors["pair"], tensors["mask"], tensors["keys"])


def plain_core(q: Tensor, k: Tensor, v: Tensor, bias: Tensor, mask: Tensor | None) -> Tensor:
    return weighted_values(logits_of(q, k, bias, mask, q.shape[-1] ** -0.5), v, mask).to(v.dtype)


def fused_core(options: Options) -> Core:
    """With the many samples of a training step, the products fill a card, and the logits are what there is to save."""
    precision = options.arithmetic if options.arithmetic in ("ieee", "tf32") else None

    def core(q: Tensor, k: Tensor, v: Tensor, bias: Tensor, mask: Tensor | None) -> Tensor:
        # Torch's products may have needed float64 to keep clear of TF32. The kernels do not.
        if precision == "ieee" and q.dtype == torch.float64:
            return core(q.float(), k.float(), v.float(), bias.float(), mask).double()
        return biased_attention(q, k, v, bias, mask, precision=precision)

    return core


def pair_bias_attention(inputs: Tensors, options: Options, core: Core = plain_core) -> Tensors:
    x = inputs["x"]
    dtype = product_dtype(options.arithmetic, x.device)
    with without_autocast(x.device):
        z = x.to(dtype) if inputs["norm_weight"] is None else layer_norm(x, inputs, "norm", options.eps, dtype)
        update = attention(z, Context.among(inputs), AttentionWeights.among(inputs), options, core)
        return {"y": updated(None, update, None, options.out_dtype)}


def attention(z: Tensor, context: Context, weights: AttentionWeights, options: Options, core: Core) -> Tensor:
    pair, mask, keys = context
    of_queries, of_keys = [weights.query_weight, weights.gate_weight], [weights.key_weight, weights.value_weight]
    if keys is None:
        q, gate, k, v = projected_together(z, of_queries + of_keys, [weights.query_bias])
    else:
        q, gate = projected_together(z, of_queries, [weights.query_bias])
        k, v = projected_together(keys.to(z.dtype), of_keys)
    q, k, v = (each.unflatten(-1, (options.heads, -1)).transpose(-3, -2) for each in (q, k, v))
    if weights.pair_norm_weight is not None:
        pair = normalized(pair, weights.pair_norm_weight, weights.pair_norm_bias, options.eps, z.dtype)
    if weights.pair_weight is not None:
        pair = projected(pair.to(z.dtype), weights.pair_weight)
    attended = core(q, k, v, pair.movedim(-1, -3).contiguous(), None if mask is None else mask[..., None, None, :])
    return projected(gate.sigmoid() * attended.transpose(-3, -2).flatten(-2), weights.out_weight)

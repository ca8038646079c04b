"""The formula. Samples are a dimension of their own, over which all that they share is broadcast."""

import functools
import math
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from trinorm.ops.denoiser.weights import heads_of, key_condition, layers_in
from trinorm.ops.diffusion_transformer.reference import adaptive_norm, layer_output
from trinorm.ops.diffusion_transformer.weights import LayerWeights
from trinorm.ops.layers import layer_norm, linear, product_dtype, without_autocast
from trinorm.ops.pair_bias_attention import reference as attention
from trinorm.runtime.plan.record import Tensors


class Options(NamedTuple):
    eps: float
    count_eps: float  # is added to the number of a token's atoms, for their mean
    arithmetic: str
    out_dtype: torch.dtype
    chains_keys: bool = False  # whether the keys' own norm reads the queries' norm, and not the layer's input
    keeps_tokens: bool = False  # whether the token transformer's result is an output


def denoiser(inputs: Tensors, options: Options) -> Tensors:
    x, eps, tokens = inputs["x"], options.eps, inputs["single"].shape[1]
    dtype = product_dtype(options.arithmetic, x.device)
    # That of the coordinates and of every residual sum.
    wide = torch.promote_types(dtype, torch.float32)

    def mapped(rows: Tensor, name: str, dtype: torch.dtype = dtype) -> Tensor:
        return linear(layer_norm(rows, inputs, f"{name}_norm", eps, dtype), inputs, name)

    def transformed(x: Tensor, group: str, condition: Tensor, mask: Tensor | None, core: attention.Core) -> Tensor:
        for layer in layers_in(inputs, group):
            shared = {"condition": condition, "pair": layer["pair"], "mask": mask}
            layer |= {name: None if each is None else each.unsqueeze(1) for name, each in shared.items()}
            settings = attention.Options(heads_of(layer), eps, options.arithmetic, wide)
            keys = None
            if of_keys := key_condition(layer):
                of_queries = LayerWeights.among(layer).attention_condition
                z = adaptive_norm(x, layer["condition"], of_queries, eps, dtype) if options.chains_keys else x
                keys = adaptive_norm(z, layer["condition"], of_keys, eps, dtype)
            x = layer_output(x, {**layer, "keys": keys, "update_mask": None}, settings, core)
        return x

    with without_autocast(x.device):
        turns = inputs["level"].to(wide)[:, None] * inputs["fourier_weight"].to(wide)
        turns = turns if inputs["fourier_bias"] is None else turns + inputs["fourier_bias"]
        s = inputs["single"].to(wide) + mapped(torch.cos(2 * math.pi * turns), "noise", wide)[:, None]
        for layer in layers_in(inputs, "conditioning"):
            z = layer_norm(s, layer, "norm", eps, dtype)
            s = s + linear(F.silu(linear(z, layer, "activated")) * linear(z, layer, "up"), layer, "down")

        in_windows = functools.partial(_in_windows, inputs["window_keys"], inputs["window_mask"])
        q = inputs["atoms"].to(wide)[:, None] + linear(x.to(wide), inputs, "position")
        q = transformed(q, "encoder", inputs["atom_condition"], None, in_windows)
        a = _pooled(linear(q.to(dtype), inputs, "pool").relu().to(wide), inputs["atom_tokens"], tokens, options)
        a = transformed(a + mapped(s, "single")[:, None], "transformer", s, inputs["mask"], attention.plain_core)
        q = q + gathered(mapped(a, "spread"), inputs["atom_tokens"])
        q = transformed(q, "decoder", inputs["atom_condition"], None, in_windows)
        y = mapped(q, "update", wide).to(options.out_dtype).contiguous()
        return {"y": y, "tokens": a.to(options.out_dtype).contiguous() if options.keeps_tokens else None}


def gathered(rows: Tensor, index: Tensor) -> Tensor:
    """From `[B, ..., row, channel]` and `[B, entry]`. An index that is out of range gives zeros."""
    index = _or_spare(index, rows.shape[-2]).view(len(index), *[1] * (rows.dim() - 3), -1, 1)
    return F.pad(rows, (0, 0, 0, 1)).gather(-2, index.expand(*rows.shape[:-2], -1, rows.shape[-1]))


def _or_spare(index: Tensor, count: int) -> Tensor:
    return torch.where((index >= 0) & (index < count), index, count).long().contiguous()


def _pooled(atoms: Tensor, atom_tokens: Tensor, tokens: int, options: Options) -> Tensor:
    # A scatter's sums would have no fixed order on a GPU.
    members = (atom_tokens[:, None, None] == torch.arange(tokens, device=atoms.device)[:, None]).to(atoms.dtype)
    return members @ atoms / (members.sum(-1, keepdim=True).clamp(min=1) + options.count_eps)


def _in_windows(keys: Tensor, mask: Tensor, q: Tensor, k: Tensor, v: Tensor, bias: Tensor, _: Tensor | None) -> Tensor:
    """`q`, `k` and `v` are `[B, S, head, atom, channel]`, and the bias is `[B, 1, window, head, query, key]`."""
    atoms, (windows, _heads, queries, count) = q.shape[-2], bias.shape[2:]
    # Padding by nothing keeps the strides, which a symbolic trace does not expect.
    q = F.pad(q.contiguous(), (0, 0, 0, windows * queries - atoms)).unflatten(-2, (windows, queries))
    k, v = (gathered(each, keys.flatten(1)).unflatten(-2, (windows, count)) for each in (k, v))
    kept = (mask != 0) | (mask == 0).all(-1, keepdim=True)
    attended = attention.plain_core(q, k, v, bias.transpose(2, 3), kept[:, None, None, :, None])
    return attended.flatten(-3, -2)[..., :atoms, :]

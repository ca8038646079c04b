"""Attention with a pair bias under cuEquivariance's signature."""

import torch
import torch.nn.functional as F
from torch import Tensor

from trinorm.compat.attention import with_heads_of_any_width
from trinorm.ops.arguments import check_choice, check_float_tensor
from trinorm.ops.attention.problem import WIDEST_HEAD
from trinorm.ops.norm.api import layer_norm, rms_norm
from trinorm.ops.pair_bias_attention.api import pair_bias_attention
from trinorm.ops.pair_bias_attention.weights import AttentionWeights
from trinorm.runtime.arithmetic import autocast_dtype

_USUAL_INF = 1e6


def attention_pair_bias(
    single_repr: Tensor,
    pair_repr: Tensor,
    mask: Tensor | None,
    num_heads: int,
    w_ln_a: Tensor,
    b_ln_a: Tensor | None,
    w_proj_q: Tensor,
    b_proj_q: Tensor | None,
    w_proj_k: Tensor,
    w_proj_v: Tensor,
    w_proj_g: Tensor,
    w_proj_o: Tensor,
    w_proj_z: Tensor | None = None,
    b_proj_o: Tensor | None = None,
    b_proj_z: Tensor | None = None,
    w_ln_z: Tensor | None = None,
    b_ln_z: Tensor | None = None,
    inf: float = _USUAL_INF,
    eps: float = 1e-5,
    attn_scale: float | None = None,
    return_z_proj: bool = False,
    is_cached_z_proj: bool = False,
    *,
    b_proj_k: Tensor | None = None,
    b_proj_v: Tensor | None = None,
    w_ln_q: Tensor | None = None,
    b_ln_q: Tensor | None = None,
    w_ln_k: Tensor | None = None,
    b_ln_k: Tensor | None = None,
    b_proj_g: Tensor | None = None,
    norm_kind: str = "layer_norm",
) -> tuple[Tensor, Tensor | None]:
    """cuEquivariance 0.14's function of this name. It returns the update, and the pair bias if `return_z_proj`.

    `single_repr` is `[B * M, N, D]`, and `mask` is `[B, N]` or `[B * M, N]`. `pair_repr` is `[B, N, N, Z]`, or with
    `is_cached_z_proj` the bias `[B, H, N, N]`.
    """
    check_choice("norm_kind", norm_kind, ("layer_norm", "rms_norm"))
    if norm_kind == "rms_norm" and any(bias is not None for bias in (b_ln_a, b_ln_z, b_ln_q, b_ln_k)):
        raise ValueError("a norm has a bias, expected none with norm_kind 'rms_norm'")
    if w_proj_z is None and not is_cached_z_proj:
        raise ValueError("w_proj_z is None, expected a tensor unless is_cached_z_proj")
    x, kept = _by_batch(single_repr, pair_repr, mask, num_heads, is_cached_z_proj)
    dtype = autocast_dtype(x) or x.dtype

    def normalized(rows: Tensor, weight: Tensor | None, bias: Tensor | None) -> Tensor:
        if norm_kind == "rms_norm":
            return rms_norm(rows, rows.shape[-1:], weight, eps, out_dtype=dtype)
        return layer_norm(rows, rows.shape[-1:], weight, bias, eps, out_dtype=dtype)

    def linear(rows: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        return F.linear(rows, weight.to(dtype), None if bias is None else bias.to(dtype))

    unusual = (attn_scale, b_proj_k, b_proj_v, b_proj_g, w_ln_q, b_ln_q, w_ln_k, b_ln_k)
    is_fused = all(each is None for each in unusual) and (norm_kind, inf) == ("layer_norm", _USUAL_INF)
    is_fused = is_fused and w_ln_a is not None and len(w_proj_q) <= num_heads * WIDEST_HEAD
    bias = pair_repr if is_cached_z_proj else None
    fuses_bias = is_fused and not return_z_proj and w_ln_z is not None and b_proj_z is None
    if bias is None and w_proj_z is not None and not fuses_bias:
        bias = linear(normalized(pair_repr, w_ln_z, b_ln_z), w_proj_z, b_proj_z).movedim(3, 1).contiguous()

    if is_fused:
        pair, of_pairs = (pair_repr, (w_ln_z, b_ln_z, w_proj_z)) if bias is None else (bias.movedim(1, 3), ())
        weights = AttentionWeights(w_proj_q, b_proj_q, w_proj_k, w_proj_v, w_proj_g, w_proj_o, *of_pairs)
        # Adding -1e6 to every logit of a row hides no key.
        kept = None if kept is None else kept.bool() | ~kept.bool().any(-1, keepdim=True)
        y = pair_bias_attention(
            x, pair[:, None], weights, kept, norm_weight=w_ln_a, norm_bias=b_ln_a, heads=num_heads, eps=eps
        )
        y = y if b_proj_o is None else y + b_proj_o.to(dtype)
    else:
        assert bias is not None
        z = normalized(x, w_ln_a, b_ln_a)
        q, k, v = linear(z, w_proj_q, b_proj_q), linear(z, w_proj_k, b_proj_k), linear(z, w_proj_v, b_proj_v)
        q = q if w_ln_q is None and b_ln_q is None else normalized(q, w_ln_q, b_ln_q)
        k = k if w_ln_k is None and b_ln_k is None else normalized(k, w_ln_k, b_ln_k)
        q, k, v = (each.unflatten(-1, (num_heads, -1)).transpose(-3, -2) for each in (q, k, v))
        added = None if kept is None else torch.where(kept.bool(), 0.0, -inf)[..., None, None, :]
        attended = with_heads_of_any_width(q, k, v, bias[:, None], added, attn_scale, additive_mask=True)
        y = linear(linear(z, w_proj_g, b_proj_g).sigmoid() * attended.transpose(-3, -2).flatten(-2), w_proj_o, b_proj_o)
    return y.flatten(0, 1), bias if return_z_proj else None


def _by_batch(
    single: Tensor, pair: Tensor, mask: Tensor | None, heads: int, is_projected: bool
) -> tuple[Tensor, Tensor | None]:
    """`single` as `[B, M, N, D]`, and the mask as `[B, M or 1, N]`."""
    check_float_tensor("single_repr", single)
    check_float_tensor("pair_repr", pair)
    if single.dim() != 3:
        raise ValueError(f"single_repr has shape {tuple(single.shape)}, expected (B * M, N, D)")
    rows, length, _ = single.shape
    expected = (heads, length, length) if is_projected else (length, length, *pair.shape[-1:])
    if pair.shape[1:] != expected or not len(pair) or rows % len(pair):
        raise ValueError(f"pair_repr has shape {tuple(pair.shape)}, expected {('B', *expected)} where B divides {rows}")
    batch = len(pair)
    if mask is not None and mask.shape not in ((batch, length), (rows, length)):
        raise ValueError(f"mask has shape {tuple(mask.shape)}, expected {(batch, length)} or {(rows, length)}")
    return single.unflatten(0, (batch, -1)), None if mask is None else mask.unflatten(0, (batch, -1))

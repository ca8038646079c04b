"""Attention under cuEquivariance's and DeepSpeed's signatures."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from trinorm.ops.arguments import check_factor, check_float_tensor
from trinorm.ops.attention.api import attention
from trinorm.ops.attention.problem import WIDEST_HEAD
from trinorm.ops.attention.reference import Options, logits_of, reference
from trinorm.ops.layers import without_autocast
from trinorm.runtime.arithmetic import autocast_dtype, dtype_name

# What cuEquivariance puts in the place of a masked logit.
_MASKED = -1e9
_LOGITS_AT_ONCE = 1 << 27


def triangle_attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    bias: Tensor,
    mask: Tensor | None = None,
    scale: float | None = None,
    return_aux: bool = False,
    *,
    kv_lengths: Tensor | None = None,
) -> Any:
    """cuEquivariance's function of this name. The result is `[B, N, H, Q, D]`, even where B was left out.

    `return_aux` adds each query's log-sum-exp and largest logit. They come from plain torch operations, which are slow.
    """
    q, k, v, bias = (_five_dimensional(*each) for each in zip(("q", "k", "v", "bias"), (q, k, v, bias), strict=True))
    if kv_lengths is not None:
        if mask is not None:
            raise ValueError("mask and kv_lengths were both given, expected at most one")
        check_factor("kv_lengths", kv_lengths, (*k.shape[:2], 1, 1, 1), q, owner="q")
        if kv_lengths.is_floating_point():
            raise TypeError(f"kv_lengths has dtype {kv_lengths.dtype}, expected int32")
        mask = torch.arange(k.shape[3], device=k.device) < kv_lengths
    output = with_heads_of_any_width(q, k, v, bias, mask, scale, additive_mask=False)
    statistics: Any = _logsumexp_and_maximum(q, k, bias, mask, scale) if return_aux else ()
    if kv_lengths is not None:
        # A row without keys gives zeros, whereas one whose keys are all masked gives the mean of `v`.
        output = output.masked_fill(kv_lengths <= 0, 0)
        statistics = statistics.masked_fill(kv_lengths[..., 0] <= 0, 0) if return_aux else ()
    return (output, *statistics) if return_aux else output


def with_heads_of_any_width(
    q: Tensor, k: Tensor, v: Tensor, bias: Tensor, mask: Tensor | None, scale: float | None, *, additive_mask: bool
) -> Tensor:
    """Like cuEquivariance, it leaves heads that are too wide for the kernels to plain torch operations."""
    if q.shape[-1] <= WIDEST_HEAD:
        return attention(q, k, v, bias, mask, scale, None, additive_mask=additive_mask)
    dtype = autocast_dtype(q) or q.dtype
    options = Options(q.shape[-1] ** -0.5 if scale is None else scale, additive_mask, dtype_name(dtype), dtype)
    return reference({"q": q, "k": k, "v": v, "bias": bias, "mask": mask}, options)["y"]  # type: ignore[no-any-return]


def mask_to_kv_lengths(mask: Tensor) -> Tensor:
    """The number of keys that each row of a right-padded mask `[B, N, 1, 1, K]` keeps, as int32 `[B, N, 1, 1, 1]`."""
    kept = _five_dimensional("mask", mask).bool()
    if kept.shape[2:4] != (1, 1):
        raise ValueError(f"mask has shape {tuple(mask.shape)}, expected (B, N, 1, 1, K)")
    if (kept[..., 1:] > kept[..., :-1]).any():
        raise ValueError("mask keeps a key after a masked one, expected it to be right-padded")
    return kept.sum(-1, keepdim=True, dtype=torch.int32)


def DS4Sci_EvoformerAttention(Q: Tensor, K: Tensor, V: Tensor, biases: Sequence[Tensor | None]) -> Tensor:
    """DeepSpeed's function of this name, for `[B, N, L, H, D]`.

    `biases` are added to the logits: first one for each key, `[B, N, 1, 1, L]`, then one for each pair,
    `[B, 1, H, L, L]`. Either may be None or left out.
    """
    if len(biases) > 2:
        raise ValueError(f"biases has {len(biases)} entries, expected at most 2")
    for name, tensor in (("Q", Q), ("K", K), ("V", V)):
        check_float_tensor(name, tensor)
        if tensor.dim() < 3:
            raise ValueError(f"{name} has shape {tuple(tensor.shape)}, expected (B, N, L, H, D)")
    q, k, v = (tensor.transpose(-3, -2) for tensor in (Q, K, V))
    key_bias, pair_bias = (*biases, None, None)[:2]
    check_factor("biases[0]", key_bias, (*q.shape[:-3], 1, 1, k.shape[-2]), Q, owner="Q")
    check_factor("biases[1]", pair_bias, (*q.shape[:-1], k.shape[-2]), Q, owner="Q")
    return attention(q, k, v, pair_bias, key_bias, None, None, additive_mask=True).transpose(-3, -2).contiguous()


def _five_dimensional(name: str, tensor: Tensor) -> Tensor:
    if not isinstance(tensor, Tensor):
        raise TypeError(f"{name} is a {type(tensor).__name__}, expected a tensor")
    if tensor.dim() > 5:
        raise ValueError(f"{name} has shape {tuple(tensor.shape)}, expected at most five dimensions")
    return tensor[(None,) * (5 - tensor.dim())]


@torch.no_grad()
def _logsumexp_and_maximum(q: Tensor, k: Tensor, bias: Tensor, mask: Tensor | None, scale: float | None) -> Tensor:
    results, scale = q.new_empty((2, *q.shape[:4]), dtype=torch.float32), q.shape[4] ** -0.5 if scale is None else scale
    step = max(1, _LOGITS_AT_ONCE // max(1, math.prod(q.shape[:4]) // max(1, q.shape[1]) * k.shape[3]))
    bias, mask = (  # type: ignore[assignment]
        None if each is None else each.expand(*q.shape[:2], *(1, 1, 1, *each.shape)[-3:]) for each in (bias, mask)
    )
    for rows in (slice(start, start + step) for start in range(0, q.shape[1], step)):
        with without_autocast(q.device):
            logits = logits_of(q[:, rows], k[:, rows], bias[:, rows], None if mask is None else mask[:, rows], scale)
        logits.clamp_(min=_MASKED)
        results[:, :, rows] = torch.stack([logits.logsumexp(-1), logits.amax(-1)])
    return results

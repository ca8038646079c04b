"""The function that `patch` calls."""

import torch
from torch import Tensor

from trinorm.ops.pair_bias_attention import reference
from trinorm.ops.pair_bias_attention.cases import CASES
from trinorm.ops.pair_bias_attention.checks import check_attention, check_weights
from trinorm.ops.pair_bias_attention.reference import Options, fused_core
from trinorm.ops.pair_bias_attention.weights import ATTENTION_NAMES, OPTIONAL, AttentionWeights
from trinorm.runtime.arithmetic import choose_arithmetic
from trinorm.runtime.operation import Operation
from trinorm.runtime.plan.record import Shape, Tensors
from trinorm.runtime.torch.tie import tie

_INPUTS = ("x", "pair", "mask", "keys", "norm_weight", "norm_bias", *ATTENTION_NAMES)


def pair_bias_attention(
    x: Tensor,
    pair: Tensor,
    weights: AttentionWeights,
    mask: Tensor | None = None,
    *,
    keys: Tensor | None = None,
    norm_weight: Tensor | None = None,
    norm_bias: Tensor | None = None,
    heads: int,
    eps: float,
    precision: str | None = None,
) -> Tensor:
    """The update alone, for `x` of shape `[..., Q, C]`. It has autocast's dtype, else `x`'s.

    Args:
        pair: `[..., Q, K, P]`. Without `pair_weight` it is the bias, with the heads last.
        mask: `[..., K]`. True or nonzero keeps a key. Its leading dimensions and the pair's broadcast to those of `x`.
        keys: `[..., K, C]`, normalized already, where keys and values are not made from `x`. It does not broadcast.
        norm_weight: that of the norm of `x`. Without it, `x` is normalized already.
    """
    tensors = (x, pair, mask, keys, norm_weight, norm_bias, *weights)
    return _run(tensors, (heads, eps, precision))[0]  # type: ignore[no-any-return]


def _check(inputs: Tensors, autocast: torch.dtype | None, heads: int, eps: float, precision: str | None) -> Options:
    check_attention(inputs, heads, eps, precision)
    check_weights(inputs, dict.fromkeys(("norm_weight", "norm_bias"), (inputs["x"].shape[-1],)), OPTIONAL, heads)
    dtype = autocast or inputs["x"].dtype
    return Options(heads, float(eps), choose_arithmetic(dtype, precision), dtype)


PAIR_BIAS_ATTENTION = Operation(
    name="pair_bias_attention",
    is_private=True,
    inputs=_INPUTS,
    options=Options,
    check=_check,
    shapes=lambda inputs, options: {"y": Shape(inputs["x"].shape, options.out_dtype)},
    reference=reference.pair_bias_attention,
    planners="trinorm.ops.pair_bias_attention.plan",
    cases=CASES,
    constants=("mask",),
    composed=lambda inputs, options: reference.pair_bias_attention(inputs, options, fused_core(options)),
    remedy="Try fewer samples in a call.",
)
_run = tie(PAIR_BIAS_ATTENTION)

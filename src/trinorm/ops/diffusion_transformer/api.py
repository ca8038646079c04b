"""The function that `patch` calls, and its checks."""

import torch
from torch import Tensor

from trinorm.ops import arguments
from trinorm.ops.diffusion_transformer import reference
from trinorm.ops.diffusion_transformer.cases import CASES
from trinorm.ops.diffusion_transformer.weights import LAYER_NAMES, LayerWeights, conditioned_shapes
from trinorm.ops.pair_bias_attention.checks import check_attention, check_weights
from trinorm.ops.pair_bias_attention.reference import Options, fused_core
from trinorm.runtime.arithmetic import choose_arithmetic
from trinorm.runtime.operation import Operation
from trinorm.runtime.plan.record import Shape, Tensors
from trinorm.runtime.torch.tie import tie

_INPUTS = ("x", "condition", "pair", "mask", "keys", "update_mask", *LAYER_NAMES)


def diffusion_layer(
    x: Tensor,
    condition: Tensor,
    pair: Tensor,
    weights: LayerWeights,
    mask: Tensor | None = None,
    *,
    keys: Tensor | None = None,
    update_mask: Tensor | None = None,
    heads: int,
    eps: float,
    precision: str | None = None,
) -> Tensor:
    """`x` after attention and the transition, each between an adaptive norm and a gated residual sum.

    `condition` is `[..., Q, S]`, and `update_mask`, `[..., Q]`, multiplies the transition's update. Their leading
    dimensions broadcast to those of `x`. The other arguments are as in `pair_bias_attention`.
    """
    tensors = (x, condition, pair, mask, keys, update_mask, *weights.flat())
    return _run(tensors, (heads, eps, precision))[0]  # type: ignore[no-any-return]


def _check(inputs: Tensors, autocast: torch.dtype | None, heads: int, eps: float, precision: str | None) -> Options:
    check_attention(inputs, heads, eps, precision)
    x, hidden = inputs["x"], arguments.rows_of(inputs, "up_weight", "H")
    arguments.check_factor("update_mask", inputs["update_mask"], x.shape[:-1], x)
    check_weights(
        inputs, conditioned_shapes(x.shape[-1], inputs["condition"].shape[-1], hidden), ("third_weight",), heads
    )
    return Options(heads, float(eps), choose_arithmetic(autocast or x.dtype, precision), x.dtype)


DIFFUSION_TRANSFORMER = Operation(
    name="diffusion_transformer",
    is_private=True,
    inputs=_INPUTS,
    options=Options,
    check=_check,
    shapes=lambda inputs, options: {"y": Shape(inputs["x"].shape, options.out_dtype)},
    reference=reference.diffusion_transformer,
    planners="trinorm.ops.diffusion_transformer.plan",
    cases=CASES,
    constants=("mask", "update_mask"),
    composed=lambda inputs, options: reference.diffusion_transformer(inputs, options, fused_core(options)),
    remedy="Try fewer samples in a call.",
)
_run = tie(DIFFUSION_TRANSFORMER)

"""The formula. A training step runs it too, and the host bounds that, so rows are matrices and maps are joined."""

import functools

import torch
import torch.nn.functional as F
from torch import Tensor

from trinorm.ops.diffusion_transformer.weights import ConditionWeights, LayerWeights
from trinorm.ops.layers import product_dtype, projected, projected_together, updated, without_autocast
from trinorm.ops.pair_bias_attention.reference import Context, Core, Options, attention, plain_core
from trinorm.runtime.plan.record import Tensors


def diffusion_transformer(inputs: Tensors, options: Options, core: Core = plain_core) -> Tensors:
    return {"y": layer_output(inputs["x"], inputs, options, core)}


def layer_output(x: Tensor, inputs: Tensors, options: Options, core: Core) -> Tensor:
    condition, weights = inputs["condition"], LayerWeights.among(inputs)
    dtype = product_dtype(options.arithmetic, x.device)
    rows, shape = condition.flatten(0, -2), (*condition.shape[:-1], x.shape[-1])

    with without_autocast(x.device):
        first, second = weights.attention_condition, weights.transition_condition
        maps, biases = [first.opening_weight, second.opening_weight], [first.opening_bias, second.opening_bias]
        openings = [each.sigmoid().view(shape) for each in projected_together(rows.to(dtype), maps, biases)]
        z = adaptive_norm(x, condition, first, options.eps, dtype)
        update = attention(z, Context.among(inputs), weights.attention, options, core)
        x = torch.addcmul(x, openings[0], update)
        z = adaptive_norm(x, condition, second, options.eps, dtype)
        activated, *factors = projected_together(z, weights.transition.factors)
        update = projected(functools.reduce(torch.mul, factors, F.silu(activated)), weights.transition.down_weight)
        mask = None if inputs["update_mask"] is None else inputs["update_mask"].unsqueeze(-1)
        return updated(x, openings[1] * update, mask, options.out_dtype)


def adaptive_norm(x: Tensor, condition: Tensor, half: ConditionWeights, eps: float, dtype: torch.dtype) -> Tensor:
    s = _normalized(condition.flatten(0, -2), half.condition_weight, eps, dtype).to(dtype)
    scale, shift = projected(s, half.scale_weight, half.scale_bias), projected(s, half.shift_weight)
    shape, standardized = (*condition.shape[:-1], x.shape[-1]), _normalized(x, None, eps, dtype)
    return torch.addcmul(shift.view(shape), scale.view(shape).sigmoid(), standardized).to(dtype)


def _normalized(x: Tensor, weight: Tensor | None, eps: float, dtype: torch.dtype) -> Tensor:
    wide = torch.float64 if torch.float64 in (x.dtype, dtype) else torch.float32
    return F.layer_norm(x.to(wide), x.shape[-1:], None if weight is None else weight.to(wide), eps=eps)

"""The steps of the layers. Their products store plain sums, and kernels that hold whole rows do all between them."""

import math

import torch
from torch import Tensor

from trinorm.blocks.rows.adaptive_norm import Condition, Update, adaptive_norm, add_update
from trinorm.blocks.rows.gate import gate
from trinorm.blocks.rows.norm import normalize_severally
from trinorm.blocks.rows.operands import new_operand
from trinorm.blocks.rows.project import joined, project, project_in_shares
from trinorm.ops.diffusion_transformer.weights import LayerWeights
from trinorm.ops.pair_bias_attention.plan import as_rows, attended, require_kernels
from trinorm.ops.pair_bias_attention.reference import Context, Options
from trinorm.runtime.plan.record import Plan, Tensors
from trinorm.runtime.stacks import layers_of


def forward(plan: Plan, given: Tensors, results: Tensors, options: Options) -> None:
    require_kernels(plan, given)
    plan.graph_owner = given["query_weight"]
    x, layers = given["x"], layers_of(given, "layers")
    for layer in layers:
        y = results["y"] if layer is layers[-1] else plan.new(x.shape, options.out_dtype)
        _layer(plan, x, layer, y, options)
        x = y


def _layer(plan: Plan, before: Tensor, given: Tensors, after: Tensor, options: Options) -> None:
    sizes, weights, (rows, source) = before.shape[:-1], LayerWeights.among(given), as_rows(plan, before, options)
    attention, transition, x = weights.attention, weights.transition, source.tensor
    first, second = _conditions(plan, given["condition"], sizes, weights, options)

    z = adaptive_norm(rows, x, first, options.eps)
    gated_values = attended(rows, z, sizes[:-1], Context.among(given), attention, options)
    shares = project_in_shares(rows, gated_values, joined(rows, [attention.out_weight]))
    between = plan.new(x.shape, torch.float32)

    z = adaptive_norm(rows, x, second, options.eps, after=Update(shares, first, None, between))
    hidden = gate(rows, *project(rows, z, joined(rows, transition.factors)), activation="silu")
    shares = project_in_shares(rows, hidden, joined(rows, [transition.down_weight]))
    mask = None if given["update_mask"] is None else given["update_mask"].expand(sizes)
    add_update(rows, between, Update(shares, second, mask, after))


def _conditions(
    plan: Plan, condition: Tensor, sizes: torch.Size, weights: LayerWeights, options: Options
) -> list[Condition]:
    """Each half's. Samples that share a condition share its projections, if they are neighbouring dimensions."""
    condition = condition[(None,) * (len(sizes) + 1 - condition.dim())]
    shared = [axis for axis, size in enumerate(sizes) if condition.shape[axis] != size]
    if shared and condition.shape[shared[0] : shared[-1]].numel() > 1:
        condition, shared = condition.expand(*sizes, -1), []
    run, repeats = sizes[shared[-1] + 1 if shared else 0 :].numel(), math.prod(sizes[axis] for axis in shared)

    halves, (rows, s) = (weights.attention_condition, weights.transition_condition), as_rows(plan, condition, options)
    operand = new_operand(rows, s.width, matrices=3)
    normalize_severally(rows, s, [half.condition_weight for half in halves], options.eps, operand)
    maps = [weight for half in halves for weight in (half.scale_weight, half.shift_weight)]
    projections = project(rows, operand, joined(rows, maps + [half.opening_weight for half in halves]))
    scales, shifts, openings = projections[0:4:2], projections[1:4:2], projections[4:]
    return [
        Condition(scale, half.scale_bias, shift, opening, half.opening_bias, run, repeats)
        for half, scale, shift, opening in zip(halves, scales, shifts, openings, strict=True)
    ]

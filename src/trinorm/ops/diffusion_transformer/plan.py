"""The steps of a layer. Its products store plain sums, and kernels that hold whole rows do all between them."""

import math

import torch
from torch import Tensor

from trinorm.blocks.rows.adaptive_norm import Condition, Update, adaptive_norm, add_update
from trinorm.blocks.rows.gate import gate
from trinorm.blocks.rows.norm import normalize_severally
from trinorm.blocks.rows.operands import new_operand
from trinorm.blocks.rows.project import project, project_in_shares, stacked
from trinorm.ops.diffusion_transformer.weights import LayerWeights
from trinorm.ops.pair_bias_attention.plan import as_rows, attended, require_kernels
from trinorm.ops.pair_bias_attention.reference import Context, Options
from trinorm.runtime.plan.record import Plan, Tensors


def forward(plan: Plan, given: Tensors, results: Tensors, options: Options) -> None:
    require_kernels(plan, given)
    sizes, weights, (rows, source) = (
        given["x"].shape[:-1],
        LayerWeights.among(given),
        as_rows(plan, given["x"], options),
    )
    attention, transition, x = weights.attention, weights.transition, source.tensor
    plan.graph_owner = attention.query_weight
    first, second = _conditions(plan, given["condition"], sizes, weights, options)

    z = adaptive_norm(rows, x, first, options.eps)
    gated_values = attended(rows, z, sizes[:-1], Context.among(given), attention, options)
    shares = project_in_shares(rows, gated_values, stacked(rows, [attention.out_weight]))
    between = plan.new(x.shape, torch.float32)

    z = adaptive_norm(rows, x, second, options.eps, after=Update(shares, first, None, between))
    hidden = gate(rows, *project(rows, z, stacked(rows, transition.factors)), activation="silu")
    shares = project_in_shares(rows, hidden, stacked(rows, [transition.down_weight]))
    mask = None if given["update_mask"] is None else given["update_mask"].expand(sizes)
    add_update(rows, between, Update(shares, second, mask, results["y"]))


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
    projections = project(rows, operand, stacked(rows, maps + [half.opening_weight for half in halves]))
    scales, shifts, openings = projections[0:4:2], projections[1:4:2], projections[4:]
    return [
        Condition(scale, half.scale_bias, shift, opening, half.opening_bias, run, repeats)
        for half, scale, shift, opening in zip(halves, scales, shifts, openings, strict=True)
    ]

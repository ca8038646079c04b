"""The steps of a layer. Its products store plain sums, and kernels that hold whole rows do all between them."""

import math

import torch

from trinorm.blocks.rows.gates import gated
from trinorm.blocks.rows.norms import normalize
from trinorm.blocks.rows.project import project, project_in_shares
from trinorm.blocks.rows.residual import Conditioning, Update, add_and_adapt
from trinorm.ops.diffusion_transformer.weights import LayerWeights
from trinorm.ops.pair_bias_attention.plan import attended, require_kernels
from trinorm.ops.pair_bias_attention.reference import Context, Options
from trinorm.runtime.plan.record import Plan, Tensors


def forward(plan: Plan, given: Tensors, results: Tensors, options: Options) -> None:
    require_kernels(plan, given)
    x, weights, eps, arithmetic = plan.dense(given["x"]), LayerWeights.among(given), options.eps, options.arithmetic
    first, attention, second, transition = weights
    plan.graph_owner = attention.query_weight
    conditioning, between = _conditioning(plan, given, weights, options), plan.new(x.shape, torch.float32)
    z = add_and_adapt(plan, x, conditioning, 0, None, first.scale_bias, eps, arithmetic)
    gated_values = attended(plan, z, x.shape[:-2], Context.among(given), attention, options)
    shares = project_in_shares(plan, gated_values, attention.out_weight, arithmetic)
    update = Update(shares, first.opening_bias, None, between)
    z = add_and_adapt(plan, x, conditioning, 1, update, second.scale_bias, eps, arithmetic)

    hidden = gated(plan, *project(plan, z, transition.factors, arithmetic).unbind(1), silu=True, arithmetic=arithmetic)
    shares = project_in_shares(plan, hidden, transition.down_weight, arithmetic)
    mask = None if given["update_mask"] is None else given["update_mask"].expand(x.shape[:-1])
    add_and_adapt(
        plan, between, conditioning, 2, Update(shares, second.opening_bias, mask, results["y"]), None, eps, arithmetic
    )


def _conditioning(plan: Plan, given: Tensors, weights: LayerWeights, options: Options) -> Conditioning:
    """Samples that share a condition share its projections, if they are neighbouring dimensions."""
    sizes, condition = given["x"].shape[:-1], given["condition"]
    condition = condition[(None,) * (len(sizes) + 1 - condition.dim())]
    shared = [axis for axis, size in enumerate(sizes) if condition.shape[axis] != size]
    if shared and condition.shape[shared[0] : shared[-1]].numel() > 1:
        condition, shared = condition.expand(*sizes, -1), []
    first, second = weights.attention_condition, weights.transition_condition
    maps = [first.scale_weight, first.shift_weight, second.scale_weight, second.shift_weight]
    operand = normalize(
        plan, condition, first.condition_weight, None, second.condition_weight, options.eps, options.arithmetic
    )
    projections = project(plan, operand, [*maps, first.opening_weight, second.opening_weight], options.arithmetic)
    run = sizes[shared[-1] + 1 if shared else 0 :].numel()
    return Conditioning(projections, run, math.prod(sizes[axis] for axis in shared))

"""The steps of layers. Their products store plain sums, and kernels that hold whole rows do all between them."""

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from trinorm.blocks.rows.adaptive_norm import Condition, Update, adaptive_norm, add_update
from trinorm.blocks.rows.gate import gate
from trinorm.blocks.rows.norm import normalize_severally
from trinorm.blocks.rows.operands import Operand, new_operand
from trinorm.blocks.rows.project import joined, project, project_in_shares
from trinorm.blocks.rows.rows import Rows
from trinorm.ops.diffusion_transformer.weights import LayerWeights
from trinorm.ops.pair_bias_attention.plan import as_rows, attention_in
from trinorm.ops.pair_bias_attention.reference import Context, Options
from trinorm.ops.portable import require_kernels
from trinorm.runtime.plan.record import Plan, Tensors


class Layer(NamedTuple):
    weights: LayerWeights
    conditions: Sequence[Condition]  # each half's
    # From the first adaptive norm and its input, to what attention's last map reads.
    attend: Callable[[Operand, Tensor], Operand]


def forward(plan: Plan, given: Tensors, results: Tensors, options: Options) -> None:
    require_kernels(plan, given)
    plan.graph_owner = given["query_weight"]
    sizes, weights, (rows, x) = given["x"].shape[:-1], LayerWeights.among(given), as_rows(plan, given["x"], options)
    conditions = _conditions(plan, given["condition"], sizes, weights, options)
    attend = attention_in(rows, sizes[:-1], Context.among(given), weights.attention, options)
    mask = None if given["update_mask"] is None else given["update_mask"].expand(sizes)
    layer = Layer(weights, conditions, lambda z, x: attend(z))
    transform(rows, x.tensor, [layer], mask, options.eps, results["y"])


def transform(rows: Rows, x: Tensor, layers: Sequence[Layer], mask: Tensor | None, eps: float, result: Tensor) -> None:
    """Each half's update is added by the launch that normalizes for the next. `mask` is the transitions' updates'."""
    update = None
    for weights, (first, second), attend in layers:
        z, x = adaptive_norm(rows, x, first, eps, after=update), update.target if update else x
        shares = project_in_shares(rows, attend(z, x), joined(rows, [weights.attention.out_weight]))
        update = Update(shares, first, None, rows.plan.new(x.shape, torch.float32))

        z, x = adaptive_norm(rows, x, second, eps, after=update), update.target
        hidden = gate(rows, *project(rows, z, joined(rows, weights.transition.factors)), activation="silu")
        shares = project_in_shares(rows, hidden, joined(rows, [weights.transition.down_weight]))
        target = result if weights is layers[-1].weights else rows.plan.new(x.shape, torch.float32)
        update = Update(shares, second, mask, target)
    assert update is not None
    add_update(rows, x, update)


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

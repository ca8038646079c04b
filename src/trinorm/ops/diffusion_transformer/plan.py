"""The steps of layers. A kernel that holds whole rows adds each half's update, and normalizes for the next half."""

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from trinorm.blocks.rows.adaptive_norm import Condition, Update, adaptive_norm
from trinorm.blocks.rows.norm import Norm, convert, normalize
from trinorm.blocks.rows.operands import Operand, new_operand
from trinorm.blocks.rows.project import joined, project, project_in_shares, project_swiglu
from trinorm.blocks.rows.rows import Rows
from trinorm.blocks.rows.views import View
from trinorm.ops.diffusion_transformer.weights import ConditionWeights, LayerWeights
from trinorm.ops.pair_bias_attention.plan import as_rows, attention_in
from trinorm.ops.pair_bias_attention.reference import Context, Options
from trinorm.ops.portable import require_kernels
from trinorm.runtime.plan.record import Plan, Tensors


class Layer(NamedTuple):
    weights: LayerWeights
    conditions: Sequence[Condition]  # the queries', any of the keys' own, and the transition's
    attend: Callable[..., Operand]  # from the norms before it, to what attention's last map reads


def forward(plan: Plan, given: Tensors, results: Tensors, options: Options) -> None:
    require_kernels(plan, given)
    plan.graph_owner = given["query_weight"]
    sizes, weights, (rows, x) = given["x"].shape[:-1], LayerWeights.among(given), as_rows(plan, given["x"], options)
    condition, run, repeats = _shared(given["condition"], sizes)
    halves = weights.attention_condition, weights.transition_condition
    conditions = conditions_of(*as_rows(plan, condition, options), halves, options.eps, run, repeats)
    attend = attention_in(rows, sizes[:-1], Context.among(given), weights.attention, options)
    mask = None if given["update_mask"] is None else given["update_mask"].expand(sizes)
    transform(rows, x.tensor, [Layer(weights, conditions, attend)], mask, options.eps, results["y"])


def transform(
    rows: Rows, x: Tensor, layers: Sequence[Layer], mask: Tensor | None, eps: float, y: Tensor, chains: bool = False
) -> None:
    """`mask` is the transitions' updates'. `y` may be `x`. If it `chains`, the keys' norm reads the queries'."""
    total, update = y if y.dtype == torch.float32 else rows.plan.new(x.shape, torch.float32), None
    for weights, (*first, second), attend in layers:
        attended = attend(*adaptive_norm(rows, x, first, eps, update, chains=chains))
        shares = project_in_shares(rows, attended, joined(rows, [weights.attention.out_weight]))
        (z,), x = adaptive_norm(rows, x, [second], eps, Update(shares, first[0], None, total)), total
        hidden = project_swiglu(rows, z, joined(rows, weights.transition.factors))
        shares = project_in_shares(rows, hidden, joined(rows, [weights.transition.down_weight]))
        update = Update(shares, second, mask, total)
    assert update is not None
    adaptive_norm(rows, x, [], eps, update._replace(target=y))


def conditions_of(
    rows: Rows, s: View, halves: Sequence[ConditionWeights], eps: float, run: int, repeats: int
) -> list[Condition]:
    """For any number of layers, from two products. The norms' weights go into the maps that follow them."""
    normalize(rows, s, Norm(None, None, eps), standardized := new_operand(rows, s.width))
    maps = [weight for half in halves for weight in (half.scale_weight, half.shift_weight)]
    adapting = project(rows, standardized, joined(rows, maps, [half.condition_weight for half in halves]))
    convert(rows, [s], plain := new_operand(rows, s.width))
    openings = project(rows, plain, joined(rows, [half.opening_weight for half in halves]))
    return [
        Condition(scale, half.scale_bias, shift, opening, half.opening_bias, run, repeats)
        for half, scale, shift, opening in zip(halves, adapting[::2], adapting[1::2], openings, strict=True)
    ]


def _shared(condition: Tensor, sizes: torch.Size) -> tuple[Tensor, int, int]:
    """With its `run` and `repeats`. Samples share a condition's projections, if they are neighbouring dimensions."""
    condition = condition[(None,) * (len(sizes) + 1 - condition.dim())]
    shared = [axis for axis, size in enumerate(sizes) if condition.shape[axis] != size]
    if shared and condition.shape[shared[0] : shared[-1]].numel() > 1:
        condition, shared = condition.expand(*sizes, -1), []
    return condition, sizes[shared[-1] + 1 if shared else 0 :].numel(), math.prod(sizes[axis] for axis in shared)

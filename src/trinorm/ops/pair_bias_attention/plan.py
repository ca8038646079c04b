"""The steps of attention with a pair bias."""

from collections.abc import Sequence

import torch
from torch import Tensor

from trinorm.blocks.rows.gates import gated
from trinorm.blocks.rows.norms import normalize
from trinorm.blocks.rows.operands import Operand, as_operand
from trinorm.blocks.rows.pair_bias import pair_bias
from trinorm.blocks.rows.project import project, project_into
from trinorm.ops.attention.plan import Lines
from trinorm.ops.attention.problem import Problem
from trinorm.ops.attention.steps import attend
from trinorm.ops.attention.triton.mask import read_mask
from trinorm.ops.pair_bias_attention.reference import Context, Options
from trinorm.ops.pair_bias_attention.weights import AttentionWeights
from trinorm.runtime.plan.record import Plan, Tensors


def forward(plan: Plan, given: Tensors, results: Tensors, options: Options) -> None:
    require_kernels(plan, given)
    x, weights, arithmetic = plan.dense(given["x"]), AttentionWeights.among(given), options.arithmetic
    plan.graph_owner = weights.query_weight
    if given["norm_weight"] is None:
        z = as_operand(plan, [x], arithmetic)
    else:
        z = normalize(plan, x, given["norm_weight"], given["norm_bias"], None, options.eps, arithmetic)
    gated_values = attended(plan, z, x.shape[:-2], Context.among(given), weights, options)
    project_into(plan, gated_values, weights.out_weight, results["y"], arithmetic)


def require_kernels(plan: Plan, given: Tensors) -> None:
    plan.require(plan.backend == "triton", "it has portable kernels only")
    is_double = any(each is not None and each.dtype == torch.float64 for each in given.values())
    plan.require(not is_double, "the kernels take no float64")


def attended(
    plan: Plan, z: Operand, leading: Sequence[int], context: Context, weights: AttentionWeights, options: Options
) -> Operand:
    """The gated result of attention, before its last map."""
    arithmetic = options.arithmetic

    def by_head(rows: Tensor) -> Tensor:
        return rows.view(*leading, -1, options.heads, rows.shape[1] // options.heads).transpose(-3, -2)

    of_queries, of_keys = [weights.query_weight, weights.gate_weight], [weights.key_weight, weights.value_weight]
    if context.keys is None:
        q, gate, k, v = project(plan, z, of_queries + of_keys, arithmetic, weights.query_bias).unbind(1)
    else:
        q, gate = project(plan, z, of_queries, arithmetic, weights.query_bias).unbind(1)
        k, v = project(plan, as_operand(plan, [context.keys], arithmetic), of_keys, arithmetic).unbind(1)
    norm = weights.pair_norm_weight, weights.pair_norm_bias
    bias = pair_bias(plan, context.pair, *norm, weights.pair_weight, options.eps, arithmetic)
    out = plan.new(q.shape, q.dtype)
    _attend(plan, by_head(q), by_head(k), by_head(v), by_head(out), bias, context.mask, arithmetic)
    return gated(plan, gate, out, silu=False, arithmetic=arithmetic)


def _attend(
    plan: Plan, q: Tensor, k: Tensor, v: Tensor, out: Tensor, bias: Tensor, mask: Tensor | None, arithmetic: str
) -> None:
    lines = Lines(plan, q, bias, wants_bias=False)
    shape = (*lines.sizes, k.shape[-2])
    keys = read_mask(plan, None if mask is None else lines.read(mask[..., None, None, :])[:, :, 0, 0], shape)
    problem = Problem(lines.read(q), lines.read(k), lines.read(v), lines.bias, keys, q.shape[-1] ** -0.5, arithmetic)
    attend(plan, problem, written := lines.read(out), None)
    if written.untyped_storage() is not out.untyped_storage():
        ordered = out.permute(lines.order)
        plan.call(Tensor.copy_, ordered, written.view(ordered.shape))

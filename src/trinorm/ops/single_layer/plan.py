"""The steps of a layer. Its products store plain sums, and kernels that hold whole rows do all between them."""

import math

import torch
from torch import Tensor

from trinorm.ops.attention.plan import Lines
from trinorm.ops.attention.problem import Problem
from trinorm.ops.attention.steps import attend
from trinorm.ops.attention.triton.mask import read_mask
from trinorm.ops.single_layer.reference import FACTORS, Options
from trinorm.ops.single_layer.triton.gates import gated
from trinorm.ops.single_layer.triton.norms import normalize
from trinorm.ops.single_layer.triton.operands import Operand, as_operand
from trinorm.ops.single_layer.triton.pair_bias import pair_bias
from trinorm.ops.single_layer.triton.project import project, project_in_shares, project_into
from trinorm.ops.single_layer.triton.residual import Conditioning, Update, add_and_adapt
from trinorm.ops.single_layer.weights import HALVES
from trinorm.runtime.plan.record import Plan, Tensors


def forward(plan: Plan, given: Tensors, results: Tensors, options: Options) -> None:
    plan.require(plan.backend == "triton", "it has portable kernels only")
    plan.require(
        all(each is None or each.dtype != torch.float64 for each in given.values()), "the kernels take no float64"
    )
    plan.graph_owner = given["query_weight"]
    x, arithmetic = plan.dense(given["x"]), options.arithmetic
    if given["condition"] is None:
        weight, bias = given["norm_weight"], given["norm_bias"]
        z = as_operand(plan, [x], arithmetic) if weight is None else normalize(plan, x, weight, bias, None, options)
        project_into(plan, _attended(plan, z, given, options), given["out_weight"], results["y"], arithmetic)
        return

    conditioning, between = _conditioning(plan, given, options), plan.new(x.shape, torch.float32)
    z = add_and_adapt(plan, x, conditioning, 0, None, given["attention_scale_bias"], options)
    shares = project_in_shares(plan, _attended(plan, z, given, options), given["out_weight"], arithmetic)
    update = Update(shares, given["attention_opening_bias"], None, between)
    z = add_and_adapt(plan, x, conditioning, 1, update, given["transition_scale_bias"], options)

    maps = [given[f"{name}_weight"] for name in FACTORS if given[f"{name}_weight"] is not None]
    hidden = gated(plan, *project(plan, z, maps, arithmetic).unbind(1), silu=True, arithmetic=arithmetic)
    shares = project_in_shares(plan, hidden, given["down_weight"], arithmetic)
    mask = None if given["update_mask"] is None else given["update_mask"].expand(x.shape[:-1])
    update = Update(shares, given["transition_opening_bias"], mask, results["y"])
    add_and_adapt(plan, between, conditioning, 2, update, None, options)


def _conditioning(plan: Plan, given: Tensors, options: Options) -> Conditioning:
    """Samples that share a condition share its projections, if they are neighbouring dimensions."""
    sizes, condition = given["x"].shape[:-1], given["condition"]
    condition = condition[(None,) * (len(sizes) + 1 - condition.dim())]
    shared = [axis for axis, size in enumerate(sizes) if condition.shape[axis] != size]
    if shared and condition.shape[shared[0] : shared[-1]].numel() > 1:
        condition, shared = condition.expand(*sizes, -1), []
    first, second = (given[f"{half}_condition_weight"] for half in HALVES)
    maps = [f"{half}_{name}" for half in HALVES for name in ("scale", "shift")] + [f"{half}_opening" for half in HALVES]
    operand = normalize(plan, condition, first, None, second, options)
    projections = project(plan, operand, [given[f"{name}_weight"] for name in maps], options.arithmetic)
    run = sizes[shared[-1] + 1 if shared else 0 :].numel()
    return Conditioning(projections, run, math.prod(sizes[axis] for axis in shared))


def _attended(plan: Plan, z: Operand, given: Tensors, options: Options) -> Operand:
    """The gated result of attention, before its last map."""
    leading, arithmetic = given["x"].shape[:-2], options.arithmetic

    def projected(rows: Operand, *names: str) -> tuple[Tensor, ...]:
        bias = given["query_bias"] if names[0] == "query" else None
        return project(plan, rows, [given[f"{name}_weight"] for name in names], arithmetic, bias).unbind(1)

    def by_head(rows: Tensor) -> Tensor:
        return rows.view(*leading, -1, options.heads, rows.shape[1] // options.heads).transpose(-3, -2)

    if given["keys"] is None:
        q, gate, k, v = projected(z, "query", "gate", "key", "value")
    else:
        q, gate = projected(z, "query", "gate")
        k, v = projected(as_operand(plan, [given["keys"]], arithmetic), "key", "value")
    out = plan.new(q.shape, q.dtype)
    _attend(
        plan,
        by_head(q),
        by_head(k),
        by_head(v),
        by_head(out),
        pair_bias(plan, given, options),
        given["mask"],
        arithmetic,
    )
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

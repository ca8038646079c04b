"""The steps of a layer. Only those under `plan.once` read its weights, so the others are the same for every layer."""

import functools
import pkgutil
from typing import Any

import torch
from torch import Tensor

from trinorm.blocks.pairs import batched
from trinorm.blocks.rows.norm import Norm, normalize
from trinorm.blocks.rows.operands import new_operand
from trinorm.blocks.rows.pair_bias import pair_bias
from trinorm.blocks.rows.project import joined, project_into, project_swiglu
from trinorm.blocks.rows.rows import Rows
from trinorm.blocks.triton.pack import Piece, pack, packing_together
from trinorm.ops.pair_bias_attention.plan import as_rows, attend_to_all, attended
from trinorm.ops.pair_bias_attention.weights import AttentionWeights
from trinorm.ops.pairformer.parts import PAIR_PARTS, Options, part_call
from trinorm.ops.portable import require_kernels
from trinorm.runtime.plan.record import Plan, Tensors


def forward(plan: Plan, given: Tensors, results: Tensors, options: Options) -> None:
    z, s = results["new_z"], results["new_s"]
    require_kernels(plan, given, on_hopper=True)
    plan.require(all(each is None or each is plan.dense(each) for each in (z, s)), "in place it needs dense rows")
    with packing_together(plan):
        x = given["z"]
        for part, operation in PAIR_PARTS.items():
            own, settings = part_call(part, given, options, x)
            planner = pkgutil.resolve_name(f"{operation.planners}:forward")
            plan.part(planner, own, {"y": z, **dict.fromkeys(operation.kept)}, settings)
            x = z
        if s is not None:
            middle = plan.new(s.shape, s.dtype)
            plan.part(_attention, *part_call("single_attention", given, options, z, plan.dense(given["s"])), middle)
            plan.part(_transition, *part_call("single_transition", given, options, z, middle), s)


def _attention(plan: Plan, given: Tensors, options: Any, result: Tensor) -> None:
    x, weights = given["x"], AttentionWeights.among(given)
    plan.require(weights.pair_norm_weight is not None and weights.pair_weight is not None, "it projects normed pairs")
    bias = _pair_bias(plan, batched(plan, given["pair"]), weights, options)
    leading, bias = x.shape[:-2], bias.view(*x.shape[:-2], *bias.shape[1:])
    core = functools.partial(attend_to_all, plan, leading, given["mask"], bias, options.heads, options.arithmetic)
    rows, normalized = _normalized(plan, given, options)
    values = attended(rows, weights._replace(query_bias=_packed(rows, weights.query_bias)), core, normalized)
    project_into(rows, values, joined(rows, [weights.out_weight]), result, x)


def _pair_bias(plan: Plan, z: Tensor, weights: Any, options: Any) -> Tensor:
    (heads, width), eps, arithmetic = weights.pair_weight.shape, options.eps, options.arithmetic
    norm, weight = plan.new((2, width), torch.float32), plan.new((heads, width), torch.float32)
    pieces = [Piece(weights.pair_norm_weight, norm[0]), Piece(weights.pair_norm_bias, norm[1])]
    pack(plan, [*pieces, Piece(weights.pair_weight, weight)], arithmetic)
    if plan.backend == "hopper" and width in (64, 128) and heads <= 16:
        # Older Tritons have no Gluon.
        from trinorm.ops.pairformer.hopper.pair_bias import pair_bias as on_hopper

        return on_hopper(plan, z, norm, weight, eps, arithmetic)
    return pair_bias(plan, z, Norm(norm[0], norm[1], eps), weight, arithmetic)


def _transition(plan: Plan, given: Tensors, options: Any, result: Tensor) -> None:
    has_biases = any(given[f"{name}_bias"] is not None for name in ("gate", "up", "down"))
    plan.require(
        given["gate_weight"] is not None and not has_biases, "its single transition is a SwiGLU without biases"
    )
    rows, normalized = _normalized(plan, given, options)
    hidden = project_swiglu(rows, normalized, joined(rows, [given["gate_weight"], given["up_weight"]]))
    down, x, mask = joined(rows, [given["down_weight"]]), given["x"], given["mask"]
    project_into(rows, hidden, down, result, x if mask is None else None)
    if mask is not None:
        plan.call(lambda y, x, mask: torch.addcmul(x, y, mask[..., None], out=y), result, x, mask)


def _normalized(plan: Plan, given: Tensors, options: Any) -> Any:
    rows, x = as_rows(plan, given["x"], options)
    norm = Norm(_packed(rows, given["norm_weight"]), _packed(rows, given["norm_bias"]), options.eps)
    normalize(rows, x, norm, result := new_operand(rows, x.width))
    return rows, result


def _packed(rows: Rows, vector: Tensor | None) -> Any:
    if vector is None:
        return None
    pack(rows.plan, [Piece(vector, target := rows.plan.new(vector.shape, torch.float32))], rows.arithmetic)
    return target

"""The steps of attention with a pair bias."""

import functools
from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from trinorm.blocks.rows.norm import Norm, convert, normalize
from trinorm.blocks.rows.operands import Operand, new_operand
from trinorm.blocks.rows.pair_bias import pair_bias
from trinorm.blocks.rows.project import joined, project, project_into
from trinorm.blocks.rows.rows import Rows
from trinorm.blocks.rows.views import View, matrix
from trinorm.ops.attention.plan import Lines
from trinorm.ops.attention.problem import Problem, has_aligned_rows
from trinorm.ops.attention.triton.forward import forward as attend_portably
from trinorm.ops.attention.triton.halves import attend_in_halves
from trinorm.ops.attention.triton.mask import read_mask
from trinorm.ops.pair_bias_attention.reference import Context, Options
from trinorm.ops.pair_bias_attention.weights import AttentionWeights
from trinorm.ops.portable import require_kernels
from trinorm.runtime.plan.record import Plan, Tensors


def forward(plan: Plan, given: Tensors, results: Tensors, options: Options) -> None:
    require_kernels(plan, given)
    weights, (rows, x) = AttentionWeights.among(given), as_rows(plan, given["x"], options)
    plan.graph_owner = weights.query_weight
    z = new_operand(rows, x.width)
    if given["norm_weight"] is None:
        convert(rows, [x], z)
    else:
        normalize(rows, x, Norm(given["norm_weight"], given["norm_bias"], options.eps), z)
    gated_values = attention_in(rows, given["x"].shape[:-2], Context.among(given), weights, options)(z)
    project_into(rows, gated_values, joined(rows, [weights.out_weight]), results["y"])


def as_rows(plan: Plan, tensor: Tensor, options: Options) -> tuple[Rows, View]:
    flat = plan.dense(tensor).view(-1, tensor.shape[-1])
    return Rows.of_matrix(plan, options.arithmetic, len(flat), may_split=True), matrix(flat)


def attention_in(
    rows: Rows, leading: Sequence[int], context: Context, weights: AttentionWeights, options: Options
) -> Callable[[Operand], Operand]:
    """`attended`, for a call that has all the keys of each query side by side."""
    bias = laid_out_bias(rows, context.pair, weights, options.eps)
    core = functools.partial(attend_to_all, rows.plan, leading, context.mask, bias, options.heads, options.arithmetic)
    keys = None
    if context.keys is not None:
        key_rows, source = as_rows(rows.plan, context.keys, options)
        convert(key_rows, [source], operand := new_operand(key_rows, source.width))
        keys = key_rows, operand
    return functools.partial(attended, rows, weights, core, keys=keys)


def laid_out_bias(rows: Rows, pair: Tensor, weights: AttentionWeights, eps: float) -> Tensor:
    norm = None if weights.pair_norm_weight is None else Norm(weights.pair_norm_weight, weights.pair_norm_bias, eps)
    with rows.plan.once():
        return pair_bias(rows.plan, pair, norm, weights.pair_weight, rows.arithmetic)


def attended(
    rows: Rows,
    weights: AttentionWeights,
    core: Callable[..., None],
    z: Operand,
    keys: tuple[Rows, Operand] | None = None,
) -> Operand:
    """The gated result of attention, before its last map. `core` takes q, k, v, the gates and its result, as rows."""
    of_queries, of_keys = [weights.query_weight, weights.gate_weight], [weights.key_weight, weights.value_weight]
    if keys is None:
        q, gates, k, v = project(rows, z, joined(rows, of_queries + of_keys), weights.query_bias)
    else:
        q, gates = project(rows, z, joined(rows, of_queries), weights.query_bias)
        k, v = project(*keys, joined(rows, of_keys))
    result = new_operand(rows, q.shape[1])
    if isinstance(result, Tensor) and result.shape[1] == q.shape[1]:
        core(q, k, v, gates, result[: rows.count])
    else:
        core(q, k, v, gates, out := rows.plan.new(q.shape, q.dtype))
        convert(rows, [matrix(out)], result)
    return result


def attend_to_all(
    plan: Plan, leading: Sequence[int], mask: Tensor | None, bias: Tensor, heads: int, arithmetic: str, *rows: Tensor
) -> None:
    q, k, v, gates, out = (each.view(*leading, -1, heads, each.shape[1] // heads).transpose(-3, -2) for each in rows)
    lines = Lines(plan, q, bias, wants_bias=False)
    shape = (*lines.sizes, k.shape[-2])
    with plan.once():
        keys = read_mask(plan, None if mask is None else lines.read(mask[..., None, None, :])[:, :, 0, 0], shape)
    problem = Problem(lines.read(q), lines.read(k), lines.read(v), lines.bias, keys, q.shape[-1] ** -0.5, arithmetic)
    written, gates = lines.read(out), lines.read(gates)
    if plan.backend == "hopper" and q.shape[-1] <= 64 and q.shape[-1] % 8 == 0 and has_aligned_rows(lines.bias):
        # Older Tritons have no Gluon.
        from trinorm.ops.pair_bias_attention.hopper.tokens import attend

        attend(plan, problem, written, gates)
    elif q.dtype == torch.float32:
        attend_in_halves(plan, problem, written, gates)
    else:
        attend_portably(plan, problem, written, None, gates)
    if written.untyped_storage() is not out.untyped_storage():
        ordered = out.permute(lines.order)
        plan.call(Tensor.copy_, ordered, written.view(ordered.shape))

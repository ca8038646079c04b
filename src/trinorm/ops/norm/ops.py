"""The norm as autograd and the compiler see it.

Eager calls on plain tensors take `eager_runner`, whose `autograd.Function` costs a fraction of a custom operator's
dispatch. Tracers get the operators. Both save the same tensors and share one backward.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch._C._functorch import is_legacy_batchedtensor

from trinorm.ops.norm import reference, routes
from trinorm.ops.norm.formula import Formula, Wanted
from trinorm.runtime.backend import Runner
from trinorm.runtime.tracing import PLAIN_TYPES, is_traced, needs_reference

_OPERANDS = "Tensor? weight, Tensor? bias"
_FORMULA = (
    "int dims, int input_axis, int output_axis, bool center, float eps, float weight_offset, "
    "ScalarType out_dtype, ScalarType? sum_dtype"
)
_WANTED = "ScalarType? input_dtype, ScalarType? residual_dtype, ScalarType? weight_dtype, ScalarType? bias_dtype"


def eager_runner(tensors: Sequence[Any], formula: Formula, *, inplace: bool, training: bool) -> Runner:
    """`run(input, residual, weight, bias) -> (output, sum, ...)` for plain tensors like these four."""
    if inplace:
        return routes.forward_inplace(tensors, formula)
    route = routes.forward(tensors, formula, statistics=training)
    if not training:
        return route.__call__
    if route.backend == "torch":
        return lambda input, residual, weight, bias: reference.norm(input, residual, weight, bias, formula)
    return lambda *tensors: _Norm.apply(*tensors, formula, route)


def traced(
    input: Tensor, residual: Tensor | None, weight: Tensor | None, bias: Tensor | None, formula: Formula, inplace: bool
) -> tuple[Tensor, Tensor | None]:
    if inplace:
        total = norm_inplace(input, residual, weight, bias, *formula)
        return input, total if residual is None else residual
    output, total, _ = norm(input, residual, weight, bias, *formula)
    return output, None if formula.sum_dtype is None else total


class _Norm(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, input: Tensor, residual: Any, weight: Any, bias: Any, formula: Formula, run: Runner) -> Any:
        output, total, statistics = run(input, residual, weight, bias)
        _save(ctx, (input, residual, weight, bias), formula, total, statistics)
        return output, total

    @staticmethod
    def backward(ctx: Any, grad_output: Tensor | None, grad_sum: Tensor | None) -> Any:
        return *_gradients(ctx, grad_output, grad_sum), None, None


def _save(ctx: Any, tensors: Sequence[Any], formula: Formula, total: Tensor | None, statistics: Tensor) -> None:
    ctx.set_materialize_grads(False)
    # Were the sum to need a gradient for the weight's sake, every later layer would compute one for it.
    is_constant = total is not None and not any(ctx.needs_input_grad[:2])
    ctx.mark_non_differentiable(*([statistics, total] if is_constant else [statistics]))
    ctx.save_for_backward(tensors[0] if formula.sum_dtype is None else total, tensors[2], statistics)
    ctx.formula = formula
    ctx.dtypes = [None if tensor is None else tensor.dtype for tensor in tensors]


def _gradients(ctx: Any, grad_output: Tensor | None, grad_sum: Tensor | None) -> tuple[Any, ...]:
    formula = ctx.formula
    dx_dtype, dr_dtype, dw_dtype, db_dtype = (
        dtype if needed else None for dtype, needed in zip(ctx.dtypes, ctx.needs_input_grad, strict=False)
    )
    if formula.sum_dtype is None:
        grad_sum = None
    if grad_output is None:
        passed = [None if grad_sum is None or dtype is None else grad_sum.to(dtype) for dtype in (dx_dtype, dr_dtype)]
        return *passed, None, None

    # The input and the residual have the same gradient, which is written twice only for two dtypes.
    first = dx_dtype or dr_dtype
    wanted = Wanted(first, None if dr_dtype == first else dr_dtype, dw_dtype, db_dtype)
    rows, weight, statistics = ctx.saved_tensors
    tensors = (grad_output, grad_sum, rows, weight, statistics)
    is_transformed = torch.is_grad_enabled() or needs_reference() or _is_batched(grad_output) or _is_batched(grad_sum)
    if not is_transformed and is_traced():
        results = norm_backward(*tensors, *formula, *wanted)
        dx, dr, dw, db = (None if dtype is None else result for result, dtype in zip(results, wanted, strict=True))
    elif not is_transformed and all(type(tensor) in PLAIN_TYPES for tensor in tensors):
        dx, dr, dw, db = routes.backward(tensors, formula, wanted)(*tensors)
    else:
        dx, dr, dw, db = reference.gradients(grad_output, grad_sum, rows, weight, formula, wanted)
    return dx_dtype and dx, dr_dtype and (dx if dr is None else dr), dw, db


def _is_batched(gradient: Tensor | None) -> bool:
    """`autograd.grad(is_grads_batched=True)` passes tensors that look plain, and have no storage of their own."""
    return gradient is not None and is_legacy_batchedtensor(gradient)


def _or_empty(like: Tensor, results: Sequence[Tensor | None]) -> tuple[Tensor, ...]:
    """An operator cannot return None."""
    return tuple(like.new_empty(0) if result is None else result for result in results)


@torch.library.custom_op(
    "trinorm::norm",
    mutates_args=(),
    schema=f"(Tensor input, Tensor? residual, {_OPERANDS}, {_FORMULA}) -> (Tensor, Tensor, Tensor)",
)
def norm(*arguments: Any) -> tuple[Tensor, ...]:
    tensors = arguments[:4]
    return _or_empty(tensors[0], routes.forward(tensors, Formula(*arguments[4:]), statistics=True)(*tensors))


@norm.register_fake
def _(input: Tensor, *arguments: Any) -> tuple[Tensor, ...]:
    formula = Formula(*arguments[3:])
    output = input.new_empty(formula.output_shape(input.shape), dtype=formula.out_dtype)
    total = None if formula.sum_dtype is None else input.new_empty(input.shape, dtype=formula.sum_dtype)
    statistics = input.new_empty(formula.statistics_shape(input.shape), dtype=torch.float32)
    return _or_empty(input, (output, total, statistics))


def _save_for_operator(ctx: Any, inputs: Sequence[Any], output: Sequence[Tensor]) -> None:
    _save(ctx, inputs[:4], Formula(*inputs[4:]), output[1], output[2])


def _operator_backward(ctx: Any, grad_output: Tensor | None, grad_sum: Tensor | None, _: Any) -> tuple[Any, ...]:
    return *_gradients(ctx, grad_output, grad_sum), *(None for _ in Formula._fields)


norm.register_autograd(_operator_backward, setup_context=_save_for_operator)


@torch.library.custom_op(
    "trinorm::norm_inplace",
    mutates_args=("input", "residual"),
    schema=f"(Tensor(a!) input, Tensor(b!)? residual, {_OPERANDS}, {_FORMULA}) -> Tensor",
)
def norm_inplace(*arguments: Any) -> Tensor:
    """Returns the sum where there is no residual to hold it."""
    tensors = arguments[:4]
    _, total, _ = routes.forward_inplace(tensors, Formula(*arguments[4:]))(*tensors)
    return total if tensors[1] is None else tensors[0].new_empty(0)


@norm_inplace.register_fake
def _(input: Tensor, residual: Tensor | None, *arguments: Any) -> Tensor:
    sum_dtype = Formula(*arguments[2:]).sum_dtype
    return input.new_empty(input.shape, dtype=sum_dtype) if residual is None else input.new_empty(0)


@torch.library.custom_op(
    "trinorm::norm_backward",
    mutates_args=(),
    schema=(
        f"(Tensor grad_output, Tensor? grad_sum, Tensor rows, Tensor? weight, Tensor statistics, {_FORMULA}, {_WANTED})"
        " -> (Tensor, Tensor, Tensor, Tensor)"
    ),
)
def norm_backward(*arguments: Any) -> tuple[Tensor, ...]:
    tensors, formula, wanted = arguments[:5], Formula(*arguments[5:-4]), Wanted(*arguments[-4:])
    return _or_empty(tensors[2], routes.backward(tensors, formula, wanted)(*tensors))


@norm_backward.register_fake
def _(*arguments: Any) -> tuple[Tensor, ...]:
    rows, formula, wanted = arguments[2], Formula(*arguments[5:-4]), Wanted(*arguments[-4:])
    pairs = zip(formula.gradient_shapes(rows.shape), wanted, strict=True)
    return _or_empty(rows, [None if dtype is None else rows.new_empty(shape, dtype=dtype) for shape, dtype in pairs])

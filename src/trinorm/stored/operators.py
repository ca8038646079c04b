"""The operators of the first release, which exported programs name. Each calls today's."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from trinorm.ops.norm.api import NORM
from trinorm.ops.triangle_multiply.api import TRIANGLE_MULTIPLY
from trinorm.ops.triangle_multiply.weights import NAMES
from trinorm.runtime.plan.record import Shape
from trinorm.runtime.torch.gradients import traced_backward

_NORM = (
    "int dims, int input_axis, int output_axis, bool center, float eps, float weight_offset, "
    "ScalarType out_dtype, ScalarType? sum_dtype"
)
_UPDATE = (
    "bool incoming, bool gate_before, float eps, bool add_input, str arithmetic, ScalarType out_dtype, bool low_memory"
)

_library = torch.library.Library("trinorm", "FRAGMENT")
_today = torch.ops.trinorm


def _operator(schema: str) -> Callable[[Any], None]:
    return lambda function: _library.impl(_library.define(schema), function, "CompositeImplicitAutograd")


def _ungated(arguments: Sequence[Any]) -> tuple[Any, ...]:
    return *arguments[:4], None, *NORM.options(*arguments[4:])


@_operator(f"norm(Tensor input, Tensor? residual, Tensor? weight, Tensor? bias, {_NORM}) -> (Tensor, Tensor, Tensor)")
def _norm(*arguments: Any) -> Any:
    return _today.norm_forward(*_ungated(arguments), True)


@_operator(f"norm_inplace(Tensor(a!) input, Tensor(b!)? residual, Tensor? weight, Tensor? bias, {_NORM}) -> Tensor")
def _norm_inplace(*arguments: Any) -> Any:
    return _today.norm_overwrite(*_ungated(arguments))[1]


@_operator(
    f"norm_backward(Tensor grad_output, Tensor? grad_sum, Tensor rows, Tensor? weight, Tensor statistics, {_NORM}, "
    "ScalarType? input_dtype, ScalarType? residual_dtype, ScalarType? weight_dtype, ScalarType? bias_dtype)"
    " -> (Tensor, Tensor, Tensor, Tensor)"
)
def _norm_backward(dy: Tensor, ds: Any, rows: Tensor, weight: Any, statistics: Tensor, *others: Any) -> Any:
    options = NORM.options(*others[:-4])
    sizes = [rows.shape] * 2 + [options.normalized_shape(rows.shape)] * 2
    wanted = [dtype and Shape(shape, dtype) for shape, dtype in zip(sizes, others[-4:], strict=True)]
    gradients = traced_backward[NORM]([rows, weight, statistics, dy, ds], [*wanted, None], options)
    return tuple(rows.new_empty(0) if gradient is None else gradient for gradient in gradients[:4])


@_operator(f"triangle_multiply(Tensor x, Tensor? mask, Tensor?[] weights, {_UPDATE}) -> Tensor")
def _update(x: Tensor, mask: Any, weights: Sequence[Any], *options: Any) -> Any:
    return _today.triangle_multiply_forward(x, mask, *weights, None, *options, False)[0]


@_operator(f"triangle_multiply_(Tensor(a!) x, Tensor? mask, Tensor?[] weights, {_UPDATE}) -> ()")
def _update_in_place(x: Tensor, mask: Any, weights: Sequence[Any], *options: Any) -> None:
    _today.triangle_multiply_overwrite(x, mask, *weights, None, *options)


@_operator(
    f"triangle_multiply_training(Tensor x, Tensor? mask, Tensor? {', Tensor? '.join(NAMES)}, {_UPDATE})"
    " -> (Tensor, Tensor, Tensor)"
)
def _update_for_training(*arguments: Any) -> Any:
    return _today.triangle_multiply_forward(*arguments[: 2 + len(NAMES)], None, *arguments[2 + len(NAMES) :], True)


@_operator(
    "triangle_multiply_backward(Tensor dy, Tensor[] kept, bool[] wanted, Tensor x, Tensor? mask, Tensor?[] weights, "
    f"{_UPDATE}) -> Tensor[]"
)
def _update_backward(dy: Tensor, kept: Any, wanted: Any, x: Tensor, mask: Any, weights: Any, *others: Any) -> Any:
    options = TRIANGLE_MULTIPLY.options(*others)._replace(low_memory=not kept)
    dx, *dw = (Shape(t.shape, t.dtype) if want else None for t, want in zip((x, *weights), wanted, strict=True))
    given = [x, mask, *weights, None, *(kept or (None, None)), dy]
    gradients = traced_backward[TRIANGLE_MULTIPLY](given, [dx, None, *dw, None], options)
    return [gradient for gradient in gradients if gradient is not None]

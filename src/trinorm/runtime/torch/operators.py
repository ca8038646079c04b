"""An operation's custom operators, `trinorm::NAME_forward`, `NAME_overwrite` and `NAME_gradients`.

Their schemas follow from its inputs and options. An operator cannot return None, so an absent result is empty.
Those of a private operation are in `trinorm_private::`, serve the compiler alone, and may change with any release.
"""

import typing
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from trinorm.runtime.operation import Operation
from trinorm.runtime.plan import passes
from trinorm.runtime.plan.record import Shape, Tensors
from trinorm.runtime.torch.gradients import Saving, traced_backward

_SCHEMA_TYPES = {bool: "bool", int: "int", float: "float", str: "str", torch.dtype: "ScalarType"}
_SCHEMA_TYPES |= {kind | None: f"{name}?" for kind, name in _SCHEMA_TYPES.items()}  # type: ignore[misc]


def register_operators(operation: Operation) -> Callable[[Tensors, Any, bool, bool], Sequence[Any]]:
    """Returns the function from the inputs, the options, `inplace` and `training` to the outputs."""
    hints = typing.get_type_hints(operation.options)
    options_schema = ", ".join(f"{_SCHEMA_TYPES[kind]} {name}" for name, kind in hints.items())
    forward = _forward_operator(operation, options_schema)
    overwrite: Any = _overwriting_operator(operation, options_schema) if operation.overwrites else None
    traced_backward[operation] = _gradients_operator(operation, options_schema)

    def run(inputs: Tensors, options: Any, inplace: bool, training: bool) -> Sequence[Any]:
        shapes, targets = operation.shapes(inputs, options), operation.overwritten(inputs) if inplace else {}
        results = overwrite(*inputs.values(), *options) if inplace else forward(*inputs.values(), *options, training)
        results = (results,) if isinstance(results, Tensor) else results
        return [
            inputs[targets[name]] if name in targets else None if shapes[name] is None else results[index]
            for index, name in enumerate(operation.outputs)
        ]

    return run


def _forward_operator(operation: Operation, options_schema: str) -> Any:
    # Autograd overlooks the tensors in a list that also holds None, so each input is an argument.
    inputs_schema = ", ".join(f"Tensor? {name}" for name in operation.inputs)
    names, output_count = (*operation.outputs, *operation.kept), len(operation.outputs)
    schema = f"({inputs_schema}, {options_schema}, bool training) -> {_returning(len(names))}"

    def shapes_of(arguments: Sequence[Any]) -> list[Any]:
        call = operation.forward_call(*_unpack(operation, arguments[:-1]), training=arguments[-1])
        return list(call.results.values())

    @torch.library.custom_op(f"{operation.operator_prefix}_forward", mutates_args=(), schema=schema)
    def forward(*arguments: Any) -> Any:
        return _returned(arguments[0], _run_forward(operation, arguments[:-1], training=arguments[-1], inplace=False))

    @forward.register_fake
    def _(*arguments: Any) -> Any:
        return _returned(arguments[0], [shape and _new(arguments[0], shape) for shape in shapes_of(arguments)])

    def save(ctx: Any, inputs: Sequence[Any], output: Any) -> None:
        given, options = _unpack(operation, inputs[:-1])
        returned = [output] if len(names) == 1 else output
        results = [shape and result for shape, result in zip(shapes_of(inputs), returned, strict=True)]
        ctx.is_output = [result is not None for result in results[:output_count]]
        constant = [each for index, each in enumerate(returned) if index >= output_count or results[index] is None]
        saving = Saving(operation, given, options, has_kept=inputs[-1])
        saving.save(ctx, [*given.values(), *results], ctx.needs_input_grad, constant)

    def backward(ctx: Any, *upstream: Any) -> tuple[Any, ...]:
        upstream = tuple(each if is_output else None for each, is_output in zip(upstream, ctx.is_output, strict=False))
        gradients = ctx.saving.gradients(ctx, upstream, ctx.needs_input_grad)
        return *gradients, *[None] * (len(operation.options._fields) + 1)

    forward.register_autograd(backward, setup_context=save)
    return forward


def _overwriting_operator(operation: Operation, options_schema: str) -> Any:
    """It returns the outputs that found no input to overwrite."""
    targets = tuple(operation.overwrites.values())
    inputs_schema = ", ".join(
        f"Tensor({name}!)? {name}" if name in targets else f"Tensor? {name}" for name in operation.inputs
    )
    schema = f"({inputs_schema}, {options_schema}) -> {_returning(len(operation.outputs))}"

    def shapes_of(arguments: Sequence[Any]) -> list[Shape | None]:
        results = operation.forward_call(*_unpack(operation, arguments), inplace=True).results
        return [shape if isinstance(shape := results[name], Shape) else None for name in operation.outputs]

    @torch.library.custom_op(f"{operation.operator_prefix}_overwrite", mutates_args=targets, schema=schema)
    def overwrite(*arguments: Any) -> Any:
        results = _run_forward(operation, arguments, training=False, inplace=True)
        returned = [None if any(result is each for each in arguments) else result for result in results]
        return _returned(arguments[0], returned[: len(operation.outputs)])

    @overwrite.register_fake
    def _(*arguments: Any) -> Any:
        return _returned(arguments[0], [shape and _new(arguments[0], shape) for shape in shapes_of(arguments)])

    return overwrite


def _gradients_operator(operation: Operation, options_schema: str) -> Any:
    """`wanted` shows each gradient's shape and dtype, by a tensor that has one element in memory."""
    schema = f"(Tensor?[] given, Tensor?[] wanted, {options_schema}) -> Tensor[]"

    @torch.library.custom_op(f"{operation.operator_prefix}_gradients", mutates_args=(), schema=schema)
    def gradients(given: Sequence[Any], wanted: Sequence[Any], *values: Any) -> list[Tensor]:
        options, tensors = operation.options(*values), list(given)
        shapes = [None if like is None else Shape(like.shape, like.dtype) for like in wanted]

        def plan() -> Any:
            names = (*operation.saved_names(options), *operation.upstream_names())
            named: Mapping[str, Any] = dict(zip(operation.inputs, shapes, strict=True))
            return passes.backward(operation, dict(zip(names, tensors, strict=True)), options, named)

        results = passes.run_cached((operation, options, *shapes), tensors, plan)
        pairs = [(like, result) for like, result in zip(wanted, results, strict=True) if like is not None]
        found = [like.new_zeros(like.shape) if result is None else result for like, result in pairs]
        # By the reference, a residual's gradient is the upstream one itself, which an operator may not return.
        held = [tensor.untyped_storage() for tensor in given if tensor is not None]
        return [each.clone() if any(each.untyped_storage() is other for other in held) else each for each in found]

    @gradients.register_fake
    def _(given: Sequence[Any], wanted: Sequence[Any], *values: Any) -> list[Tensor]:
        return [like.new_empty(like.shape) for like in wanted if like is not None]

    def run(given: list[Any], shapes: list[Shape | None], options: Any) -> list[Any]:
        first = next(tensor for tensor in given if tensor is not None)
        wanted = [shape and first.new_empty((), dtype=shape.dtype).expand(shape.sizes) for shape in shapes]
        results = iter(gradients(given, wanted, *options))
        return [shape and next(results) for shape in shapes]

    return run


def _run_forward(operation: Operation, arguments: Sequence[Any], *, training: bool, inplace: bool) -> list[Any]:
    inputs, options = _unpack(operation, arguments)
    return passes.run_cached(
        (operation, options, training, inplace, "operator"),
        list(inputs.values()),
        lambda: passes.forward(operation, inputs, options, training=training, inplace=inplace, is_operator=True),
    )


def _unpack(operation: Operation, arguments: Sequence[Any]) -> tuple[Tensors, Any]:
    count = len(operation.inputs)
    return dict(zip(operation.inputs, arguments[:count], strict=True)), operation.options(*arguments[count:])


def _returning(count: int) -> str:
    return "Tensor" if count == 1 else f"({', '.join(['Tensor'] * count)})"


def _returned(like: Tensor, results: Sequence[Tensor | None]) -> Any:
    present = tuple(like.new_empty(0) if result is None else result for result in results)
    return present[0] if len(present) == 1 else present


def _new(like: Tensor, shape: Shape) -> Tensor:
    return like.new_empty(shape.sizes, dtype=shape.dtype)

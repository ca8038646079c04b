"""The one tie to PyTorch: an operation's eager path, autograd, operators, fake tensors, in-place rules and fallbacks.

| The call | Runs |
|---|---|
| Plain tensors | Its cached plan, inside an `autograd.Function` if it needs a gradient. An operator would cost more host time than small kernels take. |
| Under a tracer, where kernels may serve | The custom operators, which run the same plans. An export of a private operation gets the reference. |
| With a gradient, but no backward planner | The operation's composed form. |
| With a DTensor | The operation's sharded form. |
| Any other: transforms, ONNX, subclasses, second derivatives | The reference. |
"""  # noqa: E501

import functools
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import torch
from torch import Tensor, is_grad_enabled
from torch.compiler import is_compiling
from torch.utils.checkpoint import checkpoint

from trinorm.runtime.arithmetic import autocast_dtype, product_flags, resolved
from trinorm.runtime.attempt import before_reference, commit
from trinorm.runtime.backend import (
    TORCH_IS_REQUESTED,
    backend_setting,
    invariance_setting,
    is_interpreting,
    requested_backend,
)
from trinorm.runtime.internals import dispatch_mode_count, is_exporting, is_tracers_own, is_transformed, may_autocast
from trinorm.runtime.operation import Operation
from trinorm.runtime.plan import passes
from trinorm.runtime.plan.cache import cached, describe, keep
from trinorm.runtime.plan.record import Tensors
from trinorm.runtime.signals import raise_if_interruption
from trinorm.runtime.torch.gradients import Saving, differentiable
from trinorm.runtime.torch.operators import register_operators
from trinorm.runtime.torch.tracing import PLAIN_TYPES, are_plain_types, has_dtensor, is_traced, needs_reference

# From the inputs in order, the other arguments and `inplace`, to the outputs in order. Further values may follow them.
Tied = Callable[..., Sequence[Any]]

_NOT_PLAIN = "an argument is not a plain tensor or number"


class NeedsGradient(ValueError, RuntimeError):
    """An in-place call was asked for a gradient."""


@functools.cache
def tie(operation: Operation) -> Tied:
    through_operators: Any = register_operators(operation) if operation.has_operators else None
    has_products = "arithmetic" in operation.options._fields

    def run(tensors: Sequence[Any], arguments: tuple[Any, ...], inplace: bool = False) -> Sequence[Any]:
        # Small calls are bound by this function, so it checks each kind of call only once.
        if (
            is_compiling()
            or dispatch_mode_count()
            or is_transformed(tensors)
            or not are_plain_types(map(type, tensors))
        ):
            return run_unplanned(tensors, arguments, inplace)
        try:
            key = (
                operation,
                arguments,
                inplace,
                is_grad_enabled(),
                may_autocast() and autocast_dtype(tensors[0]),
                has_products and product_flags(),
                backend_setting(),
                invariance_setting(),
                *describe(tensors),
            )
            planned = cached(key)
        except (TypeError, RuntimeError) as error:
            raise_if_interruption(error)
            # An argument that cannot be hashed, or a tensor without strides or storage. The checks name a bad one.
            inputs, options = _checked(operation, tensors, arguments, inplace)
            return _run_reference(operation, inputs, options, inplace, _NOT_PLAIN)
        if planned is None:
            # A number that comes as a tensor can change without changing its hash.
            is_constant = not any(isinstance(argument, Tensor) for argument in arguments)
            planned = _plan(operation, *_checked(operation, tensors, arguments, inplace), inplace, is_constant and key)
        try:
            return planned([*tensors])
        except torch.OutOfMemoryError as error:
            raise passes.out_of_memory(operation, error) from error

    def run_unplanned(tensors: Sequence[Any], arguments: tuple[Any, ...], inplace: bool) -> Sequence[Any]:
        inputs, options = _checked(operation, tensors, arguments, inplace)
        if has_dtensor(tensors) and operation.sharded:
            # The other ranks wait for this one's collectives.
            commit()
            return operation.sharded(run, inputs, options, inplace)
        if needs_reference(tensors):
            before_reference("it is under a transform")
            return _outputs(operation, operation.reference(inputs, options), inputs, inplace)
        if _is_composed(operation, inputs) and not _has_subclass(tensors):
            return _run_composed(operation, options, tensors)
        if reason := _why_no_operator(operation, inputs):
            return _run_reference(operation, inputs, options, inplace, reason)
        return through_operators(inputs, options, inplace, _needing_gradient(inputs, operation.inputs) is not None)

    return run


def _checked(
    operation: Operation, tensors: Sequence[Any], arguments: tuple[Any, ...], inplace: bool
) -> tuple[Any, Any]:
    inputs = dict(zip(operation.inputs, tensors, strict=True))
    options = operation.settle(inputs, autocast_dtype(tensors[0]), arguments)
    if inplace and (name := _needing_gradient(inputs, operation.inputs)):
        raise NeedsGradient(f"inplace=True gives no gradients, but {name} requires one; call it under torch.no_grad()")
    return inputs, options


def _needing_gradient(inputs: Tensors, names: Sequence[str]) -> str | None:
    for name in names if is_grad_enabled() else ():
        if inputs[name] is not None and inputs[name].requires_grad:
            return name
    return None


def _unserved_gradient(operation: Operation, inputs: Tensors) -> str | None:
    name = _needing_gradient(inputs, operation.constants if operation.trains else operation.inputs)
    return None if name is None else f"its kernels give {name} no gradient"


def _is_composed(operation: Operation, inputs: Tensors) -> bool:
    return operation.composed is not None and _needing_gradient(inputs, operation.inputs) is not None


def _run_composed(operation: Operation, options: Any, tensors: Sequence[Any]) -> Sequence[Any]:
    assert operation.composed is not None
    results = operation.composed(dict(zip(operation.inputs, tensors, strict=True)), options)
    return [results[name] for name in operation.outputs]


def _plan(operation: Operation, inputs: Tensors, options: Any, inplace: bool, key: Any) -> Tied:
    """A function of the list of inputs, for plain tensors like these."""
    options = resolved(options, inputs[operation.inputs[0]].device)
    training = _needing_gradient(inputs, operation.inputs) is not None

    def by_autograd(reason: str) -> Tied:
        names = operation.inputs
        return lambda tensors: _run_reference(operation, dict(zip(names, tensors, strict=True)), options, False, reason)

    if _is_composed(operation, inputs):
        composed = functools.partial(_run_composed, operation, options)
        if key:
            keep(key, composed, kilobytes=4 + len(inputs) // 4)
        return composed
    if reason := _unserved_gradient(operation, inputs):
        return by_autograd(reason)
    route = passes.forward(operation, inputs, options, training=training, inplace=inplace)
    planned: Tied = route.run
    if training:
        saving = Saving(operation, inputs, options)
        planned = by_autograd(route.why_no_kernel) if route.why_no_kernel else differentiable(saving, route.run)
    if key:
        route.keep(key, planned)
    return planned


def _run_reference(operation: Operation, inputs: Tensors, options: Any, inplace: bool, reason: str) -> Sequence[Any]:
    before_reference(reason)

    def outputs(*tensors: Any) -> Sequence[Any]:
        given = dict(zip(operation.inputs, tensors, strict=True))
        return _outputs(operation, operation.reference(given, options), given, inplace)

    if getattr(options, "low_memory", False) and _needing_gradient(inputs, operation.inputs):
        return checkpoint(outputs, *inputs.values(), use_reentrant=False, preserve_rng_state=False)
    return outputs(*inputs.values())


def _outputs(operation: Operation, results: Tensors, inputs: Tensors, inplace: bool) -> Sequence[Any]:
    targets = operation.overwritten(inputs) if inplace else {}
    return [
        inputs[targets[name]].copy_(results[name]) if name in targets else results[name] for name in operation.outputs
    ]


def _has_subclass(tensors: Iterable[Any]) -> bool:
    return any(type(tensor) not in PLAIN_TYPES and not is_tracers_own(tensor) for tensor in tensors)


def _why_no_operator(operation: Operation, inputs: Tensors) -> str | None:
    """Where no kernel can serve, a compiler does better with the plain operations than with an opaque one."""
    if not is_traced() or _has_subclass(inputs.values()):
        return _NOT_PLAIN
    if not operation.has_operators:
        return "it has too many inputs for an operator"
    if operation.is_private and is_exporting():
        return "it is being exported"
    backend, first = requested_backend(), inputs[operation.inputs[0]]
    if backend == "torch":
        return TORCH_IS_REQUESTED
    if backend == "auto" and not (first.is_cuda or is_interpreting()):
        return "it needs a GPU"
    if backend == "auto" and first.dtype.itemsize > 4:
        return "the kernels take no float64"
    return _unserved_gradient(operation, inputs)

"""Ties the triangle update into autograd and the compiler.

Eager calls on plain tensors launch directly, inside an `autograd.Function` where a gradient is needed. Tracers get
custom operators. Both save the same tensors and share one backward.
"""

import math
from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch._C._functorch import is_legacy_batchedtensor
from torch.utils.checkpoint import checkpoint

from trinorm.ops.triangle_multiply import plan, reference
from trinorm.ops.triangle_multiply.backward.plan import backward
from trinorm.ops.triangle_multiply.spec import LENGTH_MULTIPLE, OPERAND_DTYPES, Options, resolve_arithmetic
from trinorm.ops.triangle_multiply.weights import NAMES, FlatWeights, unflatten
from trinorm.runtime.backend import is_interpreting
from trinorm.runtime.sizes import round_up
from trinorm.runtime.tracing import are_plain_types, is_traced, needs_reference

_OPTIONS = (
    "bool incoming, bool gate_before, float eps, bool add_input, str arithmetic, ScalarType out_dtype, bool low_memory"
)
_SIGNATURE = f"Tensor? mask, Tensor?[] weights, {_OPTIONS}"


def update(x: Tensor, mask: Tensor | None, weights: FlatWeights, options: Options) -> Tensor:
    tensors = (x, mask, *weights)
    if needs_reference():
        return reference.triangle_multiply(x, mask, weights, options)
    if needs_gradient(tensors):
        return _update_for_training(x, mask, weights, options)
    if _can_launch_directly(tensors):
        return plan.forward(x, mask, weights, options)
    return _update_op(x, mask, weights, *options)


def update_in_place(x: Tensor, mask: Tensor | None, weights: FlatWeights, options: Options) -> Tensor:
    tensors = (x, mask, *weights)
    refuse_gradients(tensors)
    if needs_reference():
        return x.copy_(reference.triangle_multiply(x, mask, weights, options))
    if _can_launch_directly(tensors):
        plan.forward(x, mask, weights, options, inplace=True)
    else:
        _update_in_place_op(x, mask, weights, *options)
    return x


def refuse_gradients(tensors: FlatWeights) -> None:
    """For an in-place call on x, the mask and the weights."""
    if needs_gradient(tensors):
        name = next(n for n, t in zip(("x", "mask", *NAMES), tensors, strict=True) if t is not None and t.requires_grad)
        raise RuntimeError(f"inplace=True gives no gradients, but {name} requires one; call it under torch.no_grad()")


def _update_for_training(x: Tensor, mask: Tensor | None, weights: FlatWeights, options: Options) -> Tensor:
    if mask is not None and mask.requires_grad:
        if options.low_memory:
            return checkpoint(_reference, options, x, mask, *weights, use_reentrant=False, preserve_rng_state=False)
        return reference.triangle_multiply(x, mask, weights, options)
    if _can_launch_directly((x, mask, *weights)):
        if not options.low_memory and plan.route(x, plan.describe(x, weights, options)).backend == "torch":
            return reference.triangle_multiply(x, mask, weights, options)
        return _apply_update(options, x, mask, *weights)
    if x.dtype == torch.float64 or not (x.is_cuda or is_interpreting()):
        options = options._replace(low_memory=True)  # only kernels have a use for kept planes
    return _training_op(x, mask, *weights, *options)[0]


def _reference(options: Options, x: Tensor, mask: Tensor | None, *weights: Tensor | None) -> Tensor:
    return reference.triangle_multiply(x, mask, weights, options)


def _forward_keeping(
    x: Tensor, mask: Tensor | None, weights: FlatWeights, options: Options
) -> tuple[Tensor, list[Any]]:
    kept: list[Any] = []
    # The backward pass needs whole planes anyway, so working through blocks would save nothing.
    y = plan.forward(x, mask, weights, options._replace(low_memory=False), kept=None if options.low_memory else kept)
    # Autograd forbids changing a function's result in place if that is a view.
    return y if y._base is None else y.detach(), kept


class _Update(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, options: Options, x: Tensor, mask: Tensor | None, *weights: Tensor | None) -> Tensor:
        ctx.options = options._replace(arithmetic=resolve_arithmetic(options.arithmetic, x.device))
        y, kept = _forward_keeping(x, mask, weights, ctx.options)
        ctx.save_for_backward(x, mask, *weights, *kept[:2])
        ctx.packed = kept[2:]
        return y

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> Any:
        dx, *others = _gradients(ctx, dy, (ctx.needs_input_grad[1], *ctx.needs_input_grad[3:]))
        return None, dx, None, *others


# `Function.apply` first looks for functorch's wrappers in each argument, and plain tensors have none.
_apply_update = super(torch.autograd.Function, _Update).apply  # type: ignore[misc]


def _gradients(ctx: Any, dy: Tensor, wanted: Sequence[bool]) -> Sequence[Tensor | None]:
    x, mask, *kept = ctx.saved_tensors
    weights, kept = kept[: len(NAMES)], kept[len(NAMES) :]
    # `autograd.grad(is_grads_batched=True)` passes a tensor that looks plain, and has no storage of its own.
    if torch.is_grad_enabled() or needs_reference() or is_legacy_batchedtensor(dy):
        return reference.gradients(dy, x, mask, weights, ctx.options, wanted)
    if _can_launch_directly((dy, x, mask, *weights)):
        ctx.maybe_clear_saved_tensors()  # does nothing under retain_graph=True
        kept += ctx.packed
        return backward(dy, x, mask, weights, kept, ctx.options, wanted)
    results = iter(_backward_op(dy, kept, list(wanted), x, mask, weights, *ctx.options))
    return [next(results) if want else None for want in wanted]


def needs_gradient(tensors: FlatWeights) -> bool:
    return torch.is_grad_enabled() and any(tensor is not None and tensor.requires_grad for tensor in tensors)


def _can_launch_directly(tensors: FlatWeights) -> bool:
    # A custom operator costs more host time than the kernels of a small call take.
    return not is_traced() and are_plain_types(map(type, tensors))


@torch.library.custom_op("trinorm::triangle_multiply", mutates_args=(), schema=f"(Tensor x, {_SIGNATURE}) -> Tensor")
def _update_op(x: Tensor, mask: Tensor | None, weights: FlatWeights, *options: object) -> Tensor:
    return plan.forward(x, mask, weights, Options._make(options))


@_update_op.register_fake
def _(x: Tensor, mask: Tensor | None, weights: FlatWeights, *options: object) -> Tensor:
    return x.new_empty(x.shape, dtype=Options._make(options).out_dtype)


@torch.library.custom_op(
    "trinorm::triangle_multiply_training",
    mutates_args=(),
    # Autograd overlooks the tensors in a list that also holds None, so here each weight is an argument.
    schema=f"(Tensor x, Tensor? mask, Tensor? {', Tensor? '.join(NAMES)}, {_OPTIONS}) -> (Tensor, Tensor, Tensor)",
)
def _training_op(*arguments: Any) -> tuple[Tensor, ...]:
    """The update, and the planes `ab` and `t` for the backward pass. With `low_memory`, those are empty."""
    x, mask, weights, options = _unpack(arguments)
    y, kept = _forward_keeping(x, mask, weights, options)
    if options.low_memory:
        return y, y.new_empty(0), y.new_empty(0)
    return y, *(kept[:2] or _reference_planes(x, mask, weights, options))


@_training_op.register_fake
def _(*arguments: Any) -> tuple[Tensor, ...]:
    x, _, weights, options = _unpack(arguments)
    y = x.new_empty(x.shape, dtype=options.out_dtype)
    if options.low_memory:
        return y, y.new_empty(0), y.new_empty(0)
    batch, padded = math.prod(x.shape[:-3]), round_up(x.shape[-2], LENGTH_MULTIPLE)
    hidden, dtype = unflatten(weights).left_weight.shape[0], OPERAND_DTYPES.get(options.arithmetic, torch.float32)
    return y, *(x.new_empty((sides * hidden, batch, padded, padded), dtype=dtype) for sides in (2, 1))


def _unpack(arguments: Sequence[Any]) -> tuple[Tensor, Tensor | None, FlatWeights, Options]:
    return arguments[0], arguments[1], arguments[2 : 2 + len(NAMES)], Options._make(arguments[2 + len(NAMES) :])


def _reference_planes(x: Tensor, mask: Tensor | None, weights: FlatWeights, options: Options) -> list[Tensor]:
    """A graph's shapes were fixed before it was known that no kernel would serve."""
    spec, named, length = plan.describe(x, weights, options), unflatten(weights), x.shape[-2]
    with reference.without_autocast(x.device):
        z = reference.normalize_input(x, named, options)
        a, b = (reference.project(z, mask, named, side) for side in ("left", "right"))
        values = torch.cat([a, b], -1), reference.contract(a, b, options) * spec.product_scale(length)
    batch, padding = math.prod(x.shape[:-3]), -length % LENGTH_MULTIPLE
    planes = [pairs.reshape(batch, *pairs.shape[-3:]).movedim(-1, 0).to(spec.dtype) for pairs in values]
    return [F.pad(plane, (0, padding, 0, padding)).contiguous() for plane in planes]


@torch.library.custom_op(
    "trinorm::triangle_multiply_backward",
    mutates_args=(),
    schema=f"(Tensor dy, Tensor[] kept, bool[] wanted, Tensor x, {_SIGNATURE}) -> Tensor[]",
)
def _backward_op(
    dy: Tensor, kept: list[Tensor], wanted: list[bool], x: Tensor, mask: Any, weights: FlatWeights, *options: object
) -> list[Tensor]:
    gradients = backward(dy, x, mask, weights, list(kept), Options._make(options), wanted)
    return [gradient for gradient in gradients if gradient is not None]


@_backward_op.register_fake
def _(dy: Tensor, kept: Any, wanted: list[bool], x: Tensor, mask: Any, weights: Any, *options: object) -> list[Tensor]:
    return [tensor.new_empty(tensor.shape) for tensor, want in zip((x, *weights), wanted, strict=True) if want]


def _save_for_operator(ctx: Any, inputs: Sequence[Any], output: Sequence[Tensor]) -> None:
    x, mask, weights, ctx.options = _unpack(inputs)
    ctx.mark_non_differentiable(*output[1:])
    ctx.set_materialize_grads(False)
    ctx.packed = []
    ctx.save_for_backward(x, mask, *weights, *(() if ctx.options.low_memory else output[1:]))


def _operator_backward(ctx: Any, dy: Tensor | None, *_: Any) -> tuple[Any, ...]:
    needed = ctx.needs_input_grad
    wanted = (needed[0], *needed[2 : 2 + len(NAMES)])
    dx, *others = [None] * len(wanted) if dy is None else _gradients(ctx, dy, wanted)
    return dx, None, *others, *(None for _ in Options._fields)


_training_op.register_autograd(_operator_backward, setup_context=_save_for_operator)


@torch.library.custom_op(
    "trinorm::triangle_multiply_", mutates_args=("x",), schema=f"(Tensor(a!) x, {_SIGNATURE}) -> ()"
)
def _update_in_place_op(x: Tensor, mask: Tensor | None, weights: FlatWeights, *options: object) -> None:
    plan.forward(x, mask, weights, Options._make(options), inplace=True)

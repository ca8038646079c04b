"""Ties the forward pass into autograd and the compiler."""

import torch
from torch import Tensor

from trinorm.runtime.tracing import PLAIN_TYPES, is_traced, needs_reference
from trinorm.triangle import plan, reference
from trinorm.triangle.spec import Options
from trinorm.triangle.weights import NAMES, FlatWeights

_SIGNATURE = (
    "Tensor? mask, Tensor?[] weights, bool incoming, bool gate_before, float eps, bool add_input, str arithmetic, "
    "ScalarType out_dtype, bool low_memory"
)


def update(x: Tensor, mask: Tensor | None, weights: FlatWeights, options: Options) -> Tensor:
    tensors = (x, mask, *weights)
    if needs_reference() or _needs_gradient(tensors):
        return reference.triangle_multiply(x, mask, weights, options)
    if _can_launch_directly(tensors):
        return plan.forward(x, mask, weights, options)
    return _update_op(x, mask, weights, *options)


def update_in_place(x: Tensor, mask: Tensor | None, weights: FlatWeights, options: Options) -> Tensor:
    tensors = (x, mask, *weights)
    if _needs_gradient(tensors):
        name = next(n for n, t in zip(("x", "mask", *NAMES), tensors, strict=True) if t is not None and t.requires_grad)
        raise RuntimeError(f"inplace=True gives no gradients, but {name} requires one; call it under torch.no_grad()")
    if needs_reference():
        return x.copy_(reference.triangle_multiply(x, mask, weights, options))
    if _can_launch_directly(tensors):
        plan.forward(x, mask, weights, options, inplace=True)
    else:
        _update_in_place_op(x, mask, weights, *options)
    return x


def _needs_gradient(tensors: FlatWeights) -> bool:
    return torch.is_grad_enabled() and any(tensor is not None and tensor.requires_grad for tensor in tensors)


def _can_launch_directly(tensors: FlatWeights) -> bool:
    # A custom operator costs more host time than the kernels of a small call take.
    return not is_traced() and PLAIN_TYPES.issuperset(map(type, tensors))


@torch.library.custom_op("trinorm::triangle_multiply", mutates_args=(), schema=f"(Tensor x, {_SIGNATURE}) -> Tensor")
def _update_op(x: Tensor, mask: Tensor | None, weights: FlatWeights, *options: object) -> Tensor:
    return plan.forward(x, mask, weights, Options._make(options))


@_update_op.register_fake
def _(x: Tensor, mask: Tensor | None, weights: FlatWeights, *options: object) -> Tensor:
    return x.new_empty(x.shape, dtype=Options._make(options).out_dtype)


@torch.library.custom_op(
    "trinorm::triangle_multiply_", mutates_args=("x",), schema=f"(Tensor(a!) x, {_SIGNATURE}) -> ()"
)
def _update_in_place_op(x: Tensor, mask: Tensor | None, weights: FlatWeights, *options: object) -> None:
    plan.forward(x, mask, weights, Options._make(options), inplace=True)

"""The operations of which each row of the result needs only the same row of the operands."""

import itertools
import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from trinorm.patch.deferral.joins import joined, linear_of_joined, piece_of
from trinorm.patch.deferral.steps import Deferred, Operand, Pending, Step, compute
from trinorm.patch.proof.shapes import mapped, tensors_in

_OPERATORS = ("add", "sub", "mul", "div", "truediv", "and", "or", "eq", "ne", "gt", "ge", "lt", "le")
_ELEMENTWISE = {form.format(name) for name in _OPERATORS for form in ("{}", "__{}__", "__r{}__")}
_ELEMENTWISE |= {"__invert__", "cos", "relu", "sigmoid", "clip", "clamp", "where", "float", "long", "zeros_like"}
# They work along one dimension, which is this positional argument or else `dim`.
_ALONG = {"cat": 1, "softmax": 1, "sum": 1, "repeat_interleave": 2}
# Only their first operand has rows.
_MAPS = {"linear", "layer_norm", "one_hot", "embedding"}
_RESHAPES = {"view", "reshape", "unsqueeze", "squeeze", "detach"}
ROW_WISE = frozenset({*_ELEMENTWISE, *_ALONG, *_MAPS, *_RESHAPES})
# The most bytes that an operand's element may become, for a quick look at a call's size.
_WIDEST = dict.fromkeys(("linear", "one_hot", "embedding"), 1024) | {"cat": 32}


def deferred(
    pending: Pending, name: str, function: Any, args: Any, kwargs: Any, stand_in: Callable[..., Tensor] | None = None
) -> Tensor | None:
    """The call's result, or None if it is to run now. `stand_in` tells the result's dtype, if `function` should not."""
    tensors = tensors_in((args, kwargs))
    waiting = [each.step for each in tensors if type(each) is Deferred]
    if name in _RESHAPES:
        return _reshaped(waiting[0], function, args, kwargs) if waiting and len(tensors) == 1 else None
    with_rows = tensors[:1] if name in _MAPS else tensors
    shape = [max(sizes) for sizes in itertools.zip_longest(*(each.shape[::-1] for each in with_rows), fillvalue=1)][
        ::-1
    ]
    if len(shape) < 2 or not (waiting or math.prod(shape) * _WIDEST.get(name, 8) > pending.large):
        return None
    if not _is_plain(name, tensors, with_rows, args, kwargs):
        return None
    # Counted from the end, as in broadcasting.
    axis = waiting[0].axis - len(waiting[0].shape) if waiting else shape.index(max(shape[:-1])) - len(shape)
    if axis < -len(shape) or shape[axis] < 2 or _spans(name, axis, len(shape), args, kwargs):
        return None

    def has_rows(tensor: Tensor) -> bool:
        return any(tensor is each for each in with_rows) and tensor.dim() >= -axis and tensor.shape[axis] > 1

    def without_rows(tensor: Tensor) -> Tensor:
        sizes = list(tensor.shape)
        sizes[axis] = 0
        return torch.empty(sizes, dtype=tensor.dtype, device=tensor.device)

    def operand(tensor: Tensor) -> Operand:
        own = axis + tensor.dim() if has_rows(tensor) else None
        return Operand(tensor.step if type(tensor) is Deferred else tensor, own)

    if any(each.shape[axis] != shape[axis] for each in filter(has_rows, tensors)):
        return None
    compute([each for each in tensors if type(each) is Deferred and operand(each).axis != each.step.axis])
    empty = mapped(lambda each: without_rows(each) if has_rows(each) else each, (args, kwargs))
    like = (stand_in or function)(*empty[0], **empty[1])
    if any(like is each for each in empty[0]):
        return tensors[0]  # a conversion to the dtype that it has
    whole = tuple(size or shape[axis] for size in like.shape)
    call = (function, *mapped(operand, (args, kwargs)))
    step = Step(pending, name, _with_joins(name, call, like), like, whole, like.shape.index(0))
    return step.deferred() if waiting or step.nbytes > pending.large else None


def _with_joins(name: str, call: Any, like: Tensor) -> Any:
    """The same result, with fewer passes over a concatenation of features."""
    _, args, kwargs = call
    if name == "cat" and args and _argument(args, kwargs, 1, "dim") in (-1, like.dim() - 1):
        pieces = [piece_of(each) for each in args[0]]
        return (joined, (pieces, like.dtype), {}) if any(classes for _, classes in pieces) else call
    source = args[0].source if name == "linear" and not kwargs else None
    if isinstance(source, Step) and source.name == "cat" and source.like.dtype == torch.float32:
        function, inner, settings = source.call
        if function is joined:
            pieces = [(Operand(each.source, each.axis), classes) for each, classes in inner[0]]
        elif inner and _argument(inner, settings, 1, "dim") in (-1, like.dim() - 1):
            pieces = [piece_of(each) for each in inner[0]]
        else:
            return call
        return linear_of_joined, (pieces, like.dtype, *args[1:]), {}
    return call


def _is_plain(name: str, tensors: list[Tensor], with_rows: list[Tensor], args: Any, kwargs: Any) -> bool:
    """Whether the call makes a new, contiguous tensor, whose shape its values do not decide."""
    if torch.is_grad_enabled() or any(kwargs.get(each) for each in ("inplace", "max_norm", "device", "memory_format")):
        return False
    if "out" in kwargs or (name in ("where", "repeat_interleave") and (len(tensors) == 1) == (name == "where")):
        return False
    if name == "one_hot" and _argument(args, kwargs, 1, "num_classes") in (None, -1):
        return False
    for each in tensors:
        if type(each) not in (Tensor, nn.Parameter, Deferred) or not each.numel():
            return False
        if type(each) is not Deferred and (each.layout is not torch.strided or each.is_nested):
            return False
    # Torch gives a result the order of its first operand, and asks the others only where that is broadcast.
    is_led = type(first := with_rows[0]) is Deferred or first.is_contiguous()
    is_led = is_led and all(each.shape == first.shape for each in with_rows)
    return is_led or all(type(each) is Deferred or _is_in_order(each) for each in with_rows)


def _is_in_order(tensor: Tensor) -> bool:
    strides = [stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True) if size > 1 and stride]
    return strides == sorted(strides, reverse=True)


def _spans(name: str, axis: int, rank: int, args: Any, kwargs: Any) -> bool:
    """Whether the operation works along this axis."""
    if name in _ALONG:
        dims = _argument(args, kwargs, _ALONG[name], "dim")
        dims = dims if isinstance(dims, tuple | list) else [dims]
        return not dims or any(type(dim) is not int or dim in (axis, axis + rank) for dim in dims)
    if name == "layer_norm":
        return -axis <= len(_argument(args, kwargs, 1, "normalized_shape"))
    return name == "linear" and axis == -1


def _argument(args: Any, kwargs: Any, index: int, name: str) -> Any:
    return args[index] if index < len(args) else kwargs.get(name)


def _reshaped(source: Step, function: Any, args: Any, kwargs: Any) -> Tensor | None:
    blank = torch.empty(source.shape, dtype=source.like.dtype, device="meta")
    args, kwargs = mapped(lambda _: blank, (args, kwargs))
    shape, outer = (viewed := function(*args, **kwargs)).shape, math.prod(source.shape[: source.axis])
    axis = next((axis for axis, size in enumerate(shape) if size > 1 and math.prod(shape[:axis]) == outer), None)
    if axis is None or source.shape[source.axis] % shape[axis] or viewed.dtype != blank.dtype:
        return None
    call: Any = (torch.reshape, (Operand(source, source.axis), (*shape[:axis], -1, *shape[axis + 1 :])), {})
    return Step(source.pending, "view", call, source.like, tuple(shape), axis).deferred()

"""Checks that operations share. Each error names the argument, what came and what was expected."""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any, TypeVar

import torch
from torch import Tensor

from trinorm.runtime.internals import register_tree
from trinorm.runtime.plan.record import Tensors

FLOAT_DTYPES = (torch.bfloat16, torch.float16, torch.float32, torch.float64)

Weights = TypeVar("Weights", bound=type)


def weights_class(cls: Weights) -> Weights:
    """Decorates a dataclass of tensors, whose missing fields are then no leaves of its pytree."""
    names = field_names(cls)
    register_tree(cls, lambda weights: {name: t for name in names if (t := getattr(weights, name)) is not None})
    return cls


def field_names(cls: Any) -> tuple[str, ...]:
    return tuple(field.name for field in dataclasses.fields(cls))


def flatten(weights: Any, cls: type, names: Sequence[str]) -> list[Any]:
    if not isinstance(weights, cls):
        raise TypeError(f"weights is a {type(weights).__name__}, expected a trinorm.{cls.__name__}")
    return [getattr(weights, name) for name in names]


def check_choice(name: str, value: Any, choices: tuple[str | None, ...]) -> None:
    if value not in choices:
        raise ValueError(f"{name} is {value!r}, expected one of {', '.join(map(repr, choices))}")


def check_precision(precision: str | None) -> None:
    check_choice("precision", precision, (None, "ieee", "tf32", "bfloat16", "float16"))


def check_memory(memory: str | None) -> None:
    check_choice("memory", memory, (None, "low"))


def check_eps(eps: float) -> None:
    if not isinstance(eps, (float, int)):
        raise TypeError(f"eps is a {type(eps).__name__}, expected a float")
    if not eps >= 0:
        raise ValueError(f"eps is {eps}, expected zero or more")


def check_finite_size(name: str, value: float) -> None:
    if not isinstance(value, (float, int)):
        raise TypeError(f"{name} is a {type(value).__name__}, expected a float")
    if not 0 <= value <= torch.finfo(torch.float32).max:
        raise ValueError(f"{name} is {value}, expected zero or more, and finite in float32")


def check_float_tensor(name: str, tensor: Any) -> None:
    _check_dense(name, tensor)
    if tensor.dtype not in FLOAT_DTYPES:
        raise TypeError(f"{name} has dtype {tensor.dtype}, expected bfloat16, float16, float32 or float64")


def check_index_tensor(name: str, tensor: Any) -> None:
    _check_dense(name, tensor)
    if tensor.dtype not in (torch.int32, torch.int64):
        raise TypeError(f"{name} has dtype {tensor.dtype}, expected int32 or int64")


def check_pairs(x: Tensor) -> None:
    check_float_tensor("x", x)
    shape = x.shape
    if len(shape) < 3 or shape[-3] != shape[-2] or shape[-1] == 0:
        raise ValueError(f"x has shape {tuple(shape)}, expected (..., N, N, C) with C at least 1")


def check_alignment(m: Tensor) -> None:
    check_float_tensor("m", m)
    if m.dim() < 3 or m.shape[-1] == 0:
        raise ValueError(f"m has shape {tuple(m.shape)}, expected (..., S, N, C) with C at least 1")


def check_device(name: str, tensor: Tensor, x: Tensor, owner: str = "x") -> None:
    if tensor.device != x.device:
        raise ValueError(f"{name} is on {tensor.device}, expected {x.device} to match {owner}")


def check_factor(name: str, factor: Any, shape: Sequence[int], x: Tensor, *, whole: int = 0, owner: str = "x") -> None:
    """A mask or scale, or None. It broadcasts to `shape`, and has its last `whole` dimensions in full."""
    if factor is None:
        return
    _check_dense(name, factor)
    own, shape = tuple(factor.shape), tuple(shape)
    leading = len(shape) - whole
    fits = whole <= len(own) <= len(shape) and own[len(own) - whole :] == shape[leading:]
    if not fits or any(size != 1 and size != full for size, full in zip(own[::-1], shape[::-1], strict=False)):
        expected = f"one that broadcasts to {shape}"
        if whole:
            ending = ", ".join(map(str, shape[leading:]))
            expected = f"(..., {ending}) to match {owner}, with leading dimensions that broadcast to {shape[:leading]}"
        raise ValueError(f"{name} has shape {own}, expected {expected}")
    if factor.dtype not in FLOAT_DTYPES and (factor.is_complex() or factor.is_floating_point()):
        raise TypeError(f"{name} has dtype {factor.dtype}, expected bool, an integer or a float of 16 bits or more")
    check_device(name, factor, x, owner)


def rows_of(inputs: Tensors, name: str, symbol: str, owner: str = "x") -> int:
    """The size that this matrix of weights sets for the others."""
    weight, width = inputs[name], inputs[owner].shape[-1]
    check_float_tensor(name, weight)
    if weight.dim() != 2 or weight.shape[0] == 0:
        raise ValueError(
            f"{name} has shape {tuple(weight.shape)}, expected ({symbol}, {width}) with {symbol} at least 1"
        )
    return weight.shape[0]  # type: ignore[no-any-return]


def with_biases(layers: Mapping[str, tuple[int, ...]]) -> dict[str, tuple[int, ...]]:
    """From each layer's weight's shape, those of NAME_weight and NAME_bias."""
    pairs = [((f"{name}_weight", shape), (f"{name}_bias", shape[:1])) for name, shape in layers.items()]
    return dict([item for pair in pairs for item in pair])


def check_weights(inputs: Tensors, shapes: Mapping[str, tuple[int, ...]], sizes: str, owner: str = "x") -> None:
    """Biases may be absent. `sizes` says where the expected shapes come from."""
    for name, shape in shapes.items():
        weight = inputs[name]
        if weight is None and not name.endswith("_bias"):
            raise TypeError(f"{name} is None, expected a tensor of shape {shape}")
        if weight is not None:
            check_float_tensor(name, weight)
            if weight.shape != shape:
                raise ValueError(f"{name} has shape {tuple(weight.shape)}, expected {shape} for {sizes}")
            check_device(name, weight, inputs[owner], owner)


def _check_dense(name: str, tensor: Any) -> None:
    if not isinstance(tensor, Tensor):
        raise TypeError(f"{name} is a {type(tensor).__name__}, expected a tensor")
    if tensor.layout != torch.strided or tensor.is_nested:
        raise TypeError(f"{name} has layout {'nested' if tensor.is_nested else tensor.layout}, expected a dense tensor")

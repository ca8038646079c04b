"""Argument checks. Each error names the argument, what came and what was expected."""

from typing import Any

import torch
from torch import Tensor

from trinorm.ops.triangle_multiply.weights import NAMES, FlatWeights, expected_shapes

FLOAT_DTYPES = (torch.bfloat16, torch.float16, torch.float32, torch.float64)


def check_choice(name: str, value: Any, choices: tuple[str | None, ...]) -> None:
    if value not in choices:
        raise ValueError(f"{name} is {value!r}, expected one of {', '.join(map(repr, choices))}")


def check_options(direction: str, gate: str, eps: float, precision: str | None, memory: str | None) -> None:
    check_choice("direction", direction, ("outgoing", "incoming"))
    check_choice("gate", gate, ("after", "before"))
    check_choice("precision", precision, (None, "ieee", "tf32", "bfloat16", "float16"))
    check_choice("memory", memory, (None, "low"))
    if not isinstance(eps, (float, int)):
        raise TypeError(f"eps is a {type(eps).__name__}, expected a float")
    if not eps >= 0:
        raise ValueError(f"eps is {eps}, expected zero or more")


def check_input(x: Tensor) -> None:
    _check_float_tensor("x", x)
    shape = x.shape
    if len(shape) < 3 or shape[-3] != shape[-2] or shape[-1] == 0:
        raise ValueError(f"x has shape {tuple(shape)}, expected (..., N, N, C) with C at least 1")


def check_mask(mask: Tensor, x: Tensor) -> None:
    if not isinstance(mask, Tensor):
        raise TypeError(f"mask is a {type(mask).__name__}, expected a tensor or None")
    shape, pairs = mask.shape, x.shape[:-1]
    fits = shape == pairs or (
        2 <= len(shape) <= len(pairs)
        and shape[-2:] == pairs[-2:]
        and all(size == 1 or size == full for size, full in zip(shape, pairs[-len(shape) :], strict=True))
    )
    if not fits:
        raise ValueError(
            f"mask has shape {tuple(shape)}, expected (..., {pairs[-1]}, {pairs[-1]}) to match x, "
            f"with leading dimensions that broadcast to {tuple(pairs[:-2])}"
        )
    if mask.dtype not in FLOAT_DTYPES and (mask.is_complex() or mask.is_floating_point()):
        raise TypeError(f"mask has dtype {mask.dtype}, expected bool, an integer or a float of 16 bits or more")
    if mask.device != x.device:
        raise ValueError(f"mask is on {mask.device}, expected {x.device} to match x")


def check_weights(weights: FlatWeights, x: Tensor, gate: str) -> None:
    width, device = x.shape[-1], x.device
    left = weights[NAMES.index("left_weight")]
    if not isinstance(left, Tensor):
        raise TypeError(f"left_weight is a {type(left).__name__}, expected a tensor")
    if left.dim() != 2 or left.shape[0] == 0:
        raise ValueError(f"left_weight has shape {tuple(left.shape)}, expected (H, {width}) with H at least 1")
    hidden = left.shape[0]
    for name, weight, shape in zip(NAMES, weights, expected_shapes(width, hidden, gate == "before"), strict=True):
        if weight is None:
            if name.endswith("_bias"):
                continue
            raise TypeError(f"{name} is None, expected a tensor of shape {shape}")
        if not isinstance(weight, Tensor) or weight.dtype not in FLOAT_DTYPES:
            _check_float_tensor(name, weight)
        if weight.shape != shape:
            raise ValueError(
                f"{name} has shape {tuple(weight.shape)}, expected {shape} for C = {width} (from x), "
                f"H = {hidden} (from left_weight) and gate={gate!r}"
            )
        if weight.device != device:
            raise ValueError(f"{name} is on {weight.device}, expected {device} to match x")


def _check_float_tensor(name: str, tensor: Any) -> None:
    if not isinstance(tensor, Tensor):
        raise TypeError(f"{name} is a {type(tensor).__name__}, expected a tensor")
    if tensor.dtype not in FLOAT_DTYPES:
        raise TypeError(f"{name} has dtype {tensor.dtype}, expected bfloat16, float16, float32 or float64")

"""The function that `patch` calls, and its checks."""

import functools
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from trinorm.ops import arguments
from trinorm.ops.attention.api import biased_attention
from trinorm.ops.attention.problem import WIDEST_HEAD
from trinorm.ops.single_layer import reference
from trinorm.ops.single_layer.cases import CASES
from trinorm.ops.single_layer.reference import Options
from trinorm.ops.single_layer.weights import NAMES, attention_shapes, conditioned_shapes, optional_shapes
from trinorm.runtime.arithmetic import autocast_dtype, choose_arithmetic
from trinorm.runtime.operation import Operation
from trinorm.runtime.plan.record import Shape, Tensors
from trinorm.runtime.torch.tie import tie
from trinorm.runtime.torch.tracing import are_plain_types, is_traced

_INPUTS = ("x", "pair", "mask", "condition", "keys", "update_mask", *NAMES)


def single_layer(
    inputs: Mapping[str, Tensor | None], *, heads: int, eps: float, precision: str | None = None
) -> Tensor:
    """The update by attention alone, or with a `condition`, `x` after a whole layer of a diffusion transformer.

    `inputs` holds the tensors of `weights.py` and these, whose leading dimensions broadcast to those of `x`:
        x: `[..., Q, C]`.
        pair: `[..., Q, K, P]`. Without `pair_weight` it is the bias, with the heads last.
        mask: `[..., K]`. True or nonzero keeps a key.
        condition: `[..., Q, S]`.
        keys: `[..., K, C]`, normalized already, where keys and values are not made from `x`. It does not broadcast.
        update_mask: `[..., Q]`. It multiplies the transition's update.
    """
    tensors = list(map(inputs.get, _INPUTS))
    trains = torch.is_grad_enabled() and any(tensor is not None and tensor.requires_grad for tensor in tensors)
    if not (trains and are_plain_types(map(type, tensors))):
        return _run(tensors, (heads, eps, precision))[0]  # type: ignore[no-any-return]
    # With the many samples of a training step, the products fill a card, and the logits are what there is to save.
    named = dict(zip(_INPUTS, tensors, strict=True))
    options = _options(named["x"], named["condition"], autocast_dtype(named["x"]), heads, eps, precision)
    return reference.single_layer(named, options, functools.partial(biased_attention, precision=precision))["y"]


def _options(
    x: Any, condition: Tensor | None, autocast: torch.dtype | None, heads: int, eps: float, precision: str | None
) -> Options:
    dtype = autocast or x.dtype
    return Options(heads, float(eps), choose_arithmetic(dtype, precision), dtype if condition is None else x.dtype)


def _check(inputs: Tensors, autocast: torch.dtype | None, heads: int, eps: float, precision: str | None) -> Options:
    arguments.check_eps(eps)
    arguments.check_precision(precision)
    x, pair, condition, keys = (inputs[name] for name in ("x", "pair", "condition", "keys"))
    for name in ("x", "pair", "condition", "keys"):
        if inputs[name] is not None or name in ("x", "pair"):
            arguments.check_float_tensor(name, inputs[name])
            arguments.check_device(name, inputs[name], x)
    if misfit := shape_fault(inputs):
        raise ValueError(misfit)
    key_rows = (x if keys is None else keys).shape[:-1]
    arguments.check_factor("mask", inputs["mask"], key_rows, x, whole=1)
    arguments.check_factor("update_mask", inputs["update_mask"], x.shape[:-1], x)

    width, inner = x.shape[-1], arguments.rows_of(inputs, "query_weight", "I")
    hidden = 0 if condition is None else arguments.rows_of(inputs, "up_weight", "H")
    if inner % heads or inner // heads > WIDEST_HEAD:
        raise ValueError(f"query_weight has {inner} rows, expected {heads} heads of at most {WIDEST_HEAD}")
    shapes = attention_shapes(width, inner)
    shapes |= {} if condition is None else conditioned_shapes(width, condition.shape[-1], hidden)
    shapes |= {
        n: shape for n, shape in optional_shapes(width, hidden, pair.shape[-1], heads).items() if inputs[n] is not None
    }
    arguments.check_weights(inputs, shapes, f"C = {width} (from x) and {heads} heads")
    if inputs["pair_weight"] is None and pair.shape[-1] != heads:
        raise ValueError(f"pair has shape {tuple(pair.shape)}, expected (..., {heads}) since pair_weight is None")
    return _options(x, condition, autocast, heads, eps, precision)


def shape_fault(inputs: Tensors) -> str | None:
    """Why the tensors other than weights do not fit together."""
    x, pair, condition, mask, keys = map(inputs.get, ("x", "pair", "condition", "mask", "keys"))
    shapes = [each.shape if isinstance(each, Tensor) else None for each in (x, pair, condition, mask, keys)]
    is_remembered = type(x) is Tensor and not is_traced()
    return _known_shape_fault(*shapes) if is_remembered else _shape_fault(*shapes)


def _shape_fault(x: Any, pair: Any, condition: Any, mask: Any, keys: Any) -> str | None:
    if len(x) < 2:
        return f"x has shape {tuple(x)}, expected (..., Q, C)"
    leading, (queries, width) = x[:-2], x[-2:]
    if keys is not None and (len(keys) != len(x) or keys[:-2] != leading or keys[-1] != width):
        return f"keys has shape {tuple(keys)}, expected {(*leading, 'K', width)} to match x"
    count = queries if keys is None else keys[-2]
    ends = (("pair", pair, (queries, count), 1), ("condition", condition, (queries,), 1), ("mask", mask, (count,), 0))
    for name, shape, end, channels in ends:
        if shape is not None:
            rank = len(shape) - channels - len(end)
            fits = 0 <= rank <= len(leading) and shape[rank : rank + len(end)] == end
            if not fits or any(a != 1 and a != b for a, b in zip(shape[:rank][::-1], leading[::-1], strict=False)):
                expected = f"one that broadcasts to {(*leading, *end)} before any channels"
                return f"{name} has shape {tuple(shape)}, expected {expected}"
    return None


_known_shape_fault = functools.lru_cache(64)(_shape_fault)

SINGLE_LAYER = Operation(
    name="single_layer",
    inputs=_INPUTS,
    options=Options,
    check=_check,
    shapes=lambda inputs, options: {"y": Shape(inputs["x"].shape, options.out_dtype)},
    reference=reference.single_layer,
    planners="trinorm.ops.single_layer.plan",
    cases=CASES,
    constants=_INPUTS,
    remedy="Try fewer samples in a call.",
)
_run = tie(SINGLE_LAYER)

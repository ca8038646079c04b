"""The checks of attention's arguments, alone or within a diffusion layer."""

import functools
from collections.abc import Mapping
from typing import Any

from torch import Tensor

from trinorm.ops import arguments
from trinorm.ops.attention.problem import WIDEST_HEAD
from trinorm.ops.pair_bias_attention.weights import OPTIONAL, attention_shapes
from trinorm.runtime.plan.record import Tensors
from trinorm.runtime.torch.tracing import is_traced


def check_attention(inputs: Tensors, heads: int, eps: float, precision: str | None) -> None:
    arguments.check_eps(eps)
    arguments.check_precision(precision)
    x, pair, keys = inputs["x"], inputs["pair"], inputs["keys"]
    for name in ("x", "pair", "condition", "keys"):
        if name in inputs and (name != "keys" or keys is not None):
            arguments.check_float_tensor(name, inputs[name])
            arguments.check_device(name, inputs[name], x)
    if misfit := shape_fault(inputs):
        raise ValueError(misfit)
    arguments.check_factor("mask", inputs["mask"], (x if keys is None else keys).shape[:-1], x, whole=1)
    inner = arguments.rows_of(inputs, "query_weight", "I")
    if inner % heads or inner // heads > WIDEST_HEAD:
        raise ValueError(f"query_weight has {inner} rows, expected {heads} heads of at most {WIDEST_HEAD}")
    check_weights(inputs, attention_shapes(x.shape[-1], inner, pair.shape[-1], heads), OPTIONAL, heads)
    if inputs["pair_weight"] is None and pair.shape[-1] != heads:
        raise ValueError(f"pair has shape {tuple(pair.shape)}, expected (..., {heads}) since pair_weight is None")


def check_weights(
    inputs: Tensors, shapes: Mapping[str, tuple[int, ...]], optional: tuple[str, ...], heads: int
) -> None:
    for name in optional:
        bias = name.replace("_weight", "_bias")
        if bias in shapes and inputs[bias] is not None and inputs[name] is None:
            raise ValueError(f"{bias} is given, expected None since {name} is None")
    needed = {name: shape for name, shape in shapes.items() if name not in optional or inputs[name] is not None}
    arguments.check_weights(inputs, needed, f"C = {inputs['x'].shape[-1]} (from x) and {heads} heads")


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

"""The calls on which a layer is tuned, checked and compiled. The operations of its parts cover their own options."""

from collections.abc import Iterator, Sequence
from typing import Any

import torch

from trinorm.ops.pair_bias_attention.weights import attention_shapes
from trinorm.ops.pairformer.parts import MASKS, PAIR_PARTS, Options
from trinorm.ops.triangle_attention.cases import weight_shapes as triangle_attention_shapes
from trinorm.ops.triangle_multiply.weights import weight_shapes as update_shapes
from trinorm.runtime.operation import Case, Cases, blank
from trinorm.runtime.plan.record import Tensors

# One for each bucket of the parts' kernels, and last a small ragged one.
_LENGTHS = (384, 32, 141)


def _transition_shapes(width: int) -> dict[str, tuple[int, ...]]:
    maps = {"gate_weight": (4 * width, width), "up_weight": (4 * width, width), "down_weight": (width, 4 * width)}
    return {"norm_weight": (width,), "norm_bias": (width,), **maps}


def weights(pair: int, single: int, heads: int) -> dict[str, Any]:
    """As Boltz has them."""
    parts = {
        **dict.fromkeys(("outgoing", "incoming"), update_shapes(pair, pair, False)),
        **dict.fromkeys(("starting", "ending"), triangle_attention_shapes(pair, pair // 32, pair)),
        "transition": _transition_shapes(pair),
    }
    parts = {part: {n: each for n, each in own.items() if "weight" in n or "norm" in n} for part, own in parts.items()}
    if single:
        norm = dict.fromkeys(("norm_weight", "norm_bias"), (single,))
        parts["single_attention"] = norm | attention_shapes(single, single, pair, heads)
        parts["single_transition"] = _transition_shapes(single)
    return {f"{part}_{name}": blank(each, torch.float32) for part, own in parts.items() for name, each in own.items()}


def _rows(length: int, z: Any, s: Any, masks: Sequence[str]) -> dict[str, Any]:
    """`z` and `s` are each a width and a dtype."""
    shapes = {name: (1, length, length)[: 2 + (name.removesuffix("_mask") in PAIR_PARTS)] for name in masks}
    rows = {"z": blank((1, length, length, z[0]), z[1]), "s": s and blank((1, length, s[0]), s[1])}
    return rows | {name: blank(shape, torch.bool) for name, shape in shapes.items()}


def _examples(on_gpu: bool) -> Iterator[Case]:
    length, pair, single, heads = (_LENGTHS[-1], 128, 384, 16) if on_gpu else (5, 32, 24, 1)
    inputs = _rows(length, (pair, torch.float32), (single, torch.float32), MASKS) | weights(pair, single, heads)
    yield Case(inputs, (1e-5, True, heads, True, None, None), autocast=torch.bfloat16 if on_gpu else None)
    if on_gpu:
        inputs = _rows(length, (pair, torch.float16), (single, torch.float32), MASKS[:4]) | weights(pair, single, heads)
        yield Case(inputs, (1e-5, False, heads, True, "bfloat16", None), "pairformer")
        inputs = _rows(length, (pair, torch.bfloat16), (single, torch.bfloat16), MASKS) | weights(pair, single, heads)
        yield Case(inputs, (1e-5, True, heads, True, None, None), autocast=torch.bfloat16)
        yield Case(
            _rows(length, (64, torch.float32), None, ()) | weights(64, 0, 0), (1e-5, False, 0, False, "tf32", "low")
        )


def _like(given: Tensors, options: Options) -> list[Case]:
    present = {name: tensor for name, tensor in given.items() if tensor is not None}
    z, s = ((present[name].shape[-1], present[name].dtype) if name in present else None for name in "zs")
    own = {name: blank(each.shape, each.dtype) for name, each in present.items() if name.endswith(("weight", "bias"))}
    masks, options = [name for name in MASKS if name in present], options._replace(low_memory=False)
    return [Case(_rows(length, z, s, masks) | own, options) for length in _LENGTHS]


CASES = Cases(_examples, lambda widths, dtype: (), _like)

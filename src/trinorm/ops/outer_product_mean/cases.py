"""The calls on which the outer product mean is tuned, checked and compiled."""

from collections.abc import Iterator, Sequence
from functools import partial
from typing import Any

import torch
from torch import bfloat16, float16, float32

from trinorm.ops.arguments import with_biases
from trinorm.ops.outer_product_mean.reference import Options
from trinorm.runtime.operation import Case, Cases, blank
from trinorm.runtime.plan.record import Tensors

# Sequences and tokens: enough to fill a card, and then ragged ones.
_LARGE, _SMALL = (1024, 192), (75, 37)


def weight_shapes(width: int, hidden: int, out: int) -> dict[str, tuple[int, ...]]:
    return with_biases({"norm": (width,), "left": (hidden, width), "right": (hidden, width), "out": (out, hidden**2)})


def inputs_for(
    shape: Sequence[int],
    widths: tuple[int, int, int],
    dtype: torch.dtype,
    *,
    mask: torch.dtype | None = torch.bool,
    biases: Sequence[str] = ("norm_bias", "out_bias"),
    residual: bool = False,
) -> dict[str, Any]:
    """`shape` is `[..., S, N]`."""
    shapes = {name: each for name, each in weight_shapes(*widths).items() if name in biases or name.endswith("weight")}
    shapes["m"] = (*shape, widths[0])
    if residual:
        shapes["residual"] = (*shape[:-2], shape[-1], shape[-1], widths[2])
    return {name: blank(each, dtype) for name, each in shapes.items()} | {"mask": mask and blank(shape, mask)}


def settings(**changes: Any) -> tuple[Any, ...]:
    counting = {"count_offset": 0.0, "min_count": 1.0, "divide_bias": False}
    return tuple(({"eps": 1e-5, **counting, "inplace": False, "precision": None, "memory": None} | changes).values())


def _examples(on_gpu: bool) -> Iterator[Case]:
    shape, usual = (_SMALL, (64, 32, 128)) if on_gpu else ((7, 5), (24, 4, 20))
    yield Case(inputs_for(shape, usual, float32, residual=True), settings(), "outer_product_mean", bfloat16)
    alphafold = settings(count_offset=1e-3, min_count=0.0, divide_bias=True, precision="ieee", memory="low")
    odd = inputs_for((2, *shape), (50, 3, 7), float32, mask=float32, biases=list(weight_shapes(1, 1, 1)))
    yield Case(odd, alphafold, "outer_product_mean odd")
    yield Case(inputs_for(shape, (260, *usual[1:]), float16, mask=None, biases=()), settings())


def _usual(widths: Sequence[int] | None, dtype: torch.dtype | None) -> Iterator[Case]:
    for width in widths or (64, 128):
        yield Case(inputs_for(_LARGE, (width, 32, min(2 * width, 256)), dtype or bfloat16), settings())


def _like(given: Tensors, options: Options) -> list[Case]:
    widths = given["m"].shape[-1], len(given["left_weight"]), len(given["out_weight"])
    mask, present = given["mask"], [name for name, tensor in given.items() if tensor is not None]
    alike = partial(
        inputs_for, mask=None if mask is None else mask.dtype, biases=present, residual="residual" in present
    )
    return [Case(alike(shape, widths, given["m"].dtype), options) for shape in (_LARGE, _SMALL)]


CASES = Cases(_examples, _usual, _like)

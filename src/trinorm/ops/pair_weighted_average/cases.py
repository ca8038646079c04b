"""The calls on which the pair-weighted average is tuned, checked and compiled."""

from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import bfloat16, float16, float32

from trinorm.ops.arguments import with_biases
from trinorm.ops.pair_weighted_average.reference import Options
from trinorm.runtime.operation import Case, Cases, blank
from trinorm.runtime.plan.record import Tensors

# Sequences and tokens: enough to fill a card, and then ragged ones.
_LARGE, _SMALL = (512, 384), (75, 37)


def weight_shapes(width: int, pair_width: int, heads: int, hidden: int) -> dict[str, tuple[int, ...]]:
    of_m = {"norm": (width,), "value": (hidden, width), "gate": (hidden, width), "out": (width, hidden)}
    return with_biases({**of_m, "pair_norm": (pair_width,), "pair": (heads, pair_width)})


def inputs_for(
    shape: Sequence[int],
    sizes: tuple[int, int, int, int],
    dtype: torch.dtype,
    *,
    mask: torch.dtype | None = torch.bool,
    biases: Sequence[str] = ("norm_bias", "pair_norm_bias"),
) -> dict[str, Any]:
    """`shape` is `[..., S, N]`, and `sizes` are `weight_shapes`'s."""
    shapes = {name: each for name, each in weight_shapes(*sizes).items() if name in biases or name.endswith("weight")}
    pairs = (*shape[:-2], shape[-1], shape[-1])
    shapes |= {"m": (*shape, sizes[0]), "z": (*pairs, sizes[1])}
    return {name: blank(each, dtype) for name, each in shapes.items()} | {"mask": mask and blank(pairs, mask)}


def settings(**changes: Any) -> tuple[Any, ...]:
    defaults = {"eps": 1e-5, "mask_penalty": None, "add_input": False, "inplace": False, "out_dtype": None}
    return tuple((defaults | {"precision": None, "memory": None} | changes).values())


def _examples(on_gpu: bool) -> Iterator[Case]:
    shape, usual = (_SMALL, (64, 128, 8, 256)) if on_gpu else ((7, 5), (24, 20, 2, 16))
    yield Case(inputs_for(shape, usual, float32), settings(add_input=True), "pair_weighted_average", bfloat16)
    odd = inputs_for((2, *shape), (50, 7, 3, 15), float32, mask=float32, biases=list(weight_shapes(1, 1, 1, 1)))
    odd["update_scale"] = blank((shape[1], 50), float32)
    yield Case(odd, settings(mask_penalty=3.0, precision="ieee", memory="low"), "pair_weighted_average odd")
    yield Case(inputs_for(shape, (260, 260, *usual[2:]), float16, mask=None, biases=()), settings(add_input=True))


def _usual(widths: Sequence[int] | None, dtype: torch.dtype | None) -> Iterator[Case]:
    for width in widths or (64, 128):
        yield Case(inputs_for(_LARGE, (width, min(2 * width, 256), 8, 256), dtype or bfloat16), settings())


def _like(given: Tensors, options: Options) -> list[Case]:
    sizes = given["m"].shape[-1], given["z"].shape[-1], len(given["pair_weight"]), len(given["value_weight"])
    biases = [name for name, tensor in given.items() if tensor is not None]
    return [Case(inputs_for(shape, sizes, given["m"].dtype, biases=biases), options) for shape in (_LARGE, _SMALL)]


CASES = Cases(_examples, _usual, _like)

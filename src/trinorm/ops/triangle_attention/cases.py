"""The calls on which triangle attention is tuned, checked and tested."""

from collections.abc import Iterator, Sequence
from typing import Any

import torch

from trinorm.ops.arguments import with_biases
from trinorm.ops.triangle_attention.reference import Options
from trinorm.runtime.operation import Case, Cases, blank
from trinorm.runtime.plan.record import Tensors

# One for each of attention's buckets, and last a small ragged one. The reference's logits grow as their cubes.
_LENGTHS = (384, 32, 141)
# Biases give all values a common part. It cancels in the logits' gradients, but its rounding does not.
_LEEWAY = 3


def weight_shapes(width: int, heads: int, hidden: int) -> dict[str, tuple[int, ...]]:
    maps = dict.fromkeys(("query", "key", "value", "gate"), (hidden, width))
    return with_biases({"norm": (width,), **maps, "pair": (heads, width), "out": (width, hidden)})


def _inputs(length: int, sizes: tuple[int, int, int], dtype: torch.dtype, *, biases: bool = False) -> dict[str, Any]:
    shapes = {name: shape for name, shape in weight_shapes(*sizes).items() if biases or name.endswith("weight")}
    shapes |= {"x": (1, length, length, sizes[0]), "norm_bias": sizes[:1]}
    return {name: blank(shape, dtype) for name, shape in shapes.items()} | {"mask": blank((length, length), torch.bool)}


def _settings(node: str = "starting", **changes: Any) -> tuple[Any, ...]:
    defaults = {"transpose_bias": False, "eps": 1e-5, "add_input": False, "inplace": False, "precision": None}
    return node, *(defaults | {"memory": None} | changes).values()


def _examples(on_gpu: bool) -> Iterator[Case]:
    length, usual = (_LENGTHS[-1], (128, 4, 128)) if on_gpu else (8, (32, 1, 32))
    yield Case(_inputs(length, usual, torch.bfloat16), _settings(), "triangle_attention")
    scaled = _inputs(length, usual, torch.float32, biases=True) | {"update_scale": blank((length, 1, 1), torch.float32)}
    yield Case(scaled, _settings("ending", transpose_bias=True, add_input=True), autocast=torch.bfloat16)
    yield Case(_inputs(length, (50, 1, 20), torch.float32), _settings(precision="ieee", memory="low"))
    if on_gpu:
        yield Case(_inputs(length, (256, 8, 256), torch.float16), _settings())


def _usual(widths: Sequence[int] | None, dtype: torch.dtype | None) -> Iterator[Case]:
    for width in widths or (128,):
        heads = max(4, width // 32)
        inputs = _inputs(_LENGTHS[0], (width, heads, 32 * heads), dtype or torch.bfloat16)
        yield Case(inputs, _settings(), leeway=_LEEWAY)


def _like(given: Tensors, options: Options) -> list[Case]:
    x, options = given["x"], options._replace(low_memory=False)
    sizes = x.shape[-1], options.heads, len(given["query_weight"])
    biases = given["gate_bias"] is not None
    return [Case(_inputs(length, sizes, x.dtype, biases=biases), options, leeway=_LEEWAY) for length in _LENGTHS]


CASES = Cases(_examples, _usual, _like)

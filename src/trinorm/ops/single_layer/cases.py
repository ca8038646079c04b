"""The calls on which a single layer is tuned, checked and compiled."""

from collections.abc import Iterator, Sequence

import torch
from torch import bfloat16, float16, float32

from trinorm.ops.single_layer.reference import Options
from trinorm.ops.single_layer.weights import NAMES, attention_shapes, conditioned_shapes, optional_shapes
from trinorm.runtime.operation import Case, Cases, blank
from trinorm.runtime.plan.record import Tensors

# Up to this many rows, large tiles cannot fill a card.
FEW_ROWS = 640
_TRUNK = ("norm_weight", "norm_bias", "pair_norm_weight", "pair_norm_bias", "pair_weight")


def case(
    rows: tuple[int, ...],
    width: int,
    heads: int,
    dtype: torch.dtype = float32,
    *,
    optional: Sequence[str] = (),
    condition: int | None = None,
    pair: int | None = None,
    keys: int | None = None,
    name: str = "",
    autocast: torch.dtype | None = None,
    precision: str | None = None,
) -> Case:
    """`rows` are those of `x`. The first dimension is the batch, and samples that follow it share all but `x`."""
    *leading, queries = rows
    shared, count, pair = (rows[0], *[1] * (len(rows) - 2)), keys or queries, pair or heads
    shapes = {"x": (*rows, width), "pair": (*shared, queries, count, pair), "mask": (*shared, count)}
    shapes |= attention_shapes(width, width)
    if condition:
        shapes |= {"condition": (*shared, queries, condition), **conditioned_shapes(width, condition, 2 * width)}
    if keys:
        shapes["keys"] = (*leading, keys, width)
    offered = {**optional_shapes(width, 2 * width, pair, heads), "update_mask": (*shared, queries)}
    shapes |= {field: offered[field] for field in optional}
    return Case(
        {field: blank(shape, dtype) for field, shape in shapes.items()}, (heads, 1e-5, precision), name, autocast
    )


def _examples(on_gpu: bool) -> Iterator[Case]:
    tokens, width, heads = (333, 768, 16) if on_gpu else (5, 48, 1)
    boltz, others = ("third_weight",), ("update_mask", "pair_norm_weight", "pair_weight")
    yield case((1, tokens), width, heads, optional=boltz, condition=width, name="diffusion_layer", precision="ieee")
    yield case((2, 2, tokens), width, heads, optional=others, condition=50, pair=20, autocast=bfloat16)
    yield case((tokens // 2, 32), 50, 2, float16, optional=boltz, condition=24, keys=70)
    yield case((1, tokens), width // 2, heads, optional=_TRUNK, pair=128, name="pair_attention", precision="tf32")
    yield case((2, tokens), width // 2, heads, bfloat16, optional=_TRUNK[2:], pair=256, keys=tokens + 2)


def _usual(widths: Sequence[int] | None, dtype: torch.dtype | None) -> Iterator[Case]:
    """The widths of a diffusion transformer are not those of the pairs, so they are not for the user to name."""
    for precision in [] if widths else [None] if dtype else ["ieee", "tf32", "bfloat16"]:
        for rows, width, heads, keys in (
            ((1, 384), 768, 16, None),
            ((1, 1024), 768, 16, None),
            ((256, 32), 128, 4, 128),
        ):
            yield case(
                rows,
                width,
                heads,
                dtype or float32,
                optional=["third_weight"],
                condition=width,
                keys=keys,
                precision=precision,
            )


def _like(given: Tensors, options: Options) -> Iterator[Case]:
    for rows in (1024, 384):
        leading, queries = ((rows // 32,), 32) if given["x"].shape[-2] <= 32 else ((1,), rows)
        keys = queries if given["keys"] is None else max(queries, 128)
        sizes = {"x": (queries,), "condition": (queries,), "keys": (keys,), "pair": (queries, keys)}
        shapes = {
            name: (*leading, *end, given[name].shape[-1]) for name, end in sizes.items() if given[name] is not None
        }
        shapes |= {name: given[name].shape for name in NAMES if given[name] is not None}
        yield Case({name: blank(shape, given[name].dtype) for name, shape in shapes.items()}, options)


CASES = Cases(_examples, _usual, lambda given, options: list(_like(given, options)))

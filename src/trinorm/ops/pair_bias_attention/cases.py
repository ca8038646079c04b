"""The calls on which attention with a pair bias is tuned, checked and compiled."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import bfloat16, float16, float32

from trinorm.ops.pair_bias_attention.reference import Options
from trinorm.ops.pair_bias_attention.weights import OPTIONAL, attention_shapes
from trinorm.runtime.operation import Case, Cases, blank
from trinorm.runtime.plan.record import Tensors

_OPTIONAL = (*OPTIONAL, "norm_bias", "pair_norm_bias")


def case(
    rows: tuple[int, ...],
    width: int,
    heads: int,
    dtype: torch.dtype = float32,
    *,
    optional: Sequence[str] = (),
    pair: int | None = None,
    keys: int | None = None,
    further: Mapping[str, tuple[int, ...]] | None = None,
    name: str = "",
    autocast: torch.dtype | None = None,
    precision: str | None = None,
) -> Case:
    """`rows` are those of `x`. The first dimension is the batch, and samples that follow it share all but `x`."""
    *leading, queries = rows
    shared, count, pair = (rows[0], *[1] * (len(rows) - 2)), keys or queries, pair or heads
    shapes = {"x": (*rows, width), "pair": (*shared, queries, count, pair), "mask": (*shared, count)}
    shapes |= {"keys": (*leading, keys, width)} if keys else {}
    shapes |= {"norm_weight": (width,), "norm_bias": (width,), **attention_shapes(width, width, pair, heads)}
    present = {field: shape for field, shape in shapes.items() if field in optional or field not in _OPTIONAL}
    inputs = {field: blank(shape, dtype) for field, shape in {**present, **(further or {})}.items()}
    return Case(inputs, (heads, 1e-5, precision), name, autocast)


def _examples(on_gpu: bool) -> Iterator[Case]:
    tokens, width, heads = (333, 384, 16) if on_gpu else (5, 24, 1)
    yield case((1, tokens), width, heads, optional=_OPTIONAL, pair=128, name="pair_attention", precision="tf32")
    yield case(
        (2, tokens), width, heads, bfloat16, optional=["pair_norm_weight", "pair_weight"], pair=256, keys=tokens + 2
    )
    yield case((2, 2, tokens), 50, 2, float16)


def usual_settings(widths: Sequence[int] | None, dtype: torch.dtype | None) -> list[dict[str, Any]]:
    """The widths of single rows are not those of the pairs, so they are not for the user to name."""
    precisions = [] if widths else [None] if dtype else ["ieee", "tf32", "bfloat16"]
    return [{"dtype": dtype or float32, "precision": precision} for precision in precisions]


def _usual(widths: Sequence[int] | None, dtype: torch.dtype | None) -> Iterator[Case]:
    for settings in usual_settings(widths, dtype):
        yield from (case((1, tokens), 384, 16, optional=_OPTIONAL, pair=128, **settings) for tokens in (384, 1024))


def like(given: Tensors, options: Options) -> list[Case]:
    cases = []
    weights = {name: t.shape for name, t in given.items() if t is not None and name.endswith(("_weight", "_bias"))}
    for rows in (1024, 384):
        leading, queries = ((rows // 32,), 32) if given["x"].shape[-2] <= 32 else ((1,), rows)
        keys = queries if given["keys"] is None else max(queries, 128)
        ends = {"x": (queries,), "condition": (queries,), "keys": (keys,), "pair": (queries, keys)}
        shapes = {n: (*leading, *end, given[n].shape[-1]) for n, end in ends.items() if given.get(n) is not None}
        inputs = {name: blank(shape, given[name].dtype) for name, shape in (shapes | weights).items()}
        cases.append(Case(inputs, options))
    return cases


CASES = Cases(_examples, _usual, like)

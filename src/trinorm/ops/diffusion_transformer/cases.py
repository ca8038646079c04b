"""The calls on which a diffusion layer is tuned, checked and compiled."""

from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import bfloat16, float16

from trinorm.ops.diffusion_transformer.weights import conditioned_shapes
from trinorm.ops.pair_bias_attention import cases as attention
from trinorm.runtime.operation import Case, Cases


def case(
    rows: tuple[int, ...], width: int, heads: int, condition: int, *, optional: Sequence[str] = (), **settings: Any
) -> Case:
    """Attention's case, with what a whole layer has beyond it."""
    shared = (rows[0], *[1] * (len(rows) - 2), rows[-1])
    shapes = {"condition": (*shared, condition), "update_mask": shared}
    shapes |= conditioned_shapes(width, condition, 2 * width)
    further = {n: shape for n, shape in shapes.items() if n in optional or n not in ("third_weight", "update_mask")}
    return attention.case(rows, width, heads, optional=optional, further=further, **settings)


def _examples(on_gpu: bool) -> Iterator[Case]:
    tokens, width, heads = (333, 768, 16) if on_gpu else (5, 48, 1)
    boltz, others = ("third_weight",), ("update_mask", "pair_norm_weight", "pair_weight")
    yield case((1, tokens), width, heads, width, optional=boltz, name="diffusion_layer", precision="ieee")
    yield case((2, 2, tokens), width, heads, 50, optional=others, pair=20, autocast=bfloat16)
    yield case((tokens // 2, 32), 50, 2, 24, dtype=float16, optional=boltz, keys=70)


def _usual(widths: Sequence[int] | None, dtype: torch.dtype | None) -> Iterator[Case]:
    for settings in attention.usual_settings(widths, dtype):
        yield from (case((1, tokens), 768, 16, 768, optional=["third_weight"], **settings) for tokens in (384, 1024))
        yield case((256, 32), 128, 4, 128, optional=["third_weight"], keys=128, **settings)


CASES = Cases(_examples, _usual, attention.like)

"""The calls on which attention is tuned, checked and tested."""

from collections.abc import Iterator, Sequence

import torch

from trinorm.ops.attention.reference import Options
from trinorm.runtime.operation import Case, Cases, blank
from trinorm.runtime.plan.record import Tensors

# Rows, queries and keys: one call for each bucket, and last a small ragged one.
_SIZES = ((128, 768, 768), (256, 32, 128), (9, 141, 203))


def _inputs(
    sizes: Sequence[int], head_size: int, dtype: torch.dtype, bias_dtype: torch.dtype, heads: int = 4
) -> Tensors:
    rows, queries, keys = sizes
    return {
        "q": blank((rows, heads, queries, head_size), dtype),
        "k": blank((rows, heads, keys, head_size), dtype),
        "v": blank((rows, heads, keys, head_size), dtype),
        "bias": blank((heads, queries, keys), bias_dtype),
        "mask": blank((rows, 1, 1, keys), torch.bool),
    }


def _examples(on_gpu: bool) -> Iterator[Case]:
    sizes, heads = (_SIZES[-1], 4) if on_gpu else ((2, 19, 35), 1)
    yield Case(_inputs(sizes, 32, torch.bfloat16, torch.bfloat16, heads), (None, None, False), "biased_attention")
    yield Case(_inputs(sizes, 24, torch.float16, torch.float32, heads), (0.3, None, False))
    yield Case({**_inputs(sizes, 48, torch.float32, torch.float32, heads), "mask": None}, (None, "ieee", False))
    if on_gpu:
        yield Case(_inputs(sizes, 48, torch.float32, torch.float32), (None, None, False), autocast=torch.bfloat16)
        yield Case(_inputs(sizes, 128, torch.float32, torch.float32), (None, "tf32", False))


def _usual(widths: Sequence[int] | None, dtype: torch.dtype | None) -> Iterator[Case]:
    """Heads of 32 at any width, as the folding models have them."""
    dtype = dtype or torch.bfloat16
    yield Case(_inputs(_SIZES[0], 32, dtype, dtype), (None, None, False))


def _like(given: Tensors, options: Options) -> list[Case]:
    q, options = given["q"], options._replace(additive_mask=False)
    return [Case(_inputs(sizes, q.shape[-1], q.dtype, given["bias"].dtype), options) for sizes in _SIZES]


CASES = Cases(_examples, _usual, _like)

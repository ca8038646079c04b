"""The calls on which the transition is tuned, checked and compiled."""

from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor, bfloat16, float16, float32

from trinorm.ops.transition.reference import Options
from trinorm.runtime.operation import Case, Cases, blank
from trinorm.runtime.plan.record import Tensors
from trinorm.runtime.sizes import FEW_ROWS


def case(
    rows: int,
    widths: tuple[int, int, int],
    dtype: torch.dtype,
    *,
    name: str = "",
    autocast: torch.dtype | None = None,
    activation: str = "silu",
    gated: bool = True,
    biases: bool = False,
    mask: torch.dtype | None = None,
    add_input: bool = False,
    precision: str | None = None,
) -> Case:
    width, hidden, out = widths
    layers = {"up": (hidden, width), "down": (out, hidden)} | ({"gate": (hidden, width)} if gated else {})
    shapes: dict[str, tuple[int, ...]] = {"x": (rows, width), "norm_weight": (width,), "norm_bias": (width,)}
    shapes |= {f"{layer}_weight": shape for layer, shape in layers.items()}
    shapes |= {f"{layer}_bias": shape[:1] for layer, shape in layers.items() if biases}
    inputs = {field: blank(shape, dtype) for field, shape in shapes.items()} | {"mask": mask and blank((rows,), mask)}
    return Case(inputs, (activation, 1e-5, add_input, False, precision), name, autocast)


def _examples(on_gpu: bool) -> Iterator[Case]:
    rows, hidden = (1111, 512) if on_gpu else (37, 70)
    yield case(rows, (128, hidden, 128), float32, name="transition SwiGLU", autocast=bfloat16, add_input=True)
    yield case(rows, (64, hidden // 2, 64), float16, biases=True, mask=torch.bool)
    yield case(rows, (128, hidden, 64), bfloat16, gated=False)
    yield case(rows, (50, 100, 7), float32, name="transition odd", biases=True, mask=float32, precision="ieee")
    yield case(
        rows, (260, hidden, 260), bfloat16, name="transition wide", biases=True, mask=torch.int64, add_input=True
    )
    # In fp32, since rounding moves some units across ReLU's kink, and their gradients with them.
    yield case(
        rows,
        (32, 64, 32),
        float32,
        name="transition ReLU",
        activation="relu",
        gated=False,
        biases=True,
        precision="ieee",
    )


def _usual(widths: Sequence[int] | None, dtype: torch.dtype | None) -> Iterator[Case]:
    for width in widths or (64, 128, 256, 384):
        # A kernel with one configuration for all row counts is tuned on the first.
        for rows in (_many_rows(4 * width), FEW_ROWS // 4):
            yield case(rows, (width, 4 * width, width), dtype or bfloat16)


def _like(given: Tensors, options: Options) -> list[Case]:
    x, mask = given["x"], given["mask"]
    weights = {name: t for name, t in given.items() if t is not None and name.endswith(("_weight", "_bias"))}
    shared = {name: blank(weight.shape, weight.dtype) for name, weight in weights.items()}
    # ReLU's gradient jumps where rounding changes a sign, which no tolerance could tell from a fault.
    smooth = options._replace(activation="silu") if "grad_y" in given else options
    return [
        Case({"x": blank((rows, x.shape[-1]), x.dtype), "mask": _mask(rows, mask), **shared}, smooth)
        for rows in (_many_rows(len(given["up_weight"])), 777)
    ]


def _many_rows(hidden: int) -> int:
    return max(2**25 // max(hidden, 512), 2 * FEW_ROWS)


def _mask(rows: int, like: Tensor | None) -> Any:
    return None if like is None else blank((rows,), like.dtype)


CASES = Cases(_examples, _usual, _like)

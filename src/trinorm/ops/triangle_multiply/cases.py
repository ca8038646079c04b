"""The calls on which the triangle update is tuned, checked and tested."""

from collections.abc import Iterator, Sequence

import torch

from trinorm.ops.triangle_multiply.options import Options
from trinorm.ops.triangle_multiply.weights import NAMES, weight_shapes
from trinorm.runtime.operation import Case, Cases, blank
from trinorm.runtime.plan.record import Tensors
from trinorm.runtime.sizes import round_up

# C and H in the trunks and template stacks of today's folding models.
_USUAL_WIDTHS = ((128, 128), (64, 64), (64, 128), (256, 256))
# One in each of the stages' two size buckets, and one in each further bucket of the Hopper product.
_STAGE_LENGTHS, _PRODUCT_LENGTHS = (384, 640), (128, 256, 512, 768, 1024)
# No multiple of a tile, and long enough that every worker takes more than one.
_ODD_LENGTH = 203
BF16, FP16, FP32 = torch.bfloat16, torch.float16, torch.float32


def _call(
    length: int,
    widths: tuple[int, int],
    dtype: torch.dtype,
    *,
    name: str = "",
    autocast: torch.dtype | None = None,
    has_bias: bool = False,
    scale: Sequence[int] | None = None,
    direction: str = "outgoing",
    gate: str = "after",
    add_input: bool = False,
    precision: str | None = None,
    memory: str | None = None,
) -> Case:
    inputs = {"x": blank((1, length, length, widths[0]), dtype), "mask": blank((1, length, length), dtype)}
    for field, shape in weight_shapes(*widths, gate == "before").items():
        if has_bias or field.startswith("norm") or field.endswith("_weight"):
            inputs[field] = blank(shape, dtype)
    inputs |= {"update_scale": blank(scale, dtype)} if scale else {}
    return Case(inputs, (direction, gate, 1e-5, add_input, False, precision, memory), name, autocast)


def _examples(on_gpu: bool) -> Iterator[Case]:
    length, widths, wide = (100, (128, 128), (256, 128)) if on_gpu else (6, (16, 16), (136, 8))
    for direction in ("outgoing", "incoming"):
        yield _call(length, widths, BF16, direction=direction, name=f"triangle_multiply {direction}")
    # With the dropout masks of Boltz and of OpenFold.
    yield _call(length, widths, FP32, autocast=BF16, add_input=True, scale=(1, length, 1, 1))
    yield _call(length, widths, BF16, has_bias=True, add_input=True, scale=(length, widths[0]), memory="low")
    yield _call(length, wide, FP32, has_bias=True, scale=(length, 1), gate="before", precision="float16")
    yield _call(length, (50, 20) if on_gpu else (10, 6), FP32, has_bias=True, direction="incoming", precision="ieee")


def _usual(widths: Sequence[int] | None, dtype: torch.dtype | None) -> Iterator[Case]:
    shapes = _USUAL_WIDTHS if widths is None else [(round_up(width, 64),) * 2 for width in widths if width <= 1024]
    half = dtype or BF16
    for length in _STAGE_LENGTHS:
        for shape in shapes if half != FP32 else ():
            yield _call(length, shape, half)
            yield from (_call(length, shape, FP32, autocast=half, add_input=adds) for adds in (False, True))
        for shape in shapes[: None if dtype == FP32 else dtype is None and widths is None]:
            for direction in ("outgoing", "incoming"):
                yield from (_call(length, shape, FP32, precision=p, direction=direction) for p in ("tf32", "ieee"))
        for width in (128, 384) if widths is None and dtype is None else ():
            yield _call(length, (width, 128), FP32, gate="before", precision="float16")
    for length in (_STAGE_LENGTHS[0], *_PRODUCT_LENGTHS) if shapes and half != FP32 else ():
        yield from (_call(length, shapes[0], half, direction=direction) for direction in ("outgoing", "incoming"))


def _like(given: Tensors, options: Options) -> list[Case]:
    x, mask, scale = given["x"], given["mask"], given["update_scale"]
    weights = {name: blank(given[name].shape, given[name].dtype) for name in NAMES if given[name] is not None}

    def at(length: int, options: Options) -> Case:
        shape = (1, length, length, x.shape[-1])
        inputs = {"x": blank(shape, x.dtype), **weights}
        if mask is not None:
            inputs["mask"] = blank(shape[:3], mask.dtype)
        if scale is not None:
            sizes = [full if own > 1 else 1 for full, own in zip(shape, (1, 1, 1, 1, *scale.shape)[-4:], strict=True)]
            inputs["update_scale"] = blank(sizes, scale.dtype)
        return Case(inputs, options)

    whole = options._replace(low_memory=False)
    return [*(at(length, whole) for length in (*_STAGE_LENGTHS, *_PRODUCT_LENGTHS)), at(_ODD_LENGTH, options)]


CASES = Cases(_examples, _usual, _like)

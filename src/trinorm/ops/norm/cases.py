"""The calls on which the norms are tuned, checked and tested."""

import dataclasses
from collections.abc import Iterator, Sequence

import torch

from trinorm.ops.norm.key import SIZES, Key, key_of, width_bucket
from trinorm.ops.norm.options import Options
from trinorm.runtime.arithmetic import dtype_name
from trinorm.runtime.operation import Case, Cases, blank
from trinorm.runtime.plans import Tensors
from trinorm.runtime.sizes import round_up

_USUAL_WIDTHS = (128, 768, 1024, 2048, 4096, 5120, 8192, 65536)
# Pair representations are the ones that change layout, and they are narrow.
_WIDEST_TRANSPOSED = 512
# A norm rounds only once.
_TOLERANCES = {torch.bfloat16: 8e-3, torch.float16: 1e-3, torch.float32: 1e-4}


def _call(function: str, shape: Sequence[int], dtype: torch.dtype, layout: str = "", name: str = "") -> Case:
    width = shape[layout.index("d") if layout else -1]
    inputs = {"input": blank(shape, dtype), "weight": blank([width], dtype)}
    inputs |= {"residual": blank(shape, dtype)} if function.startswith("add_") else {}
    inputs |= {"bias": blank([width], dtype)} if "layer_norm" in function else {}
    return Case(inputs, (function, layout or width, 1e-5, 0.0, None, None, False), name, tolerance=_TOLERANCES[dtype])


def _examples(on_gpu: bool) -> Iterator[Case]:
    shape = (2, 4099, 768) if on_gpu else (2, 9, 48)
    for function in ("layer_norm", "rms_norm", "add_layer_norm", "add_rms_norm"):
        yield _call(function, shape, torch.bfloat16, name=function)
    yield _call("layer_norm_transpose", shape, torch.bfloat16, "bnd->bdn", name="layer_norm_transpose")
    yield _call("layer_norm_transpose", (2, 50, 33), torch.float16, "bdn->bnd")
    yield _call("add_layer_norm", (37, 50), torch.float32)
    # Too wide for registers, with rows that are cut into segments, and with rows that are not.
    yield _call("add_layer_norm", (2, 40_000), torch.float32)
    if on_gpu:
        yield _call("rms_norm", (600, 40_000), torch.bfloat16)
        yield _call("layer_norm", (600, 16384), torch.bfloat16)


def _in_every_size(key: Key) -> Iterator[Case]:
    dtype = getattr(torch, key.dtype)
    layout = {"input": "dn->nd", "output": "nd->dn"}.get(key.channel_first, "nd->nd")
    axes, sum_dtype = [side.index("d") for side in layout.split("->")], dtype if key.residual else None
    for elements in SIZES.values():
        shape = (round_up(max(elements // key.width, 1), 16), key.width)[:: 1 if axes[0] else -1]
        function = ("add_" if key.residual else "") + ("layer_norm" if key.center else "rms_norm")
        options = Options(1, axes[0], axes[1], key.center, 1e-5, 0.0, dtype, sum_dtype)
        yield dataclasses.replace(_call(function, shape, dtype, layout), arguments=options)


def _usual(widths: Sequence[int] | None, dtype: torch.dtype | None) -> Iterator[Case]:
    """Each form of the norm at each width. By default, the add forms only where transformers have them."""
    for width in dict.fromkeys(map(width_bucket, widths or _USUAL_WIDTHS)):
        forms = [(True, False, "neither"), (False, False, "neither")]
        if widths or width in (768, 4096):
            forms += [(True, True, "neither"), (False, True, "neither")]
        if width <= _WIDEST_TRANSPOSED:
            forms += [(True, False, "input"), (True, False, "output")]
        for form in forms:
            yield from _in_every_size(Key(width, dtype_name(dtype or torch.bfloat16), *form, "small"))


def _like(given: Tensors, options: Options) -> list[Case]:
    if "grad_y" in given:
        key = key_of(given[options.rows_name], given["grad_y"], given["grad_sum"], options, is_backward=True)
    else:
        key = key_of(given["input"], None, given["residual"], options, is_backward=False)
    return list(_in_every_size(key))


CASES = Cases(_examples, _usual, _like)

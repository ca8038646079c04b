"""The calls on which the norms are tuned, checked and tested."""

import dataclasses
from collections.abc import Iterator, Sequence

import torch

from trinorm.ops.norm.key import SIZES, Key, key_of, width_bucket
from trinorm.ops.norm.options import Options
from trinorm.runtime.arithmetic import dtype_name
from trinorm.runtime.operation import Case, Cases, blank
from trinorm.runtime.plan.record import Tensors
from trinorm.runtime.sizes import round_up

_USUAL_WIDTHS = (64, 128, 256, 384, 768, 1024, 2048, 4096, 5120, 8192, 65536)
# Under autocast, a residual stream stays in fp32.
_FP32_WIDTHS = (64, 128, 256, 384, 768, 1024, 2048, 4096)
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


def _gated(function: str, shape: Sequence[int], dtype: torch.dtype, *how: bool | str, name: str = "") -> Case:
    """With a weight for each group, where the shape has three dimensions."""
    case = _call(function, shape, dtype, name=name)
    vectors = {name: blank(shape[1:], dtype) for name in ("weight", "bias") if name in case.inputs}
    inputs = {**case.inputs, **vectors, "gate": blank(shape, dtype)}
    return dataclasses.replace(case, inputs=inputs, arguments=(*case.arguments, *how))


def _examples(on_gpu: bool) -> Iterator[Case]:
    shape = (2, 4099, 768) if on_gpu else (2, 9, 48)
    for function in ("layer_norm", "rms_norm", "add_layer_norm", "add_rms_norm"):
        yield _call(function, shape, torch.bfloat16, name=function)
    yield _call("layer_norm_transpose", shape, torch.bfloat16, "bnd->bdn", name="layer_norm_transpose")
    yield _call("layer_norm_transpose", (2, 50, 33), torch.float16, "bdn->bnd")
    yield _call("add_layer_norm", (37, 50), torch.float32)
    yield _gated("rms_norm", (shape[1], shape[2]), torch.bfloat16, False, "silu", name="rms_norm gated")
    yield _gated("layer_norm", (shape[1], 3, shape[2]), torch.float16, True, "sigmoid")
    # Too wide for registers, with rows that are cut into segments, and with rows that are not.
    yield _call("add_layer_norm", (2, 40_000), torch.float32)
    if on_gpu:
        yield _call("rms_norm", (600, 40_000), torch.bfloat16)
        yield _gated("rms_norm", (2, 2, 40_000), torch.float32, True, "silu")
        yield _call("layer_norm", (600, 16384), torch.bfloat16)
        yield _call("add_layer_norm", (600, 4099), torch.bfloat16)


def _in_every_size(key: Key, gate: str = "") -> Iterator[Case]:
    dtype = getattr(torch, key.dtype)
    layout = {"input": "dn->nd", "output": "nd->dn"}.get(key.channel_first, "nd->nd")
    axes, sum_dtype = [side.index("d") for side in layout.split("->")], dtype if key.residual and not gate else None
    for elements in SIZES.values():
        shape = (round_up(max(elements // key.width, 1), 16), key.width)[:: 1 if axes[0] else -1]
        function = ("add_" if sum_dtype else "") + ("layer_norm" if key.center else "rms_norm")
        options = Options(1, axes[0], axes[1], key.center, 1e-5, 0.0, dtype, sum_dtype, gate)
        case = _gated(function, shape, dtype) if gate else _call(function, shape, dtype, layout)
        yield dataclasses.replace(case, arguments=options)


def _usual(widths: Sequence[int] | None, dtype: torch.dtype | None) -> Iterator[Case]:
    """Each form of the norm at each of the given widths, or else at those where models have that form."""
    for each in [dtype] if dtype else [torch.bfloat16] if widths else [torch.bfloat16, torch.float32]:
        # The second of the default dtypes gets only the commonest forms.
        is_sparing = each == torch.float32 and not dtype
        usual = _FP32_WIDTHS if is_sparing else _USUAL_WIDTHS
        for width in dict.fromkeys(map(width_bucket, widths or usual)):
            forms = [(True, False, "neither"), (False, False, "neither")]
            if widths or (width in (768, 4096) and not is_sparing):
                forms += [(True, True, "neither"), (False, True, "neither")]
            if width <= _WIDEST_TRANSPOSED and (widths or (width == 128 and not is_sparing)):
                forms += [(True, False, "input"), (True, False, "output")]
            for form in forms:
                yield from _in_every_size(Key(width, dtype_name(each), *form, "small"))
            if widths or (width in (128, 1024, 4096) and not is_sparing):
                yield from _in_every_size(Key(width, dtype_name(each), False, True, "neither", "small"), "first")


def _like(given: Tensors, options: Options) -> list[Case]:
    is_backward = "grad_y" in given
    x, y = (given[options.rows_name], given["grad_y"]) if is_backward else (given["input"], None)
    second = given["gate" if options.gating else "grad_sum" if is_backward else "residual"]
    key = key_of(x, y, second, options, is_backward=is_backward)
    if options.gating or options.grouped:
        key = dataclasses.replace(key, channel_first="neither")
    return list(_in_every_size(key, options.gating))


CASES = Cases(_examples, _usual, _like)

"""Torch's norm modules and a ViT in bf16, patched and not, by wall time: the host bounds most of these calls."""

import copy
import itertools
from collections.abc import Iterator, Sequence
from functools import partial
from importlib.util import find_spec
from typing import Any

import torch
from torch import Tensor, nn

import trinorm
from trinorm.bench.case import Call, Case, Contest, Draw, Scale, Suite, relative_error
from trinorm.bench.report import Row

_ROWS = (8, 128, 1024, 4096, 16384, 65536)
_TINY_VIT = {"hidden_size": 16, "intermediate_size": 16, "num_attention_heads": 2, "num_hidden_layers": 1}
# One image takes a few milliseconds, which is too short to show a difference of 2%.
_IMAGES = 8


def _contest(model: nn.Module, step: Any, exact: Tensor, tolerance: float) -> Contest:
    """`step` runs a model, and returns a sequence that starts with the result to judge."""

    def contender(patched: bool) -> Call:
        twin = copy.deepcopy(model)
        if patched and not trinorm.patch(twin).switched:
            raise RuntimeError("patch switched nothing")
        return partial(step, twin, list(twin.parameters()))

    def errors(results: Sequence[Tensor]) -> dict[str, float]:
        return {"last rows": relative_error(results[0][-len(exact) :], exact)}

    return Contest({"trinorm": partial(contender, True), "eager": partial(contender, False)}, errors, tolerance)


def _module(device: torch.device, *, kind: str, rows: int, width: int, training: bool) -> Contest:
    draw = partial(Draw(device).normal, dtype=torch.bfloat16)
    norm = getattr(nn, kind)(width, eps=1e-5, device=device, dtype=torch.bfloat16).requires_grad_(training)
    norm.weight.data = draw(width)
    x, upstream = draw(rows, width).requires_grad_(training), draw(rows, width)

    def step(model: nn.Module, parameters: Sequence[Tensor]) -> Sequence[Tensor]:
        return torch.autograd.grad(model(x), [x, *parameters], upstream) if training else [model(x)]

    last = x[-8:].detach().double().requires_grad_()
    y = copy.deepcopy(norm).double()(last)
    exact = torch.autograd.grad(y, last, upstream[-8:].double())[0] if training else y.detach()
    return _contest(norm, step, exact, 2e-2)


def _vit(device: torch.device, *, sizes: Any) -> Contest:
    from transformers import ViTConfig, ViTModel

    with torch.random.fork_rng([device] if device.type == "cuda" else []), device:
        vit: nn.Module = ViTModel(ViTConfig(**sizes)).eval()
    images = Draw(device).normal(_IMAGES, 1, 3, 224, 224, dtype=torch.bfloat16)

    @torch.no_grad()
    def step(model: nn.Module, parameters: Any = None) -> Sequence[Tensor]:
        return [model(image).last_hidden_state[0] for image in images]

    exact = step(vit.bfloat16().float())[0]
    return _contest(vit.bfloat16(), step, exact, 5e-2)


def _cases(scale: Scale) -> Iterator[Case]:
    sizes = {"full": (_ROWS, (128, 768, 4096)), "quick": ((8, 16384), (768,)), "tiny": ((8,), (32,))}[scale]
    for kind, training, width, rows in itertools.product(("LayerNorm", "RMSNorm"), (False, True), *sizes[::-1]):
        build = partial(_module, kind=kind, rows=rows, width=width, training=training)
        title = f"{kind}{' with backward' * training}"
        yield Case(f"{title} {rows} × {width}", build, clocks=("wall",))
    if find_spec("transformers"):
        build = partial(_vit, sizes=_TINY_VIT if scale == "tiny" else {})
        yield Case(f"ViT-base, {_IMAGES} images one by one", build, clocks=("wall",))


def _summary(rows: Sequence[Row]) -> Iterator[str]:
    ratios = [
        (ours / theirs, row.case)
        for row in rows
        if (ours := row.cell("trinorm").wall_us) and (theirs := row.cell("eager").wall_us)
    ]
    if ratios:
        ratio, case = max(ratios)
        yield f"At worst, patched takes {ratio:.3f}× the unpatched time ({case})."
    if not find_spec("transformers"):
        yield "The ViT needs transformers, which is not installed."


SUITE = Suite("Patched norms beside torch's, in bf16", _cases, _summary, plots=())

"""One call of Boltz-2's token transformer in fp32, which a prediction makes in each step of diffusion."""

import copy
from collections.abc import Iterator, Sequence
from functools import partial
from typing import Any
from unittest import mock

import torch
from torch import Tensor

import trinorm
from trinorm.bench.case import Call, Case, Contest, Draw, Scale, Suite, relative_error
from trinorm.bench.limits import tf32
from trinorm.bench.suites.boltz_model import own_random_state, randomized
from trinorm.bench.summaries import error_beside

_HEADS, _LONGEST_CROP = 16, 768
_IN_A_GRAPH = "torch.compile in a CUDA graph"


def _drawn(device: torch.device, layers: int, width: int, tokens: int, samples: int) -> tuple[Any, list[Tensor]]:
    from boltz.model.modules.transformersv2 import DiffusionTransformer

    draw = Draw(device)
    with own_random_state(device), device:
        model = randomized(DiffusionTransformer(layers, _HEADS, width, width), draw).eval()
    a, s = draw.normal(2, samples, tokens, width)
    return model, [a, s, draw.normal(1, tokens, tokens, layers * _HEADS), torch.ones(samples, tokens, device=device)]


def _training(device: torch.device, *, layers: int, width: int, tokens: int, samples: int) -> Contest:
    model, inputs = _drawn(device, layers, width, tokens, samples)
    leaves, upstream = [each.requires_grad_() for each in inputs[:3]], Draw(device, 1).normal(*inputs[0].shape)

    @tf32(False)
    def step(transformer: Any) -> Sequence[Tensor]:
        y = transformer(*inputs, multiplicity=samples)
        return torch.autograd.grad(y, [*leaves, *transformer.parameters()], upstream)

    def patched() -> Call:
        trinorm.patch(own := copy.deepcopy(model))
        return partial(step, own)

    def errors(gradients: Sequence[Tensor]) -> dict[str, float]:
        return {"beside eager's gradients": max(map(relative_error, gradients, expected))}

    expected = step(model.train())[:3]
    return Contest({"trinorm": patched, "eager": lambda: partial(step, model)}, errors, tolerance=1e-4)


def _inference(device: torch.device, *, layers: int, width: int, tokens: int, samples: int) -> Contest:
    model, inputs = _drawn(device, layers, width, tokens, samples)
    a = inputs[0]

    def call(transformer: Any, *inputs: Tensor) -> Tensor:
        with torch.inference_mode(), tf32(False):
            return transformer(*inputs, multiplicity=samples)

    def patched(**options: Any) -> Call:
        trinorm.patch(own := copy.deepcopy(model), **options)
        return partial(call, own, *inputs)

    def compiled_in_a_graph() -> Call:
        for layer in (own := copy.deepcopy(model)).layers:
            layer.compile(dynamic=False)
        call(own, *inputs)
        with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
            result = call(own, *inputs)

        def replay(weights: Any = own) -> Tensor:
            graph.replay()
            return result

        return replay

    # Boltz's attention converts its operands to fp32, whatever they were.
    with mock.patch.object(Tensor, "float", Tensor.double):
        exact = call(copy.deepcopy(model).double(), *(tensor.double() for tensor in inputs))
    contenders: dict[str, Any] = {
        "trinorm": patched,
        "trinorm bfloat16": partial(patched, precision="bfloat16"),
        "eager": lambda: partial(call, model, *inputs),
    }
    if samples == 1:
        contenders[_IN_A_GRAPH] = compiled_in_a_graph
    # The residual connection would hide an error in the layers' own part.
    return Contest(contenders, lambda y: {"update": relative_error(y.double() - a, exact - a)}, tolerance=3e-2)


def _cases(scale: Scale) -> Iterator[Case]:
    layers, width = (2, 64) if scale == "tiny" else (24, 768)
    shapes = {"full": ((384, 1), (1024, 1), (384, 5), (1024, 5)), "quick": ((384, 1),), "tiny": ((8, 2),)}[scale]
    for tokens, samples in shapes:
        name = f"{tokens} tokens" + f", {samples} samples" * (samples > 1)
        sizes: dict[str, Any] = {"layers": layers, "width": width, "tokens": tokens, "samples": samples}
        yield Case(name, partial(_inference, **sizes), clocks=("wall",))
        if tokens <= _LONGEST_CROP:
            yield Case(f"{name}, training", partial(_training, **sizes), clocks=("wall",))


SUITE = Suite("Boltz-2's token transformer in fp32", _cases, partial(error_beside, "eager"), plots=())

"""A suite for a whole prediction of one chain, patched and not, by a model with random weights."""

import contextlib
import copy
import random
from collections.abc import Callable, Iterator, Mapping
from functools import partial
from typing import Any, NamedTuple
from unittest import mock

import numpy
import torch
import torch.nn.functional as F
from torch import Tensor

import trinorm
from trinorm.bench.case import Case, Contest, Draw, Scale, Suite, WithShortRun, relative_error
from trinorm.bench.suites.boltz_model import own_random_state, randomized
from trinorm.bench.summaries import error_beside

SEQUENCES, TEMPLATES, SAMPLES, STEPS = 4096, 4, 5, 200


class Tool(NamedTuple):
    # From whether one layer of each kind will do.
    model: Callable[[bool], Any]
    # From the numbers of tokens and sequences.
    features: Callable[[int, int, Draw], dict[str, Any]]
    # From the model, the features, the trunk's passes, the steps and whether to keep to fp32, to the results to judge.
    predict: Callable[[Any, dict[str, Any], int, int, bool], Mapping[str, Tensor]]
    trunk_passes: int
    seed: int = 0

    def suite(self, title: str) -> Suite:
        def cases(scale: Scale) -> Iterator[Case]:
            for tokens in {"full": (384, 768), "quick": (384,), "tiny": (8,)}[scale]:
                yield Case(f"{tokens} tokens", partial(_contest, self, tokens, scale), clocks=("wall",))

        return Suite(title, cases, partial(error_beside, "unpatched"), plots=())


@contextlib.contextmanager
def quickly_built(*initializers: str) -> Iterator[None]:
    """On the default device, and without these slow functions, whose values would be overwritten."""
    with contextlib.ExitStack() as stack:
        stack.enter_context(mock.patch("torch.Generator", partial(torch.Generator, torch.get_default_device())))
        for name in initializers:
            stack.enter_context(mock.patch(name, lambda weight, **_: weight.data.fill_(1)))
        yield


def one_hot(draw: Draw, used: int, classes: int, *shape: int) -> Tensor:
    return F.one_hot(draw.integers(used, *shape), classes)


def _contest(tool: Tool, tokens: int, scale: Scale, device: torch.device) -> Contest:
    is_tiny = scale == "tiny"
    with seeded(0, device), device:
        model = randomized(tool.model(is_tiny).to(device), Draw(device)).eval()
    features = tool.features(tokens, 4 if is_tiny else SEQUENCES, Draw(device))
    short, whole = ((1, 4), (1, 4)) if is_tiny else ((1, 10), (tool.trunk_passes, STEPS))

    def predict(model: Any, passes: int, steps: int, is_exact: bool = False) -> Mapping[str, Tensor]:
        with seeded(tool.seed, device), _on_the_default_stream(device):
            return tool.predict(model, dict(features), passes, steps, is_exact)

    def contender(patches: bool, precision: Any = None) -> WithShortRun:
        own = copy.deepcopy(model)
        if patches:
            trinorm.patch(own, precision=precision)
        return WithShortRun(partial(predict, own, *short), partial(predict, own, *whole))

    exact = predict(copy.deepcopy(model), *short, is_exact=True)
    contenders = {"trinorm": partial(contender, True), "unpatched": partial(contender, False)}
    if scale == "full":
        contenders["trinorm bf16"] = partial(contender, True, "bfloat16")
    return Contest(contenders, lambda y: {name: relative_error(y[name], exact[name]) for name in y}, tolerance=0.1)


@contextlib.contextmanager
def _on_the_default_stream(device: torch.device) -> Iterator[None]:
    """As under the commands. Protenix's LayerNorm runs there, whichever stream is current."""
    if device.type != "cuda":
        yield
        return
    torch.cuda.synchronize(device)
    with torch.cuda.stream(torch.cuda.default_stream(device)):
        yield
    torch.cuda.synchronize(device)


@contextlib.contextmanager
def seeded(seed: int, device: torch.device) -> Iterator[None]:
    pythons, numpys = random.getstate(), numpy.random.get_state()
    try:
        with own_random_state(device):
            for start in (random.seed, numpy.random.seed, torch.manual_seed):
                start(seed)
            yield
    finally:
        random.setstate(pythons)
        numpy.random.set_state(numpys)

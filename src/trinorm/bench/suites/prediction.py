"""A whole Boltz-2 prediction with random weights, patched and not."""

import copy
import itertools
import time
from collections.abc import Iterator, Mapping, Sequence
from functools import partial
from importlib.util import find_spec
from typing import Any, NamedTuple

import torch

import trinorm
from trinorm.bench.case import Case, Contest, Draw, Scale, Suite, WithShortRun, relative_error
from trinorm.bench.limits import tf32
from trinorm.bench.report import Row
from trinorm.bench.suites.boltz_model import FULL, TINY, features, own_random_state, random_model
from trinorm.bench.summaries import error_beside

_JUDGED = {"single": "s", "pair": "z", "coordinates": "sample_atom_coords"}
# Each part of a prediction starts with a call of this module, and lasts until the next part starts.
_PARTS = {
    "input_embedder": "inputs",
    "template_module": "templates and MSA",
    "pairformer_module": "Pairformer",
    "diffusion_conditioning": "diffusion",
    "confidence_module": "confidence",
}


class _Effort(NamedTuple):
    trunk_passes: int
    steps: int


class _Predictor:
    """Calls a model as `boltz predict` does, and notes where the time goes."""

    def __init__(self, model: Any, batch: Mapping[str, Any]) -> None:
        self._model, self._batch = model, batch
        self._starts: list[tuple[str, float]] = []

    def __call__(self, effort: _Effort, autocast: bool = True) -> dict[str, Any]:
        device, self._starts = self._model.device, []
        hooks = [
            getattr(self._model, module).register_forward_pre_hook(partial(self._start, part))
            for module, part in _PARTS.items()
        ]
        # Boltz turns autocast off for diffusion, but only CUDA's.
        mixed = torch.autocast(device.type, torch.bfloat16, enabled=autocast and device.type == "cuda")
        with own_random_state(device), torch.inference_mode(), tf32(False), mixed:
            torch.manual_seed(0)
            result = self._model(
                dict(self._batch),
                recycling_steps=effort.trunk_passes - 1,
                num_sampling_steps=effort.steps,
                max_parallel_samples=5,
                run_confidence_sequentially=True,
            )
        self._start("end")
        for hook in hooks:
            hook.remove()
        parts = dict.fromkeys(_PARTS.values(), 0.0)
        for (part, start), (_, end) in itertools.pairwise(self._starts):
            parts[part] += (end - start) * 1e6
        return {name: result[key] for name, key in _JUDGED.items()} | {"parts": parts}

    def _start(self, part: str, *hooked: Any) -> None:
        if self._model.device.type == "cuda":
            torch.cuda.synchronize()
        self._starts.append((part, time.perf_counter()))


def _contest(device: torch.device, *, sizes: Mapping[str, Any], tokens: int, sequences: int, whole: _Effort) -> Contest:
    model, batch = random_model(sizes, device), features(tokens, sequences, Draw(device))
    short = _Effort(1, min(whole.steps, 10))
    exact = _Predictor(model, batch)(short, autocast=False)
    peer = "cuEquivariance" if device.type == "cuda" and find_spec("cuequivariance_ops_torch") else "eager"

    def contender(name: str) -> WithShortRun:
        own = copy.deepcopy(model)
        # With the command line's default, a layer that falls back runs as the peer's does.
        own.use_kernels = peer == "cuEquivariance"
        if name == "trinorm":
            trinorm.patch(own)
        predict = _Predictor(own, batch)
        return WithShortRun(partial(predict, short), partial(predict, whole))

    def errors(result: Mapping[str, Any]) -> dict[str, float]:
        return {name: relative_error(result[name], exact[name]) for name in _JUDGED}

    # Rounding to bf16 adds up over the trunk's layers. The summary holds our error to the peer's.
    contenders = {name: partial(contender, name) for name in ("trinorm", peer)}
    return Contest(contenders, errors, tolerance=0.1, parts=lambda result: result["parts"])


def _cases(scale: Scale) -> Iterator[Case]:
    sizes, sequences, whole = (TINY, 4, _Effort(2, 2)) if scale == "tiny" else (FULL, 4096, _Effort(4, 200))
    for tokens in {"full": (384, 1024), "quick": (384,), "tiny": (8,)}[scale]:
        build = partial(_contest, sizes=sizes, tokens=tokens, sequences=sequences, whole=whole)
        yield Case(f"{tokens} tokens", build, clocks=("wall",))


def _summary(rows: Sequence[Row]) -> Iterator[str]:
    for peer in ("cuEquivariance", "eager"):
        yield from error_beside(peer, rows)
    for row in rows:
        for cell in row.cells:
            if cell.parts_us and cell.first_us:
                parts = ", ".join(f"{part} {microseconds / 1e6:.2f}" for part, microseconds in cell.parts_us.items())
                first = f"Set-up, compilation and a first, short prediction took {cell.first_us / 1e6:.1f} s."
                yield f"{row.case}, {cell.contender}, in seconds: {parts}. {first}"


SUITE = Suite("A Boltz-2 prediction with random weights", _cases, _summary, plots=())

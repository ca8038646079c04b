"""A whole Boltz-2 prediction with random weights: patched, on cuEquivariance, and in BioNeMo Inference Runtime."""

import contextlib
import copy
import itertools
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import cache, partial
from importlib.util import find_spec
from typing import Any, NamedTuple

import torch

import trinorm
from trinorm.bench.case import Case, Contest, Draw, Scale, Suite, WithShortRun, relative_error
from trinorm.bench.limits import tf32
from trinorm.bench.report import Row
from trinorm.bench.suites.boltz_model import FULL, TINY, features, own_random_state, random_model
from trinorm.bench.suites.sampler import bioir_batch, bioir_model
from trinorm.bench.summaries import error_beside

# Each part of a prediction starts with a call of this module, and lasts until the next part starts.
_PARTS = {
    "input_embedder": "inputs",
    "template_module": "templates and MSA",
    "pairformer_module": "Pairformer",
    "diffusion_conditioning": "diffusion",
    "confidence_module": "confidence",
}
_MOST_EXACT_TOKENS = 384  # beyond these, a run in fp32 would take much of the suite's time
_TRAINED_LOGIT = 150  # others report 100 to 200 in trained models


class _Effort(NamedTuple):
    recycling_steps: int
    num_sampling_steps: int


def _predicted(model: Any, batch: Mapping[str, Any], samples: int, effort: _Effort, is_exact: bool = False) -> Any:
    """Calls a model as `boltz predict` does, and notes where the time goes."""
    device, starts = model.device, []

    def start(part: str, *hooked: Any) -> None:
        if device.type == "cuda":
            torch.cuda.synchronize()
        starts.append((part, time.perf_counter()))

    hooks = [getattr(model, name).register_forward_pre_hook(partial(start, part)) for name, part in _PARTS.items()]
    # With the command line's default, a layer that falls back runs as the peer's does.
    model.use_kernels = _peer(device) != "eager" and not is_exact
    # Boltz turns autocast off for diffusion, but only CUDA's.
    mixed = torch.autocast(device.type, torch.bfloat16, enabled=not is_exact and device.type == "cuda")
    with own_random_state(device), torch.inference_mode(), tf32(False), mixed:
        torch.manual_seed(0)
        flags = {"diffusion_samples": samples, "max_parallel_samples": 5, "run_confidence_sequentially": True}
        result = model(dict(batch), **effort._asdict(), **flags)
    start("end")
    for hook in hooks:
        hook.remove()
    parts = dict.fromkeys(_PARTS.values(), 0.0)
    for (part, began), (_, ended) in itertools.pairwise(starts):
        parts[part] += (ended - began) * 1e6
    judged = _judged(result["s"], result["z"], result["sample_atom_coords"])
    return judged | {"parts": parts} | ({"coordinates": result["sample_atom_coords"]} if samples == 1 else {})


@torch.inference_mode()
def _predicted_by_bioir(model: Any, batch: Mapping[str, Any], samples: int, effort: _Effort) -> Any:
    trunk: list[Any] = []
    # Its MSA module adds to z in place, before the trunk's own sum. On a copy it computes Boltz's function.
    with (
        model.trunk.msa_module.register_forward_pre_hook(lambda _, args: (args[0].clone(), *args[1:])),
        model.trunk.register_forward_hook(lambda *hooked: trunk.extend(hooked[-1])),
        own_random_state(batch["msa"].device),
    ):
        result = model(bioir_batch(batch), **effort._asdict(), diffusion_samples=samples, sampling_seed=0)
    return _judged(trunk[0], trunk[1], result["coords"])


def _judged(single: torch.Tensor, pair: torch.Tensor, coordinates: torch.Tensor) -> dict[str, Any]:
    """Where the random numbers differ, only the size of the structures can be compared."""
    return {"single": single, "pair": pair, "radius": coordinates.float().std(-2).norm(dim=-1).mean()}


def _peer(device: torch.device) -> str:
    return "cuEquivariance" if device.type == "cuda" and find_spec("cuequivariance_ops_torch") else "eager"


@contextlib.contextmanager
def sharpening(model: Any, largest: float) -> Iterator[None]:
    """A call scales each triangle attention's queries, so that the logits of its first rows reach this size."""

    def scale(attention: Any, inputs: Sequence[torch.Tensor]) -> None:
        maps, heads = (attention.linear_q, attention.linear_k), (attention.no_heads, -1)
        q, k = (linear(inputs[0][0, :4]).unflatten(-1, heads).transpose(1, 2) for linear in maps)
        attention.linear_q.weight.mul_(largest * q.shape[-1] ** 0.5 / (q @ k.mT).abs().max())
        torch.clear_autocast_cache()

    with contextlib.ExitStack() as hooks:
        for name, module in model.named_modules():
            if name.endswith(".mha"):
                hooks.enter_context(module.register_forward_pre_hook(scale))
        yield


class _Bench:
    """Its models are built once for all cases."""

    def __init__(self, sizes: Mapping[str, Any], sequences: int, whole: _Effort, logits: float | None = None) -> None:
        self._sequences, self._whole, self._short = sequences, whole, _Effort(0, min(whole.num_sampling_steps, 10))
        self._logits = logits
        self._boltz = cache(partial(random_model, sizes))
        self._bioir = cache(lambda device: bioir_model(self._boltz(device)))
        self._patched = cache(self._patch)

    def _patch(self, device: torch.device, precision: str | None) -> Any:
        trinorm.patch(own := copy.deepcopy(self._boltz(device)), precision=precision)
        return own

    def contest(self, tokens: int, samples: int, device: torch.device) -> Contest:
        model, batch = self._boltz(device), features(tokens, self._sequences, Draw(device))
        with sharpening(model, self._logits) if self._logits else contextlib.nullcontext():
            expected = _predicted(model, batch, 1, self._short, is_exact=tokens <= _MOST_EXACT_TOKENS)

        def contender(predict: Any, own: Callable[[], Any], prepares: bool = True) -> WithShortRun:
            run = partial(predict, own(), batch, samples)
            # Proofs and graphs may depend on the number of steps, and wait for a second pass.
            if prepares:
                run(self._whole._replace(recycling_steps=1))
            return WithShortRun(partial(run, self._short), partial(run, self._whole))

        def errors(result: Mapping[str, Any]) -> dict[str, float]:
            # Such logits amplify rounding in every layer, the unpatched model's too.
            judged = ["radius"] if self._logits else [name for name in result if name != "parts"]
            return {name: relative_error(result[name], expected[name]) for name in judged}

        contenders = {
            "trinorm": partial(contender, _predicted, partial(self._patched, device, None)),
            _peer(device): partial(contender, _predicted, lambda: model, prepares=False),
        }
        narrow = {
            "trinorm bfloat16": partial(contender, _predicted, partial(self._patched, device, "bfloat16")),
            "BioIR": partial(contender, _predicted_by_bioir, partial(self._bioir, device)),
        }
        # Rounding to bf16 adds up over the trunk's layers. The summary holds our error to the peer's.
        chosen = contenders | narrow if samples == 1 else narrow
        return Contest(chosen, errors, tolerance=0.1, parts=lambda result: result.get("parts", {}))


def _cases(scale: Scale) -> Iterator[Case]:
    sizes = (TINY, 4, _Effort(1, 2)) if scale == "tiny" else (FULL, 4096, _Effort(3, 200))
    bench = _Bench(*sizes)
    full = (384, 1), (384, 5), (1024, 1), (1024, 5)
    for tokens, samples in {"full": full, "quick": full[:1], "tiny": ((8, 1),)}[scale]:
        name = f"{tokens} tokens" + f", {samples} samples" * (samples > 1)
        yield Case(name, partial(bench.contest, tokens, samples), clocks=("wall",))
    if scale == "full":
        sharp = _Bench(*sizes, logits=_TRAINED_LOGIT)
        yield Case(f"1024 tokens, logits of {_TRAINED_LOGIT}", partial(sharp.contest, 1024, 1), clocks=("wall",))


def _summary(rows: Sequence[Row]) -> Iterator[str]:
    for peer in ("cuEquivariance", "eager"):
        yield from error_beside(peer, rows[:1])
    for row in rows:
        if (ours := row.cell("trinorm bfloat16").wall_us) and (theirs := row.cell("BioIR").wall_us):
            yield f"{row.case}: trinorm bfloat16 is {theirs / ours:.2f}× as fast as BioIR."
        for cell in row.cells:
            if cell.parts_us:
                parts = ", ".join(f"{part} {microseconds / 1e6:.2f}" for part, microseconds in cell.parts_us.items())
                yield f"{row.case}, {cell.contender}, in seconds: {parts}."


SUITE = Suite("A Boltz-2 prediction with random weights", _cases, _summary, plots=())

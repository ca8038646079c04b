"""Which predictions fit under a limit on the GPU's memory, patched and not, with random weights.

A peak does not depend on the number of layers, trunk passes or steps beyond two, so that many run. The other layers'
weights stay on the card, and the diffusion keeps all its layers, since each has a bias.
"""

import contextlib
import functools
from collections.abc import Iterator, Sequence
from functools import partial
from typing import Any

import torch
from torch import nn

import trinorm
from trinorm.bench.case import Case, Contest, Draw, Scale, Suite, WithShortRun, relative_error
from trinorm.bench.report import Row
from trinorm.bench.suites import openfold3, potentials, protenix
from trinorm.bench.suites.boltz_model import FULL, TINY, random_model, randomized
from trinorm.bench.suites.whole_model import SEQUENCES, seeded

_CPU = torch.device("cpu")
_BOLTZ = potentials.TOOL._replace(
    model=lambda is_tiny: random_model(TINY if is_tiny else FULL, torch.get_default_device())
)
TOOLS = {"Boltz-2": _BOLTZ, "OpenFold 3": openfold3.TOOL, "Protenix": protenix.TOOL}
_STACKS = ("pairformer_module", "pairformer_stack", "msa_module")
_OPTIONS: dict[str, Any] = {"trinorm": {}, "trinorm low": {"memory": "low"}, "unpatched": None}


@contextlib.contextmanager
def limited(limit: float, device: torch.device) -> Iterator[None]:
    """Torch's allocator then holds at most this many bytes."""
    if device.type != "cuda":
        yield
        return
    torch.cuda.empty_cache()
    torch.cuda.set_per_process_memory_fraction(min(limit / torch.cuda.mem_get_info()[1], 1.0))
    try:
        yield
    finally:
        torch.cuda.set_per_process_memory_fraction(1.0)


def shortened(tool: str, device: torch.device, is_tiny: bool = False) -> Any:
    """Each of the trunk's and the confidence head's stacks runs its first and its last layer."""
    with seeded(0, device), device if tool == "Boltz-2" else _CPU:
        model = TOOLS[tool].model(is_tiny)
    model, spare = randomized(model.to(device), Draw(device)).eval(), nn.ModuleList()
    for stack in [module for name, module in model.named_modules() if name.endswith(_STACKS)]:
        layers = stack.layers if hasattr(stack, "layers") else stack.blocks
        spare.extend(layers[1:-1])
        del layers[1:-1]
        if hasattr(stack, "msa_blocks"):
            stack.msa_blocks = len(layers)
    model.spare_weights = nn.ParameterList(spare.parameters())
    return model


def predict(tool: str, model: Any, tokens: int, sequences: int = SEQUENCES) -> Any:
    device = next(model.parameters()).device
    with seeded(TOOLS[tool].seed, device):
        return TOOLS[tool].predict(model, TOOLS[tool].features(tokens, sequences, Draw(device)), 2, 2, False)


_model = functools.lru_cache(1)(shortened)


def _contest(
    tool: str, gigabytes: int, tokens: int, names: Sequence[str], is_tiny: bool, device: torch.device
) -> Contest:
    model, short = _model(tool, device, is_tiny), (8, 4) if is_tiny else (96, 256)

    def run(options: Any, *size: int) -> Any:
        """The model is on the card only meanwhile, so that its weights count in the peak."""
        trinorm.unpatch(model.to(device))
        if options is not None:
            trinorm.patch(model, **options)
        try:
            with limited(gigabytes * 1e9, device):
                return predict(tool, model, *size)["coordinates"]
        finally:
            model.cpu()

    def contender(options: Any) -> WithShortRun:
        return WithShortRun(partial(run, options, *short), partial(run, options, *(short if is_tiny else [tokens])))

    expected = run(None, *short)
    contenders = {name: partial(contender, _OPTIONS[name]) for name in names}
    return Contest(contenders, lambda y: {"coordinates": relative_error(y, expected)}, tolerance=0.1)


_BOTH = ("trinorm", "unpatched")
# The tool, the limit in GB, the tokens and the contenders.
_SIZES = {
    "tiny": [("Boltz-2", 1, 8, _BOTH)],
    "quick": [("Boltz-2", 24, 384, _BOTH), ("Boltz-2", 24, 1024, _BOTH)],
    "full": [],
}


def _cases(scale: Scale) -> Iterator[Case]:
    for tool, limit, tokens, names in _SIZES[scale]:
        build = partial(_contest, tool, limit, tokens, names, scale == "tiny")
        yield Case(f"{tool}, {tokens} tokens in {limit} GB", build, clocks=())


def _summary(rows: Sequence[Row]) -> list[str]:
    return [f"With {SEQUENCES} sequences. A peak includes the weights and the features."]


SUITE = Suite("Predictions under a limit on memory", _cases, _summary, plots=())

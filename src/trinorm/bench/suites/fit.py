"""Which predictions fit under a limit on the GPU's memory, patched and not, with random weights.

A peak does not depend on the number of layers, trunk passes or steps beyond two, so that many run. The other layers'
weights stay on the card, and the diffusion keeps all its layers, since each has a bias.
"""

import contextlib
import functools
from collections.abc import Iterator
from functools import partial
from typing import Any

import torch
from torch import nn

import trinorm
from trinorm.bench.case import Case, Contest, Draw, Scale, Suite, WithShortRun, relative_error
from trinorm.bench.suites import openfold3, potentials, protenix
from trinorm.bench.suites.boltz_model import FULL, TINY, random_model, randomized
from trinorm.bench.suites.update_case import LOW_MEMORY
from trinorm.bench.suites.whole_model import SEQUENCES, seeded

_CPU = torch.device("cpu")
_BOLTZ = potentials.TOOL._replace(
    model=lambda is_tiny: random_model(TINY if is_tiny else FULL, torch.get_default_device())
)
TOOLS = {"Boltz-2": _BOLTZ, "OpenFold 3": openfold3.TOOL, "Protenix": protenix.TOOL}
_STACKS = ("pairformer_module", "pairformer_stack", "msa_module")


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


@functools.lru_cache(1)
def _boltz(device: torch.device, is_tiny: bool) -> tuple[Any, Any, Any]:
    """The model, a short prediction, and its unpatched coordinates."""
    model = shortened("Boltz-2", device, is_tiny)
    short = partial(predict, "Boltz-2", model, *((8, 4) if is_tiny else (384, 256)))
    return model, short, short()["coordinates"]


def _contest(name: str, tokens: int, gigabytes: int, is_tiny: bool, device: torch.device) -> Contest:
    model, short, expected = _boltz(device, is_tiny)

    def whole() -> None:
        with limited(gigabytes * 1e9, device):
            result = short() if is_tiny else predict("Boltz-2", model, tokens)
        if not result["coordinates"].isfinite().all():
            raise ArithmeticError("its coordinates are not finite")

    def contender() -> WithShortRun:
        trinorm.unpatch(model)
        if name != "unpatched":
            trinorm.patch(model, memory="low" if name == LOW_MEMORY else None)
        return WithShortRun(short, whole)

    return Contest({name: contender}, lambda y: {"coordinates": relative_error(y["coordinates"], expected)}, 0.1)


# The contender, the tokens and the limit in GB. The larger ones are near the most that fit.
_QUICK = [(name, tokens, 24) for tokens in (384, 1024) for name in ("trinorm", "unpatched")]
_SIZES = {
    "tiny": [("trinorm", 8, 1)],
    "quick": _QUICK,
    "full": [
        *_QUICK,
        (LOW_MEMORY, 5000, 80),
        *(("trinorm", *each) for each in ((3328, 40), (2560, 24))),
        *(("unpatched", *each) for each in ((2560, 80), (1792, 40), (1280, 24))),
    ],
}


def _cases(scale: Scale) -> Iterator[Case]:
    for name, tokens, limit in _SIZES[scale]:
        yield Case(
            f"{tokens} tokens in {limit} GB, {name}", partial(_contest, name, tokens, limit, scale == "tiny"), clocks=()
        )


_NOTE = f"With {SEQUENCES} sequences. A limit includes the weights' 2.03 GB, and a peak does not."
SUITE = Suite("Boltz-2 under a limit on memory", _cases, lambda rows: [_NOTE], plots=())

"""A whole pair block with random weights: Boltz's `PairformerNoSeqLayer`, patched, on cuEquivariance and compiled."""

import copy
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from importlib.util import find_spec
from typing import Any, NamedTuple

import torch
from torch import Tensor

import trinorm
from trinorm.bench.case import Call, Case, Contest, Draw, Scale, Suite, compiled
from trinorm.bench.limits import tf32
from trinorm.bench.report import Row
from trinorm.bench.suites.models import Results, joined, judged_in_float32, randomized
from trinorm.bench.summaries import error_beside


class _Layer(NamedTuple):
    length: int
    width: int = 128
    heads: int = 4
    training: bool = False
    autocast: bool = True  # to bf16, or else fp32 with TF32
    compiles: bool = False

    @property
    def case(self) -> Case:
        name = f"N = {self.length}, {self.width} wide, {'training' if self.training else 'inference'}"
        size = 4 * self.length**2 * self.width
        return Case(name + ", TF32" * (not self.autocast), self._contest, clocks=("gpu", "wall"), pair_tensor=size)

    def _contest(self, device: torch.device) -> Contest:
        from boltz.model.layers.pairformer import PairformerNoSeqLayer

        draw = Draw(device)
        layer = PairformerNoSeqLayer(self.width, dropout=0.25, pairwise_num_heads=self.heads)
        layer = randomized(layer.to(device), draw).train(self.training)
        z = draw.normal(1, self.length, self.length, self.width).requires_grad_(self.training)
        upstream = draw.normal(*z.shape) if self.training else None
        mask = torch.ones(z.shape[:-1], device=device)
        peer = "cuEquivariance" if device.type == "cuda" and find_spec("cuequivariance_ops_torch") else "eager"
        plain = {"chunk_size_tri_attn": None if self.training else 64}

        def step(run: Callable[..., Tensor], parameters: Sequence[Tensor], exact: bool = False, **flags: Any) -> Any:
            with tf32(not (exact or self.autocast)), torch.set_grad_enabled(self.training):
                with torch.autocast(device.type, torch.bfloat16, enabled=self.autocast and not exact):
                    y = run(z, mask, **flags)
                return torch.autograd.grad(y, [z, *parameters], upstream) if self.training else y

        def contender(name: str) -> Call:
            model = copy.deepcopy(layer)
            report = trinorm.patch(model) if name == "trinorm" else None
            # Boltz keeps cuEquivariance out of the compiler's graph. All are judged on the dropout that eager draws.
            run = compiled(model, fullgraph=False, fallback_random=True) if name == "torch.compile" else model
            call = partial(step, run, list(model.parameters()), **plain if peer == "eager" else {"use_kernels": True})
            # A first call may draw random numbers to tune itself.
            call()
            if report and z.is_cuda and "" not in report.fused:
                raise RuntimeError(f"the layer was not fused: {report.fell_back or report.skipped}")
            torch.manual_seed(0)
            return call

        def in_float32() -> Any:
            torch.manual_seed(0)
            return step(layer, list(layer.parameters()), exact=True, **plain)

        def named(result: Any) -> Results:
            # The residual connection would hide an error in the layer's own part.
            return {"dz": result[0] - upstream, "dw": joined(result[1:])} if self.training else {"update": result - z}

        names = ["trinorm", peer, *["torch.compile"] * self.compiles]
        return judged_in_float32({name: partial(contender, name) for name in names}, in_float32, named)


_LAYERS = {
    "tiny": (_Layer(8, 16, 1), _Layer(8, 16, 1, training=True), _Layer(8, 16, 1, autocast=False)),
    "quick": (_Layer(384), _Layer(384, training=True)),
    "full": (
        _Layer(384, compiles=True),
        _Layer(1024, compiles=True),
        _Layer(384, training=True, compiles=True),
        _Layer(768, autocast=False),
        # The sizes of Boltz's template stack, and of Protenix v2's trunk.
        _Layer(768, 64),
        _Layer(768, 256, 8),
    ),
}


def _cases(scale: Scale) -> Iterator[Case]:
    return (layer.case for layer in _LAYERS[scale])


def _summary(rows: Sequence[Row]) -> Iterator[str]:
    for peer in ("cuEquivariance", "eager"):
        yield from error_beside(peer, rows)


SUITE = Suite("Boltz's pair block with random weights", _cases, _summary, plots=(), precompile_bytes=20 << 30)

"""The transition of a pair representation, in inference and in a training step."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

import trinorm
from trinorm.bench.case import Call, Case, Contest, Draw, Scale, Stage, Suite, compiled, relative_error
from trinorm.bench.limits import tf32
from trinorm.bench.summaries import error_beside

_TOLERANCES = {"autocast": 3e-2, "tf32": 5e-3, "fp32": 1e-4}
_JUDGED_ROWS = 1 << 16  # at a time, so that float64 fits beside the contenders


def _plain(x: Tensor, weights: Mapping[str, Tensor]) -> Tensor:
    """As Boltz's `Transition` computes it."""
    z = functional.layer_norm(x, x.shape[-1:], weights["norm_weight"], weights["norm_bias"])
    hidden = functional.silu(functional.linear(z, weights["gate_weight"])) * functional.linear(z, weights["up_weight"])
    return functional.linear(hidden, weights["down_weight"])


def _ours(x: Tensor, weights: Mapping[str, Tensor]) -> Tensor:
    return trinorm.transition(x, trinorm.TransitionWeights(**weights))


def _step(
    function: Callable[..., Tensor], x: Tensor, weights: Mapping[str, Tensor], dy: Tensor | None
) -> dict[str, Any]:
    y = function(x, weights)
    if dy is None:
        return {"y": y}
    leaves = {"x": x, **weights}
    return {"y": y.detach(), **dict(zip(leaves, torch.autograd.grad(y, list(leaves.values()), dy), strict=True))}


def _exact(x: Tensor, weights: Mapping[str, Tensor], dy: Tensor | None) -> dict[str, Tensor]:
    wide = {name: weight.detach().double().requires_grad_(dy is not None) for name, weight in weights.items()}
    blocks = []
    for start in range(0, len(x), _JUDGED_ROWS):
        span = slice(start, start + _JUDGED_ROWS)
        rows = x[span].detach().double().requires_grad_(dy is not None)
        blocks.append(_step(_plain, rows, wide, None if dy is None else dy[span].double()))
    parts = {name: [block[name] for block in blocks] for name in blocks[0]}
    return {name: torch.stack(each).sum(0) if name in weights else torch.cat(each) for name, each in parts.items()}


@dataclass(frozen=True)
class _Problem:
    """x and the weights are fp32."""

    length: int
    width: int = 128
    arithmetic: str = "autocast"
    trains: bool = False

    def case(self) -> Case:
        kind, rows = "training" if self.trains else "inference", self.length**2
        # A training step needs two more products for each, and two more tensors.
        moved = rows * self.width * (4 + self._result_dtype.itemsize) * (2 if self.trains else 1)
        stage = Stage(moved, 24 * rows * self.width**2 * (3 if self.trains else 1), self._result_dtype)
        is_usual = (self.width, self.arithmetic) == (128, "autocast")
        return Case(
            f"{kind} N={self.length}" + ("" if is_usual else f" C={self.width} {self.arithmetic}"),
            self._contest,
            [stage],
            point=(kind, self.length) if is_usual else None,
            pair_tensor=4 * rows * self.width,
        )

    @property
    def _result_dtype(self) -> torch.dtype:
        return torch.bfloat16 if self.arithmetic == "autocast" else torch.float32

    def _contest(self, device: torch.device) -> Contest:
        draw, width, hidden = Draw(device), self.width, 4 * self.width
        shapes = {"gate_weight": (hidden, width), "up_weight": (hidden, width), "down_weight": (width, hidden)}
        weights = {name: draw.normal(*shape) / shape[1] ** 0.5 for name, shape in shapes.items()}
        weights |= {"norm_weight": 1 + 0.1 * draw.normal(width), "norm_bias": 0.1 * draw.normal(width)}
        x = draw.normal(self.length**2, width)
        dy = draw.normal(*x.shape, dtype=self._result_dtype) if self.trains else None
        exact = _exact(x, weights, dy)
        for leaf in (x, *weights.values()):
            leaf.requires_grad_(self.trains)

        def set_up(function: Callable[..., Tensor]) -> Call:
            if self.arithmetic == "autocast":
                return partial(_step, torch.autocast(device.type, torch.bfloat16)(function), x, weights, dy)
            return tf32(self.arithmetic == "tf32")(partial(_step, function, x, weights, dy))

        return Contest(
            {
                "trinorm": lambda: set_up(_ours),
                "eager": lambda: set_up(_plain),
                "torch.compile": lambda: set_up(compiled(_plain)),
            },
            lambda results: {name: relative_error(result, exact[name]) for name, result in results.items()},
            _TOLERANCES[self.arithmetic],
        )


def _cases(scale: Scale) -> Iterator[Case]:
    sizes = [(8, 16, "fp32") if scale == "tiny" else (1024, 128, "autocast")]
    if scale == "full":
        sizes += [(384, 128, "autocast"), (1024, 64, "autocast"), (512, 256, "autocast"), (768, 128, "tf32")]
    return (_Problem(*size, trains).case() for trains in (False, True) for size in sizes)


SUITE = Suite("Transition", _cases, partial(error_beside, "eager"), plots=("time", "memory"))

"""The two passes as the tuner sees them."""

import dataclasses
import functools
from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from trinorm.ops.norm import reference, tilings
from trinorm.ops.norm.formula import Formula, Wanted
from trinorm.ops.norm.plan import plan_backward, plan_forward
from trinorm.ops.norm.tilings import SIZES, NormKey, Tiling
from trinorm.runtime.device import DeviceFacts
from trinorm.runtime.sizes import round_up
from trinorm.tuning.tunable import Trial, Tunable, scratch

_USUAL_WIDTHS = (128, 768, 1024, 2048, 4096, 5120, 8192, 65536)
# Pair representations are the ones that change layout, and they are narrow.
_WIDEST_TRANSPOSED = 512
_TOLERANCES = {torch.bfloat16: 8e-3, torch.float16: 1e-3, torch.float32: 1e-4}


class _Problem:
    """A call that falls in a key's bucket."""

    def __init__(self, key: NormKey, facts: DeviceFacts) -> None:
        self.dtype, self._device = getattr(torch, key.dtype), facts.device
        elements = SIZES[key.size] if facts.is_gpu else 0
        row_count = round_up(max(elements // key.width, 1), 16)
        input_axis, output_axis = (int(key.channel_first != side) for side in ("input", "output"))
        self.shape = (row_count, key.width) if input_axis else (key.width, row_count)
        sum_dtype = self.dtype if key.residual else None
        self.formula = Formula(1, input_axis, output_axis, key.center, 1e-5, 0.0, self.dtype, sum_dtype)
        self.input, self.weight = self.draw(self.shape, seed=0), self.draw([key.width], seed=1)
        self.second = self.draw(self.shape, seed=2) if key.residual else None

    def draw(self, shape: Sequence[int], seed: int) -> Tensor:
        return scratch(*shape, dtype=self.dtype, device=self._device, seed=seed)


def _present(tensors: Sequence[Tensor | None]) -> list[Tensor]:
    return [tensor for tensor in tensors if tensor is not None]


def _forward_trial(key: NormKey, facts: DeviceFacts) -> Trial[Tiling]:
    problem = _Problem(key, facts)
    input, residual, weight, formula = problem.input, problem.second, problem.weight, problem.formula
    bias = problem.draw([key.width], seed=3) if key.center else None

    def prepare(tiling: Tiling) -> Callable[[], Sequence[Tensor]]:
        run = plan_forward(input, residual, formula, facts, lambda *_: tiling, statistics=True)
        return lambda: _present(run(input, residual, weight, bias)[:2])

    def expected() -> Sequence[Tensor]:
        return _present(reference.norm(input, residual, weight, bias, formula._replace(out_dtype=torch.float32)))

    return Trial(prepare, expected, _TOLERANCES[problem.dtype])


def _backward_trial(key: NormKey, facts: DeviceFacts) -> Trial[Tiling]:
    problem = _Problem(key, facts)
    rows, grad_sum, weight, formula = problem.input, problem.second, problem.weight, problem.formula
    grad_output = problem.draw(formula.output_shape(rows.shape), seed=3)
    if rows.is_meta:
        statistics = rows.new_empty(formula.statistics_shape(rows.shape), dtype=torch.float32)
    else:
        statistics = reference.statistics(rows, formula)

    def wanted(dtype: torch.dtype) -> Wanted:
        return Wanted(dtype, None, dtype, dtype if key.center else None)

    def prepare(tiling: Tiling) -> Callable[[], Sequence[Tensor]]:
        run = plan_backward(grad_output, grad_sum, rows, formula, wanted(problem.dtype), facts, lambda *_: tiling)
        return lambda: _present(run(grad_output, grad_sum, rows, weight, statistics))

    def expected() -> Sequence[Tensor]:
        return _present(reference.gradients(grad_output, grad_sum, rows, weight, formula, wanted(torch.float32)))

    return Trial(prepare, expected, _TOLERANCES[problem.dtype])


def _buckets(key: NormKey) -> list[NormKey]:
    return [dataclasses.replace(key, size=size) for size in SIZES]


def _keys(widths: Sequence[int] | None, dtype: torch.dtype | None) -> list[NormKey]:
    """Each form of the norm at each width. By default, the add forms only where transformers have them."""
    name = str(dtype or torch.bfloat16).removeprefix("torch.")
    keys = []
    for width in dict.fromkeys(map(tilings.width_bucket, widths or _USUAL_WIDTHS)):
        forms = [(True, False, "neither"), (False, False, "neither")]
        if widths or width in (768, 4096):
            forms += [(True, True, "neither"), (False, True, "neither")]
        if width <= _WIDEST_TRANSPOSED:
            forms += [(True, False, "input"), (True, False, "output")]
        keys += [NormKey(width, name, *form, size) for form in forms for size in SIZES]
    return keys


_tunable = functools.partial(
    Tunable, backend="triton", key_type=NormKey, config_type=Tiling, buckets=_buckets, keys=_keys
)
FORWARD: Tunable[NormKey, Tiling] = _tunable(
    "norm.forward", heuristic=tilings.forward_tiling, candidates=tilings.forward_candidates, trial=_forward_trial
)
BACKWARD: Tunable[NormKey, Tiling] = _tunable(
    "norm.backward", heuristic=tilings.backward_tiling, candidates=tilings.backward_candidates, trial=_backward_trial
)
TUNABLES = (FORWARD, BACKWARD)

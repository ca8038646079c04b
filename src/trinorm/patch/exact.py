"""A more exact run of a model's own code, and how far from it a result may be."""

import math
from collections.abc import Collection
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from trinorm.patch.proof.shapes import mapped

# The overall error and the largest may be these multiples of the model's own.
_FACTORS = (3, 10)
# Or this much, by the precision that was asked for: 8 units in its last place, and for fp32, what long sums lose.
_FLOORS = {"bfloat16": 2**-4, "float16": 2**-7, "tf32": 2**-7}
_FLOOR = 2e-5
_NARROWING = (Tensor.float, Tensor.half, Tensor.bfloat16)
_AT_ONCE = 1 << 24


class InFloat64(TorchFunctionMode):
    """Every float is a float64, whatever the code casts it to."""

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        args, kwargs = mapped(_widened, (args, kwargs or {}), (Tensor, torch.dtype))
        return mapped(_widened, (Tensor.double if function in _NARROWING else function)(*args, **kwargs))


def _widened(value: Any) -> Any:
    if isinstance(value, torch.dtype):
        return torch.float64 if value.is_floating_point else value
    return value.double() if value.is_floating_point() else value


def errors(result: Tensor, exact: Tensor) -> tuple[float, float]:
    """The relative L2 error, and the largest as a share of the largest value, wherever the exact result is finite."""
    norms = []
    for part, true in zip(result.reshape(-1).split(_AT_ONCE), exact.reshape(-1).split(_AT_ONCE), strict=True):
        both = torch.stack([part.double() - true, true]).where(true.isfinite(), 0).nan_to_num_(math.inf, math.inf)
        norms.append(torch.stack([both.norm(dim=1), both.abs_().amax(1)]))
    joined = torch.stack(norms)
    overall, largest = (
        float(pair[0] / pair[1].clamp_min(1e-300)) for pair in (joined[:, 0].norm(dim=0), joined[:, 1].amax(0))
    )
    return overall, largest


def limits(own: tuple[float, float], precisions: Collection[str | None]) -> list[float]:
    floor = max(_FLOORS.get(each or "", _FLOOR) for each in precisions)
    return [max(factor * error, factor / _FACTORS[0] * floor) for factor, error in zip(_FACTORS, own, strict=True)]

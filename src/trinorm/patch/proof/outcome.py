"""What one side of a comparison gave, and how far two results are apart."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from trinorm.patch.call import Inputs
from trinorm.patch.proof.watch import Watch

# Of the overall relative error in a call's own dtypes, by the bytes of the narrowest. TF32 counts as four.
_TOLERANCES = {2: 0.1, 4: 0.03, 8: 0.01}


class Outcome(NamedTuple):
    result: Any
    given: Inputs  # as the run left them
    watch: Watch
    outputs: list[Tensor]  # the results, the inputs and what was passed to children
    gradients: list[Tensor]


def error(actual: Tensor, exact: Tensor) -> float:
    """The largest relative error of a row, since a probe's rows differ in scale."""
    if actual.shape != exact.shape:
        return float("inf")
    difference, size = (actual.double() - exact.double()).norm(dim=-1), exact.double().norm(dim=-1)
    return float((difference / size.clamp_min(1e-30)).max())


def agree_overall(actual: Tensor, exact: Tensor, narrowest: torch.dtype) -> bool:
    # In pieces, since a large call has no memory to spare for float64.
    pieces = zip(actual.reshape(-1).split(1 << 22), exact.reshape(-1).split(1 << 22), strict=True)
    squares = [torch.stack([(a.double() - b.double()).square().sum(), b.double().square().sum()]) for a, b in pieces]
    difference, size = torch.stack(squares).sum(0).sqrt().tolist()
    return bool(difference <= _TOLERANCES[narrowest.itemsize] * size)

"""A training step through the triangle update, wherever the resident Hopper kernels do not serve its backward pass."""

from collections.abc import Iterator
from functools import partial

from trinorm.bench.case import PORTABLE, Case, Scale, Suite
from trinorm.bench.suites.update_case import Update
from trinorm.bench.summaries import error_beside


def _cases(scale: Scale) -> Iterator[Case]:
    if scale == "tiny":
        yield Update(16, 16, 16, "tf32").training(["trinorm", "eager"], point=("fp32 with TF32", 16))
        return
    for length in (384,) if scale == "quick" else (384, 768):
        yield Update(length).training([PORTABLE, "cuEquivariance"], point=("bf16, C = H = 128", length))
    for update in (Update(384, 256, 256), Update(384, arithmetic="tf32")):
        yield update.training(["trinorm", "cuEquivariance"])


SUITE = Suite("Triangle update, training on its other kernels", _cases, partial(error_beside, "cuEquivariance"))

"""A training step through the triangle update: forward, then the gradients of x and of every weight."""

from collections.abc import Iterator
from functools import partial

from trinorm.bench.case import Case, Scale, Suite
from trinorm.bench.suites.update_case import Update
from trinorm.bench.summaries import error_beside


def _cases(scale: Scale) -> Iterator[Case]:
    if scale == "tiny":
        yield Update(32, 16, 16, "fp32").training()
        return
    for length in (384,) if scale == "quick" else (256, 384, 512, 768, 1001, 1024):
        clocks = ("gpu", "wall") if length <= 512 else ("gpu",)
        yield Update(length).training(clocks=clocks, point=("bf16, C = H = 128", length))
    if scale == "full":
        yield Update(768, direction="incoming").training()
        # How Boltz-2 trains.
        yield Update(384, arithmetic="autocast").training(clocks=("gpu", "wall"))


SUITE = Suite("Triangle update, forward and backward", _cases, partial(error_beside, "eager"), plots=("time", "memory"))

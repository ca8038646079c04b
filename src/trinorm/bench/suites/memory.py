"""The triangle update's memory, by default and with `memory="low"`, up to the longest sequence that a card holds."""

from collections.abc import Iterator

from trinorm.bench.case import Case, Scale, Suite
from trinorm.bench.suites.update_case import LOW_MEMORY, Update

_LEAN = ("trinorm", LOW_MEMORY, "cuEquivariance")
_ALL = (*_LEAN, "eager")
_LONGEST = 10_000


def _cases(scale: Scale) -> Iterator[Case]:
    if scale == "tiny":
        yield Update(48, 32, 32, "fp32").inference(_ALL)
        return
    for length in (1024,) if scale == "quick" else (512, 1001, 1024, 2048):
        yield Update(length).inference(_ALL, point=("inference", length))
    for length in (384,) if scale == "quick" else (384, 768, 1024):
        yield Update(length).training(_ALL, prefix="training", point=("training", length))
    yield Update(768).before_backward(_ALL, prefix="before backward")
    if scale == "full":
        yield Update(2048, direction="incoming").inference(_LEAN)
        # A graph would need a second copy of the buffers, and at these lengths the host's time does not show.
        yield Update(4096).inference(_LEAN, clocks=["wall"], point=("inference", 4096))
        yield Update(_LONGEST).inference([LOW_MEMORY], clocks=["wall"], point=("inference", _LONGEST))
        yield Update(_LONGEST, direction="incoming").inference([LOW_MEMORY], clocks=["wall"])


SUITE = Suite(
    "Triangle update, memory",
    _cases,
    lambda rows: [f'"{LOW_MEMORY}" is memory="low", with inplace=True in inference.'],
    plots=("time", "memory"),
)

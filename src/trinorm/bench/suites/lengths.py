"""Lengths that are not round, beside cuEquivariance and beside the next multiple of 128: proteins have any length."""

import random
import statistics
from collections.abc import Iterator, Sequence

from trinorm.bench.case import Case, Scale, Suite
from trinorm.bench.report import Row
from trinorm.bench.suites.update_case import Update
from trinorm.runtime.sizes import round_up

_ROUND = 128
# How far below a round length: to an odd one, a multiple of 8, one just above a multiple of 16, and a multiple of 16.
_SHORTFALLS = (16, 15, 8, 1, 0)


def _cases(scale: Scale) -> Iterator[Case]:
    if scale == "tiny":
        for length in (127, 128):
            yield Update(length, 16, 16, "fp32").inference(["trinorm"], point=("outgoing", length))
        return
    # Shortest first: for a moment after a long case, the card's clocks are lower.
    for length in sorted(random.sample(range(384, 2049), 12)):
        yield Update(length).inference(["trinorm", "cuEquivariance"], prefix="random")
    if scale == "quick":
        return
    for top in (384, 512, 640, 768, 896, 1024, 1536, 2048):
        for direction in ("outgoing", "incoming"):
            for length in (top - shortfall for shortfall in _SHORTFALLS):
                yield Update(length, direction=direction).inference(["trinorm"], point=(direction, length))
    for length in (top - shortfall for top in (384, 512, 768, 1024) for shortfall in (16, 1, 0)):
        yield Update(length).training(["trinorm"], prefix="training", point=("training", length))


def _summary(rows: Sequence[Row]) -> Iterator[str]:
    pairs = [(row.cell("cuEquivariance").time, row.cell("trinorm").time) for row in rows]
    if gains := [theirs / ours for theirs, ours in pairs if theirs and ours]:
        mean = statistics.geometric_mean(gains)
        yield f"Over cuEquivariance at random lengths: a geometric mean of {mean:.2f}×, and {min(gains):.2f}× at worst."
    times = {row.point: time for row in rows if row.point and (time := row.cell("trinorm").time)}
    for sweep in dict.fromkeys(sweep for sweep, _ in times):
        ratios = [
            (time / times[sweep, top], length, top)
            for (name, length), time in times.items()
            if name == sweep and length < (top := round_up(length, _ROUND)) and (sweep, top) in times
        ]
        if ratios:
            ratio, length, top = max(ratios)
            yield f"{sweep}: the worst length is {length}, which takes {ratio:.2f}× the time of {top}."


SUITE = Suite("Triangle update, at any length", _cases, _summary)

"""Times a case's contenders alike: in turns, and with the same number of repeats.

The speed of the card and of the host changes in spells that can outlast all of one contender's repeats. In turns, a
spell touches every contender, and only a few of each one's rounds.
"""

import statistics
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial

from trinorm.bench.case import Call
from trinorm.bench.report import Cell
from trinorm.runtime.verify.timing import gpu_time, wall_time

REPLAYS = 3
GPU_ROUNDS, _WALL_ROUNDS = 5, 9
# In microseconds: what the slowest contender's rounds may take together, and how long a batch of calls should be.
_ALL_GPU_ROUNDS, _ALL_WALL_ROUNDS = 3e5, 1e6
_SHORTEST_BATCH, _LONGEST_BATCH = 5e3, 1e5


@dataclass(frozen=True)
class Entrant:
    """A contender whose result was right."""

    cell: Cell
    call: Call
    one_call_us: float  # wall time, after the first call


def time_on_gpu(entrants: Sequence[Entrant]) -> None:
    slowest = max(entrant.one_call_us for entrant in entrants)
    rounds = max(1, min(int(_ALL_GPU_ROUNDS / (REPLAYS * slowest)), GPU_ROUNDS))
    for entrant, times in _in_turns(entrants, rounds, partial(gpu_time, replays=REPLAYS, warm_up=False)):
        entrant.cell.gpu_us = statistics.median(times)


def time_on_wall(entrants: Sequence[Entrant]) -> None:
    fastest, slowest = (pick(entrant.one_call_us for entrant in entrants) for pick in (min, max))
    # Every batch pays for one synchronization, which must not show even in the fastest contender's.
    calls = max(1, int(min(_SHORTEST_BATCH / fastest, _LONGEST_BATCH / slowest)))
    rounds = min(int(_ALL_WALL_ROUNDS / (calls * slowest)), _WALL_ROUNDS)
    for entrant, times in _in_turns(entrants, rounds, partial(wall_time, calls=calls)):
        entrant.cell.wall_us = statistics.median(times or [entrant.one_call_us])


def _in_turns(
    entrants: Sequence[Entrant], rounds: int, timer: Callable[[Call], float]
) -> list[tuple[Entrant, list[float]]]:
    """The times of those that never raised."""
    turns: list[tuple[Entrant, list[float]]] = [(entrant, []) for entrant in entrants if entrant.cell.status == "ok"]
    for _ in range(rounds):
        for entrant, times in turns:
            with entrant.cell.noting_failure():
                times.append(timer(entrant.call))
        turns = [(entrant, times) for entrant, times in reversed(turns) if entrant.cell.status == "ok"]
    return turns

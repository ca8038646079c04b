"""The search for one bucket's fastest right configuration."""

import math
import statistics
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Generic

import torch

from trinorm.runtime.backend import KernelUnavailable, PassingFailure
from trinorm.runtime.verify.random_pass import worst_error
from trinorm.runtime.verify.timing import queued_time
from trinorm.tuning.tunable import Config

Run = Callable[[], Sequence[Any]]

# Every candidate is timed briefly. The few that come close to the best are timed again, taking turns, so that a
# drift of the clocks or the temperature touches them all alike.
_FINALISTS = 4
_CLOSE = 1.08
_ROUNDS = 3
# What two timings of one configuration can differ by, even where the rounds happen to agree.
_LEAST_NOISE = 0.01
_LEAST_NOISE_MICROSECONDS = 0.15


class WrongResult(Exception):
    pass


@dataclass(frozen=True)
class Trial(Generic[Config]):
    prepare: Callable[[Config], Run]  # builds the work with a configuration
    expected: Callable[[], Sequence[Any]]
    tolerance: float  # the largest relative L2 error of a right result


@dataclass(frozen=True)
class Ranking(Generic[Config]):
    winner: Config | None  # None if no configuration gave the right result
    microseconds: Mapping[Config, float]
    skipped: Mapping[Config, str]  # could not be built, with the cause
    wrong: Mapping[Config, str]


def search(trial: Trial[Config], configs: Sequence[Config], incumbent: Config) -> Ranking[Config]:
    expected = trial.expected()
    times: dict[Config, float] = {}
    skipped: dict[Config, str] = {}
    wrong: dict[Config, str] = {}
    for config in configs:
        try:
            run = trial.prepare(config)
            _check(run, expected, trial.tolerance)
            times[config] = queued_time(run, repeats=5, seconds=0.004)
        except PassingFailure:
            # It says nothing about this configuration, so no ranking may be kept.
            raise
        except KernelUnavailable as error:
            skipped[config] = str(error)
        except WrongResult as error:
            wrong[config] = str(error)
    del expected
    if not times:
        return Ranking(None, times, skipped, wrong)

    fastest = sorted(times, key=times.__getitem__)[:_FINALISTS]
    finalists = [config for config in fastest if times[config] <= _CLOSE * times[fastest[0]]]
    if incumbent in times and incumbent not in finalists:
        finalists.append(incumbent)
    if len(finalists) == 1:
        return Ranking(finalists[0], times, skipped, wrong)
    rounds = _time_in_turns({config: trial.prepare(config) for config in finalists})
    times |= {config: statistics.median(samples) for config, samples in rounds.items()}
    winner = min(finalists, key=times.__getitem__)
    if incumbent in rounds and not _loses_clearly(rounds[incumbent], rounds[winner]):
        winner = incumbent
    return Ranking(winner, times, skipped, wrong)


def _check(run: Run, expected: Sequence[Any], tolerance: float) -> None:
    # The allocator hands a candidate the memory that still holds the last one's right result. Spoil it first, or a
    # kernel that leaves part of its output unwritten would pass.
    _spoil(run())
    index, error = worst_error(run(), expected)
    if not error <= tolerance:
        raise WrongResult(f"result {index} has a relative error of {error:.2g}, over {tolerance:.2g}")


def _spoil(results: Sequence[torch.Tensor | None]) -> None:
    for result in results:
        if result is not None:
            result.fill_(math.nan)


def _time_in_turns(runs: Mapping[Config, Run]) -> dict[Config, list[float]]:
    samples: dict[Config, list[float]] = {config: [] for config in runs}
    for run in runs.values():
        run()
    for _ in range(_ROUNDS):
        for config, run in runs.items():
            samples[config].append(queued_time(run, repeats=9, seconds=0.008))
    return samples


def _loses_clearly(incumbent: Sequence[float], challenger: Sequence[float]) -> bool:
    """Whether the incumbent lost every round, and overall by more than noise."""
    lead = statistics.median(incumbent) - statistics.median(challenger)
    noise = max(_LEAST_NOISE * statistics.median(challenger), _LEAST_NOISE_MICROSECONDS)
    return lead > noise and all(slow > fast for slow, fast in zip(incumbent, challenger, strict=True))

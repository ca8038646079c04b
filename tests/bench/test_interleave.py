"""Contenders are timed alike, on a made-up clock."""

import pytest
import torch

from trinorm.bench import interleave
from trinorm.bench.case import Case, Contest, WithShortRun
from trinorm.bench.measure import measure
from trinorm.bench.report import Cell
from trinorm.runtime.verify import timing


class Host:
    """A clock that moves only by the work done, at a pace that may change from call to call."""

    def __init__(self):
        self.now, self.calls, self.pace = 0.0, [], lambda calls_so_far: 1

    def work(self, name, seconds):
        def call():
            self.now += seconds * self.pace(len(self.calls))
            self.calls.append(name)
            return name

        return call

    def perf_counter(self):
        return self.now


@pytest.fixture
def host(monkeypatch):
    monkeypatch.setattr(timing, "time", Host())
    return timing.time


def race(errors=lambda result: {}, **calls):
    contest = Contest({name: lambda call=call: call for name, call in calls.items()}, errors, 0.5)
    return measure(Case("race", lambda device: contest, clocks=("wall",)), torch.device("cpu")).cells


def test_both_sides_get_the_same_calls_and_an_outlier_is_left_out(host):
    host.pace = lambda calls: 5000 if calls in (0, 100) else 1
    cells = race(trinorm=host.work("ours", 1e-4), eager=host.work("theirs", 7e-4))
    assert [cell.wall_us for cell in cells] == pytest.approx([100, 700])
    assert host.calls.count("ours") == host.calls.count("theirs") > 100


def test_a_host_that_slows_down_touches_both_sides_alike(host):
    host.pace = lambda calls: 1 + calls / 1000
    ours, theirs = race(trinorm=host.work("ours", 1e-4), eager=host.work("theirs", 1e-4))
    assert ours.wall_us == pytest.approx(theirs.wall_us, rel=0.05)


def test_a_long_call_runs_once_after_its_short_run_is_judged(host):
    contenders = {name: WithShortRun(host.work("short", 9.0), host.work(name, 2.0)) for name in ("trinorm", "eager")}
    cells = race(lambda result: {"y": float(result != "short")}, **contenders)
    assert [cell.wall_us for cell in cells] == pytest.approx([2e6, 2e6])
    assert host.calls == ["short", "trinorm", "short", "eager"]


def test_a_peer_that_raises_in_a_later_round_loses_only_its_own_figure(host):
    work = host.work("theirs", 1e-4)
    ours, theirs = race(trinorm=host.work("ours", 1e-4), eager=lambda: work() if len(host.calls) < 300 else 1 / 0)
    assert (ours.wall_us, theirs.status, theirs.wall_us) == (pytest.approx(100), "failed", None)


@pytest.mark.parametrize(("slowest", "rounds"), [(60, 5), (30_000, 3), (1e6, 1)])
def test_a_slow_spell_of_the_card_moves_no_figure_and_the_slowest_sets_the_rounds(monkeypatch, slowest, rounds):
    timed = []

    def gpu_time(call, **options):
        timed.append(call)
        return 115 if 1 < len(timed) < 4 and rounds > 1 else 100

    monkeypatch.setattr(interleave, "gpu_time", gpu_time)
    entrants = [interleave.Entrant(Cell(name), name, time) for name, time in (("a", 50), ("b", slowest), ("c", 50))]
    interleave.time_on_gpu(entrants)
    assert [(entrant.cell.gpu_us, timed.count(entrant.call)) for entrant in entrants] == [(100, rounds)] * 3

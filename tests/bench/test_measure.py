"""The harness: a result is judged before it is timed, and no contender can end the run."""

import importlib
import json
from functools import partial

import pytest
import torch

from trinorm.bench.case import Case, Contest, Draw, Stage, relative_error
from trinorm.bench.measure import measure
from trinorm.bench.report import Report


def doubling(contenders, **options):
    """A case in which each contender is a function of x that should return 2x."""

    def build(device):
        x = Draw(device).normal(1 << 16)
        calls = {name: partial(partial, function, x) for name, function in contenders.items()}
        return Contest(calls, lambda y: {"y": relative_error(y, 2 * x.double())}, tolerance=1e-6)

    return Case("doubling", build, **options)


def run_out_of_memory(x):
    raise torch.OutOfMemoryError("no room")


FAULTS = {
    "off": (lambda x: 2.001 * x, "wrong", "y 5.0e-04"),
    "nan": (lambda x: x * float("nan"), "wrong", "y nan"),
    "shape": (lambda x: 2 * x[None], "failed", "shape (1, 65536), expected (65536,)"),
    "raises": (lambda x: 1 / 0, "failed", "ZeroDivisionError"),
    "absent": (lambda x: importlib.import_module("a_peer_that_is_absent"), "missing", "a_peer_that_is_absent"),
}


@pytest.mark.parametrize("fault", FAULTS)
@pytest.mark.parametrize("culprit", ["trinorm", "eager"])
def test_a_fault_is_a_cell_and_fails_the_run_only_if_it_is_ours(device, fault, culprit):
    function, status, note = FAULTS[fault]
    row = measure(doubling({"trinorm": lambda x: 2 * x, "eager": lambda x: x + x} | {culprit: function}), device)
    bad, good = sorted(row.cells, key=lambda cell: cell.contender != culprit)
    assert (bad.status, bad.time) == (status, None)
    assert note in bad.note
    assert (good.status, good.errors) == ("ok", {"y": 0})
    assert good.time > 0
    report = Report("doubling", "a device", {}, [row])
    assert len(report.faults) == (culprit == "trinorm")
    assert Report.from_json(report.to_json()) == report
    json.loads(report.to_json(), parse_constant=pytest.fail)


def test_running_out_of_memory_is_no_fault(device):
    rows = [measure(case, device) for case in (doubling({"trinorm": run_out_of_memory}), Case("x", run_out_of_memory))]
    assert [cell.status for row in rows for cell in row.cells] == ["out of memory"] * 2
    assert not Report("doubling", "a device", {}, rows).faults


def test_a_case_that_cannot_be_built_fails_the_run(device):
    [fault] = Report("broken", "a device", {}, [measure(Case("x", lambda device: 1 / 0), device)]).faults
    assert "while preparing the case: ZeroDivisionError" in fault


def test_a_case_without_clocks_is_only_checked(device):
    [cell] = measure(doubling({"trinorm": lambda x: 2 * x}, clocks=()), device).cells
    assert (cell.status, cell.errors, cell.time) == ("ok", {"y": 0}, None)


def test_peers_do_not_run_on_a_cpu():
    contenders = dict.fromkeys(["trinorm", "torch.compile", "trinorm low", "eager"], lambda x: 2 * x)
    row = measure(doubling(contenders, clocks=()), torch.device("cpu"))
    assert [cell.contender for cell in row.cells] == ["trinorm", "trinorm low", "eager"]


def test_drawing_leaves_the_global_random_state_alone(device):
    state = torch.get_rng_state()
    assert torch.equal(Draw(device).normal(5), Draw(device).normal(5))
    assert torch.equal(state, torch.get_rng_state())


@pytest.mark.gpu
def test_memory_is_counted_above_the_inputs(device):
    contenders = {
        "lean": lambda x: 2 * x,
        "wasteful": lambda x: 2 * x.clone(),
        "differentiable": lambda x: x.detach().requires_grad_() * torch.full_like(x, 2),
    }
    row = measure(doubling(contenders, stages=[Stage(8 << 16, 1000)]), device)
    size = 4 << 16
    assert [(cell.peak_bytes, cell.kept_bytes) for cell in row.cells] == [
        (size, None),
        (2 * size, None),
        (2 * size, size),
    ]
    assert row.limit_us > 0

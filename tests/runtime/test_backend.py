"""The choice of back end, and the step to the next one."""

import dataclasses
import threading
import warnings
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from support.targets import TARGETS

from trinorm.runtime import backend
from trinorm.runtime.backend import KernelUnavailable
from trinorm.runtime.plan.record import Call
from trinorm.runtime.plan.route import route

H100 = TARGETS["sm_90"]


def planner(plan, given, results, on_hopper):
    if plan.backend == "hopper":
        on_hopper()


def served(facts=H100, on_hopper=lambda: None):
    return route(Call("op", f"{__name__}:planner", None, {"x": torch.ones(1)}, {}, on_hopper), facts).backend


@pytest.fixture(autouse=True)
def compiled(monkeypatch):
    monkeypatch.delenv("TRITON_INTERPRET", raising=False)
    monkeypatch.setattr("trinorm.runtime.plan.route._warnings", {})
    monkeypatch.setattr(backend, "triton_version", lambda: "3.6.0")


@pytest.mark.parametrize(
    ("arch", "expected"),
    [
        ("sm_90", "hopper"),
        ("sm_80", "triton"),
        ("sm_120", "triton"),
        ("gfx942", "triton"),
        ("sm_75", "torch"),
        ("mps", "torch"),
    ],
)
def test_the_best_back_end_for_the_device_serves(arch, expected):
    assert served(dataclasses.replace(H100, arch=arch)) == expected


@pytest.mark.parametrize(("version", "expected"), [("3.3.1", "triton"), ("3.10.0", "hopper")])
def test_the_installed_triton_limits_the_choice(monkeypatch, version, expected):
    monkeypatch.setattr(backend, "triton_version", lambda: version)
    assert served() == expected


def test_a_gpu_without_triton_gets_one_warning(monkeypatch):
    monkeypatch.setattr(backend, "triton_version", lambda: None)
    with pytest.warns(RuntimeWarning, match="Triton is not installed.*reinstall torch") as caught:
        assert served() == served() == served(dataclasses.replace(H100, arch="cpu")) == "torch"
    assert len(caught) == 1


@pytest.mark.parametrize("kind", [ImportError, AttributeError, KernelUnavailable])
def test_a_broken_kernel_warns_once_with_its_cause(monkeypatch, kind):
    def broken():
        raise kind("no name 'tma'")

    with pytest.warns(RuntimeWarning, match="no name 'tma'"):
        assert served(H100, broken) == "triton"
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        assert served(H100, broken) == "triton"
    monkeypatch.setenv("TRINORM_BACKEND", "hopper")
    with pytest.raises(kind, match="no name 'tma'"):
        served(H100, broken)


def test_threads_that_meet_a_broken_back_end_together_all_get_the_next():
    together = threading.Barrier(4, timeout=60)

    def broken():
        together.wait()
        raise KernelUnavailable("no name 'tma'")

    with pytest.warns(RuntimeWarning) as caught, ThreadPoolExecutor(4) as threads:
        assert list(threads.map(served, [H100] * 4, [broken] * 4)) == ["triton"] * 4
    assert len(caught) == 1

"""The choice of back end, and the step to the next one."""

import dataclasses
import warnings

import pytest
import torch

from trinorm.runtime import backend
from trinorm.runtime.backend import KernelUnavailable, Route
from trinorm.runtime.device import DeviceFacts

H100 = DeviceFacts(torch.device("meta"), "H100", "sm_90", 132, 232448, 80 << 30, 3352)
OFFERS = {name: (lambda name=name: lambda: name) for name in backend.BACKENDS}


@pytest.fixture(autouse=True)
def compiled(monkeypatch):
    monkeypatch.delenv("TRITON_INTERPRET", raising=False)
    monkeypatch.setattr(backend, "_warned", set())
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
    assert Route("op", dataclasses.replace(H100, arch=arch), OFFERS)() == expected


@pytest.mark.parametrize(("version", "expected"), [("3.3.1", "triton"), ("3.10.0", "hopper"), (None, "torch")])
def test_the_installed_triton_limits_the_choice(monkeypatch, version, expected):
    monkeypatch.setattr(backend, "triton_version", lambda: version)
    assert Route("op", H100, OFFERS)() == expected


def cannot_import():
    raise ImportError("no name 'tma'")


def cannot_compile():
    def run():
        raise KernelUnavailable("no name 'tma'")

    return run


@pytest.mark.parametrize("broken", [cannot_import, cannot_compile])
def test_a_broken_kernel_warns_once_with_its_cause(monkeypatch, broken):
    offers = {**OFFERS, "hopper": broken}
    with pytest.warns(RuntimeWarning, match="no name 'tma'"):
        assert Route("op", H100, offers)() == "triton"
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        assert Route("op", H100, offers)() == "triton"
    monkeypatch.setenv("TRINORM_BACKEND", "hopper")
    with pytest.raises((ImportError, KernelUnavailable), match="no name 'tma'"):
        Route("op", H100, offers)()

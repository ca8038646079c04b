import sys
from importlib import import_module
from pathlib import Path

import pytest
import torch
from support.folding import LENGTH, WIDTH
from support.patching import randomized, with_patched_copy

APART = Path(__file__).parents[2] / ".venv" / "models"


@pytest.fixture(autouse=True)
def reference_on_cpu(isolated, monkeypatch, device):
    """An interpreted triangle takes seconds, so only the blocks under `kernels` pay for one."""
    if device.type == "cpu":
        monkeypatch.setenv("TRINORM_BACKEND", "torch")


@pytest.fixture(autouse=True)
def without_cuequivariance(monkeypatch):
    """Where it is installed, a layer that falls back would run on it."""
    monkeypatch.setattr(import_module("trinorm.patch.layers.search"), "find_spec", lambda name: None)


@pytest.fixture
def z(device):
    return torch.randn(2, LENGTH, LENGTH, WIDTH, device=device)


@pytest.fixture
def mask(device):
    """Every row and column keeps a pair."""
    return ((torch.rand(2, LENGTH, LENGTH, device=device) > 0.2) | torch.eye(LENGTH, device=device).bool()).float()


@pytest.fixture
def pair(device):
    """A module with random weights, patched and not."""

    def build(module):
        module = randomized(module).to(device).eval()
        patched, report = with_patched_copy(module)
        assert "" in report.switched and not report.skipped, report
        return patched, module

    return build


@pytest.fixture
def apart(monkeypatch):
    if not APART.is_dir():
        pytest.skip("needs the packages of tests/requirements-models-apart.txt")
    monkeypatch.setattr(sys, "path", [*sys.path, str(APART)])


@pytest.fixture
def community(apart, monkeypatch):
    """For one test, it takes the place of Boltz."""
    ours = {name: sys.modules.pop(name) for name in list(sys.modules) if name.partition(".")[0] == "boltz"}
    monkeypatch.syspath_prepend(APART)
    yield lambda name: import_module(f"boltz.model.{name}")
    for name in [name for name in sys.modules if name.partition(".")[0] == "boltz"]:
        del sys.modules[name]
    sys.modules.update(ours)

"""Runs the suite on the GPU where there is one, and otherwise on the real kernels in Triton's interpreter."""

import importlib
import os

import pytest
import torch

HAS_GPU = torch.cuda.is_available()
if not HAS_GPU:
    os.environ["TRITON_INTERPRET"] = "1"
    importlib.import_module("support.interpreter_repairs")


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not HAS_GPU:
        pytest.skip("needs a GPU")
    if item.get_closest_marker("hopper") and not (HAS_GPU and torch.cuda.get_device_capability() == (9, 0)):
        pytest.skip("needs an H100 or H200")


@pytest.fixture(autouse=True)
def isolated(monkeypatch, tmp_path_factory):
    """A fixed seed, and none of the developer's own settings or tuning tables."""
    torch.manual_seed(0)
    for name in ("TRINORM_BACKEND", "TRINORM_TUNING", "TRINORM_IGNORE_CACHE", "TRINORM_BATCH_INVARIANT"):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setenv("TRINORM_CACHE_DIR", str(tmp_path_factory.getbasetemp() / "tuning-cache"))
    # On a GPU, torch's kernels would serve nearly every norm that a test calls.
    for limit in ("_MOST_WORK", "_MOST_WORK_WITH_GRADIENTS"):
        monkeypatch.setattr(f"trinorm.ops.norm.small_calls.{limit}", 0)
    yield
    # They may hold what a test replaced.
    importlib.import_module("trinorm.runtime.plan.cache").forget_plans()
    importlib.import_module("trinorm.runtime.plan.graphs").without_graphs.clear()


@pytest.fixture
def device():
    return torch.device("cuda" if HAS_GPU else "cpu")

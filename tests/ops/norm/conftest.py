import pytest
import torch

from trinorm.ops.norm import small_calls
from trinorm.ops.norm.triton import backward, forward
from trinorm.runtime.plan.cache import forget_plans

LIMITS = {name: getattr(small_calls, name) for name in ("_MOST_WORK", "_MOST_WORK_WITH_GRADIENTS")}


@pytest.fixture
def default_routing(isolated, monkeypatch):
    """Small calls go to torch's kernels, as they do for users. Without a GPU, CPU tensors count too."""
    for name, limit in LIMITS.items():
        monkeypatch.setattr(small_calls, name, limit)
    if not torch.cuda.is_available():
        monkeypatch.setattr(small_calls, "_is_on_gpu", lambda x: not x.is_meta)


@pytest.fixture(params=["kernels only", "default routing"])
def either_routing(request):
    if request.param == "default routing":
        request.getfixturevalue("default_routing")


@pytest.fixture
def force_config(monkeypatch):
    """Makes both passes use one configuration, so that small inputs reach loops, edges and wide rows' kernels."""

    def force(config):
        for module in (forward, backward):
            monkeypatch.setattr(module, "configure", lambda *_: config)
        forget_plans()

    yield force
    forget_plans()

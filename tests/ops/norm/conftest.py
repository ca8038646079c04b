import pytest

from trinorm.ops.norm.triton import backward, forward
from trinorm.runtime.plan.cache import forget_plans


@pytest.fixture
def force_config(monkeypatch):
    """Makes both passes use one configuration, so that small inputs reach loops, edges and wide rows' kernels."""

    def force(config):
        for module in (forward, backward):
            monkeypatch.setattr(module, "configure", lambda *_: config)
        forget_plans()

    yield force
    forget_plans()

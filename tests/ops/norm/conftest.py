from types import SimpleNamespace

import pytest

from trinorm.ops.norm import routes
from trinorm.runtime.plans import forget_plans


@pytest.fixture
def force_tiling(monkeypatch):
    """Makes both passes use one tiling, so that small inputs reach loops, edges and the kernels for wide rows."""

    def force(tiling):
        for name in ("FORWARD", "BACKWARD"):
            monkeypatch.setattr(routes, name, SimpleNamespace(config=lambda key, facts: tiling))
        forget_plans()

    yield force
    forget_plans()

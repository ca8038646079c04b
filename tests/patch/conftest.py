import pytest


@pytest.fixture(autouse=True)
def reference_on_cpu(isolated, monkeypatch, device):
    """An interpreted triangle takes seconds, so only the blocks under `kernels` pay for one."""
    if device.type == "cpu":
        monkeypatch.setenv("TRINORM_BACKEND", "torch")

"""Building and launching a kernel."""

import threading
from unittest import mock

import pytest
import torch
import triton
import triton.language as tl

import trinorm
from trinorm.ops.registry import OPERATIONS
from trinorm.runtime.backend import KernelUnavailable
from trinorm.runtime.device import device_facts
from trinorm.runtime.plan.launch import Launch, compile_together
from trinorm.runtime.verify.random_pass import RandomPass
from trinorm.tuning.buckets import plans_of


@triton.jit
def square(X, Y, SIZE: tl.constexpr):
    offsets = tl.arange(0, SIZE)[:, None] * SIZE + tl.arange(0, SIZE)[None, :]
    tl.store(Y + offsets, tl.dot(tl.load(X + offsets), tl.load(X + offsets)))


@pytest.mark.gpu
def test_a_kernel_that_does_not_fit_is_unavailable_to_every_plan(device, monkeypatch):
    monkeypatch.setattr("triton.compiler.compiler.max_shared_mem", lambda device: 16)
    x, y = torch.randn(2, 64, 64, device=device, dtype=torch.float16)
    for _ in range(2):
        with pytest.raises(KernelUnavailable, match="shared memory"):
            Launch(square, (1,), device_facts(device), x, y, SIZE=64).build()


@pytest.mark.gpu
def test_a_shortcut_that_does_not_fit_the_launcher_gives_way_to_tritons_own(device, monkeypatch):
    misfit = mock.Mock(side_effect=TypeError("function takes exactly 14 arguments"))
    monkeypatch.setattr(Launch, "_shortcut", lambda *_: misfit)
    x = torch.randn(5, 64, device=device)
    for _ in range(2):
        torch.testing.assert_close(trinorm.layer_norm(x, 64), torch.nn.functional.layer_norm(x, (64,)))
    assert misfit.call_count == 1


@pytest.mark.gpu
@pytest.mark.skipif(bool(torch.version.hip), reason="the shortcuts are for NVIDIA's launcher")
@pytest.mark.parametrize("operation", OPERATIONS, ids=lambda operation: operation.name)
def test_every_shortcut_passes_its_trial(operation, device):
    plan = next(
        plans_of(RandomPass(operation, next(iter(operation.cases.examples(True))), False), device_facts(device))
    )
    plan.build()
    assert plan.launches and all(launch.direct for launch in plan.launches)


def test_new_kernels_compile_at_the_same_time_and_an_error_is_left_for_the_build(device, monkeypatch):
    both_started, finished = threading.Barrier(2, timeout=30), []

    def compile(launch):
        both_started.wait()
        finished.append(launch)
        raise RuntimeError("the compiler failed")

    monkeypatch.setattr("os.cpu_count", lambda: 2)
    monkeypatch.setattr(Launch, "compile", compile)
    monkeypatch.setattr(Launch, "variant", property(lambda launch: (compile, launch.settings["SIZE"])))
    launches = [Launch(square, (1,), device_facts(device), None, None, SIZE=size) for size in (16, 32, 32)]
    for _ in range(2):
        compile_together(launches)
    assert sorted(launch.settings["SIZE"] for launch in finished) == [16, 32]

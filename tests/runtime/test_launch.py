"""Building and launching a kernel."""

from unittest import mock

import pytest
import torch
import triton
import triton.language as tl

import trinorm
from trinorm.runtime.backend import KernelUnavailable
from trinorm.runtime.device import device_facts
from trinorm.runtime.launch import Launch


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


def test_no_room_to_load_a_kernel_does_not_lose_it(device, monkeypatch):
    monkeypatch.delenv("TRITON_INTERPRET", raising=False)
    monkeypatch.setattr(Launch, "_shortcut", lambda *_: None)
    monkeypatch.setattr(Launch, "compile", mock.Mock(side_effect=[RuntimeError("CUDA: out of memory"), {(1, 1, 1): 1}]))
    launch = Launch(square, (1,), device_facts(device), None, None, SIZE=32)
    with pytest.raises(torch.OutOfMemoryError, match="no room to load square"):
        launch.build()
    launch.build()
    assert Launch.compile.call_count == 2


@pytest.mark.gpu
def test_a_shortcut_that_does_not_fit_the_launcher_gives_way_to_tritons_own(device, monkeypatch):
    def misfit(stream, addresses):
        raise TypeError("function takes exactly 14 arguments")

    monkeypatch.setattr(Launch, "_shortcut", lambda *_: misfit)
    x = torch.randn(5, 64, device=device)
    for _ in range(2):
        torch.testing.assert_close(trinorm.layer_norm(x, 64), torch.nn.functional.layer_norm(x, (64,)))

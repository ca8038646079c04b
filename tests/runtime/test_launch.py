"""The launcher, on a card."""

import pytest
import torch
import triton
import triton.language as tl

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
            Launch(square, (1,), device_facts(device), SIZE=64)(x, y)

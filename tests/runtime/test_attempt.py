"""Calls that are wanted from kernels only."""

from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from support.faults import refuse_to_build
from torch.utils.flop_counter import FlopCounterMode

import trinorm
from trinorm.runtime.attempt import attempt
from trinorm.runtime.plan.launch import recording


def test_a_kernel_serves(device):
    x = torch.randn(3, 16, device=device)
    with recording() as records:
        y, why_not = attempt(trinorm.rms_norm, x, 16, eps=1e-5)
    assert records and why_not is None
    assert torch.equal(y, trinorm.rms_norm(x, 16, eps=1e-5))


@pytest.mark.parametrize("trains", [False, True])
def test_a_device_without_kernels_declines_each_time_and_only_in_an_attempt(monkeypatch, trains):
    monkeypatch.delenv("TRITON_INTERPRET", raising=False)
    x = torch.randn(3, 16, requires_grad=trains)
    for _ in range(2):
        y, why_not = attempt(trinorm.layer_norm, x, 16)
        assert y is None and "needs a GPU" in why_not
        torch.testing.assert_close(trinorm.layer_norm(x, 16), torch.layer_norm(x, (16,)))
    with FlopCounterMode(display=False):
        assert attempt(trinorm.layer_norm, x, 16) == (None, "it needs a GPU")


def test_a_failed_build_leaves_an_in_place_calls_tensors_alone(device, monkeypatch):
    refuse_to_build(monkeypatch, lambda launch: True, "no C compiler")
    x, residual = torch.ones(2, 3, 16, device=device)
    with pytest.warns(RuntimeWarning):
        y, why_not = attempt(trinorm.add_rms_norm, x, residual, 16, inplace=True)
    assert y is None and "no C compiler" in why_not
    assert (residual == 1).all()


def test_the_reference_runs_where_it_is_asked_for(device, monkeypatch):
    monkeypatch.setenv("TRINORM_BACKEND", "torch")
    x = torch.randn(3, 16, device=device)
    y, why_not = attempt(trinorm.layer_norm, x, 16)
    assert why_not == "TRINORM_BACKEND is torch"
    torch.testing.assert_close(y, torch.layer_norm(x, (16,)))


def test_other_threads_and_later_calls_are_not_declined():
    x = torch.randn(3, 16, dtype=torch.float64)
    with ThreadPoolExecutor(1) as thread:
        y, why_not = attempt(lambda: thread.submit(trinorm.layer_norm, x, 16).result())
    assert why_not is None
    with pytest.raises(ValueError, match="normalized_shape"):
        attempt(trinorm.layer_norm, x, 15)
    assert torch.equal(trinorm.layer_norm(x, 16), y)


def test_the_compiler_gets_a_result_in_one_graph():
    x = torch.randn(3, 16, dtype=torch.float64)
    y, why_not = torch.compile(lambda x: attempt(trinorm.layer_norm, x, 16), fullgraph=True, backend="eager")(x)
    assert why_not is None
    torch.testing.assert_close(y, torch.layer_norm(x, (16,)))

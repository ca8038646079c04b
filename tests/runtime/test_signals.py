"""What a signal's handler raises reaches the caller, and nothing runs twice."""

import contextlib
import functools
import signal

import pytest
import torch

import trinorm
from trinorm.ops.norm import api
from trinorm.runtime.plan import failures
from trinorm.runtime.plan.launch import Launch
from trinorm.runtime.signals import raise_if_interruption
from trinorm.runtime.torch import tie

kinds = pytest.mark.parametrize("kind", [TimeoutError, RuntimeError, Exception])


def time_is_up(kind, *arguments):
    raise kind("time is up")


@contextlib.contextmanager
def time_limit(kind):
    before = signal.signal(signal.SIGALRM, functools.partial(time_is_up, kind))
    try:
        with pytest.raises(kind, match=r"^time is up$"):
            yield
    finally:
        signal.signal(signal.SIGALRM, before)


def interrupt(*arguments):
    signal.raise_signal(signal.SIGALRM)


def interrupt_the_compiler(launch):
    try:
        interrupt()
    except Exception:
        raise ValueError("at line 3") from None


@pytest.fixture
def building(monkeypatch):
    """Kernels are built as on a card, and a signal comes during the trial of each shortcut."""
    monkeypatch.setattr("trinorm.runtime.plan.launch.is_interpreting", lambda: False)
    monkeypatch.setattr("trinorm.runtime.plan.record.compile_together", lambda launches: None)
    monkeypatch.setattr(Launch, "_load", lambda launch: None)
    monkeypatch.setattr(Launch, "variant", "the variant")
    monkeypatch.setattr(failures, "_known", {})
    monkeypatch.setattr(Launch, "_shortcut", lambda *_: interrupt)


@kinds
@pytest.mark.parametrize("load", [interrupt, interrupt_the_compiler, None], ids=["load", "compile", "trial"])
def test_while_a_kernel_is_built(kind, load, building, monkeypatch, device):
    if load:
        monkeypatch.setattr(Launch, "_load", load)
    with time_limit(kind):
        trinorm.rms_norm(torch.ones(2, 8, device=device), 8)
    assert not failures._known


@kinds
@pytest.mark.parametrize("module, name", [(tie, "describe"), (api, "suits_torch")])
def test_while_a_call_is_routed(kind, module, name, monkeypatch, device):
    monkeypatch.setattr(module, name, interrupt)
    with time_limit(kind):
        trinorm.rms_norm(torch.ones(2, 8, device=device), 8)


def test_a_fault_while_the_caller_handles_an_earlier_signal_is_no_interruption():
    def own_fault():
        try:
            raise ValueError("ours")
        except ValueError as error:
            raise_if_interruption(error)
            return error

    with time_limit(TimeoutError):
        try:
            interrupt()
        except TimeoutError as error:
            with contextlib.suppress(TimeoutError):
                fault = own_fault()
            assert fault.__context__ is error
            raise


@pytest.mark.gpu
def test_during_launches(device):
    x, residual = torch.ones(2, 4, 64, device=device)
    trinorm.add_rms_norm(x, residual, 64, eps=0.0, inplace=True)
    for attempt in range(150):
        x.fill_(1), residual.zero_()
        finished = 0
        with time_limit(RuntimeError):
            signal.setitimer(signal.ITIMER_REAL, 2e-4 + attempt * 1e-6)
            while finished < 10_000:
                trinorm.add_rms_norm(x, residual, 64, eps=0.0, inplace=True)
                finished += 1
        assert round(residual[0, 0].item()) - finished in (0, 1)

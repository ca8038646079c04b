"""The timers' arithmetic, on a made-up clock, and what they can capture on a GPU."""

import pytest
import torch

from trinorm.runtime import timing


class Clock:
    def __init__(self, *durations):
        self.now, self.calls, self.durations = 0.0, 0, durations

    def work(self):
        self.now += self.durations[min(self.calls, len(self.durations) - 1)]
        self.calls += 1

    def perf_counter(self):
        return self.now


def run_on(clock, monkeypatch, **options):
    monkeypatch.setattr(timing, "time", clock)
    return timing.wall_time(clock.work, **options)


def test_wall_time_leaves_out_the_warm_up_and_an_outlier(monkeypatch):
    clock = Clock(30.0, *[1e-4] * 50, 0.5, 1e-4)
    assert run_on(clock, monkeypatch) == pytest.approx(100)
    assert 400 < clock.calls < 600


def test_wall_time_calls_a_slow_function_once(monkeypatch):
    clock = Clock(2.0)
    assert run_on(clock, monkeypatch, warm_up=False) == pytest.approx(2e6)
    assert clock.calls == 1


@pytest.mark.gpu
def test_gpu_time_replays_the_work_and_not_the_function():
    count, calls = torch.zeros(1, device="cuda"), []
    assert timing.gpu_time(lambda: calls.append(count.add_(1)), replays=7, seconds=100) > 0
    assert len(calls) == 2
    assert count.item() == 1 + 1 + 7


@pytest.mark.gpu
def test_gpu_time_captures_a_backward_pass_alone():
    x = torch.randn(64, 64, device="cuda", requires_grad=True)
    with timing.capturable_stream():
        y = x.exp().sum()
    gradients = []
    timing.gpu_time(lambda: gradients.extend(torch.autograd.grad(y, x, retain_graph=True)))
    torch.testing.assert_close(gradients[-1], x.detach().exp())


@pytest.mark.gpu
def test_a_function_that_synchronizes_raises_and_leaves_the_gpu_usable():
    x = torch.ones(8, device="cuda")
    with pytest.raises(RuntimeError, match="synchroniz"):
        timing.gpu_time(lambda: x.sum().item())
    assert torch.randn(8, device="cuda").isfinite().all()
    assert timing.gpu_time(x.sum) > 0

"""What the timers can capture on a GPU, and how much work they queue."""

from unittest import mock

import pytest
import torch

from trinorm.runtime.verify import timing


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


def test_a_pause_of_the_process_does_not_lengthen_the_timings(monkeypatch):
    flush = mock.Mock()
    monkeypatch.setattr(torch, "empty", lambda *shape, **options: flush)
    monkeypatch.setattr(torch.cuda, "Event", lambda enable_timing: mock.Mock(elapsed_time=lambda end: 0.09))
    monkeypatch.setattr(timing, "time", mock.Mock(perf_counter=mock.Mock(side_effect=[0.0, 1.0])))
    assert timing.queued_time(lambda: None, repeats=3, seconds=1) == pytest.approx(90)
    assert flush.zero_.call_count < 500

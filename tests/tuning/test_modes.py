"""TRINORM_TUNING=ondemand and aot, through an operation that works in place."""

import dataclasses
import threading

import pytest
import torch
from support.toy_operation import (
    BUCKETS,
    DOUBLE,
    HEURISTIC_BLOCK,
    Config,
    Key,
    configured,
    double_in_place,
    offer,
    routed,
    stored_blocks,
    write_table,
)
from torch.utils._python_dispatch import TorchDispatchMode

from trinorm.runtime.torch.tracing import is_traced


@pytest.fixture(autouse=True)
def on_demand(isolated, monkeypatch):
    monkeypatch.setenv("TRINORM_TUNING", "ondemand")


def call(world, rows=3, in_trials=None):
    """`in_trials` runs whenever a trial asks for the result to expect."""

    def reference(inputs, options):
        in_trials()
        return DOUBLE.reference(inputs, options)

    operation = dataclasses.replace(DOUBLE, reference=reference) if in_trials else DOUBLE
    return double_in_place(torch.ones(rows, 8, device=world.facts.device), world.facts, operation)


def test_tuning_is_off_by_default(world, monkeypatch):
    monkeypatch.delenv("TRINORM_TUNING")
    assert call(world) == HEURISTIC_BLOCK
    assert world.timed == []
    assert not world.user.exists()


def test_a_bucket_is_tuned_once_and_serves_later_processes(world, monkeypatch):
    assert call(world, 5) == 256
    assert stored_blocks(world.user, world.facts) == {16: 256}
    world.timed.clear()
    assert [call(world, rows) for rows in (6, 11, 16)] == [256] * 3
    world.new_process()
    assert call(world, 7) == 256
    monkeypatch.delenv("TRINORM_TUNING")
    assert call(world, 8) == 256
    assert world.timed == []


def test_ahead_of_time_tunes_every_bucket_that_the_user_has_not(world, monkeypatch):
    monkeypatch.setenv("TRINORM_TUNING", "aot")
    write_table(world.user, world.facts, {64: 64})
    call(world)
    assert stored_blocks(world.user, world.facts) == {4: 256, 16: 256, 64: 64}
    world.timed.clear()
    assert [call(world, rows) for rows in BUCKETS] == [256, 256, 64]
    assert world.timed == []


def test_what_another_process_tuned_meanwhile_is_not_tuned_again(world):
    call(world, 4)
    write_table(world.user, world.facts, {16: 512})
    world.timed.clear()
    assert call(world, 16) == 512
    assert world.timed == []


def test_the_shipped_entry_is_the_incumbent(world):
    write_table(world.shipped, world.facts, {4: 512})
    world.microseconds |= {256: 100, 512: 100.2, 64: 200, 128: 200}
    assert call(world) == 512


def test_the_users_tensor_and_random_state_are_left_alone(world, device):
    x = torch.randn(3, 8, device=device)
    expected, state = 2 * x, torch.get_rng_state()
    assert double_in_place(x, world.facts) == 256
    assert torch.equal(x, expected)
    assert torch.equal(torch.get_rng_state(), state)


def test_a_trial_sees_none_of_the_callers_modes(world, device):
    seen = set()

    def trial():
        seen.add((torch.is_autocast_enabled(device.type), torch.is_inference_mode_enabled(), torch.is_grad_enabled()))

    with torch.autocast(device.type, torch.bfloat16), torch.inference_mode():
        assert call(world, 4, trial) == 256
    assert seen == {(False, False, True)}


def test_a_trial_may_use_autograd_inside_a_backward_pass(world, device):
    def trial():
        leaf = torch.ones(1, device=device, requires_grad=True)
        torch.autograd.grad(2 * leaf, leaf)

    chosen = []
    x = torch.ones(1, device=device, requires_grad=True)
    x.register_hook(lambda _: chosen.append(call(world, 4, trial)))
    (2 * x).backward()
    assert chosen == [256]


def test_a_trial_that_uses_another_kernel_starts_no_second_search(world):
    def trial():
        assert configured(Key(64), world.facts) == Config(HEURISTIC_BLOCK)

    assert call(world, 4, trial) == 256
    assert call(world, 64) == 256


def test_threads_that_meet_one_bucket_tune_it_once(world):
    threads = [threading.Thread(target=routed, args=(torch.ones(4, 8), world.facts)) for _ in range(4)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert world.timed.count(64) == 1


def test_a_traced_call_does_not_tune_and_the_next_plain_one_does(world):
    class Tracer(TorchDispatchMode):
        def __torch_dispatch__(self, function, types, args=(), kwargs=None):
            return function(*args, **(kwargs or {}))

    with Tracer():
        assert is_traced()
        assert call(world) == HEURISTIC_BLOCK
    assert world.timed == []
    assert call(world) == 256


@pytest.mark.gpu
def test_a_captured_call_does_not_tune_and_the_next_plain_one_does(world, device):
    x, graph = torch.ones(3, 8, device=device), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        assert double_in_place(x, world.facts) == HEURISTIC_BLOCK
    assert world.timed == []
    assert double_in_place(x, world.facts) == 256
    graph.replay()
    assert x.unique().tolist() == [4]


def test_a_kernel_with_no_right_configuration_gives_way_to_the_next_back_end(world, monkeypatch):
    offer(monkeypatch, Config(128, "triples"), Config(64, "triples"))
    with pytest.warns(RuntimeWarning, match=r"no configuration works: .* relative error of 0\.5"):
        assert [call(world, rows) for rows in (3, 4)] == [None, None]
    assert not world.user.exists()


@pytest.mark.parametrize(
    ("error", "cause"), [(torch.OutOfMemoryError, "too little free memory"), (RuntimeError("no handle"), "no handle")]
)
def test_a_trial_that_cannot_run_leaves_the_previous_choice(world, error, cause):
    def trial():
        raise error

    with pytest.warns(RuntimeWarning, match=cause) as caught:
        chosen = [call(world, rows, trial) for rows in (4, 4, 16)]
    assert chosen == [HEURISTIC_BLOCK] * 3
    assert len(caught) == 1


@pytest.mark.parametrize("content", ["{ oops", '{"format": 2}'], ids=["corrupt", "newer"])
def test_an_unusable_table_is_warned_of_once_and_never_overwritten(world, content):
    path = write_table(world.user, world.facts, {})
    path.write_text(content)
    with pytest.warns(RuntimeWarning, match=path.name) as caught:
        assert [call(world, rows) for rows in (4, 16)] == [256, 256]
    assert len(caught) == 1
    assert path.read_text() == content


def test_results_that_cannot_be_saved_still_serve_this_process(world):
    world.user.write_text("a file, not a folder")
    with pytest.warns(RuntimeWarning, match="cannot save tuning results") as caught:
        assert [call(world, rows) for rows in (4, 16, 3)] == [256] * 3
    assert len(caught) == 1
    assert world.timed.count(64) == 2


@pytest.mark.parametrize("is_default", [True, False])
def test_a_container_is_mentioned_once_if_the_folder_is_the_default(world, monkeypatch, tmp_path, recwarn, is_default):
    monkeypatch.setenv("KUBERNETES_SERVICE_HOST", "set")
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    if is_default:
        monkeypatch.delenv("TRINORM_CACHE_DIR")
    call(world, 4), call(world, 16)
    assert sum("container" in str(warning.message) for warning in recwarn) == is_default
    assert stored_blocks(tmp_path / "trinorm" if is_default else world.user, world.facts) == {4: 256, 16: 256}

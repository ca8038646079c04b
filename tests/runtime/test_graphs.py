"""CUDA graphs: of a layer that is called again and again, and of a run's step."""

import contextlib
import dataclasses
import sys
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import pytest
import torch
from support.toy_stack import assert_right, stack
from support.triangles import make_case
from tqdm import TMonitor, tqdm

import trinorm
from trinorm.ops.diffusion_transformer.api import DIFFUSION_TRANSFORMER
from trinorm.ops.triangle_multiply import api as update
from trinorm.runtime.device import device_facts
from trinorm.runtime.plan import cache, graphs, prepared
from trinorm.runtime.plan.capture import rival_thread
from trinorm.runtime.plan.launch import recording
from trinorm.runtime.plan.record import Plan
from trinorm.runtime.plan.replay import Script
from trinorm.runtime.torch.run import prepare
from trinorm.runtime.torch.tie import tie
from trinorm.runtime.verify.random_pass import RandomPass
from trinorm.runtime.verify.timing import capturable_stream


@pytest.fixture
def launches(monkeypatch):
    """Counts the launches of both kinds of graph."""
    counter = mock.Mock()

    def counted(launch):
        return lambda *arguments: (counter(), launch(*arguments))[1]

    for owner, name in ((graphs.Graph, "launch"), (torch.cuda.CUDAGraph, "replay")):
        monkeypatch.setattr(owner, name, counted(getattr(owner, name)))
    graphs.without_graphs.clear()
    return counter


@pytest.fixture
def alone(monkeypatch):
    """The test runner may have threads of its own, which leave the GPU alone."""
    monkeypatch.setattr(prepared, "rival_thread", lambda: None)


@contextlib.contextmanager
def meanwhile(work):
    """Another thread does this over and over."""
    done = threading.Event()

    def repeat():
        while not done.wait(1e-4):
            work()

    with ThreadPoolExecutor(1) as thread:
        working = thread.submit(repeat)
        try:
            yield
        finally:
            done.set()
        working.result()


def test_only_threads_that_can_run_the_users_code_rule_out_a_capture(monkeypatch):
    frames = sys._current_frames
    earlier = frames().keys()
    monkeypatch.setattr(
        "sys._current_frames", lambda: {key: each for key, each in frames().items() if key not in earlier}
    )
    monitor = TMonitor(tqdm, 60)
    try:
        assert rival_thread() is None
        with meanwhile(lambda: None):
            assert rival_thread() == "concurrent.futures.thread"
    finally:
        monitor.exit()


def test_the_look_for_rival_threads_leaves_its_callers_tensors_to_die():
    def caller():
        held = torch.zeros(1)
        rival_thread()
        return weakref.ref(held)

    assert caller()() is None


def test_a_copy_of_an_input_comes_before_the_kernels_of_a_graph(device):
    operation, tensors = stack(2, device)
    tensors[1] = tensors[1][:1].expand(2, -1)
    call = operation.forward_call(dict(zip(operation.inputs, tensors, strict=True)), operation.options(False))
    plan = Plan(call, "triton", device_facts(device))
    assert [step.name for step in plan._steps[:3]] == ["copy_", "copy_", "sum_kernel"]
    assert_right(plan.build()([*tensors])[0], *tensors)


@pytest.mark.gpu
def test_a_graph_follows_new_values_and_addresses(device, launches):
    operation, tensors = stack(3, device, rows=70)
    tensors[1] = tensors[1][:1].expand(70, -1)
    calls = []
    for index in (0, 0, 0, 3, 4, 0):
        tensors = [torch.randn_like(each) / 16 if at == index else each for at, each in enumerate(tensors)]
        # None waits for the last, and none can have its tensors' addresses.
        calls.append((tie(operation)(tensors, (False,))[0], *tensors))
    for call in calls:
        assert_right(*call)
    tensors[2].neg_()
    assert_right(tie(operation)(tensors, (False,))[0], *tensors)
    assert launches.call_count == 5 and not graphs.without_graphs


@pytest.mark.gpu
def test_library_calls_between_kernels_are_reported(device, launches):
    operation, tensors = stack(3, device)
    for _ in range(3):
        assert_right(tie(operation)(tensors, (True,))[0], *tensors)
    assert launches.call_count == 2 and "3 of its 12 steps, such as multiply" in graphs.without_graphs["toy_stack"]


@pytest.mark.gpu
def test_the_graphs_of_many_lengths_stay_within_the_caches_bound(device, monkeypatch):
    monkeypatch.setattr(cache, "_MOST_KILOBYTES", 500)
    monkeypatch.setattr(graphs, "_destroy", mock.Mock(side_effect=graphs._destroy))
    for rows in range(2, 22):
        operation, tensors = stack(2, device, rows)
        for _ in range(3):
            assert_right(tie(operation)(tensors, (False,))[0], *tensors)
    assert 17 <= graphs._destroy.call_count < 20


@pytest.mark.gpu
@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_a_step_with_library_products_is_one_launch_and_runs_do_not_grow(device, launches, alone, mode):
    used = []
    with mode():
        for rows in range(2, 8):
            operation, tensors = stack(3, device, rows)
            state = torch.cuda.get_rng_state()
            with prepare(operation, tensors, (True,)) as run:
                for factor in range(4):
                    assert_right(run(factor * tensors[0])[0], factor * tensors[0], *tensors[1:])
            assert torch.equal(torch.cuda.get_rng_state(), state)
            used.append((torch.cuda.memory_allocated(), torch.cuda.memory_reserved()))
    assert launches.call_count == 6 * 3 and not graphs.without_graphs
    assert len(set(used[1:])) == 1


@pytest.mark.hopper
def test_a_step_of_hopper_kernels_is_one_launch(device, launches, alone):
    x, weights, mask = make_case(device, 96, 128, 128, dtype=torch.bfloat16)
    operation = dataclasses.replace(update.TRIANGLE_MULTIPLY, changing=("x",))
    with mock.patch.object(update, "_run", side_effect=update._run) as spy, recording() as records, torch.no_grad():
        expected = trinorm.triangle_multiply(x, weights, mask=mask)
    assert any("hopper" in launch.name for launch, _ in records)
    with torch.no_grad(), prepare(operation, *spy.call_args.args[:2]) as run:
        run(-x)
        assert torch.equal(run(x)[0], expected) and launches.call_count == 1


@pytest.mark.gpu
@pytest.mark.parametrize("by_library", [False, True])
def test_runs_leave_another_threads_waits_and_draws_alone(device, launches, by_library):
    operation, tensors = stack(3, device)
    with meanwhile(lambda: (torch.randn(4, device=device), torch.cuda.synchronize())):
        for _ in range(20):
            with prepare(operation, tensors, (by_library,)) as run:
                run(-tensors[0])
                assert_right(run(tensors[0])[0], *tensors)
    if by_library:
        assert "a capture could break a thread of" in graphs.without_graphs["toy_stack"]
    else:
        assert launches.call_count == 40 and not graphs.without_graphs


@pytest.mark.gpu
@pytest.mark.parametrize("earlier_calls", [0, 1, 3])
def test_calls_leave_another_threads_capture_alone(device, launches, earlier_calls):
    (operation, tensors), total = stack(2, device, rows=5), torch.zeros(4, device=device)
    for _ in range(earlier_calls):
        tie(operation)(tensors, (False,))

    def calls():
        results = [tie(operation)(tensors, (False,))[0] for _ in range(5)]
        cache.forget_plans()
        return results

    with ThreadPoolExecutor(1) as thread, torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        total += 1
        results = thread.submit(calls).result()
        total += 1
    graph.replay()
    assert total.tolist() == [2] * 4 and launches.call_count > 3
    for y in results:
        assert_right(y, *tensors)


@pytest.mark.gpu
def test_a_captured_run_goes_on_beside_a_later_threads_capture(device):
    (operation, tensors), total = stack(2, device), torch.zeros(4, device=device)
    inside, finished, graph = threading.Event(), threading.Event(), torch.cuda.CUDAGraph()

    def capture():
        with torch.cuda.graph(graph):
            total.add_(1)
            inside.set()
            finished.wait(30)

    with prepare(operation, tensors, (False,)) as run, ThreadPoolExecutor(1) as thread:
        run(tensors[0])
        capturing = thread.submit(capture)
        try:
            assert inside.wait(30)
            [y] = run(tensors[0])
        finally:
            finished.set()
        capturing.result()
    graph.replay()
    assert total.tolist() == [1] * 4
    assert_right(y, *tensors)


@pytest.mark.gpu
def test_a_run_stays_on_its_stream(device):
    operation, tensors = stack(1, device)
    run = prepare(operation, tensors, (False,))
    with capturable_stream(), pytest.raises(RuntimeError, match="stay on the stream"):
        run(tensors[0])


def test_a_layer_with_absent_inputs_gives_the_same_bits_on_one_workspace(device, monkeypatch):
    """As inside the user's own capture, which needs no driver."""
    operation = DIFFUSION_TRANSFORMER
    case = next(iter(operation.cases.examples(device.type == "cuda")))
    call = RandomPass(operation, case, False).call(device)
    plan = Plan(call, "triton", device_facts(device))
    with recording():
        [expected] = plan.build()([*call.given.values()])
    monkeypatch.setattr(torch.cuda, "is_current_stream_capturing", lambda: True)
    monkeypatch.setattr(graphs.internals, "current_stream", lambda index: None)
    script = Script(plan._steps, plan._buffers, len(call.given), plan._results, plan.facts.device)
    run = graphs.runner_with_graphs(script, None, script.slot(plan.graph_owner), "layer")
    assert any(tensor is None for tensor in call.given.values())
    assert torch.equal(run([*call.given.values()])[0], expected)

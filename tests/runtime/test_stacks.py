"""Operations over many layers, their workspace, and runs that are prepared once."""

import dataclasses
import gc
import itertools
import random
import weakref

import pytest
import torch
from support.faults import run_out_of_memory
from support.toy_stack import LAYER, assert_right, stack

from trinorm.runtime.attempt import attempt
from trinorm.runtime.plan.launch import Launch, recording
from trinorm.runtime.plan.replay import Lifetime
from trinorm.runtime.plan.workspace import lay_out
from trinorm.runtime.stacks import stacked
from trinorm.runtime.torch.run import prepare
from trinorm.runtime.torch.tie import tie

both_products = pytest.mark.parametrize("by_library", [False, True])


@pytest.mark.parametrize("depth", [1, 3])
def test_a_stack_takes_each_layers_weights(depth, device):
    operation, tensors = stack(depth, device)
    with recording() as records:
        assert_right(tie(operation)(tensors, (False,))[0], *tensors)
    assert len(records) == 4 * depth


def test_a_stack_names_the_layer_of_a_bad_weight(device):
    operation, tensors = stack(3, device)
    with pytest.raises(ValueError, match=r"^layers\.2\.weight has shape \(3, 16\)"):
        tie(operation)([*tensors[:-1], tensors[-1][:3]], (False,))
    with pytest.raises(ValueError, match="at least 1"):
        stacked(LAYER, layers=0)


def test_a_stack_compiles_and_gives_every_layer_its_gradient(device):
    operation, tensors = stack(2, device)
    tied = tie(operation)
    assert_right(torch.compile(lambda: tied(tensors, (False,))[0], fullgraph=True, backend="eager")(), *tensors)
    last = tensors[-1].requires_grad_()
    assert torch.autograd.grad(tied(tensors, (False,))[0].sum(), last)[0].all()


@both_products
def test_a_run_prepares_once_and_each_result_is_its_own(by_library, device):
    operation, tensors = stack(3, device)
    with recording() as preparing:
        run = prepare(operation, tensors, (by_library,))
    with recording() as stepping:
        run(tensors[0])
    assert (len(preparing), len(stepping)) == (3, 3 * (3 - by_library))
    inputs = [torch.randn(16, 2, device=device).T for _ in range(3)]
    for x, [y] in zip(inputs, [run(x) for x in inputs], strict=True):
        assert_right(y, x, *tensors[1:])


def test_the_next_run_reads_the_weights_anew_and_two_runs_share_nothing(device):
    operation, tensors = stack(2, device)
    before = [tensor.clone() for tensor in tensors]
    first = prepare(operation, before, (False,))
    prepare(operation, tensors, (False,))(tensors[0])
    tensors[-1].data.neg_()
    assert_right(prepare(operation, tensors, (False,))(tensors[0])[0], *tensors)
    assert_right(first(before[0])[0], *before)


def test_a_run_holds_only_what_its_steps_read_and_nothing_once_closed(device, monkeypatch):
    used = []
    # The interpreter leaves its arguments to the garbage collector, which a run must not wait for.
    monkeypatch.setattr(
        Launch, "__call__", lambda _, *given: used.extend(weakref.ref(t.untyped_storage()) for t in given)
    )
    operation, tensors = stack(2, device)
    x, shift, *weights = (weakref.ref(tensor.untyped_storage()) for tensor in tensors)
    gc.disable()
    try:
        with recording(), prepare(operation, tensors, (False,)) as run:
            run(tensors[0])
            tensors.clear()
            assert shift() and not x() and not any(weight() for weight in weights)
        assert used and not any(storage() for storage in used)
    finally:
        gc.enable()
    with pytest.raises(RuntimeError, match="closed"):
        run(None)


def test_a_deeper_stack_needs_no_larger_workspace(device):
    def largest_buffer(depth):
        operation, tensors = stack(depth, device)
        with recording() as records:
            prepare(operation, tensors, (False,))(tensors[0])
        return records[-1][1][0].untyped_storage().nbytes()

    assert largest_buffer(6) == largest_buffer(2) == 2 * 512


def test_buffers_that_live_together_never_overlap():
    chance = random.Random(0)
    for _ in range(200):
        sizes = {slot: chance.choice([0, 1, 512, 513, 5000]) for slot in range(12)}
        lives = {slot: Lifetime(*sorted(chance.choices(range(10), k=2))) for slot in sizes}
        starts, total = lay_out(sizes, lives)
        assert all(starts[slot] % 512 == 0 and starts[slot] + sizes[slot] <= total for slot in sizes)
        for a, b in itertools.combinations([slot for slot in sizes if sizes[slot]], 2):
            if lives[a].first <= lives[b].last and lives[b].first <= lives[a].last:
                assert starts[a] + sizes[a] <= starts[b] or starts[b] + sizes[b] <= starts[a]


def test_a_step_refuses_what_the_run_was_not_prepared_for(device):
    operation, tensors = stack(1, device)
    run, x = prepare(operation, tensors, (False,)), tensors[0]
    for other in (x[:1], x.double(), None):
        with pytest.raises(ValueError, match=r"^x is .* expected \(\(2, 16\), torch.float32"):
            run(other)
    with pytest.raises(ValueError, match="no gradients"):
        run(x.requires_grad_())


def test_work_that_is_done_once_may_not_read_what_changes(device):
    with pytest.raises(AssertionError, match="sum_kernel runs once"):
        prepare(dataclasses.replace(LAYER, changing=("weight",)), stack(1, device)[1], (False,))


def test_running_out_of_memory_while_preparing_loses_nothing(device, monkeypatch):
    operation, tensors = stack(2, device)
    run_out_of_memory(monkeypatch, at=2, for_good=False)
    with pytest.raises(torch.OutOfMemoryError, match="toy_stack ran out of memory"):
        prepare(operation, tensors, (False,))
    run, why_not = attempt(prepare, operation, tensors, (False,))
    assert why_not is None
    assert_right(run(tensors[0])[0], *tensors)


@pytest.mark.parametrize("trains", [False, True])
def test_a_run_without_kernels_is_declined_or_takes_the_reference(trains, monkeypatch):
    monkeypatch.delenv("TRITON_INTERPRET", raising=False)
    operation, tensors = stack(2, "cpu")
    tensors[-1].requires_grad_(trains)
    assert attempt(prepare, operation, tensors, (False,))[0] is None
    [y] = prepare(operation, tensors, (False,))(-tensors[0])
    assert y.requires_grad == trains
    assert_right(y, -tensors[0], *tensors[1:])

"""An operation that runs out of memory takes its low-memory path, where it has one."""

import weakref

import pytest
import torch
from support.faults import run_out_of_memory
from torch.utils.checkpoint import checkpoint

from trinorm.ops.registry import OPERATIONS
from trinorm.runtime import internals
from trinorm.runtime.plan import passes
from trinorm.runtime.plan.launch import recording
from trinorm.runtime.torch.tie import tie
from trinorm.runtime.verify.random_pass import draw, evaluate, worst_error

WITH_A_PATH = {each.name: each for each in OPERATIONS if "low_memory" in each.options._fields}


def small_call(name, device):
    operation = WITH_A_PATH[name]
    case = next(iter(operation.cases.examples(False)))
    inputs = draw(operation, case, device)
    return operation, inputs, operation.settle(inputs, case.autocast, case.arguments)._replace(low_memory=False)


@pytest.fixture
def planned(monkeypatch):
    """For each pass that is planned, whether it is the low-memory one."""
    kinds, route_of = [], passes.route_of

    def noting(operation, call, **others):
        kinds.append(call.options.low_memory)
        return route_of(operation, call, **others)

    monkeypatch.setattr(passes, "route_of", noting)
    return kinds


@pytest.mark.parametrize("name", WITH_A_PATH)
def test_an_in_place_call_gives_the_low_memory_result(name, device, monkeypatch, planned):
    operation, inputs, options = small_call(name, device)
    target = operation.overwrites[operation.outputs[0]]
    expected = tie(operation)(list(inputs.values()), options._replace(low_memory=True))[0]
    run_out_of_memory(monkeypatch, at=3, for_good=False)
    assert tie(operation)(list(inputs.values()), options, True)[0] is inputs[target]
    assert torch.equal(inputs[target], expected) and planned == [True, False, True]


@pytest.mark.parametrize(
    ("name", "in_backward", "kinds"),
    [
        ("triangle_multiply", False, [False, True, True]),
        ("triangle_multiply", True, [False, False, True]),
        ("pair_weighted_average", True, [False, False, True]),
    ],
)
def test_either_pass_of_training(name, in_backward, kinds, device, monkeypatch, planned):
    operation, inputs, options = small_call(name, device)

    def run(tensors, options):
        y = tie(operation)(tensors, options) if in_backward else None
        run_out_of_memory(monkeypatch, at=2, for_good=False)
        return y or tie(operation)(tensors, options)

    ours, expected = evaluate(operation, inputs, options, True, run), evaluate(operation, inputs, options, True)
    assert worst_error(list(ours.values()), [each.float() for each in expected.values()])[1] < 0.03
    assert planned == kinds


def test_the_buffers_of_the_first_try_are_free_for_the_second(device, monkeypatch):
    operation, inputs, options = small_call("pair_weighted_average", device)
    allocator, earlier, alive = internals.allocator, [], []

    def watched(like, device):
        def allocate():
            alive.append(sum(each() is not None for each in earlier))
            if len(alive) == 4:
                raise torch.OutOfMemoryError("no room")
            earlier.append(weakref.ref(tensor := allocator(like, device)()))
            return tensor

        return allocate

    monkeypatch.setattr(internals, "allocator", watched)
    tie(operation)(list(inputs.values()), options, True)
    assert alive[:5] == [0, 1, 2, 3, 0]


def test_an_in_place_call_that_has_begun_is_not_made_again(device, monkeypatch, planned):
    operation, inputs, options = small_call("pair_weighted_average", device)

    def no_room(*_, **__):
        raise torch.OutOfMemoryError("no room")

    monkeypatch.setattr(torch.Tensor, "baddbmm_", no_room)
    with recording() as records, pytest.raises(torch.OutOfMemoryError, match="may have overwritten a part"):
        tie(operation)(list(inputs.values()), options, True)
    assert records and planned == [False]


def test_a_checkpoint_never_sees_a_pass_keep_less(device, monkeypatch, planned):
    operation, inputs, options = small_call("triangle_multiply", device)
    inputs["x"].requires_grad_()
    run_out_of_memory(monkeypatch, at=1, for_good=False)
    with pytest.raises(torch.OutOfMemoryError, match="changed nothing"):
        checkpoint(tie(operation), list(inputs.values()), options, use_reentrant=False)
    assert planned == [False]

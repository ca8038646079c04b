"""The check that Hopper kernels pass on an unknown Triton before they are trusted."""

import dataclasses

import pytest
import torch
from support.toy_operation import DOUBLE, cases

from trinorm.ops.registry import OPERATIONS
from trinorm.runtime.backend import KernelUnavailable
from trinorm.runtime.device import device_facts, indexed
from trinorm.runtime.internals import on_fresh_thread
from trinorm.runtime.plan.cache import forget_plans
from trinorm.runtime.plan.record import Plan
from trinorm.runtime.plan.route import collecting_routes
from trinorm.runtime.torch.tie import tie
from trinorm.runtime.verify import random_pass, self_check
from trinorm.runtime.verify.random_pass import RandomPass, draw, evaluate


@pytest.mark.parametrize("factor", [2.0, 2.1, float("nan")])
def test_only_a_right_result_passes(device, factor):
    operation = dataclasses.replace(DOUBLE, reference=lambda inputs, options: {"y": factor * inputs["x"]})
    sample = RandomPass(operation, cases(None, None)[0], False)
    arguments = sample, Plan(sample.call(device), "triton", device_facts(device))
    state = torch.get_rng_state()
    if factor == 2:
        self_check.verify(*arguments)
    else:
        with pytest.raises(KernelUnavailable, match="self-check has relative error"):
            self_check.verify(*arguments)
    assert torch.equal(torch.get_rng_state(), state)


@pytest.mark.hopper
@pytest.mark.parametrize("operation", OPERATIONS, ids=lambda operation: operation.name)
def test_an_unknown_triton_is_used_only_if_it_passes(operation, device, monkeypatch):
    case = next(iter(operation.cases.examples(True)))
    inputs = draw(operation, case, device)

    def backends():
        forget_plans()
        monkeypatch.setattr(self_check, "_failures", {})
        with collecting_routes() as routes:
            options = operation.settle(inputs, case.autocast, case.arguments)
            evaluate(operation, inputs, options, operation.trains, tie(operation))
        return [route.backend for route in routes]

    usual = backends()
    if "hopper" not in usual:
        pytest.skip("it has no Hopper kernel")
    monkeypatch.setattr(self_check, "TRUSTED_TRITON", ())
    assert backends() == usual
    assert list(self_check._failures.values()) == [None] * usual.count("hopper")
    monkeypatch.setattr(random_pass.RandomPass, "tolerance", lambda *_: 0.0)
    monkeypatch.setattr("trinorm.runtime.plan.route._warnings", {})
    with pytest.warns(RuntimeWarning, match="self-check"):
        assert backends() == ["triton"] * len(usual)


def test_it_differentiates_on_its_own_thread(device):
    """A backward pass waits for the check on autograd's thread, so work that the check sent there would never run."""
    uses_threads = []

    def reference(inputs, options):
        if inputs["x"].requires_grad:
            uses_threads.append(torch.autograd.is_multithreading_enabled())
        return {"y": 2 * inputs["x"]}

    sample = RandomPass(dataclasses.replace(DOUBLE, reference=reference), cases(None, None)[0], True)
    on_fresh_thread(lambda: sample.expected(sample.call(device)), indexed(device))
    assert uses_threads == [False]

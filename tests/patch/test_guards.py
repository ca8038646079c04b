"""Whatever a forward read in its proof may change after `patch`, and takes effect."""

import os
import sys
from types import SimpleNamespace

import pytest
import torch
import torch.nn.functional as F
from support import folding
from support.patching import FeedForward, assert_same, ours, randomized, with_patched_copy
from torch import nn

import trinorm

GAIN = 1
GAINS = {"out": [1]}


def helper(y, gain=1):
    return y * gain


def closed_over():
    gain = 1

    def scaled(y):
        return y * gain

    return scaled


SCALED = closed_over()


class Configured(FeedForward):
    default_gain = 1

    def __init__(self):
        super().__init__()
        self.act, self.config, self.gains = F.silu, SimpleNamespace(inner=SimpleNamespace(gain=1)), [1]

    def activate(self, gate):
        return self.act(gate)

    def forward(self, x, *, gain=1):
        y = SCALED(helper(super().forward(x))) * self.config.inner.gain * self.default_gain * self.gains[0] * gain
        return y * GAIN * GAINS["out"][0] * getattr(self, "extra", 1) * int(os.environ.get("TEST_GAIN", "1"))


HERE, LINEAR = sys.modules[__name__], F.linear
CHANGES = {
    "a function on the module": lambda m, set: set(m, "act", F.gelu),
    "a configuration": lambda m, set: set(m.config.inner, "gain", 3),
    "a list's member": lambda m, set: m.gains.__setitem__(0, 3),
    "a new attribute": lambda m, set: set(m, "extra", 3, raising=False),
    "a new attribute of the class": lambda m, set: set(Configured, "extra", 3, raising=False),
    "a class's default": lambda m, set: set(Configured, "default_gain", 3),
    "a default that the module hides": lambda m, set: set(m, "default_gain", 3),
    "a helper method": lambda m, set: set(Configured, "activate", lambda self, gate: gate.tanh()),
    "the class's forward": lambda m, set: set(Configured, "forward", lambda self, x: 3 * x),
    "a base's forward": lambda m, set: set(FeedForward, "forward", lambda self, x: 3 * x),
    "an argument's default": lambda m, set: set(Configured.forward, "__kwdefaults__", {"gain": 3}),
    "a child's class": lambda m, set: set(nn.Linear, "forward", lambda self, x: 3 * LINEAR(x, self.weight)),
    "a function of torch's": lambda m, set: set(F, "linear", lambda x, *others: LINEAR(x, *others).tanh()),
    "a global": lambda m, set: set(HERE, "GAIN", 3),
    "a global's member": lambda m, set: GAINS["out"].__setitem__(0, 3),
    "a global function": lambda m, set: set(HERE, "helper", lambda y: 3 * y),
    "its default": lambda m, set: set(helper, "__defaults__", (3,)),
    "a closure's variable": lambda m, set: set(SCALED.__closure__[0], "cell_contents", 3),
    "the environment": lambda m, set: os.environ.update(TEST_GAIN="3"),
}


@pytest.mark.parametrize("name", CHANGES)
def test_a_change_after_patch_takes_effect(name, z, device, monkeypatch):
    monkeypatch.setenv("TEST_GAIN", "1")
    monkeypatch.setitem(GAINS, "out", [1])
    patched, _ = with_patched_copy(module := randomized(Configured()).to(device))
    with torch.no_grad():
        with ours("transition"):
            before = patched(z)
        for each in (patched, module):
            CHANGES[name](each, monkeypatch.setattr)
        assert_same(patched(z), module(z))
        assert (module(z) - before).abs().max() > 0.1


def test_fusing_resumes_when_a_change_is_undone_or_harmless(z, device):
    patched, _ = with_patched_copy(module := randomized(Configured()).to(device))
    for act, operations in ((F.gelu, ()), (F.silu, ["transition"]), (lambda x: x * x.sigmoid(), ["transition"])):
        patched.act = module.act = act
        with torch.no_grad(), ours(*operations):
            assert_same(patched(z), module(z))


def test_one_layer_of_a_stack_may_change(z, device):
    stack = randomized(nn.Sequential(FeedForward(), FeedForward())).to(device)
    patched, report = with_patched_copy(stack)
    patched(z)
    patched[1].norm.eps = stack[1].norm.eps = 0.5
    assert_same(patched(z), stack(z))
    assert list(report.fell_back) == ["1"]


def test_a_norms_repeated_launch_is_guarded_too(z, device, monkeypatch):
    class Norm(nn.LayerNorm):
        def forward(self, x):
            return super().forward(x) * GAIN

    patched, _ = with_patched_copy(norm := randomized(Norm(16)).to(device))
    with torch.no_grad():
        with ours("norm") as calls:
            assert_same(patched(z), patched(z), 0)
        monkeypatch.setattr(HERE, "GAIN", 3)
        assert len(calls) == 2
        assert_same(patched(z), norm(z))


def test_boltzs_dropout_function_may_be_replaced(z, mask, device, monkeypatch):
    patched, _ = with_patched_copy(block := randomized(folding.boltz_block()[0]).to(device).eval())
    with torch.no_grad():
        patched(z, mask)
        monkeypatch.setattr(sys.modules[type(block).__module__], "get_dropout_mask", lambda *_, **__: 0.5)
        assert_same(patched(z, mask), block(z, mask), 1e-4)


def test_a_value_that_changes_in_every_call_stops_being_proved(z, device):
    class Stepping(FeedForward):
        def forward(self, x):
            return super().forward(x) if self.step >= 0 else x

    module = Stepping().to(device)
    module.step = 0
    report = trinorm.patch(module)
    with torch.no_grad():
        for module.step in range(20):
            module(z)
    assert report.fell_back == {"": {"what its forward reads keeps changing": 4}}

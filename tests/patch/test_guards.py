"""Whatever a forward read in its proof may change after `patch`, and takes effect."""

import array
import contextlib
import contextvars
import os
import sys
import threading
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


LOCAL, VARIABLE, ARRAY = threading.local(), contextvars.ContextVar("gain", default=1), array.array("f", [1])


@contextlib.contextmanager
def between(begin, end=lambda: None):
    begin()
    yield
    end()


def with_gain(*modules, make):
    return between(lambda: [make(each, torch.full((), 3.0, device=each.up.weight.device)) for each in modules])


# What a forward multiplies by, and from the modules, a context in which that is 3.
HIDDEN_STATE = {
    "a thread's variable": (
        lambda m, x: getattr(LOCAL, "gain", 1),
        lambda *_: between(lambda: setattr(LOCAL, "gain", 3), vars(LOCAL).clear),
    ),
    "a context variable": (
        lambda m, x: VARIABLE.get(),
        lambda *_: between(lambda: VARIABLE.set(3), lambda: VARIABLE.set(1)),
    ),
    "a mode of the thread": (
        lambda m, x: 3 if torch.is_inference_mode_enabled() else 1,
        lambda *_: torch.inference_mode(),
    ),
    "a flag of torch's": (
        lambda m, x: 3 if torch.backends.cudnn.benchmark else 1,
        lambda *_: torch.backends.cudnn.flags(enabled=True, benchmark=True),
    ),
    "a new buffer": (
        lambda m, x: m.gain if hasattr(m, "gain") else 1,
        lambda *modules: with_gain(*modules, make=lambda m, gain: m.register_buffer("gain", gain)),
    ),
    "a new parameter": (
        lambda m, x: getattr(m, "gain", 1),
        lambda *modules: with_gain(*modules, make=lambda m, gain: setattr(m, "gain", nn.Parameter(gain))),
    ),
    "an array's contents": (
        lambda m, x: ARRAY[0],
        lambda *_: between(lambda: ARRAY.__setitem__(0, 3), lambda: ARRAY.__setitem__(0, 1)),
    ),
    "a weight's attribute": (
        lambda m, x: getattr(m.up.weight, "gain", 1),
        lambda *modules: with_gain(*modules, make=lambda m, gain: setattr(m.up.weight, "gain", 3)),
    ),
}


@pytest.mark.parametrize("called_before", [False, True])
@pytest.mark.parametrize("name", HIDDEN_STATE)
def test_state_that_a_stand_in_does_not_show_takes_effect(name, called_before, z, device):
    gain, tripling = HIDDEN_STATE[name]
    cls = type("Scaled", (FeedForward,), {"forward": lambda m, x: FeedForward.forward(m, x) * gain(m, x)})
    patched, _ = with_patched_copy(module := randomized(cls()).to(device))
    with torch.no_grad():
        before = (patched if called_before else module)(z)
        with tripling(patched, module):
            assert_same(patched(z), 3 * before)


def test_an_attribute_of_the_input_takes_effect(z, device):
    cls = type("Scaled", (nn.LayerNorm,), {"forward": lambda m, x: nn.LayerNorm.forward(m, x) * getattr(x, "gain", 1)})
    trinorm.patch(norm := cls(16, device=device))
    with ours("norm"):
        before = norm(z)
    z.gain = 3
    assert_same(norm(z), 3 * before)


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

"""Modules that look right on one small input, and are not. Each must give its own result when patched."""

import functools
import gc
import importlib
import math
import random
import threading
import time

import pytest
import torch
import torch.nn.functional as F
from support import folding
from support.patching import (
    FeedForward,
    Update,
    assert_same,
    ours,
    output_and_gradients,
    randomized,
    served,
    with_patched_copy,
)
from torch import nn

import trinorm


def subclass(module, **members):
    module.__class__ = type(type(module).__name__, (type(module),), members)
    return module


def with_large_weights(module):
    with torch.no_grad():
        for parameter in randomized(module).parameters():
            parameter.mul_(4 if parameter.dim() == 2 else 1)
    return module


def with_buffer(module, name, values):
    module.register_buffer(name, values)
    return module


def pruned():
    module = subclass(FeedForward(), activate=lambda m, gate: F.silu(gate) * m.gate.kept)
    with_buffer(module.gate, "kept", torch.arange(32) % 2 == 0)
    return module


def disabled():
    module = with_buffer(FeedForward(), "enabled", torch.tensor(False))
    return subclass(module, forward=lambda m, x: FeedForward.forward(m, x) if m.enabled else x)


def activating(function):
    return lambda: subclass(FeedForward(), activate=lambda m, gate: function(gate))


ELSEWHERE = torch.ones(32)

FOREIGN = {
    "ReLU6": (lambda: nn.Sequential(nn.LayerNorm(16), nn.Linear(16, 32), nn.ReLU6(), nn.Linear(32, 16)), "hardtanh"),
    "a clamp": (activating(lambda gate: F.silu(gate.clamp(max=7))), "clamp"),
    "a clamp made of a ReLU": (activating(lambda gate: gate.relu() - (gate - 7).relu()), "sub with 7"),
    "a comparison": (activating(lambda gate: F.silu(gate) * (gate < 7)), "lt"),
    "a host's read": (activating(lambda gate: F.silu(gate) / (2 if gate.sum().item() > 1e3 else 1)), "host"),
    "a small constant": (activating(lambda gate: F.silu(gate) + 1e-9 * gate * gate), "1e-09"),
    "a pruning mask": (pruned, "not a plain linear map"),
    "a switch in a buffer": (disabled, "tensors of its own"),
    "a global tensor": (activating(lambda gate: F.silu(gate) * ELSEWHERE.to(gate.device)), "neither an input nor"),
    "Python's random numbers": (activating(lambda gate: F.silu(gate) * (random.random() < 2)), "random"),
}


@pytest.mark.parametrize("name", FOREIGN)
def test_what_the_formula_has_no_use_for_is_left_alone(name, z, device):
    build, reason = FOREIGN[name]
    module = subclass(with_large_weights(build()).to(device))
    type(module).__name__ = "Transition"
    patched, report = with_patched_copy(module)
    assert "" not in report.switched and reason in report.skipped[""]
    assert_same(patched(z), module(z))


def test_a_block_with_a_switch_in_a_buffer_is_left_alone(z, mask, device):
    block = with_buffer(folding.boltz_block()[0], "enabled", torch.tensor(False))
    own = type(block).forward
    subclass(block, forward=lambda m, z, pair_mask: own(m, z, pair_mask) if m.enabled else z).to(device)
    assert "neither an input nor" in trinorm.patch(block).skipped[""]
    assert block(z, mask) is z


@pytest.mark.filterwarnings("ignore:`torch.jit")
def test_a_norm_whose_work_cannot_be_watched_is_left_alone():
    def repaired(x, weight, bias):
        return F.layer_norm(x.nan_to_num(), [8], weight, bias)

    scripted = torch.jit.script(repaired)
    assert not trinorm.patch(subclass(nn.LayerNorm(8), forward=lambda m, x: scripted(x, m.weight, m.bias))).switched


def test_a_norm_that_repairs_its_input_is_left_alone(device):
    norm = subclass(nn.LayerNorm(8), forward=lambda m, x: nn.LayerNorm.forward(m, x.nan_to_num())).to(device)
    assert "nan_to_num" in trinorm.patch(norm).skipped[""]
    assert norm(torch.full((2, 8), math.nan, device=device)).isfinite().all()


class Attention(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm, self.bias = nn.LayerNorm(16), nn.Linear(16, 2, bias=False)
        self.q, self.k, self.v, self.gate, self.out = (nn.Linear(16, 16, bias=False) for _ in range(5))

    def heads(self, x):
        return 2

    def limited(self, logits):
        return logits

    def forward(self, x):
        z = self.norm(x)
        q, k, v = (each(z).unflatten(-1, (self.heads(x), -1)).transpose(-3, -2) for each in (self.q, self.k, self.v))
        bias = self.bias(z).movedim(-1, -3).unsqueeze(-4)
        logits = q @ k.mT / 8**0.5 + bias.repeat_interleave(self.heads(x) // 2, -3)
        attended = (self.limited(logits).softmax(-1) @ v).transpose(-3, -2).flatten(-2)
        return self.out(self.gate(z).sigmoid() * attended)


def window_by_comparison(module, logits):
    index = torch.arange(logits.shape[-1], device=logits.device)
    return logits.masked_fill((index[:, None] - index).abs() > 8, -1e9)


def window_by_slices(module, logits):
    for query in range(logits.shape[-2]):
        logits[..., query, query + 9 :] = -1e9
    return logits


def first_keys(module, logits):
    logits[..., 20:] = -1e9
    return logits


@functools.cache
def cached_window(length, device):
    window = torch.zeros(length, length, device=device)
    window[:, 20:] = -1e9
    return window


BY_SHAPE = {
    "a window by comparison": {"limited": window_by_comparison},
    "a window by slices": {"limited": window_by_slices},
    "a bound on the keys": {"limited": first_keys},
    "a cached window": {"limited": lambda m, logits: logits + cached_window(logits.shape[-1], logits.device)},
    "a branch on the batch": {"limited": lambda m, logits: logits * 2 if len(logits) > 2 else logits},
    "a branch on the length": {"limited": lambda m, logits: logits.mT if logits.shape[-1] > 20 else logits},
    "a constant by the length": {"limited": lambda m, logits: logits * (1 + logits.shape[-1] // 20)},
    "heads by the length": {"heads": lambda m, x: 2 if x.shape[1] < 20 else 4},
}


@pytest.mark.parametrize("name", BY_SHAPE)
def test_code_that_differs_at_another_shape_keeps_its_forward_there(name, device):
    patched, report = with_patched_copy(module := randomized(subclass(Attention(), **BY_SHAPE[name])).to(device))
    for batch, length in ((1, 6), (3, 32)):
        x = torch.randn(batch, length, length, 16, device=device)
        with torch.no_grad():
            assert_same(patched(x), module(x), 1e-4)
    if name in ("a window by comparison", "a cached window"):
        assert "" not in report.switched
    else:
        assert (served(report)[""], sum(report.fell_back[""].values())) == (1, 1)


def test_a_branch_that_changes_no_value_is_proved_at_its_own_shape(device):
    def forward(module, x):
        return torch.cat([FeedForward.forward(module, rows) for rows in x.split(1000)])

    patched, _ = with_patched_copy(module := randomized(subclass(FeedForward(), forward=forward)).to(device))
    for rows in (10, 2500, 140_000):
        x = torch.randn(rows, 16, device=device)
        with torch.no_grad(), ours("transition"):
            assert_same(patched(x), module(x), 1e-4)


def test_a_proof_takes_no_more_memory_than_it_is_allowed(device, monkeypatch):
    def forward(module, x):
        return torch.cat([FeedForward.forward(module, rows) for rows in x.split(1000)])

    monkeypatch.setattr(importlib.import_module("trinorm.patch.proof.prove"), "_MOST_ELEMENTS", 40_000)
    patched, report = with_patched_copy(subclass(FeedForward(), forward=forward).to(device))
    with torch.no_grad(), ours():
        patched(torch.randn(5000, 16, device=device))
    assert "too large for a proof" in str(report.fell_back)


def test_a_chunk_size_that_changes_values_keeps_the_own_forward(z, device):
    def forward(module, x, chunk_size=None):
        pieces = x.split(chunk_size or x.shape[-2], -2)
        return torch.cat([FeedForward.forward(module, piece) * (1 + index) for index, piece in enumerate(pieces)], -2)

    patched, _ = with_patched_copy(module := randomized(subclass(FeedForward(), forward=forward)).to(device))
    with ours():
        assert_same(patched(z, 4), module(z, 4))


def test_an_update_that_averages_is_fused_with_its_division(device):
    update = subclass(Update(), product=lambda m, a, b: Update.product(m, a, b) / a.shape[-2])
    patched, report = with_patched_copy(update := randomized(update).to(device))
    assert report.switched == {"": "triangle_multiply, outgoing, averaged"}
    x, mask = torch.randn(1, 40, 40, 16, device=device), torch.rand(1, 40, 40, device=device) * 0.2
    with ours("triangle"):
        assert_same(output_and_gradients(patched, x, mask), output_and_gradients(update, x, mask), 1e-4)


class Clipped(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x.clone()

    @staticmethod
    def backward(ctx, gradient):
        return gradient.clamp(-1e3, 1e3)


def test_gradients_are_compared_when_a_call_first_needs_them(z, device, monkeypatch):
    module = randomized(activating(lambda gate: F.silu(Clipped.apply(gate)))()).to(device)
    with monkeypatch.context() as scope:
        scope.setattr(torch.autograd, "grad", None)
        patched, report = with_patched_copy(module)
        with torch.no_grad(), ours("transition"):
            assert_same(patched(z), module(z))
    with ours():
        patched(z)
    assert "backward pass of its own" in str(report.fell_back)


def test_an_object_among_the_arguments_keeps_the_own_forward(z, device):
    def forward(module, x, mask=None, taps=None):
        y = FeedForward.forward(module, x) * (1 if mask is None else mask[..., None])
        if isinstance(taps, list):
            taps.append(y)
        return y

    patched, _ = with_patched_copy(subclass(FeedForward(), forward=forward).to(device))
    with ours():
        patched(z, taps=(taps := []))
    assert len(taps) == 1


COUNTS = {"calls": 0}


def appending(module, x):
    type(module).seen.append(x.dtype)
    return nn.LayerNorm.forward(module, x)


def counting_on_the_class(module, x):
    module.shared.calls += 1
    return nn.LayerNorm.forward(module, x)


def counting_in_a_global(module, x):
    COUNTS["calls"] += 1
    return nn.LayerNorm.forward(module, x)


@pytest.mark.parametrize("forward", [appending, counting_on_the_class, counting_in_a_global])
def test_a_side_effect_happens_once_in_each_call_and_never_in_a_proof(forward, z, device, monkeypatch):
    monkeypatch.setitem(COUNTS, "calls", 0)
    norm = subclass(nn.LayerNorm(16), forward=forward, seen=[], shared=type("Shared", (), {"calls": 0})).to(device)
    assert "changes state" in trinorm.patch(norm).skipped[""]
    norm(z), norm(z)
    assert len(norm.seen) + norm.shared.calls + COUNTS["calls"] == 2


def test_a_collection_is_no_part_of_the_forward(device):
    times, thresholds = [], gc.get_threshold()
    gc.callbacks.append(lambda *_: times.append(time.time()))
    gc.set_threshold(20, 1000, 1000)
    try:
        report = trinorm.patch(FeedForward().to(device))
    finally:
        gc.callbacks.pop()
        gc.set_threshold(*thresholds)
    assert times and "" in report.switched and gc.isenabled(), report.skipped


def test_another_threads_random_numbers_are_not_disturbed(z, mask, device):
    block = randomized(folding.boltz_block()[0]).to(device)
    draws, done = [], threading.Event()

    def draw():
        while not done.wait(1e-4):
            draws.append(torch.rand(2, dtype=torch.float64, device=device).sum().item())

    (thread := threading.Thread(target=draw)).start()
    try:
        report = trinorm.patch(block)
        block(z, mask)
    finally:
        done.set()
        thread.join()
    assert served(report)[""] == 1 and len(set(draws)) == len(draws) > 10


def test_a_global_hook_sees_the_users_calls_only(z, device):
    module, seen = FeedForward().to(device), []
    model = nn.Sequential(module, nn.LayerNorm(16, device=device))
    with nn.modules.module.register_module_forward_hook(lambda part, args, y: seen.append(part)):
        assert list(trinorm.patch(model).switched) == ["0", "1"] and not seen
        with ours("norm"):
            model(z)
    assert sorted(map(id, seen)) == sorted(map(id, model.modules()))

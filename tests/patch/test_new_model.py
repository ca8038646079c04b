"""A model's file can replace a whole stack, or a method other than `forward`, under the same proof and guards."""

import importlib
import pickle
from dataclasses import dataclass

import pytest
import torch
from support.patching import FeedForward, assert_same, ours, randomized, with_patched_copy
from torch import nn

import trinorm
from trinorm.patch.models.model import Model
from trinorm.patch.proof.form import dense
from trinorm.patch.proof.terms import LAYERS, Terms
from trinorm.patch.recipe import Recipe, Recogniser
from trinorm.patch.weights import Source


class Sampler(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers, self.head, self.noise = nn.ModuleList([FeedForward(), FeedForward()]), nn.Tanh(), 0.3

    def sample(self, x, steps=2):
        for _ in range(steps):
            x = x + self.noise * torch.randn(x.shape, device=x.device)
            for layer in self.layers:
                x = x + layer(x)
        return self.head(x)


@dataclass(frozen=True, kw_only=True)
class SamplerRecipe(Recipe):
    description = "sampler"

    def compute(self, call):
        x = call.given["x"]
        for _ in range(call.given["steps"]):
            x = x + call.module.noise * torch.randn(x.shape, device=x.device)
            for weights in call.weights.values():
                x = call.launch(trinorm.transition, x, trinorm.TransitionWeights(**weights), add_input=True)
        return call.module.head(x)

    def terms(self, twin, given):
        return Terms(LAYERS, (1e-5,), shared=frozenset({"randn"}))

    def called(self, given):
        return {"head": lambda x: x}

    def samples(self):
        return [{"x": dense(5, 16)}]

    def claim(self):
        return ()


def candidates(module, judge):
    roles = [Source("norm", "weight", "bias", ("norm",))]
    roles += [Source(name, "weight", None, (name,)) for name in ("gate", "up", "down")]
    sources = {str(index): tuple(each.under(f"layers.{index}") for each in roles) for index in range(2)}
    signature, outline = judge.signature(module, 1, "sample"), judge.outline(module, called=["head"])
    yield SamplerRecipe(signature=signature, outline=outline, sources=sources)


@pytest.fixture
def samplers(monkeypatch, device):
    def is_sampler(module):
        return isinstance(module, Sampler)

    model = Model((Recogniser(is_sampler, is_sampler, candidates),))
    monkeypatch.setattr(importlib.import_module("trinorm.patch.judge"), "MODELS", (model,))
    patched, report = with_patched_copy(sampler := randomized(Sampler()).to(device))
    assert report.switched == {"": "sampler"}
    return patched, sampler


def assert_same_samples(samplers, *args):
    results = []
    for each in samplers:
        torch.manual_seed(1)
        results.append(each.sample(*args))
    assert_same(*results, 1e-4)


def test_the_method_runs_the_recipe_and_so_does_a_pickle(samplers, z):
    for patched in (samplers[0], pickle.loads(pickle.dumps(samplers[0]))):
        with ours("transition") as calls:
            assert_same_samples((patched, samplers[1]), z, 3)
        assert len(calls) == 6


def test_its_guards_cover_the_whole_stack(samplers, z):
    assert_same_samples(samplers, z)
    for each in samplers:
        each.layers[1].norm.eps = 0.5
    with ours():
        assert_same_samples(samplers, z)


def test_other_code_is_refused(samplers, monkeypatch):
    monkeypatch.setattr(FeedForward, "activate", lambda self, gate: gate.sigmoid())
    assert "output differs" in trinorm.patch(Sampler()).skipped[""]

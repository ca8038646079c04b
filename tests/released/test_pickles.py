"""What users stored with earlier releases loads, runs and is still fused."""

import pickle
import pickletools
from pathlib import Path

import pytest
import torch
from support import folding
from support.patching import assert_same, kernels, ours

import trinorm
from trinorm.runtime.plan.launch import recording

MODULES = ["layer_norm", "rms_norm", "transition", "triangle_attention", "triangle_multiplication"]
PATCHED = {
    "boltz_pair_block": "boltz.model.layers.pairformer",
    "boltz_diffusion_layer": "boltz.model.modules.transformersv2",
    "boltz_pair_bias_attention": "boltz.model.layers.attentionv2",
    "openfold3_atom_layer": "openfold3.core.model.layers.diffusion_transformer",
    "protenix_diffusion_layer": "protenix.model.modules.transformer",
}


@pytest.fixture
def load(device):
    return lambda name: torch.load(Path(__file__).parent / name, device, weights_only=False)


def names_of_ours(value):
    strings = [text for _, text, _ in pickletools.genops(pickle.dumps(value, 2)) if isinstance(text, str)]
    return {text for text in strings if text.startswith("trinorm")}


def test_a_patched_model(load):
    stored = load("patched.pt")
    with kernels("norm", "triangle"):
        assert_same(stored["model"](*stored["inputs"]), stored["result"])
    switched = trinorm.patch(stored["model"]).switched
    assert switched["first"] == switched["second"] == "triangle_multiply, outgoing, precision=ieee, memory=low"
    assert names_of_ours(stored["model"]) == {"trinorm.patch.switch _new_switched"}
    again = pickle.loads(pickle.dumps(stored["model"]))
    with ours("norm", "triangle") as calls:
        assert_same(again(*stored["inputs"]), stored["result"])
    assert (calls[0][1]["precision"], calls[0][1]["memory"]) == ("ieee", "low")


def test_modules_and_their_state_dict(load, device):
    stored = load("modules.pt")
    update = trinorm.nn.TriangleMultiplication(16, 8, direction="incoming", bias=True, eps=1e-3)
    fresh = torch.nn.Sequential(trinorm.nn.LayerNorm(16), update, trinorm.nn.RMSNorm(16)).to(device)
    fresh.load_state_dict(stored["state"])
    for model in (stored["model"], fresh):
        with torch.no_grad(), kernels("norm", "triangle"):
            assert_same(model(stored["x"]), stored["result"])
    assert stored["model"][1].memory == "low"
    trinorm.unpatch(stored["model"])
    assert stored["model"][1].memory is None
    assert {name.split()[0] for name in names_of_ours(fresh)} == {"trinorm.nn"}


def test_triangle_weights(load):
    stored = load("weights.pt")
    assert_same(trinorm.triangle_multiply(stored["x"], stored["weights"]), stored["result"])
    assert names_of_ours(stored["weights"]) == {"trinorm TriangleWeights"}


def launches(module, call):
    with torch.no_grad(), recording() as records:
        assert_same(module(**call["inputs"]), call["result"], 1e-4)
    return [launch.name for launch, _ in records]


@pytest.mark.parametrize("name", MODULES)
def test_each_module(name, load, monkeypatch):
    monkeypatch.setenv("TRINORM_BACKEND", "triton")
    module = load(f"layers/{name}.pt")
    assert type(module) is getattr(trinorm.nn, type(module).__name__)
    assert launches(module, load("layers/calls.pt")[name])
    assert repr(module).startswith(type(module).__name__)


@pytest.mark.parametrize("name", PATCHED)
def test_a_patched_layer_runs_the_kernels_of_one_that_is_patched_today(name, load, monkeypatch):
    folding.load(PATCHED[name])
    monkeypatch.setenv("TRINORM_BACKEND", "triton")
    module, call = load(f"layers/{name}.pt"), load("layers/calls.pt")[name]
    as_stored = launches(module, call)
    trinorm.unpatch(module)
    assert not launches(module, call)
    report = trinorm.patch(module)
    assert as_stored and as_stored == launches(module, call)
    assert report.fused and not report.skipped and not report.fell_back, report.summary()

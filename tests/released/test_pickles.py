"""What users stored with the first release loads, runs and is still fused."""

import pickle
import pickletools
from pathlib import Path

import pytest
import torch
from support.patching import assert_same, kernels, ours

import trinorm


@pytest.fixture
def load(device):
    return lambda name: torch.load(Path(__file__).with_name(name), device, weights_only=False)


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

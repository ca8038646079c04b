"""Norms with a gate are recognised by what they compute."""

import importlib

import pytest
import torch
import torch.nn.functional as F
from support.patching import assert_same, kernels, output_and_gradients, randomized, served, with_patched_copy
from torch import nn

import trinorm

WIDTH = 24
CLASSES = {
    "mamba2.MambaRMSNormGated": ({}, "rms_norm, silu gate first"),
    "zamba2.Zamba2RMSNormGated": ({"group_size": 8}, "rms_norm, silu gate first, 3 groups"),
    "falcon_h1.FalconH1RMSNormGated": ({"n_groups": 2}, "rms_norm, silu gate last, 2 groups"),
    "qwen3_next.Qwen3NextRMSNormGated": ({}, "rms_norm, silu gate last"),
    "kimi_linear.KimiLinearRMSNormGated": ({}, "rms_norm, sigmoid gate last"),
}


def build(path, device, **options):
    pytest.importorskip("transformers")
    model, name = path.split(".")
    cls = getattr(importlib.import_module(f"transformers.models.{model}.modeling_{model}"), name)
    return randomized(cls(WIDTH, **CLASSES[path][0] | options)).to(device)


@pytest.mark.parametrize("path", CLASSES)
def test_switched_and_equal(path, device):
    patched, report = with_patched_copy(norm := build(path, device))
    assert report.switched == {"": CLASSES[path][1]}
    packed = torch.randn(2, 3, 3 * WIDTH, device=device)

    def results(module):
        # The gate is a slice of the same tensor, so that its gradient is compared too.
        holder = nn.ModuleList([module])
        holder.forward = lambda both: module(both[..., :WIDTH].contiguous(), gate=both[..., -WIDTH:])
        return output_and_gradients(holder, packed)

    with kernels("norm"):
        assert_same(results(patched), results(norm))
    x, gate = packed.bfloat16().split([WIDTH, 2 * WIDTH], -1)
    for dtype in (torch.float32, torch.bfloat16):
        with torch.no_grad(), kernels("norm"):
            assert_same(patched.to(dtype)(x, gate[..., :WIDTH]), norm.to(dtype)(x, gate[..., :WIDTH]), 1e-2)
    assert not report.fell_back


@pytest.mark.parametrize("norm_before_gate", [False, True])
def test_falcon_keeps_its_shapes_for_one_token(norm_before_gate, device):
    norm = build("falcon_h1.FalconH1RMSNormGated", device, norm_before_gate=norm_before_gate)
    patched, report = with_patched_copy(norm)
    for leading in [(2,), (1,), (1, 1), (1, 3), (2, 1)]:
        x, gate = torch.randn(2, *leading, WIDTH, device=device)
        assert_same(patched(x, gate), norm(x, gate))
    # With the gate last, its own code broadcasts a batch of single tokens against itself.
    assert served(report)[""] == 5 - norm_before_gate
    with pytest.raises(ValueError, match="too many values"):
        patched(*torch.randn(2, 2, 2, 2, WIDTH, device=device))


def test_other_calls_behave_as_before(device):
    patched, report = with_patched_copy(norm := build("zamba2.Zamba2RMSNormGated", device))
    x, gate = torch.randn(2, 3, 5, WIDTH, device=device)
    with kernels("norm"):
        assert_same(output_and_gradients(patched, x), output_and_gradients(norm, x))
    for arguments in [(x, gate[0]), (x.transpose(0, 1), gate.transpose(0, 1))]:
        with kernels():
            assert patched(*arguments).stride() == norm(*arguments).stride()
    patched.group_size = norm.group_size = 12
    assert_same(patched(x, gate), norm(x, gate), 0)
    assert len(report.fell_back[""]) == 3
    assert_same(torch.compile(patched, backend="eager", fullgraph=True)(x, gate), norm(x, gate), 0)


def rms(x):
    return F.rms_norm(x, x.shape[-1:], eps=1e-6)


LOOK_ALIKES = {
    "gelu": lambda m, x, gate: rms(x) * m.weight * F.gelu(gate),
    "clipped gate": lambda m, x, gate: rms(x) * m.weight * F.silu(gate.clamp(max=10)),
    "gate without a gradient": lambda m, x, gate: rms(x * F.silu(gate.detach())) * m.weight,
    "weight inside": lambda m, x, gate: rms(x * m.weight * F.silu(gate)),
    "residual": lambda m, x, residual: rms(x + residual) * m.weight,
}


@pytest.mark.parametrize("name", LOOK_ALIKES)
def test_look_alikes_are_left_alone(name):
    module = type("GatedNorm", (nn.Module,), {"forward": LOOK_ALIKES[name]})()
    module.weight = nn.Parameter(torch.ones(WIDTH))
    report = trinorm.patch(module)
    assert not report.switched and report.skipped[""]

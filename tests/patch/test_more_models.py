"""boltz-community, BoltzGen, OpenDDE, RF3, and the CUDA norm of Protenix."""

import importlib
import sys
from types import SimpleNamespace
from unittest import mock

import pytest
import torch
import torch.nn.functional as F
from support.folding import WIDTH, load
from support.patching import assert_same, ours, randomized, served, with_patched_copy

ALL = ("triangle", "triangle_attention", "transition")
pytestmark = pytest.mark.filterwarnings("ignore:Using a non-tuple sequence")


def both(module, device, description):
    patched, report = with_patched_copy(module := randomized(module).to(device).eval())
    assert description in report.switched.values(), report.skipped
    return (patched, module), report


def assert_same_calls(modules, *args, tolerance=1e-4, training=False, **kwargs):
    """With the same results, gradients in training, and random numbers afterwards."""
    results = []
    for module in modules:
        torch.manual_seed(1)
        with torch.set_grad_enabled(training):
            y = module.train(training)(*(each.clone() if torch.is_tensor(each) else each for each in args), **kwargs)
        found = {index: each for index, each in enumerate(y if isinstance(y, tuple) else [y]) if each is not None}
        if training:
            names, parameters = zip(*module.named_parameters(), strict=True)
            loss = sum(each.sin().sum() for each in found.values())
            found |= zip(names, torch.autograd.grad(loss, parameters, materialize_grads=True), strict=True)
        results.append(found | {"noise": torch.randn(8, device=next(module.parameters()).device)})
    assert_same(*results, tolerance)


def boltz_layer_inputs(device, **others):
    rows = [torch.randn(2, 5, WIDTH, device=device) for _ in "as"]
    return [*rows, torch.randn(1, 5, 5, 2, device=device), torch.ones(2, 5, device=device)], {
        "multiplicity": 2,
        **others,
    }


@pytest.mark.parametrize("flash", [False, True])
def test_boltz_communitys_block(flash, community, z, mask, device):
    block = community("layers.pairformer").PairformerLayer(WIDTH, WIDTH, 2, 0.25, 8, 2)
    modules, report = both(block, device, "pair block, Boltz")
    inputs = z[:, 0], z, torch.ones_like(mask[:, 0]), mask
    assert_same_calls(modules, *inputs, use_flash_attn=flash, training=True, tolerance=5e-4)
    with torch.autocast(device.type, torch.bfloat16):
        assert_same_calls(modules, *inputs, use_flash_attn=flash, tolerance=8e-2)
    with torch.no_grad():
        modules[0](*inputs, use_kernels=True, use_flash_attn=flash)
    assert served(report)[""] == served(report)["attention"] == 3 and not report.fell_back, report.summary()


def test_boltz_communitys_diffusion_layer_needs_no_cache(community, device):
    layer = community("modules.transformersv2").DiffusionTransformerLayer(2, WIDTH, WIDTH)
    (patched, layer), report = both(layer, device, "Boltz's diffusion layer")
    args, kwargs = boltz_layer_inputs(device)
    with torch.no_grad():
        assert_same(patched(*args, **kwargs, conditioning_cache=object()), layer(*args, **kwargs), 1e-4)
    assert served(report) == {"": 1}


@pytest.mark.parametrize("has_single", [False, True])
def test_boltzgens_blocks(has_single, apart, z, mask, device):
    layers = load("boltzgen.model.layers.pairformer")
    block = (
        layers.PairformerLayer(WIDTH, WIDTH, 2, 0.25, 8, 2)
        if has_single
        else layers.PairformerNoSeqLayer(WIDTH, 0.25, 8, 2)
    )
    modules, report = both(block, device, "pair block, BoltzGen")
    single = (z[:, 0], z, torch.ones_like(mask[:, 0]), mask)
    assert_same_calls(modules, *single if has_single else (z, mask), training=True, tolerance=5e-4)
    # Its noise has the pairs' dtype.
    with torch.autocast(device.type, torch.bfloat16):
        assert_same_calls(modules, *single if has_single else (z.bfloat16(), mask), tolerance=8e-2)
    assert served(report)[""] == 2 and not report.fell_back, report.summary()


def test_boltzgens_diffusion_layer(apart, device):
    layer = load("boltzgen.model.modules.transformers").DiffusionTransformerLayer(2, WIDTH, WIDTH)
    modules, report = both(layer, device, "Boltz's diffusion layer")
    args, kwargs = boltz_layer_inputs(device)
    assert_same_calls(modules, *args, **kwargs, training=True)
    assert served(report) == {"": 1}


@pytest.mark.parametrize("single", [WIDTH, 0])
def test_openddes_block(single, apart, z, mask, device):
    block = load("opendde.model.modules.pairformer").PairformerBlock(2, WIDTH, single, WIDTH, 8, 2, 2)
    modules, report = both(block, device, "pair block, OpenDDE")
    inputs = z[:, 0] if single else None, z, mask
    assert_same_calls(modules, *inputs, training=True, tolerance=5e-4)
    assert_same_calls(modules, *inputs, inplace_safe=True, extra_attn_bias=torch.randn_like(mask[0]))
    with torch.autocast(device.type, torch.bfloat16):
        assert_same_calls(modules, *inputs, tolerance=8e-2)
    assert served(report)[""] == 3, report.summary()


@pytest.fixture
def rf3_block(apart, monkeypatch):
    # The block's file imports these for other classes, and they need RF3's whole data pipeline.
    for name in ("rf3.data.ground_truth_template", "rf3.loss.loss"):
        monkeypatch.setitem(sys.modules, name, mock.MagicMock())
    layers = load("rf3.model.layers.pairformer_layers")
    monkeypatch.setattr("rf3.model.layers.attention.SHOULD_USE_CUEQUIVARIANCE", False)
    block = layers.PairformerBlock(WIDTH, 32, 0.25, {"d_hidden": 32}, {"n_head": 2, "d_hidden": 8}, {"n_head": 2}, 2)
    block.attention_pair_bias.force_bfloat16 = False
    return block


def test_rf3s_block(rf3_block, device):
    modules, report = both(rf3_block, device, "pair block, RF3")
    s, z = torch.randn(40, WIDTH, device=device), torch.randn(40, 40, 32, device=device)
    with torch.no_grad():
        # Small products show its division by the length.
        for module in modules:
            module.tri_mul_outgoing.p_in.weight.mul_(0.1)
    assert_same_calls(modules, s, z)
    assert served(report)[""] == 1
    with ours(*ALL, "norm"):
        assert_same_calls(modules, s[:6], z[:6, :6], training=True, tolerance=5e-4)
    assert list(report.fell_back) == [""]


def test_rf3s_update_does_not_divide_on_cuequivariance(rf3_block, device, monkeypatch):
    layers = sys.modules["rf3.model.layers.attention"]
    monkeypatch.setattr(layers, "SHOULD_USE_CUEQUIVARIANCE", True)
    monkeypatch.setattr(layers, "cuet", importlib.import_module("trinorm.compat"), raising=False)
    modules, report = both(rf3_block.tri_mul_incoming, device, "triangle_multiply, incoming")
    with torch.no_grad(), torch.autocast(device.type, torch.bfloat16):
        for module in modules:
            module.p_in.weight.mul_(0.03)
        assert_same_calls(modules, torch.randn(1, 20, 20, 32, device=device).bfloat16(), tolerance=3e-2)
    assert served(report) == {"": 1}


def test_protenixs_extension_is_taken_for_a_layer_norm(z, device, monkeypatch):
    def extension(x, shape, weight, bias, eps):
        # Autocast does not reach into an extension.
        with torch.autocast(device.type, enabled=False):
            return F.layer_norm(x, shape, weight, bias, eps), None, None

    kernels = SimpleNamespace(forward_with_both_affine=extension)
    load("protenix.model")
    with mock.patch.dict(sys.modules, fast_layer_norm_cuda_v2=kernels):
        sys.modules.pop("protenix.model.layer_norm.layer_norm", None)
        norm = load("protenix.model.layer_norm.layer_norm").FusedLayerNorm(WIDTH)
    modules, report = both(norm, device, "layer_norm")
    assert_same_calls(modules, z)
    with torch.autocast(device.type, torch.bfloat16):
        assert_same_calls(modules, z.bfloat16(), tolerance=1e-2)
    assert served(report) == {"": 2}


def test_openddes_diffusion_layer_is_fused_unless_it_gets_a_second_bias(apart, device):
    layer = load("opendde.model.modules.transformer").DiffusionTransformerBlock(WIDTH, WIDTH, WIDTH, 2)
    modules, report = both(layer, device, "Protenix's diffusion layer")
    a, s, z = (torch.randn(*shape, WIDTH, device=device) for shape in ((2, 5), (1, 5), (1, 5, 5)))
    assert_same_calls(modules, a, s, z)
    assert_same_calls(modules, a, s, z, extra_attn_bias=torch.randn(1, 5, 5, device=device))
    assert served(report) == {"": 1}

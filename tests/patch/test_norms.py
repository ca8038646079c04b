"""Norm modules are recognised by what they compute."""

import copy
import itertools

import pytest
import torch
import torch.nn.functional as F
from support.patching import assert_same, kernels, output_and_gradients, randomized, with_patched_copy
from torch import nn
from torch.nn.utils import parametrize, prune

import trinorm

DTYPES = (torch.float32, torch.bfloat16, torch.float16)


def custom(forward, width=24, **attributes):
    """A module whose class and attribute names give nothing away."""
    module = type("Thing", (nn.Module,), {"forward": forward})()
    module.shift, module.gain = nn.Parameter(torch.zeros(width)), nn.Parameter(torch.ones(width))
    for name, value in attributes.items():
        setattr(module, name, value)
    return module


def standard(x, eps=1e-5):
    return F.layer_norm(x, x.shape[-1:], eps=eps)


def rms(x, eps=1e-6):
    return x * (x.float().square().mean(-1, keepdim=True) + eps).rsqrt().to(x.dtype)


def centred(x):
    return x - x.mean(-1, keepdim=True)


NORMS = {
    "LayerNorm": lambda: nn.LayerNorm(24),
    "two dimensions": lambda: nn.LayerNorm((3, 24), eps=1e-3),
    "no bias": lambda: nn.LayerNorm(24, bias=False),
    "no weight": lambda: nn.LayerNorm((3, 24), elementwise_affine=False),
    "RMSNorm": lambda: nn.RMSNorm(24, 1e-6),
    "epsilon by dtype": lambda: nn.RMSNorm(24),
    "unknown names": lambda: custom(lambda m, x: standard(x, m.tiny) * (1 + m.gain) + m.shift, tiny=3e-4),
    "epsilon in the code": lambda: custom(lambda m, x: rms(x) * m.gain, shift=None),
    "bias alone": lambda: custom(lambda m, x: standard(x) + m.shift, gain=None),
}


@pytest.mark.parametrize("name", NORMS)
def test_switched_and_equal(name, device):
    norm = randomized(NORMS[name]()).to(device)
    patched, report = with_patched_copy(norm)
    assert list(report.switched) == [""]
    for scale in (1.0, 1e-3):
        x = torch.randn(2, 3, 24, device=device) * scale
        with kernels("norm"):
            assert_same(output_and_gradients(patched, x), output_and_gradients(norm, x))


def counting(module, x):
    module.calls += 1
    return standard(x) * module.gain + module.shift


# Each is a LayerNorm to the eye at its initial weights, on ordinary rows, in a forward pass.
LOOK_ALIKES = {
    "unbiased variance": lambda m, x: centred(x) * (x.var(-1, keepdim=True) + m.eps).rsqrt() * m.gain + m.shift,
    "epsilon outside": lambda m, x: centred(x) / (x.std(-1, False, keepdim=True) + m.eps) * m.gain + m.shift,
    "epsilon as a floor": lambda m, x: centred(x) * x.var(-1, False, True).clamp_min(m.eps).rsqrt() * m.gain + m.shift,
    "positive weight": lambda m, x: standard(x) * m.gain.abs() + m.shift,
    "bias first": lambda m, x: (standard(x) + m.shift) * m.gain,
    "clipped": lambda m, x: standard(x).clamp(-10, 10) * m.gain + m.shift,
    "mean without a gradient": lambda m, x: rms(x - x.mean(-1, keepdim=True).detach(), m.eps) * m.gain + m.shift,
    "channels first in images": lambda m, x: F.group_norm(x, 1, m.gain, m.shift),
    "keeps a count": counting,
    "two results": lambda m, x: (standard(x) * m.gain + m.shift, x),
    "second input": lambda m, x, gate=1: standard(x * gate) * m.gain + m.shift,
}


@pytest.mark.parametrize("name", LOOK_ALIKES)
def test_look_alikes_are_left_alone(name):
    module = custom(LOOK_ALIKES[name], 4096, eps=1e-5, calls=0)
    own_class = type(module)
    report = trinorm.patch(module)
    assert not report.switched and report.skipped[""]
    assert type(module) is own_class and module.calls == 0


def test_torchs_other_norms_are_reported():
    others = [
        nn.BatchNorm1d(8),
        nn.GroupNorm(1, 8),
        nn.InstanceNorm1d(8),
        nn.LazyBatchNorm1d(),
        nn.LocalResponseNorm(2),
    ]
    report = trinorm.patch(nn.Sequential(*others))
    assert not report.switched and len(report.skipped) == len(others)


@pytest.mark.parametrize("name", ["LayerNorm", "epsilon by dtype", "epsilon in the code"])
def test_dtypes_stay_as_they_were(name, device):
    patched, _ = with_patched_copy(norm := randomized(NORMS[name]()).to(device))
    x = torch.randn(4, 24, device=device) * torch.tensor([[1], [1e-1], [1e-2], [1e-3]], device=device)
    for input_dtype, weight_dtype, autocast in itertools.product(DTYPES, DTYPES[:2], (False, True)):
        with torch.no_grad(), torch.autocast(device.type, torch.bfloat16, enabled=autocast):
            try:
                expected = norm.to(weight_dtype)(x.to(input_dtype))
            except RuntimeError:
                continue
            with kernels("norm"):
                assert_same(patched.to(weight_dtype)(x.to(input_dtype)), expected, 1e-2)


def test_a_norm_that_differs_in_one_dtype_keeps_its_forward_there(device):
    def forward(module, x):
        return standard(x, 1e-2 if x.dtype == torch.float16 else module.eps) * module.gain + module.shift

    patched, _ = with_patched_copy(norm := custom(forward, eps=1e-6).to(device))
    x = torch.randn(4, 24, device=device) * 0.1
    with kernels("norm"):
        assert_same(patched(x), norm(x))
    with kernels():
        assert torch.equal(patched.half()(x.half()), norm.half()(x.half()))


def test_a_norm_with_dropout_keeps_its_forward_in_training(device):
    norm = custom(lambda m, x: F.dropout(standard(x) * m.gain + m.shift, 1e-9, m.training)).to(device)
    report, x = trinorm.patch(norm), torch.randn(4, 24, device=device)
    with kernels():
        norm(x)
    with kernels("norm"):
        norm.eval()(x)
    assert "random numbers" in str(report.fell_back)


@pytest.mark.parametrize("name", ["LayerNorm", "epsilon in the code"])
def test_results_keep_their_strides(name, device):
    patched, _ = with_patched_copy(norm := randomized(NORMS[name]()).to(device))
    packed = torch.randn(2, 5, 3, 48, device=device)
    for x in (packed[..., :24], packed[..., 24:].transpose(1, 2), packed[..., :24].permute(2, 0, 1, 3)):
        with kernels("norm"):
            y = patched(x)
        assert y.stride() == norm(x).stride()
        assert_same(y, norm(x))
    channels_first = torch.randn(2, 24, 5, device=device).mT
    assert patched(channels_first).stride() == norm(channels_first).stride()


@pytest.mark.parametrize("name", ["LayerNorm", "RMSNorm"])
def test_channels_last_input_gives_torchs_format(name, device):
    patched, _ = with_patched_copy(norm := randomized(NORMS[name]()).to(device))
    for shape, layout in [((2, 3, 5, 24), torch.channels_last), ((2, 3, 2, 5, 24), torch.channels_last_3d)]:
        x = torch.randn(shape, device=device).contiguous(memory_format=layout)
        assert patched(x).stride() == norm(x).stride()
        assert_same(patched(x), norm(x))


class Doubled(nn.Module):
    def forward(self, weight):
        return 2 * weight


CHANGES = {
    "epsilon": lambda norm: setattr(norm, "eps", 0.5),
    "a bias": lambda norm: setattr(norm, "bias", nn.Parameter(torch.ones_like(norm.weight))),
    "no weight": lambda norm: setattr(norm, "weight", None),
    "parametrized": lambda norm: parametrize.register_parametrization(norm, "weight", Doubled()),
    "pruned": lambda norm: prune.l1_unstructured(norm, "weight", 0.5),
}


@pytest.mark.parametrize("name", CHANGES)
def test_a_change_after_patching_takes_effect(name, device):
    patched, _ = with_patched_copy(norm := randomized(nn.LayerNorm(24, bias=False)).to(device))
    x = torch.randn(4, 24, device=device)
    patched(x)
    for each in (patched, norm):
        CHANGES[name](each)
    assert_same(output_and_gradients(patched, x), output_and_gradients(norm, x))


def test_calls_that_are_not_for_a_kernel_behave_as_before(device):
    patched, _ = with_patched_copy(norm := randomized(nn.LayerNorm(24)).to(device))
    x = torch.randn(4, 24, device=device)
    with kernels("norm"):
        assert_same(patched(input=x), norm(x))
    with pytest.raises(TypeError, match="unexpected keyword"):
        patched(x=x)
    with pytest.raises(RuntimeError, match="normalized_shape"):
        patched(x[:, :5])
    with torch.no_grad():
        assert_same(patched(torch.nested.nested_tensor([x, x[:2]])).unbind()[1], norm(x[:2]))


def test_a_forward_set_on_the_instance_is_respected(device):
    def wrap(norm):
        inner = norm.forward
        norm.forward = lambda x: 2 * inner(x)

    plain, x = nn.LayerNorm(24).to(device), torch.randn(4, 24, device=device)
    before, after = copy.deepcopy(plain), copy.deepcopy(plain)
    wrap(before)
    assert trinorm.patch(before).skipped == {"": "another library has replaced its forward"}
    trinorm.patch(after)
    wrap(after)
    with kernels("norm"):
        assert_same(after(x), 2 * plain(x))
    trinorm.unpatch(after)
    with kernels():
        assert_same(after(x), before(x))

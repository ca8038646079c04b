"""The real triangle attention of the folding models, and look-alikes of it."""

import pytest
import torch
from support.folding import boltz_attention, esmfold_attention, openfold3_attention, protenix_attention
from support.patching import assert_same, kernels, ours, output_and_gradients
from torch import nn

import trinorm

FAMILIES = [boltz_attention, openfold3_attention, protenix_attention, esmfold_attention]


@pytest.mark.parametrize("starting", [True, False])
@pytest.mark.parametrize("family", FAMILIES)
def test_outputs_gradients_and_dtypes(family, starting, pair, z, mask, device):
    patched, module = pair(family(starting))
    with (kernels if family is esmfold_attention and not starting else ours)("triangle_attention"):
        assert_same(output_and_gradients(patched, z[:1], mask[:1]), output_and_gradients(module, z[:1], mask[:1]), 1e-4)
    with torch.no_grad(), ours("triangle_attention"):
        assert_same(patched(z[0]), module(z[0]))
        assert_same(patched(z[:, None], mask[0]), module(z[:, None], mask[0]))
        for x in (z, z.bfloat16()):
            with torch.autocast(device.type, torch.bfloat16):
                assert_same(patched(x, mask), module(x, mask), 3e-2)


@pytest.mark.parametrize("family", FAMILIES)
def test_padding_gives_the_models_own_values(family, pair, z, mask):
    patched, module = pair(family(False))
    mask[:, -2:] = mask[:, :, -2:] = 0
    with torch.no_grad(), ours("triangle_attention"):
        assert_same(patched(z, mask), module(z, mask))


@pytest.mark.parametrize("family", FAMILIES)
def test_a_fraction_in_the_mask_drops_its_key(family, pair, z, mask):
    patched, module = pair(family())
    with torch.no_grad(), ours("triangle_attention"):
        assert_same(patched(z, mask.clamp_min(0.5)), module(z, mask.clamp_min(0.5)))


def test_openfold_3s_ending_node(pair, z, mask):
    patched, module = pair(openfold3_attention())
    inputs = z.transpose(-2, -3), mask.mT, True
    with ours("triangle_attention"):
        assert_same(output_and_gradients(patched, *inputs), output_and_gradients(module, *inputs), 1e-4)


@pytest.mark.filterwarnings("ignore:Using a non-tuple sequence")
@pytest.mark.parametrize(
    "family, kernel, others",
    [
        (boltz_attention, {"use_kernels": True}, {}),
        (openfold3_attention, {"use_cueq_triangle_kernels": True}, {"inplace_safe": True}),
        (openfold3_attention, {"use_triton_triangle_kernels": True, "use_deepspeed_evo_attention": True}, {}),
        (protenix_attention, {"triangle_attention": "cuequivariance"}, {"inplace_safe": True}),
        (esmfold_attention, {"use_lma": True}, {"inplace_safe": True}),
    ],
)
def test_whatever_the_kernel_and_chunk_flags(family, kernel, others, pair, z, mask, device):
    patched, module = pair(family())
    kept = z.clone()
    with torch.no_grad(), torch.autocast(device.type, torch.bfloat16), ours("triangle_attention"):
        assert_same(
            patched(kept, mask, chunk_size=4, **kernel, **others), module(z, mask, chunk_size=4, **others), 3e-2
        )
    assert torch.equal(kept, z)


def test_a_fallback_needs_no_cuequivariance(pair, z, mask):
    patched, module = pair(boltz_attention())
    for each in (patched, module):
        each.mha.linear_q.register_forward_hook(lambda layer, args, y: 2 * y)
    with torch.no_grad(), ours():
        assert_same(patched(z, mask, use_kernels=True), module(z, mask), 1e-2 if z.is_cuda else 0)


def test_a_mask_that_needs_a_gradient_gets_the_models_own(pair, z, mask):
    patched, _ = pair(boltz_attention())
    with ours():
        patched(z, mask.requires_grad_()).sum().backward()
    assert mask.grad is not None


def changed(module, path, **attributes):
    for name, value in attributes.items():
        setattr(module.get_submodule(path), name, value)
    return module


LOOK_ALIKES = {
    "another scale": lambda: changed(boltz_attention(), "mha", c_hidden=9),
    "another gate": lambda: changed(boltz_attention(), "mha", sigmoid=nn.Hardsigmoid()),
    "no gate": lambda: changed(boltz_attention(), "mha", linear_g=None),
    "a soft mask": lambda: changed(boltz_attention(), "", inf=8.0),
}


@pytest.mark.parametrize("name", LOOK_ALIKES)
def test_look_alikes_are_left_alone(name):
    report = trinorm.patch(LOOK_ALIKES[name]())
    assert report.skipped[""] and list(report.switched) == ["layer_norm"]

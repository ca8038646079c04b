"""The real transitions of the folding models, and look-alikes of them."""

import itertools

import pytest
import torch
from support.folding import (
    WIDTH,
    boltz_transition,
    esmfold2_transition,
    esmfold_transition,
    openfold3_relu_transition,
    openfold3_transition,
    protenix_transition,
)
from support.patching import assert_same, kernels, ours, output_and_gradients
from torch import nn

import trinorm


def boltz_narrowing_transition():
    return boltz_transition(WIDTH // 2)


WITH_MASKS = [openfold3_transition, openfold3_relu_transition]
FAMILIES = [boltz_transition, boltz_narrowing_transition, protenix_transition, esmfold_transition, esmfold2_transition]


@pytest.mark.parametrize("family", FAMILIES + WITH_MASKS)
def test_outputs_gradients_and_dtypes(family, pair, z, mask, device):
    patched, module = pair(family())
    masks = [mask] * (family in WITH_MASKS)
    with (kernels if family in (esmfold2_transition, openfold3_relu_transition) else ours)("transition"):
        assert_same(*(output_and_gradients(each.train(), z, *masks) for each in (patched, module)))
    for x, training, others in itertools.product((z, z.bfloat16()), (False, True), (masks, [])):
        with torch.no_grad(), torch.autocast(device.type, torch.bfloat16), ours("transition"):
            assert_same(patched.train(training)(x, *others), module.train(training)(x, *others), 3e-2)
    with torch.no_grad(), ours("transition"):
        assert_same(patched(z[0]), module(z[0]))


@pytest.mark.filterwarnings("ignore:Using a non-tuple sequence")
@pytest.mark.parametrize(
    "family, flag",
    [(boltz_transition, "chunk_size"), (openfold3_transition, "chunk_size"), (openfold3_transition, "ckpt_chunk_size")],
)
def test_whatever_the_chunk_flags(family, flag, pair, z, device):
    patched, module = pair(family())
    with torch.no_grad(), torch.autocast(device.type, torch.bfloat16), ours("transition"):
        assert_same(patched(z, **{flag: 4}), module(z, **{flag: 4}), 3e-2)


def test_dropout_inside_keeps_the_own_forward_while_it_is_on(pair, z):
    patched, module = pair(esmfold_transition(0.5))
    for training in (True, False):
        results = []
        with ours(*["transition"][training:]):
            for each in (patched, module):
                torch.manual_seed(1)
                results.append(each.train(training)(z))
        assert_same(*results)


def test_a_layer_that_is_kept_in_fp32_keeps_its_forward_under_autocast(pair, z, device):
    class Exact(nn.Linear):
        def forward(self, x):
            with torch.autocast(x.device.type, enabled=False):
                return super().forward(x.float())

    patched, module = pair(nn.Sequential(nn.LayerNorm(WIDTH), Exact(WIDTH, 8), nn.ReLU(), nn.Linear(8, WIDTH)))
    with torch.no_grad(), torch.autocast(device.type, torch.bfloat16), ours():
        assert_same(patched(z), module(z), 0)


@pytest.mark.parametrize(
    "layers",
    [
        lambda: [nn.LayerNorm(8), nn.Linear(8, 16), nn.GELU(), nn.Linear(16, 8)],
        lambda: [nn.RMSNorm(8), nn.Linear(8, 16), nn.ReLU(), nn.Linear(16, 8)],
        lambda: [nn.Linear(8, 16), nn.ReLU(), nn.Linear(16, 8), nn.LayerNorm(8)],
        lambda: [nn.LayerNorm(8), nn.Linear(8, 16), nn.ReLU6(), nn.Linear(16, 8), nn.Tanh()],
        lambda: [nn.LayerNorm(8), nn.Linear(8, 8), nn.ReLU(), nn.Linear(8, 8), nn.Linear(8, 8)],
    ],
)
def test_other_feed_forward_layers_have_only_their_norm_switched(layers):
    report = trinorm.patch(nn.Sequential(*layers()))
    assert len(report.switched) == 1 and "" not in report.switched and not report.skipped

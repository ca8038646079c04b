"""A whole Boltz-2, with one layer of each kind."""

import pytest
import torch
from support.folding import load
from support.patching import assert_same, served, with_patched_copy

from trinorm.bench.case import Draw
from trinorm.bench.suites.boltz_model import TINY, random_model
from trinorm.bench.suites.potentials import TOOL


@pytest.fixture
def boltz(device):
    load("boltz.model.models.boltz2")
    own = random_model(TINY | {"cyclic_pos_enc": True, "confidence_prediction": False}, device)
    return own, *with_patched_copy(own)


def test_a_cyclic_peptide_free_and_steered(boltz, device):
    (own, patched, report), batch = boltz, TOOL.features(8, 4, Draw(device))

    def predict(model):
        torch.manual_seed(0)
        with torch.inference_mode():
            result = model(batch, recycling_steps=0, num_sampling_steps=4, max_parallel_samples=5)
        return {"z": result["z"], "x": result["sample_atom_coords"], "next": torch.rand(1, device=device)}

    linear = predict(own)
    batch["cyclic_period"] = torch.full_like(batch["cyclic_period"], 8)
    assert (predict(own)["z"] - linear["z"]).norm() > 1e-2 * linear["z"].norm()
    assert_same(predict(patched), predict(own), 1e-4)
    assert served(report)["structure_module"] == 1

    # Two chains, whose atoms the potentials push apart, and a template that pulls at them.
    batch["asym_id"], forced = torch.arange(8, device=device)[None] // 4, torch.ones(1, 1, device=device)
    batch |= {"template_force": forced.bool(), "template_force_threshold": forced}
    batch["template_cb"] = 5 * Draw(device).normal(1, 1, 8, 3)
    unsteered = predict(own)
    own.steering_args = patched.steering_args = TOOL.model(True).steering_args
    assert not torch.allclose(predict(own)["x"], unsteered["x"], atol=1e-2)
    assert_same(predict(patched), predict(own), 1e-3)
    assert served(report)["structure_module.score_model"] == 4 + 4 * 3  # its own loop takes each particle alone


def test_recycling_under_autocast_gives_every_weight_its_gradient_in_the_last_pass(boltz, device):
    (own, patched, report), draw = boltz, Draw(device)
    batch, s, z = TOOL.features(8, 4, draw), draw.normal(1, 8, 64), draw.normal(1, 8, 8, 32)

    def gradients(model):
        single, pair, mask = s, z, batch["token_pad_mask"]
        with torch.autocast(device.type, torch.bfloat16):
            for is_last in (False, True):
                # As Boltz does, since casts that were cached without a graph would give no gradient.
                torch.clear_autocast_cache()
                with torch.set_grad_enabled(is_last):
                    pair = pair + model.msa_module(pair, s, batch)
                    single, pair = model.pairformer_module(single, pair, mask, mask[:, None] * mask[..., None])
        (single.mul(s).sum() + pair.mul(z).sum()).backward()
        return {name: each.grad for name, each in model.named_parameters() if each.grad is not None}

    assert_same(gradients(patched), gradients(own), 0.1)
    assert served(report) and not report.fell_back

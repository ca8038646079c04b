"""`verify` judges each layer on the job's own inputs, catches a wrong kernel, and changes nothing else."""

import copy
import pickle
import re
from importlib import import_module

import pytest
import torch
from support.folding import LENGTH, WIDTH, load
from support.patching import Block, randomized, served, with_patched_copy
from support.sampling import boltz_arguments, boltz_sampler, seeded

from trinorm.patch.exact import InFloat64

call = import_module("trinorm.patch.call")


@pytest.fixture
def stack(device):
    stack = load("boltz.model.layers.pairformer").PairformerNoSeqModule(WIDTH, 2, pairwise_head_width=8)
    return randomized(stack).to(device).eval().requires_grad_(False)


@pytest.fixture
def plant(monkeypatch):
    """Spoils the results of an operation. A small proof compares with its reference, and so passes."""

    def planting(name, spoil, attempt=call.attempt):
        def wrong(operation, x, *args, **kwargs):
            y, why_not = attempt(operation, x, *args, **kwargs)
            return spoil(y, kwargs) if operation.__name__ == name else y, why_not

        monkeypatch.setattr(call, "attempt", wrong)

    return planting


def with_next_draw(model, *inputs):
    torch.manual_seed(0)
    return model(*inputs), torch.rand(1, device=inputs[0].device)


def table(report):
    rows = [re.split(r"\s{2,}", line) for line in report.summary().splitlines()]
    return {row[0]: (int(row[1]), *map(float, row[2:4]), row[4]) for row in rows if len(row) == 5 and row[1].isdigit()}


def test_every_layer_is_checked_once_and_the_job_is_as_without(stack, z, mask):
    (plain, counts), (verified, report) = with_patched_copy(stack), with_patched_copy(stack, verify=True)
    for _ in range(2):
        expected, actual = (with_next_draw(model, z, mask) for model in (plain, verified))
        assert all(map(torch.equal, expected, actual))
    found = table(report)
    assert [found[kind][0] for kind in ("pair block", "triangle_multiply", "triangle_attention", "transition")] == [
        2,
        4,
        4,
        2,
    ]
    assert all(0 < ours < 2e-5 and 0 < own < 2e-5 for _, ours, own, _ in found.values())
    assert re.fullmatch(r"layers\.[01]\.tri_mul_(in|out)", found["triangle_multiply"][3])
    assert report.summary().startswith(counts.summary())


def test_the_table_shows_what_a_precision_costs(stack, z, mask):
    verified, report = with_patched_copy(stack, precision="bfloat16", verify=True)
    verified(z, mask)
    _, ours, own, _ = table(report)["triangle_multiply"]
    assert own < 1e-5 and 1e-3 < ours < 2e-2 and not report.fell_back


def one_value(y, keywords):
    y[0, 1, 2, 3] += y.abs().max()
    return y


@pytest.mark.parametrize("spoil", [lambda y, _: y * 1.1, lambda y, _: y * torch.nan, one_value])
def test_a_wrong_kernel_is_named_and_never_reaches_the_job(stack, z, mask, plant, spoil, device, recwarn):
    plant("triangle_multiply", spoil)
    verified, report = with_patched_copy(stack, verify=True)
    for model in (verified, copy.deepcopy(verified)):
        torch.testing.assert_close(model(z, mask), stack(z, mask), rtol=1e-3, atol=1e-3)
    named = re.findall(r"Beyond its limit: (\w+) at (\S+): its", report.summary())
    assert sorted(named) == [("triangle_multiply", f"layers.{n}.tri_mul_{way}") for n in "01" for way in ("in", "out")]
    assert report.fell_back["layers.1.tri_mul_in"] == {"it was beyond its limit": 1}
    assert table(report)["triangle_attention"][0] == 4 and served(report)["layers.0.tri_att_end"]


def test_a_kernel_that_is_wrong_only_inside_a_block(stack, z, mask, plant, recwarn):
    plant("triangle_multiply", lambda y, keywords: y * 1.1 if keywords.get("add_input") else y)
    verified, report = with_patched_copy(stack, verify=True)
    torch.testing.assert_close(verified(z, mask), stack(z, mask), rtol=1e-3, atol=1e-3)
    assert report.summary().count("Beyond its limit: pair block") == 2 and table(report)["triangle_multiply"][0] == 4


def test_a_check_that_does_not_fit_is_listed(device, monkeypatch):
    def too_large(*args, **kwargs):
        raise torch.OutOfMemoryError

    monkeypatch.setattr(InFloat64, "__torch_function__", too_large)
    verified, report = with_patched_copy(randomized(Block()).to(device), verify=True)
    verified(torch.randn(1, LENGTH, LENGTH, 16, device=device)).sum().backward()
    assert "Not checked: triangle_multiply (1 call): its check does not fit in memory" in report.summary()
    assert "update" not in report.fell_back and verified.update.a.weight.grad.any()
    assert b"verify" not in pickle.dumps(verified)


def test_in_training_the_layers_are_checked_and_the_draws_stay(stack, z, mask):
    plain, (verified, report) = with_patched_copy(stack.train())[0], with_patched_copy(stack, verify=True)
    assert all(map(torch.equal, *(with_next_draw(model, z, mask) for model in (plain, verified))))
    assert "Not checked: pair block (2 calls): its dropout" in report.summary() and table(report)["transition"][0] == 2


def test_the_denoiser_is_checked_at_several_noise_levels(device):
    own, arguments = boltz_sampler(device, layers=1), boltz_arguments(device, [4, 7, 1], layers=1)
    plain, (verified, report) = with_patched_copy(own)[0], with_patched_copy(own, verify=True)
    assert all(map(torch.equal, *(seeded(each.sample, arguments, num_sampling_steps=10) for each in (plain, verified))))
    checks, ours, _, where = table(report)["Boltz's denoiser"]
    assert checks == 2 and 0 < ours < 2e-5 and where in ("score_model, call 1", "score_model, call 10")

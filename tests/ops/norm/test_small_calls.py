"""Which calls go to torch's own kernels."""

import copy

import pytest
import torch
import torch.nn.functional as F
from support.norms import draw
from support.patching import assert_same, output_and_gradients, randomized, with_patched_copy
from torch import nn

import trinorm
from trinorm.ops.norm import small_calls
from trinorm.runtime.plan.launch import recording


@pytest.fixture(autouse=True)
def small_limits(isolated, monkeypatch):
    """With 32 columns, up to 3 rows are small, or up to 7 with gradients. CPU tensors count too."""
    row = 32 + small_calls._ROW_COST
    monkeypatch.setattr(small_calls, "_MOST_WORK", 4 * row)
    monkeypatch.setattr(small_calls, "_MOST_WORK_WITH_GRADIENTS", 8 * row)
    monkeypatch.setattr(small_calls, "HAS_RMS_KERNEL", True)
    if not torch.cuda.is_available():
        monkeypatch.setattr(small_calls, "_is_on_gpu", lambda x: True)


def launches(function, *arguments, **options):
    with recording() as records:
        function(*arguments, **options)
    return bool(records)


@pytest.mark.parametrize("kind", ["LayerNorm", "RMSNorm"])
def test_a_patched_module_goes_by_size_and_gradients(kind, device):
    patched, report = with_patched_copy(norm := randomized(getattr(nn, kind)(32, 1e-3)).to(device))
    for rows, is_trained, expected in [(3, False, False), (4, False, True), (7, True, False), (8, True, True)]:
        x = torch.randn(rows, 32, device=device)
        with torch.set_grad_enabled(is_trained):
            assert launches(patched, x) == expected
            assert_same(patched(x), norm(x))
    assert not report.fell_back
    patched.eps = norm.eps = 0.5
    assert_same(output_and_gradients(patched, x[:2]), output_and_gradients(norm, x[:2]), 0)
    assert_same(copy.deepcopy(patched)(x[:2]), norm(x[:2]), 0)


def test_a_module_that_wraps_torchs_kernel_keeps_its_forward_for_small_calls(device):
    class Widening(nn.LayerNorm):
        def forward(self, x):
            return super().forward(x.float()).to(x.dtype)

    patched, report = with_patched_copy(Widening(32).to(device))
    x = draw(8, 32, device=device, dtype=torch.bfloat16)
    assert launches(patched, x) and not launches(patched, x[:2])
    assert patched(x[:2]).dtype == x.dtype and "small" in str(report.fell_back)


@pytest.mark.parametrize("function", ["layer_norm", "rms_norm"])
def test_functions_hand_over_only_what_torch_computes_alike(function, device):
    norm, x, weight = getattr(trinorm, function), draw(2, 32, device=device), draw(32, device=device)
    assert not launches(norm, x, 32, weight)
    assert torch.equal(norm(x, [32], weight), getattr(F, function)(x, [32], weight))
    for options in ({"weight_offset": 1.0}, {"out_dtype": torch.float16}, {"gate": x}):
        assert launches(norm, x, 32, weight, **options)
    assert launches(norm, x.half(), 32, weight)
    assert launches(norm, draw(32, 2, device=device).t(), 32, weight)
    with pytest.raises(ValueError, match=r"weight has shape \(5,\)"):
        norm(x, 32, weight[:5])


@pytest.mark.parametrize("setting", [("TRINORM_BACKEND", "triton"), ("TRINORM_BATCH_INVARIANT", "1")])
def test_a_setting_keeps_small_calls_on_the_kernels(setting, monkeypatch, device):
    (patched, _), x = with_patched_copy(nn.LayerNorm(32).to(device)), draw(2, 32, device=device)
    assert not launches(patched, x)
    monkeypatch.setenv(*setting)
    assert launches(patched, x) and launches(trinorm.rms_norm, x, 32)

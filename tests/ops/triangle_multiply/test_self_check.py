"""The check that Hopper kernels pass on an unknown Triton before they are trusted."""

import pytest
import torch
from support.triangles import assert_right, make_case, run_kernels

import trinorm
from trinorm.ops.triangle_multiply import reference, self_check
from trinorm.ops.triangle_multiply.spec import Spec
from trinorm.runtime.backend import KernelUnavailable
from trinorm.runtime.device import device_facts
from trinorm.runtime.plans import forget_plans


@pytest.mark.parametrize("factor", [1.0, 1.05, float("nan")])
def test_only_a_right_result_passes(device, factor):
    def definition(*call):
        return [reference.triangle_multiply(*call)]

    def check():
        spec = Spec(64, 64, False, 1e-5, False, "bfloat16", has_bias=True)
        self_check.verify(
            lambda *call: [factor * definition(*call)[0]], definition, spec, torch.bfloat16, device_facts(device)
        )

    state = torch.get_rng_state()
    if factor == 1:
        check()
    else:
        with pytest.raises(KernelUnavailable, match="self-check has relative error"):
            check()
    assert torch.equal(torch.get_rng_state(), state)


@pytest.mark.hopper
def test_an_unknown_triton_is_used_only_if_it_passes(device, monkeypatch):
    monkeypatch.setattr(self_check, "TRUSTED_TRITON", ())
    x, weights, mask = make_case(device, 40, 128, 128, dtype=torch.bfloat16, bias=False)
    forget_plans()
    assert_right(run_kernels(x, weights, mask, backend="hopper"), x, weights, mask)
    forget_plans()
    monkeypatch.setitem(self_check.TOLERANCES, "bfloat16", 0.0)
    with pytest.warns(RuntimeWarning, match="self-check"):
        trinorm.triangle_multiply(x, weights, mask)
    assert_right(run_kernels(x, weights, mask, backend="triton"), x, weights, mask)
    forget_plans()

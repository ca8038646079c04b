"""The triangle update under other libraries' signatures."""

import enum

import pytest
import torch
from support.accuracy import relative_error
from support.triangles import assert_right, exact, make_case

from trinorm import compat
from trinorm.runtime.plan.launch import recording


def packed_arguments(weights):
    def both(kind, suffix):
        return torch.cat([getattr(weights, f"{side}{kind}_{suffix}") for side in ("left", "right")])

    arguments = {}
    for suffix in ("weight", "bias"):
        renamed = {"norm_in": "norm_in", "norm_out": "norm_out", "p_out": "out", "g_out": "out_gate"}
        arguments |= {f"{theirs}_{suffix}": getattr(weights, f"{ours}_{suffix}") for theirs, ours in renamed.items()}
        arguments |= {f"p_in_{suffix}": both("", suffix), f"g_in_{suffix}": both("_gate", suffix)}
    return arguments


def test_cuequivariance_signature(device):
    x, weights, mask = make_case(device, 5, 16, 6, leading=(1,))
    precision = enum.Enum("TriMulPrecision", "DEFAULT TF32 TF32x3 IEEE").TF32x3
    with recording() as records:
        y = compat.triangle_multiplicative_update(x, "incoming", mask, **packed_arguments(weights), precision=precision)
    assert records
    assert_right(y, x, weights, mask, direction="incoming")


@pytest.mark.parametrize("name", ["p_in_weight", "g_in_weight", "p_out_weight", "g_out_weight"])
def test_missing_or_misshapen_projection_is_named(name):
    x, weights, _ = make_case("cpu", 2, 8, 4)
    for bad in (None, torch.zeros(3, 5)):
        with pytest.raises(ValueError, match=f"^{name} is"):
            compat.triangle_multiplicative_update(x, **{**packed_arguments(weights), name: bad})


def test_gpu_mode_signature_on_cauchy_input(device):
    x, weights, mask = make_case(device, 8, 32, 16, leading=(1,), gate="before", bias=False)
    x.cauchy_(sigma=2)
    layers = {"norm": "norm_in", "to_out_norm": "norm_out", "left_proj": "left", "right_proj": "right", "to_out": "out"}
    layers |= {gate: gate for gate in ("left_gate", "right_gate", "out_gate")}
    named = {f"{theirs}.weight": getattr(weights, f"{ours}_weight") for theirs, ours in layers.items()}
    named |= {"norm.bias": weights.norm_in_bias, "to_out_norm.bias": weights.norm_out_bias}
    with recording() as records:
        y = compat.custom_kernel((x, mask.long(), named, {"dim": 32, "hidden_dim": 16}))
    assert records
    assert y.dtype == torch.float32
    assert relative_error(y, exact(x, weights, mask, gate="before")) < 1e-3


@pytest.mark.parametrize(
    ("theirs", "dtype", "autocast", "ours"),
    [
        ("IEEE", torch.float32, False, "ieee"),
        ("TF32x3", torch.float32, False, "ieee"),
        ("tf32", torch.float32, False, "tf32"),
        ("DEFAULT", torch.float32, False, None),
        ("float16", torch.float32, False, "float16"),
        (compat.TriMulPrecision.IEEE, torch.float32, False, "ieee"),
        (compat.TriMulPrecision(-1), torch.float32, False, None),
        (compat.TriMulPrecision(5), torch.float32, True, "bfloat16"),
        (compat.TriMulPrecision.MXFP8, torch.float16, False, "bfloat16"),
        ("IEEE", torch.bfloat16, False, None),
        ("TF32", torch.float32, True, None),
    ],
)
def test_precision_applies_to_fp32_products_only(theirs, dtype, autocast, ours, monkeypatch):
    x, weights, _ = make_case("cpu", 2, 8, 4)
    monkeypatch.setattr(compat.triangle, "triangle_multiply", lambda *_, precision, **__: precision)
    with torch.autocast("cpu", torch.bfloat16, enabled=autocast):
        assert compat.triangle_multiplicative_update(x.to(dtype), **packed_arguments(weights), precision=theirs) == ours


@pytest.mark.parametrize("precision", ["exact", 3])
def test_an_unknown_precision_is_named_whatever_the_dtype(precision):
    x, weights, _ = make_case("cpu", 2, 8, 4)
    with pytest.raises(ValueError, match=r"^precision is .* IEEE"):
        compat.triangle_multiplicative_update(x.bfloat16(), **packed_arguments(weights), precision=precision)

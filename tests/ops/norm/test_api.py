"""Defaults, dtypes, in-place calls, back ends and errors."""

import pytest
import torch
import torch.nn.functional as F
from support.norms import CENTERS, by_formula, draw
from torch._subclasses import FakeTensorMode

import trinorm
from trinorm.ops.norm.triton.configs import Config
from trinorm.runtime.plan.launch import recording

pytestmark = pytest.mark.usefixtures("either_routing")
each_norm = pytest.mark.parametrize("function", CENTERS)


@each_norm
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32, torch.float64])
def test_the_default_eps_is_torchs(function, dtype, device):
    x = (torch.randn(3, 4, 8, device=device) * (1e-8 if dtype == torch.float64 else 1e-3)).to(dtype)
    torch.testing.assert_close(getattr(trinorm, function)(x, [4, 8]), getattr(F, function)(x, [4, 8]))


@each_norm
@pytest.mark.parametrize("kind", ["cpu", "cuda"])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32, torch.float64])
def test_dtypes_under_autocast_are_torchs(function, kind, dtype):
    if kind == "cuda" and not torch.backends.cuda.is_built():
        pytest.skip("needs a build of torch with CUDA")
    with FakeTensorMode():
        x, weight = torch.empty(2, 8, dtype=dtype, device=kind), torch.empty(8, dtype=dtype, device=kind)
        # `torch.autocast` turns itself off where there is no GPU.
        torch.set_autocast_enabled(kind, True)
        try:
            assert getattr(trinorm, function)(x, 8, weight).dtype == getattr(F, function)(x, (8,), weight).dtype
            assert getattr(trinorm, f"add_{function}")(x, x, 8, weight)[0].dtype == dtype
        finally:
            torch.set_autocast_enabled(kind, False)


@each_norm
def test_autocast_applies_to_a_call_that_was_seen_without_it(function, device):
    x = draw(2, 8, device=device, dtype=torch.bfloat16)
    for enabled in (False, True, False):
        with torch.autocast(device.type, torch.bfloat16, enabled=enabled):
            assert getattr(trinorm, function)(x, 8).dtype == getattr(F, function)(x, (8,)).dtype


def test_other_inputs_that_torch_accepts(device):
    complex_rows = torch.randn(3, 8, dtype=torch.complex64, device=device)
    torch.testing.assert_close(trinorm.rms_norm(complex_rows, 8), F.rms_norm(complex_rows, (8,)))
    assert trinorm.layer_norm(torch.empty(3, 8, device="meta"), 8).is_meta
    x, eps = draw(3, 8, device=device, grad=False), torch.tensor(0.5)
    for _ in range(2):
        torch.testing.assert_close(trinorm.layer_norm(x, 8, eps=eps.mul_(2)), F.layer_norm(x, (8,), eps=eps))


@pytest.mark.filterwarnings("ignore:The PyTorch API of nested tensors")
@pytest.mark.parametrize("layout", [torch.strided, torch.jagged])
def test_nested_tensors(layout, device):
    pieces, weight = [torch.randn(rows, 8, device=device) for rows in (2, 3)], torch.randn(8, device=device)
    y = trinorm.layer_norm(torch.nested.nested_tensor(pieces, layout=layout), (8,), weight, weight)
    torch.testing.assert_close(y.unbind(), [F.layer_norm(piece, (8,), weight, weight) for piece in pieces])


def test_without_a_residual_the_sum_is_the_input(device):
    x = draw(3, 8, device=device, dtype=torch.bfloat16)
    assert trinorm.add_rms_norm(x, None, 8)[1] is x
    assert torch.equal(trinorm.add_rms_norm(x, None, 8, residual_dtype=torch.float32)[1], x.float())


@pytest.mark.parametrize(
    "config", [Config(2, 16, 4), Config(4, 16, 4, True, programs_per_sm=0), Config(4, 16, 4, True, 3, 2)], ids=str
)
@pytest.mark.parametrize("residual_dtype", [torch.bfloat16, torch.float32, None])
def test_in_place_gives_the_same_values(residual_dtype, config, force_config, device):
    force_config(config)
    packed = draw(5, 64, device=device, dtype=torch.bfloat16, grad=False)
    x, rest = packed[:, :40], packed[:, 40:].clone()
    residual = residual_dtype and draw(5, 40, device=device, dtype=residual_dtype, grad=False)
    weight, version = draw(40, device=device), x._version
    with torch.no_grad():
        expected = trinorm.add_layer_norm(x.clone(), residual, 40, weight)
        with recording() as records:
            y, total = trinorm.add_layer_norm(x, residual, 40, weight, inplace=True)
    assert records[0][1][0] is y is x
    assert residual is None or (total is residual and residual._version > 0)
    assert x._version > version
    torch.testing.assert_close((y, total), expected)
    assert torch.equal(packed[:, 40:], rest)


@pytest.mark.parametrize("backend", ["triton", "torch"])
def test_in_place_on_a_view_that_the_kernels_cannot_address(backend, monkeypatch, device):
    monkeypatch.setenv("TRINORM_BACKEND", backend)
    x, residual = (draw(3, 4, 8, device=device, grad=False)[:, :, :6] for _ in range(2))
    expected = trinorm.add_rms_norm(x, residual, (4, 6))
    trinorm.add_rms_norm(x, residual, (4, 6), inplace=True)
    torch.testing.assert_close((x, residual), expected)


def test_the_torch_back_end_launches_nothing(monkeypatch, device):
    x, residual, weight = draw(3, 8, device=device), draw(3, 8, device=device), draw(8, device=device)
    trinorm.add_rms_norm(x, residual, 8, weight, 1e-5, weight_offset=1.0)
    monkeypatch.setenv("TRINORM_BACKEND", "torch")
    with recording() as records:
        y, _ = trinorm.add_rms_norm(x, residual, 8, weight, 1e-5, weight_offset=1.0)
        y.sum().backward()
    assert not records
    torch.testing.assert_close(y, by_formula(x + residual, 1, weight + 1, None, 1e-5, False))


def test_a_forced_back_end_says_why_it_cannot_serve(monkeypatch, device):
    monkeypatch.setenv("TRINORM_BACKEND", "triton")
    with pytest.raises(RuntimeError, match="float64"):
        trinorm.rms_norm(draw(3, 8, device=device, dtype=torch.float64), 8)


BAD_CALLS = [
    (TypeError, "input is NoneType", lambda x, w: trinorm.rms_norm(None, 8)),
    (TypeError, "input has dtype torch.int64", lambda x, w: trinorm.rms_norm(x.long(), 8)),
    (TypeError, "input has layout", lambda x, w: trinorm.rms_norm(x.to_sparse_csr(), 8)),
    (ValueError, r"normalized_shape is \(4,\)", lambda x, w: trinorm.layer_norm(x, 4)),
    (ValueError, r"normalized_shape is \(1, 4, 8\)", lambda x, w: trinorm.layer_norm(x, (1, 4, 8))),
    (ValueError, "normalized_shape is empty", lambda x, w: trinorm.layer_norm(x, ())),
    (ValueError, r"weight has shape \(4,\), expected \(8,\)", lambda x, w: trinorm.rms_norm(x, 8, w[:4])),
    (TypeError, "weight has dtype torch.int32", lambda x, w: trinorm.rms_norm(x, 8, w.int())),
    (TypeError, "weight is float", lambda x, w: trinorm.rms_norm(x, 8, 1e-5)),
    (ValueError, "bias is on meta", lambda x, w: trinorm.layer_norm(x, 8, w, w.to("meta"))),
    (ValueError, "residual has shape", lambda x, w: trinorm.add_rms_norm(x, w, 8)),
    (TypeError, "eps is None", lambda x, w: trinorm.layer_norm(x, 8, eps=None)),
    (TypeError, "eps is '1e-5'", lambda x, w: trinorm.rms_norm(x, 8, eps="1e-5")),
    (TypeError, r"weight_offset is \[1\]", lambda x, w: trinorm.rms_norm(x, 8, w, weight_offset=[1])),
    (TypeError, "out_dtype is torch.int8", lambda x, w: trinorm.rms_norm(x, 8, out_dtype=torch.int8)),
    (TypeError, "residual_dtype is 'fp32'", lambda x, w: trinorm.add_rms_norm(x, x, 8, residual_dtype="fp32")),
    (ValueError, "layout is 'dn->dn'", lambda x, w: trinorm.layer_norm_transpose(x, layout="dn->dn")),
    (ValueError, "expected 3 dimensions", lambda x, w: trinorm.layer_norm_transpose(x, layout="bnd->bdn")),
    (ValueError, r"weight has shape \(8,\)", lambda x, w: trinorm.layer_norm_transpose(x, w, layout="dn->nd")),
    (ValueError, "weight requires", lambda x, w: trinorm.add_rms_norm(x, x + 1, 8, w.requires_grad_(), inplace=True)),
    (ValueError, "residual overlaps input", lambda x, w: trinorm.add_rms_norm(x, x, 8, inplace=True)),
    (ValueError, "residual overlaps input", lambda x, w: trinorm.add_rms_norm(x[:3], x[1:], 8, inplace=True)),
    (ValueError, "weight overlaps residual", lambda x, w: trinorm.add_rms_norm(x + 1, x, 8, x[0], inplace=True)),
    (ValueError, "residual has shape.*share", lambda x, w: trinorm.add_rms_norm(x, w.expand(4, 8), 8, inplace=True)),
    (ValueError, "residual has dtype", lambda x, w: trinorm.add_rms_norm(x, x.half(), 8, inplace=True)),
    (ValueError, "out_dtype is", lambda x, w: trinorm.add_rms_norm(x, x + 1, 8, out_dtype=torch.half, inplace=True)),
]


@pytest.mark.filterwarnings("ignore:Sparse")
@pytest.mark.parametrize(("kind", "message", "call"), BAD_CALLS)
def test_bad_input_is_named_before_any_launch(kind, message, call, device):
    x, weight = draw(4, 8, device=device, grad=False), draw(8, device=device, grad=False)
    before = x.clone()
    with recording() as records, pytest.raises(kind, match=message):
        call(x, weight)
    assert not records
    assert torch.equal(x, before)

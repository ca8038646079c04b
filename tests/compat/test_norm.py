import pytest
import torch
import torch.nn.functional as F
from support.norms import draw
from torch.testing import assert_close

from trinorm import compat


@pytest.fixture
def tensors(device):
    return [draw(*shape, device=device) for shape in ((2, 3, 8), (2, 3, 8), (8,), (8,))]


def test_layer_norm_transpose(tensors):
    x, _, w, b = tensors
    assert_close(compat.layer_norm_transpose(x[0], w, b), F.layer_norm(x[0], (8,), w, b))
    y = compat.layer_norm_transpose(x=x, w=w, b=b, eps=0.1, elementwise_affine=False, layout="bnd->dbn")
    assert_close(y, F.layer_norm(x, (8,), eps=0.1).permute(2, 0, 1).contiguous(), check_stride=True)


def test_skip_layer_norm_has_a_backward(tensors):
    x, residual, weight, bias = tensors
    y, expected = (
        compat.skip_layer_norm(x, residual, (8,), weight, bias),
        F.layer_norm(x + residual, (8,), weight, bias),
    )
    assert_close(y, expected)
    assert_close(*(torch.autograd.grad(result.sin().sum(), tensors) for result in (y, expected)))


def test_rmsnorm(tensors):
    x, weight = tensors[0] * 1e-3, tensors[2]
    assert_close(compat.rmsnorm(input_tensor=x, weight=weight), F.rms_norm(x, (8,), weight, 1e-6))


@pytest.mark.parametrize("weighted", [True, False])
def test_fused_add_rms_norm_works_in_place(weighted, tensors):
    x, residual, weight = tensors[0].detach(), tensors[1].detach(), tensors[2] if weighted else None
    expected = F.rms_norm(x + residual, (8,), weight, 0.1), x + residual
    assert compat.fused_add_rms_norm(x, residual, weight, epsilon=0.1) is None
    assert_close((x, residual), expected)


@pytest.mark.parametrize("affine", [True, False])
@pytest.mark.parametrize("dtype", [torch.float32, torch.float16])
def test_fused_layer_norm_raises_eps_for_fp16_only_on_cuda_with_parameters(dtype, affine, tensors, device):
    x, module = (tensors[0] * 1e-3).to(dtype), compat.FusedLayerNorm(8, affine).to(device)
    assert (module.epsilon, list(module.state_dict())) == (1e-6, ["weight", "bias"] * affine)
    eps = 1.6e-5 if dtype == torch.float16 and affine and x.is_cuda else 1e-6
    assert_close(module(x), F.layer_norm(x.float(), (8,), eps=eps).to(dtype))


def test_xformers_layer_norm_without_a_bias_follows_autocast(tensors, device):
    x, _, weight, _ = (tensor.bfloat16() for tensor in tensors)
    with torch.autocast(device.type, torch.bfloat16):
        assert_close(compat.layer_norm(x, weight), F.layer_norm(x, (8,), weight, eps=1e-6))


def test_autocast_leaves_the_dtype_alone(tensors, device):
    x, residual, weight, bias = (tensor.bfloat16() for tensor in tensors)
    with torch.autocast(device.type, torch.bfloat16):
        results = (
            compat.layer_norm(x, weight, bias),
            compat.rmsnorm(x, weight),
            compat.skip_layer_norm(x, residual, (8,), weight, bias),
            compat.layer_norm_transpose(x, weight, bias, layout="bnd->bdn"),
        )
    assert {result.dtype for result in results} == {torch.bfloat16}

"""Results and gradients on the kernels, with the inputs that broke other libraries."""

import pytest
import torch
from support.attention import check_attention, on_kernels, plain_attention, random_attention, with_gradients
from torch.utils.checkpoint import checkpoint

import trinorm

DTYPES = [torch.bfloat16, torch.float16, torch.float32]


@pytest.fixture
def rows(device):
    """On a GPU, enough for the Hopper kernels."""
    return 9 if device.type == "cuda" else 2


@pytest.mark.parametrize(("head_size", "dtype"), [(3, torch.float16), (24, torch.bfloat16), (128, torch.float32)])
def test_ragged_tiles_and_a_scattered_mask(device, rows, head_size, dtype):
    mask = torch.rand(rows, 1, 1, 70, device=device) > 0.3
    check_attention(random_attention((rows, 1), 67, 70, head_size, device, dtype), mask, scale=0.2)


@pytest.mark.parametrize(("queries", "keys"), [(1, 1), (1, 15), (15, 2)])
def test_tiny_lengths_run_on_the_kernels_too(device, queries, keys):
    check_attention(random_attention((2,), queries, keys, 8, device))


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_a_row_without_keys_is_the_mean_of_v_and_only_v_gets_a_gradient(device, rows, dtype):
    tensors, mask = random_attention((rows, 1), 5, 140, 8, device, dtype), torch.ones(rows, 1, 1, 140, device=device)
    mask[0], mask[1, ..., :130] = 0, 0
    check_attention(tensors, mask)
    results = with_gradients(lambda **given: trinorm.biased_attention(**given, mask=mask), tensors)
    torch.testing.assert_close(
        results["y"][0], tensors["v"][0].float().mean(-2, keepdim=True).expand(1, 5, 8).to(dtype)
    )
    assert not results["q"][0].any() and not results["k"][0].any() and results["v"][0].all()


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("shift", [-300, 0, 300])
def test_logits_in_the_hundreds(device, rows, dtype, shift):
    tensors = random_attention((rows, 1), 20, 40, 16, device, dtype)
    tensors["bias"] = tensors["bias"] * (2 if shift else 100) + shift
    check_attention(tensors)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("hidden", [-1e9, -torch.inf, torch.finfo(torch.float32).min])
def test_a_bias_that_hides_keys(device, rows, dtype, hidden):
    tensors = random_attention((rows, 1), 6, 80, 16, device, dtype)
    tensors["bias"] = tensors["bias"].float()
    tensors["bias"][..., :70] = hidden
    check_attention(tensors)


@pytest.mark.parametrize("hidden", [-1e9, -torch.inf])
def test_a_bias_that_hides_every_key_gives_the_mean(device, rows, hidden):
    tensors = random_attention((rows, 1), 6, 20, 16, device, torch.bfloat16)
    tensors["bias"][:, 2] = hidden
    with on_kernels():
        ours = with_gradients(trinorm.biased_attention, tensors)
    for name, expected in with_gradients(plain_attention, tensors, torch.float32).items():
        torch.testing.assert_close(ours[name].float(), expected, atol=0.05, rtol=0.02)


@pytest.mark.parametrize("shape", [(2, 1, 2, 5, 7), (1, 3, 2, 5, 7), (2, 3, 2, 5, 7), (5, 7), (3, 1, 1, 7)])
def test_a_bias_broadcasts(device, shape):
    check_attention(
        random_attention((2, 3, 2), 5, 7, 8, device, bias_shape=shape), torch.rand(2, 1, 1, 1, 7, device=device) > 0.3
    )


def test_an_expanded_or_sliced_bias_and_packed_heads_are_read_in_place(device):
    packed, wide = torch.randn(2, 2, 9, 3, 2, 8, device=device), torch.randn(2, 1, 20, 11, 2, device=device)
    q, k, v = packed.permute(3, 0, 1, 4, 2, 5)
    bias = wide[:, :, 1:19:2, 2:].movedim(-1, 2).expand(2, 2, 2, 9, 9)
    check_attention({"q": q, "k": k, "v": v, "bias": bias})
    with on_kernels() as records:
        trinorm.biased_attention(q, k, v, bias)
    assert [tensor.data_ptr() for tensor in records[-1][1][:4]] == [tensor.data_ptr() for tensor in (q, k, v, bias)]


def test_no_bias(device):
    q, k, v, _ = random_attention((2, 2), 5, 7, 8, device).values()
    with on_kernels():
        y = trinorm.biased_attention(q, k, v, None)
    torch.testing.assert_close(y, plain_attention(q, k, v, torch.zeros(())))


@pytest.mark.parametrize("name", ["q", "k", "v", "bias"])
def test_one_gradient_alone_under_checkpointing(device, rows, name):
    tensors = random_attention((rows, 1), 5, 7, 8, device, torch.bfloat16)
    expected = with_gradients(trinorm.biased_attention, tensors, upstream=torch.ones(rows, 1, 5, 8, device=device))[
        name
    ]
    tensors[name].requires_grad_()
    with on_kernels():
        checkpoint(trinorm.biased_attention, *tensors.values(), use_reentrant=False).sum().backward()
    assert torch.equal(tensors[name].grad, expected)


def test_no_keys_at_all_give_zeros(device):
    y = trinorm.biased_attention(**random_attention((2,), 3, 0, 8, device))
    assert y.shape == (2, 3, 8) and not y.any()


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"q": torch.zeros(5, 8)}, ValueError, r"q has shape \(5, 8\), expected \(..., H, Q, D\)"),
        ({"q": torch.zeros(3, 2, 5, 136)}, ValueError, "q has shape .* D from 1 to 128"),
        ({"k": torch.zeros(3, 1, 7, 8)}, ValueError, r"k has shape \(3, 1, 7, 8\), expected \(3, 2, K, 8\)"),
        ({"v": torch.zeros(3, 2, 6, 8)}, ValueError, r"v has shape \(3, 2, 6, 8\), expected \(3, 2, 7, 8\)"),
        ({"v": torch.zeros(3, 2, 7, 8).half()}, TypeError, "v has dtype torch.float16, expected torch.float32"),
        ({"k": torch.zeros(3, 2, 7, 8, device="meta")}, ValueError, "k is on meta, expected cpu"),
        ({"bias": torch.zeros(2, 7, 5)}, ValueError, r"bias has shape \(2, 7, 5\), expected .* \(3, 2, 5, 7\)"),
        ({"bias": torch.zeros(5, 7).bool()}, TypeError, "bias has dtype torch.bool"),
        ({"mask": torch.ones(5, 7)}, ValueError, r"mask has shape \(5, 7\), expected .* \(3, 1, 1, 7\)"),
        ({"scale": "1"}, TypeError, "scale is a str"),
        ({"precision": "fp8"}, ValueError, "precision is 'fp8'"),
    ],
)
def test_an_error_names_the_argument(change, error, message):
    with pytest.raises(error, match=message):
        trinorm.biased_attention(**random_attention((3, 2), 5, 7, 8, "cpu") | change)

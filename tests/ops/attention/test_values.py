"""Results and gradients on the kernels, with the inputs that broke other libraries."""

import contextlib
import math
from functools import partial

import pytest
import torch
from support.accuracy import relative_error
from support.attention import check_attention, on_kernels, plain_attention, random_attention, with_gradients
from torch.utils.checkpoint import checkpoint

import trinorm
from trinorm.bench.suites.attention import PATTERNS
from trinorm.compat import DS4Sci_EvoformerAttention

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


def test_a_key_that_leads_by_far_gets_the_whole_gradient_in_fp32(device, rows):
    tensors = random_attention((rows, 1), 1, 40, 16, device)
    tensors["bias"][..., 7] = 777.7
    with on_kernels():
        ours = with_gradients(trinorm.biased_attention, tensors, upstream=torch.ones_like(tensors["q"]))
    torch.testing.assert_close(ours["v"][..., 7, :], torch.ones_like(tensors["v"][..., 7, :]), rtol=1e-6, atol=0)


@pytest.mark.parametrize("pattern", PATTERNS)
def test_the_logits_of_trained_models_take_one_pass(device, rows, pattern):
    """Eager bf16 rounds such logits by whole numbers, so its error would allow anything."""
    tensors = random_attention((rows, 1), 9, 200, 16, device, torch.bfloat16)
    tensors["q"], tensors["bias"] = PATTERNS[pattern](tensors["q"], tensors["k"], tensors["bias"])
    mask = torch.arange(200, device=device) >= 130 * (torch.arange(rows, device=device) % 2).view(-1, 1, 1, 1)
    with on_kernels() as records:
        ours = with_gradients(partial(trinorm.biased_attention, mask=mask), tensors)
    assert sum(launch.name.startswith("attention") for launch, _ in records) == 1
    for name, exact in with_gradients(partial(plain_attention, mask=mask), tensors, torch.float64).items():
        # Beside a dominant key, the gradients of the logits are differences of nearly equal terms of about one.
        noise = 0 if name in ("y", "v") else 2e-3 * exact.numel() ** 0.5 * tensors["q"].std()
        assert ours[name].double().dist(exact) < 5e-3 * exact.norm() + noise, name


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
@pytest.mark.parametrize(("shift", "size"), [(54, 1e15), (-54, 1e-23), (54, 1e35), (-54, 1e-35)])
@pytest.mark.parametrize("first", [0, 79])
def test_huge_or_tiny_values_under_a_large_bias(device, rows, dtype, shift, size, first):
    q, k, v, bias = random_attention((rows, 1), 5, 80, 16, device, dtype).values()
    q, v, bias[..., first:] = q / 4, v * size, shift
    with on_kernels():
        y = trinorm.biased_attention(q, k, v, bias)
    exact = plain_attention(q.double(), k.double(), v.double(), bias)
    assert relative_error(y, exact) < (4e-3 if dtype == torch.bfloat16 else 1e-5)


def test_the_largest_weight_is_not_rounded(device, rows):
    """Rounding the result and the other weights gives 1.2 times the former's error. Rounding it too gives 1.35.

    Hopper's kernel spares only the largest of the first 64.
    """
    tensors = random_attention((rows, 1), 64, 256, 32, device, torch.bfloat16)
    with on_kernels() as records:
        y = trinorm.biased_attention(**tensors)
    exact = plain_attention(*(each.double() for each in tensors.values()))
    limit = 1.34 if any("hopper" in launch.name for launch, _ in records) else 1.28
    assert relative_error(y, exact) < limit * relative_error(exact.bfloat16(), exact)


@pytest.mark.parametrize("backend", ["auto", "torch"])
@pytest.mark.parametrize(
    ("dtype", "bias_dtype", "hidden"),
    [
        (torch.bfloat16, torch.bfloat16, torch.finfo(torch.bfloat16).min),
        (torch.bfloat16, torch.bfloat16, -torch.inf),
        (torch.bfloat16, torch.float32, torch.finfo(torch.float32).min),
        (torch.float16, torch.float32, torch.finfo(torch.float32).max),
        (torch.float32, torch.float32, torch.finfo(torch.float32).min),
        (torch.float32, torch.float32, -torch.inf),
    ],
)
def test_only_kept_keys_get_weight_whatever_their_bias(device, rows, dtype, bias_dtype, hidden, backend, monkeypatch):
    monkeypatch.setenv("TRINORM_BACKEND", backend)
    tensors = random_attention((rows, 1), 4, 72, 16, device, dtype)
    mask = (torch.rand(rows, 1, 1, 72, device=device) > 0.3) & (torch.arange(72, device=device) % 2 == 1)
    tensors["bias"] = tensors["bias"].to(bias_dtype)
    tensors["bias"][..., 1::2] = hidden
    upstream = torch.randn(rows, 1, 4, 16, device=device).to(dtype)
    with on_kernels() if backend == "auto" else contextlib.nullcontext():
        ours = with_gradients(partial(trinorm.biased_attention, mask=mask), tensors, upstream=upstream)

    def evenly(q, k, v, bias):
        """Such a bias absorbs the products. Their gradients remain, unless it is infinite."""
        logits = q @ k.mT / 4 + bias.nan_to_num(neginf=0)
        logits = (logits - logits.detach()) * math.isfinite(hidden)
        return logits.masked_fill(~mask, -torch.inf).softmax(-1) @ v

    for name, exact in with_gradients(evenly, tensors, torch.float64, upstream).items():
        assert ours[name].double().dist(exact) <= 4 * max(torch.finfo(dtype).eps, 1e-6) * exact.norm(), name
    assert not any(ours[name].masked_select(~mask.mT).any() for name in "kv")


@pytest.mark.parametrize("backend", ["auto", "torch"])
@pytest.mark.parametrize("hidden", [torch.finfo(torch.float32).min, -torch.inf])
@pytest.mark.parametrize("is_key_bias", [False, True])
def test_a_second_bias_of_minus_infinity_is_a_mask(device, hidden, is_key_bias, backend, monkeypatch):
    monkeypatch.setenv("TRINORM_BACKEND", backend)
    q, k, v = (torch.randn(1, 2, 6, 1, 8, device=device, requires_grad=True) for _ in range(3))
    key_bias, pair_bias = torch.zeros(1, 2, 1, 1, 6, device=device), torch.zeros(1, 1, 1, 6, 6, device=device)
    key_bias[..., 4:] = -torch.inf
    (key_bias if is_key_bias else pair_bias)[..., :4] = hidden
    with on_kernels() if backend == "auto" else contextlib.nullcontext():
        y = DS4Sci_EvoformerAttention(q, k, v, [key_bias, pair_bias])
    kept = 6 if is_key_bias and hidden == -torch.inf else 4
    expected = v[:, :, :kept].mean(2, keepdim=True).expand_as(y)
    torch.testing.assert_close(y, expected)
    torch.testing.assert_close(*(torch.autograd.grad(each.sum(), v) for each in (y, expected)))


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_rows_that_share_an_fp32_bias_keep_their_own_masks(device, dtype, monkeypatch):
    monkeypatch.setenv("TRINORM_BACKEND", "triton")
    tensors = random_attention((9, 1), 33, 70, 8, device, dtype)
    tensors["bias"] = tensors["bias"].float()
    lengths = torch.tensor([70, 3, 0, 70, 66, 70, 0, 0, 5], device=device).view(9, 1, 1, 1)
    check_attention(tensors, torch.arange(70, device=device) < lengths)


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

"""Attention under cuEquivariance's and DeepSpeed's signatures."""

import pytest
import torch
from support.accuracy import relative_error
from support.attention import on_kernels, plain_attention, random_attention, with_gradients

from trinorm import compat


def test_triangle_attention_adds_the_batch_and_takes_lengths_for_a_mask(device):
    q, k, v, bias = random_attention((3, 2), 5, 7, 8, device, bias_shape=(1, 2, 5, 7)).values()
    mask = torch.arange(7, device=device) < torch.tensor([7, 0, 3], device=device).view(3, 1, 1, 1)
    lengths = compat.mask_to_kv_lengths(mask)
    assert (lengths.shape, lengths.dtype, lengths.flatten().tolist()) == ((1, 3, 1, 1, 1), torch.int32, [7, 0, 3])
    lengths[0, 0] = 100
    with on_kernels():
        output, lse, largest = compat.triangle_attention(q, k, v, bias, mask, 0.5, return_aux=True)
    torch.testing.assert_close(output, plain_attention(q, k, v, bias, mask, 0.5)[None])
    by_lengths = compat.triangle_attention(q, k, v, bias, scale=0.5, kv_lengths=lengths)
    assert torch.equal(by_lengths[0, ::2], output[0, ::2])
    logits = (0.5 * q @ k.mT + bias).masked_fill(~mask, -1e9)[None]
    torch.testing.assert_close((lse, largest), (logits.logsumexp(-1), logits.amax(-1)))


@pytest.mark.parametrize("width", [8, 160])
def test_a_row_whose_length_is_zero_or_less_gives_zeros_and_gets_no_gradient(device, width):
    tensors = random_attention((1, 4, 2), 5, 7, width, device, bias_shape=(1, 1, 2, 5, 7))
    lengths = torch.tensor([0, 5, -1, 16], device=device).int().view(1, 4, 1, 1, 1)
    mask = torch.arange(7, device=device) < lengths
    results = with_gradients(lambda **given: compat.triangle_attention(**given, kv_lengths=lengths), tensors)
    expected = with_gradients(lambda **given: plain_attention(**given, mask=mask) * (lengths > 0), tensors)
    torch.testing.assert_close(results, expected)
    _, *statistics = compat.triangle_attention(**tensors, return_aux=True, kv_lengths=lengths)
    for each in (*results.values(), *statistics):
        assert each.shape[1] == 1 or (not each[0, ::2].any() and each[0, 1::2].any())


@pytest.mark.parametrize("width", [8, 160])
@pytest.mark.parametrize(
    ("dtype", "autocast"),
    [(torch.float32, torch.bfloat16), (torch.bfloat16, torch.float16), (torch.bfloat16, None)],
    ids=str,
)
def test_the_result_has_autocasts_dtype_or_else_that_of_q_at_any_width(device, width, dtype, autocast):
    """As cuEquivariance 0.14's has on a card."""
    *rows, bias = random_attention((1, 2, 2), 5, 7, width, device, bias_shape=(1, 1, 2, 5, 7)).values()
    rows = [each.to(dtype) for each in rows]
    with torch.autocast(device.type, autocast, enabled=autocast is not None):
        y = compat.triangle_attention(*rows, bias)
    assert y.dtype == (autocast or dtype)
    assert relative_error(y, plain_attention(*(each.double() for each in (*rows, bias)))) < torch.finfo(y.dtype).eps


@pytest.mark.parametrize("given", [("keys", "pairs"), ("keys",), (None, "pairs"), ()])
def test_deepspeeds_biases_are_added(device, given):
    rows = 9 if device.type == "cuda" else 2
    tensors = {name: torch.randn(1, rows, 6, 2, 8, device=device) for name in "QKV"}
    keys = torch.randn(1, rows, 1, 1, 6, device=device) - 1e9 * (torch.arange(6, device=device) % 3 == 0)
    tensors |= {"pairs": torch.randn(1, 1, 2, 6, 6, device=device)} if "pairs" in given else {}

    def biases(pairs):
        return [{"keys": keys, "pairs": pairs}.get(name) for name in given]

    def plain(Q, K, V, pairs=None):
        bias = sum((each for each in biases(pairs) if each is not None), torch.zeros(()))
        return plain_attention(*(each.transpose(2, 3) for each in (Q, K, V)), bias).transpose(2, 3)

    def ours(Q, K, V, pairs=None):
        return compat.DS4Sci_EvoformerAttention(Q, K, V, biases(pairs))

    with on_kernels():
        results = with_gradients(ours, tensors)
    torch.testing.assert_close(results, with_gradients(plain, tensors))
    assert results["y"].is_contiguous()


def test_errors_use_the_originals_names():
    q, mask = torch.zeros(1, 2, 4, 4, 8), torch.tensor([True, False, True, True]).expand(1, 2, 1, 1, 4)
    with pytest.raises(ValueError, match="expected it to be right-padded"):
        compat.mask_to_kv_lengths(mask)
    with pytest.raises(ValueError, match="mask and kv_lengths were both given"):
        compat.triangle_attention(q, q, q, torch.zeros(4, 4), mask, kv_lengths=torch.ones(1, 2, 1, 1, 1).int())
    with pytest.raises(ValueError, match=r"kv_lengths has shape \(4,\)"):
        compat.triangle_attention(q, q, q, torch.zeros(4, 4), kv_lengths=torch.ones(4).int())
    with pytest.raises(ValueError, match=r"biases\[0\] has shape \(4, 4\)"):
        compat.DS4Sci_EvoformerAttention(q, q, q, [torch.zeros(4, 4)])

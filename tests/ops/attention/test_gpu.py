"""What only a card can show: the Hopper kernels, huge tensors, memory, and the same bits in each run."""

import pytest
import torch
from support.attention import check_attention, on_kernels, plain_attention, random_attention, with_gradients

import trinorm

pytestmark = pytest.mark.gpu


@pytest.mark.hopper
@pytest.mark.parametrize(
    ("head_size", "bias_dtype"), [(16, torch.bfloat16), (32, torch.bfloat16), (32, torch.float32), (48, torch.bfloat16)]
)
def test_the_hopper_kernels_with_each_kind_of_mask_and_with_idle_workers(device, head_size, bias_dtype, monkeypatch):
    monkeypatch.setenv("TRINORM_BACKEND", "hopper")
    tensors = random_attention((2, 35, 3), 401, 333, head_size, device, torch.bfloat16)
    tensors["bias"] = tensors["bias"].to(bias_dtype)
    lengths = torch.linspace(0, 333, 35, device=device)[:, None, None, None]
    for mask in (torch.arange(333, device=device) < lengths, torch.rand(35, 1, 1, 333, device=device) > 0.3, None):
        check_attention(tensors, mask)


@pytest.mark.hopper
@pytest.mark.parametrize("size", [1e-35, 1.0, 1e15, 1e35])
@pytest.mark.parametrize("start", [-1e9, -300.0, 0.0])
def test_logits_that_outgrow_the_first_offset(device, size, start, monkeypatch):
    """Each query's jump has its own height and place. Some need a new offset, and under others huge values overflow."""
    monkeypatch.setenv("TRINORM_BACKEND", "hopper")
    tensors, query = random_attention((9, 1), 401, 333, 32, device, torch.bfloat16), torch.arange(401, device=device)
    jumps = (torch.arange(333, device=device) >= query[:, None] * 67 % 333) * (query[:, None] // 4)
    tensors |= {"v": tensors["v"] * size, "bias": tensors["bias"].float() + jumps + start}

    def with_fp32_logits(q, k, v, bias):
        logits = q @ k.mT * 32**-0.5 + bias
        return (logits + (logits.float() - logits).detach()).softmax(-1) @ v

    with on_kernels():
        ours = with_gradients(trinorm.biased_attention, tensors)
    exact = with_gradients(with_fp32_logits, tensors, torch.float64)
    for name in exact if size == 1 else ("y", "v"):
        assert ours[name].double().dist(exact[name]) < 8e-3 * exact[name].norm(), name


@pytest.mark.parametrize("backend", ["auto", "triton"])
def test_each_run_gives_the_same_bits_and_stores_no_logits(device, backend, monkeypatch):
    monkeypatch.setenv("TRINORM_BACKEND", backend)
    tensors = random_attention((64, 4), 2048, 2048, 32, device, torch.bfloat16)
    first = with_gradients(trinorm.biased_attention, tensors)
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    for _ in range(3):
        torch.testing.assert_close(with_gradients(trinorm.biased_attention, tensors), first, rtol=0, atol=0)
    assert torch.cuda.max_memory_allocated() - before < 64 * 4 * 2048**2


@pytest.mark.parametrize("backend", ["auto", "triton"])
@pytest.mark.parametrize(("rows", "length"), [(3000, 3000), (70_000, 256)])
def test_the_last_rows_of_a_huge_call_are_right(device, rows, length, backend, monkeypatch):
    if torch.cuda.mem_get_info()[0] < 40 << 30:
        pytest.skip("needs 40 GiB")
    monkeypatch.setenv("TRINORM_BACKEND", backend)
    q, k, v, upstream = (torch.randn(1, rows, 4, length, 32, device=device, dtype=torch.bfloat16) for _ in range(4))
    bias = torch.randn(4, length, length, device=device, dtype=torch.bfloat16)
    upstream[:, :-2] = 0
    with on_kernels():
        ours = with_gradients(trinorm.biased_attention, {"q": q, "k": k, "v": v, "bias": bias}, upstream=upstream)
    last = {"q": q[:, -2:], "k": k[:, -2:], "v": v[:, -2:], "bias": bias}
    for name, exact in with_gradients(plain_attention, last, torch.float64, upstream[:, -2:]).items():
        assert (ours[name][:, -2:] if name != "bias" else ours[name]).double().dist(exact) < 6e-3 * exact.norm(), name
    del q, k, v, upstream, ours, last
    torch.cuda.empty_cache()

"""What only a card can show: the Hopper kernels, large offsets, graphs, streams and TF32."""

import dataclasses

import pytest
import torch
from support.accuracy import assert_as_accurate, relative_error
from support.triangles import assert_right, definition, exact, exact_entries, make_case, run_kernels

import trinorm

pytestmark = pytest.mark.gpu
BF16, FP16, FP32 = torch.bfloat16, torch.float16, torch.float32


@pytest.mark.hopper
@pytest.mark.parametrize(
    ("length", "width", "hidden", "dtype", "gate", "direction", "bias"),
    [
        (203, 128, 128, BF16, "after", "outgoing", False),
        (64, 128, 128, BF16, "after", "outgoing", False),
        (300, 128, 128, FP16, "before", "incoming", True),
        (5, 64, 64, BF16, "after", "incoming", True),
        (520, 128, 128, FP32, "after", "outgoing", False),
        (250, 64, 64, BF16, "after", "incoming", True),
        (530, 64, 64, BF16, "after", "incoming", True),
        (77, 64, 128, FP32, "before", "outgoing", True),
        (130, 128, 64, FP32, "after", "incoming", True),
        (150, 192, 64, BF16, "after", "outgoing", True),
        (150, 256, 256, FP32, "after", "incoming", False),
        (203, 256, 256, BF16, "after", "outgoing", False),
        (70, 128, 256, FP16, "after", "incoming", True),
        (60, 320, 192, BF16, "before", "incoming", False),
        (99, 384, 128, FP32, "before", "outgoing", True),
    ],
)
def test_hopper_kernels(device, length, width, hidden, dtype, gate, direction, bias):
    x, weights, mask = make_case(device, length, width, hidden, leading=(2,), dtype=dtype, gate=gate, bias=bias)
    options = {"gate": gate, "direction": direction, "add_input": bias}
    with torch.autocast("cuda", BF16, enabled=dtype == FP32):
        y = run_kernels(x, weights, mask, backend="hopper", **options)
        eager = definition(x, weights, mask, **options)
        # The cached launches, with descriptors first encoded and then reused.
        assert all(torch.equal(trinorm.triangle_multiply(x, weights, mask, **options), y) for _ in range(3))
    arithmetic = BF16 if dtype == FP32 else dtype
    assert_as_accurate(y, eager, exact(x, weights, mask, **options), arithmetic=arithmetic)


@pytest.mark.hopper
@pytest.mark.parametrize(
    ("length", "width", "hidden", "bias"), [(203, 128, 128, False), (70, 64, 128, True), (90, 64, 64, True)]
)
def test_hopper_kernels_in_tf32(device, monkeypatch, length, width, hidden, bias):
    monkeypatch.setattr(torch.backends.cuda.matmul, "allow_tf32", True)
    x, weights, mask = make_case(device, length, width, hidden, leading=(2,), bias=bias)
    truth = exact(x, weights, mask, add_input=bias)
    error = relative_error(run_kernels(x, weights, mask, backend="hopper", add_input=bias), truth)
    assert error < 1.5 * relative_error(definition(x, weights, mask, add_input=bias), truth)


@pytest.mark.parametrize("direction", ["outgoing", "incoming"])
def test_low_memory_in_place_on_a_transposed_view(device, direction):
    x, weights, mask = make_case(device, 203, 128, 128, leading=(2,), dtype=BF16, bias=False)
    x = x.transpose(1, 2)
    y = run_kernels(x.clone(), weights, mask, direction=direction, memory="low", inplace=True)
    assert_right(y, x, weights, mask, direction=direction)


def test_misaligned_input_after_an_aligned_call(device):
    x, weights, mask = make_case(device, 40, 128, 128, dtype=BF16, bias=False)
    trinorm.triangle_multiply(x, weights, mask)
    shifted = torch.empty(x.numel() + 1, device=device, dtype=BF16)[1:].view(x.shape).copy_(x)
    assert_right(trinorm.triangle_multiply(shifted, weights, mask), x, weights, mask)


@pytest.mark.parametrize("dtype", [BF16, FP16])
def test_nearly_closed_gates_and_zero_eps(device, dtype):
    x, weights, _ = make_case(device, 70, 64, 64, dtype=dtype)
    closed = torch.full_like(weights.left_bias, -4.0)
    weights = dataclasses.replace(weights, left_gate_bias=closed, out_gate_bias=closed - 2)
    assert_right(run_kernels(x, weights, eps=0), x, weights, eps=0)


@pytest.mark.parametrize("backend", ["auto", "triton"])
@pytest.mark.parametrize(("length", "direction"), [(2897, "outgoing"), (4097, "incoming")])
def test_more_than_two_billion_elements(device, monkeypatch, backend, length, direction):
    if torch.cuda.mem_get_info()[0] < 24 << 30:
        pytest.skip("needs 24 GB")
    monkeypatch.setenv("TRINORM_BACKEND", backend)
    _, weights, _ = make_case(device, 1, 128, 128, dtype=BF16, bias=False)
    x = torch.randn(length, length, 128, device=device, dtype=BF16)
    mask = torch.rand(length, length, device=device) > 0.2
    lines = [0, length // 2, length - 2, length - 1]
    y = run_kernels(x, weights, mask, direction=direction)[lines][:, lines]
    assert relative_error(y, exact_entries(x, weights, mask, lines, lines, direction)) < 6e-3
    del x
    torch.cuda.empty_cache()


@pytest.mark.parametrize("backend", ["auto", "triton"])
def test_small_view_with_a_huge_stride(device, monkeypatch, backend):
    monkeypatch.setenv("TRINORM_BACKEND", backend)
    x, weights, mask = make_case(device, 3, 128, 128, dtype=BF16, bias=False)
    view = torch.empty_strided(x.shape, (128, 2**30 + 512, 1), device=device, dtype=BF16).copy_(x)
    assert_right(run_kernels(view, weights, mask, inplace=True), x, weights, mask)


@pytest.mark.parametrize("dtype", [BF16, FP32])
def test_more_than_65535_batches(device, dtype):
    x, weights, mask = make_case(device, 2, 16, 4, leading=(66000,), dtype=dtype)
    assert_right(run_kernels(x, weights, mask), x, weights, mask)


@pytest.mark.parametrize(("dtype", "gate"), [(BF16, "after"), (FP32, "before")])
def test_widest(device, dtype, gate):
    x, weights, mask = make_case(device, 33, 1024, 1024, dtype=dtype, gate=gate)
    assert_right(run_kernels(x, weights, mask, gate=gate), x, weights, mask, gate=gate)


def test_side_stream_without_synchronizing(device):
    x, weights, mask = make_case(device, 203, 128, 128, dtype=BF16, bias=False)
    expected, late = run_kernels(x, weights, mask), torch.zeros_like(x)
    torch.cuda.synchronize()
    torch.cuda.set_sync_debug_mode("error")
    try:
        with torch.cuda.stream(torch.cuda.Stream()):
            torch.cuda._sleep(20_000_000)
            y = trinorm.triangle_multiply(late.copy_(x), weights, mask)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    torch.cuda.synchronize()
    assert torch.equal(y, expected)


@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs")
def test_tensors_on_another_device():
    x, weights, mask = make_case("cuda:1", 40, 128, 128, dtype=BF16, bias=False)
    for _ in range(2):
        assert_right(trinorm.triangle_multiply(x, weights, mask), x, weights, mask)


def test_fp32_follows_the_tf32_setting_unless_told(device, monkeypatch):
    x, weights, mask = make_case(device, 100, 128, 128)
    truth = exact(x, weights, mask)
    assert_right(run_kernels(x, weights, mask), x, weights, mask)
    monkeypatch.setattr(torch.backends.cuda.matmul, "allow_tf32", True)
    eager_error = relative_error(definition(x, weights, mask), truth)
    assert 1e-5 < relative_error(run_kernels(x, weights, mask), truth) < 1.5 * eager_error
    assert relative_error(run_kernels(x, weights, mask, precision="ieee"), truth) < 2e-6


def test_inductor_with_cuda_graphs(device):
    x, weights, mask = make_case(device, 203, 128, 128, dtype=BF16, bias=False)
    compiled = torch.compile(trinorm.triangle_multiply, fullgraph=True, mode="reduce-overhead")
    expected = run_kernels(x, weights, mask)
    assert all(torch.equal(compiled(x, weights, mask), expected) for _ in range(4))


@pytest.mark.parametrize("backend", ["auto", "triton", "torch"])
def test_sums_are_fp32_whatever_the_processs_flags(device, monkeypatch, backend):
    monkeypatch.setenv("TRINORM_BACKEND", backend)
    x, weights, _ = make_case(device, 400, 64, 64, dtype=FP16)
    large = torch.linspace(20, 40, 64, device=device).half()
    weights = dataclasses.replace(weights, left_bias=large, right_bias=large)
    trinorm.triangle_multiply(x, weights)
    monkeypatch.setattr(torch.backends.cuda.matmul, "allow_fp16_accumulation", True)
    assert relative_error(trinorm.triangle_multiply(x, weights), exact(x, weights)) < 3e-3

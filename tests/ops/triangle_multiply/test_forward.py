"""The forward pass's values on the portable kernels, against float64."""

import dataclasses
import random

import pytest
import torch
from support.accuracy import assert_as_accurate, relative_error
from support.triangles import assert_right, cast, definition, exact, make_case, run_kernels

import trinorm
from trinorm.runtime.plan.launch import recording


@pytest.fixture(autouse=True)
def portable(isolated, monkeypatch):
    monkeypatch.setenv("TRINORM_BACKEND", "triton")


@pytest.mark.parametrize("seed", range(10))
def test_random_shapes_and_options(device, seed):
    draw = random.Random(seed)
    dtype = (torch.float32, torch.bfloat16, torch.float16)[seed % 3]
    gate = ("after", "before")[seed % 2]
    leading = draw.choice([(), (1,), (2,), (1, 2)])
    sizes = draw.choice([2, 7, 16]), draw.choice([24, 50, 64, 128]), draw.choice([16, 33, 64, 100])
    x, weights, mask = make_case(device, *sizes, leading=leading, dtype=dtype, gate=gate, bias=draw.random() < 0.5)
    mask = draw.choice(
        [None, mask, mask.long(), mask.to(torch.uint8), (mask * torch.rand_like(mask.float())).to(dtype)]
    )
    options = {"gate": gate, "direction": draw.choice(["outgoing", "incoming"]), "add_input": draw.random() < 0.5}
    assert_right(run_kernels(x, weights, mask, backend="triton", **options), x, weights, mask, **options)


@pytest.mark.parametrize(
    ("width", "hidden", "gate"), [(136, 20, "after"), (136, 20, "before"), (20, 136, "before"), (130, 130, "after")]
)
def test_widths_whose_maps_are_streamed(device, width, hidden, gate):
    x, weights, mask = make_case(device, 4, width, hidden, gate=gate)
    assert_right(run_kernels(x, weights, mask, gate=gate), x, weights, mask, gate=gate)


@pytest.mark.parametrize(
    ("dtype", "gate", "direction", "memory"),
    [(torch.bfloat16, "after", "outgoing", None), (torch.float32, "before", "incoming", "low")],
)
def test_streamed_maps_in_place_over_several_blocks(device, monkeypatch, dtype, gate, direction, memory):
    monkeypatch.setattr("trinorm.ops.triangle_multiply.rows.FORWARD_BYTES", 200_000)
    x, weights, mask = make_case(device, 18, 130, 8, dtype=dtype, gate=gate)
    scale = 2 * (torch.rand(18, 130, device=device) > 0.5).to(dtype)
    options = {"gate": gate, "direction": direction, "add_input": True, "update_scale": scale}
    with recording() as records:
        y = run_kernels(x.clone(), weights, mask, inplace=True, memory=memory, **options)
    assert any(launch.settings.get("extent", [0])[0] for launch, _ in records)
    assert_right(y, x, weights, mask, **options)


@pytest.mark.parametrize(("length", "width", "hidden"), [(1, 8, 8), (3, 1, 8), (3, 8, 1), (3, 3, 3)])
def test_tiny_sizes(device, length, width, hidden):
    x, weights, _ = make_case(device, length, width, hidden)
    torch.testing.assert_close(run_kernels(x, weights), exact(x, weights).float(), rtol=1e-3, atol=1e-4)


def test_rows_longer_than_a_tile(device):
    x, weights, mask = make_case(device, 67, 16, 2, dtype=torch.bfloat16)
    assert_right(run_kernels(x, weights, mask), x, weights, mask)


@pytest.mark.parametrize("shape", [(0, 4, 4, 8), (2, 0, 0, 8)])
def test_empty_input(device, shape):
    _, weights, _ = make_case(device, 1, 8, 8)
    y = trinorm.triangle_multiply(torch.empty(shape, device=device), weights, torch.empty(shape[:-1], device=device))
    assert (y.shape, y.dtype) == (shape, torch.float32)


@pytest.mark.parametrize(
    "view",
    [
        lambda x: x[:, :, :, :8].transpose(1, 2),
        lambda x: x[:, :, :, 3:11],
        lambda x: x[:, :, :, ::2],
        lambda x: x[:1, :, :, :8].expand(2, -1, -1, -1),
    ],
)
def test_strided_input_mask_and_weights(device, view):
    _, weights, mask = make_case(device, 5, 8, 8, leading=(2,))
    weights = dataclasses.replace(weights, left_weight=weights.left_weight.T)
    x = view(torch.randn(2, 5, 5, 16, device=device))
    y = run_kernels(x, weights, mask.mT)
    assert y.is_contiguous()
    assert_right(y, x, weights, mask.mT)


@pytest.mark.parametrize("leading", [(), (2,), (2, 1)])
def test_mask_broadcasts_over_leading_dimensions(device, leading):
    x, weights, _ = make_case(device, 3, 8, 4, leading=(2, 2))
    mask = torch.rand(*leading, 3, 3, device=device)
    assert_right(run_kernels(x, weights, mask), x, weights, mask)


@pytest.mark.parametrize("width", [8, 136])
def test_variance_is_taken_around_the_mean(device, width):
    _, weights, mask = make_case(device, 3, width, 8)
    x = torch.arange(4.0, device=device).repeat(9 * width // 4)[torch.randperm(9 * width)].view(3, 3, width)
    assert relative_error(run_kernels(40000 + x, weights, mask), exact(x, weights, mask)) < 1e-2


def test_padding_stays_out_of_the_result_with_zero_eps(device):
    x, weights, _ = make_case(device, 5, 8, 8)
    assert_right(run_kernels(x, weights, eps=0), x, weights, eps=0)


@pytest.mark.parametrize("backend", ["triton", "torch"])
def test_fp16_sum_beyond_its_range(device, monkeypatch, backend):
    monkeypatch.setenv("TRINORM_BACKEND", backend)
    x, weights, _ = make_case(device, 32, 8, 8, dtype=torch.float16)
    large = torch.linspace(40, 130, 8, device=device).half()
    weights = dataclasses.replace(weights, left_bias=large, right_bias=large)
    assert not definition(x, weights).isfinite().all()
    assert relative_error(trinorm.triangle_multiply(x, weights), exact(x, weights)) < 2e-3


def test_fp16_small_activations_under_a_padded_mask(device):
    x, weights, _ = make_case(device, 16, 16, 16, dtype=torch.float16, bias=False)
    weights = dataclasses.replace(weights, left_weight=weights.left_weight / 32, right_weight=weights.right_weight / 32)
    real = torch.arange(16, device=device) < 5
    mask = real[:, None] & real
    assert_right(run_kernels(x, weights, mask), x, weights, mask)


def test_autocast_reads_fp32_and_returns_its_dtype(device):
    x, weights, mask = make_case(device, 6, 32, 32)
    with torch.autocast(device.type, torch.bfloat16):
        y, eager = run_kernels(x, weights, mask), definition(x, weights, mask)
        summed, precise = run_kernels(x, weights, mask, add_input=True), run_kernels(x, weights, precision="ieee")
    assert_as_accurate(y, eager, exact(x, weights, mask))
    assert summed.dtype == torch.float32
    assert precise.dtype == torch.bfloat16
    assert relative_error(precise, exact(x, weights)) < 2**-9


def test_bf16_input_with_fp32_weights(device):
    x, weights, mask = make_case(device, 6, 32, 32)
    x = x.bfloat16()
    eager = definition(x, cast(weights, torch.bfloat16), mask)
    assert_as_accurate(run_kernels(x, weights, mask), eager, exact(x, weights, mask))


@pytest.mark.parametrize(("precision", "least", "most"), [("float16", 1e-4, 1e-3), ("bfloat16", 1e-3, 1e-2)])
def test_precision_sets_the_arithmetic_and_not_the_dtype(device, precision, least, most):
    x, weights, mask = make_case(device, 6, 32, 32)
    y = run_kernels(x, weights, mask, precision=precision)
    assert y.dtype == torch.float32
    assert least < relative_error(y, exact(x, weights, mask)) < most


@pytest.mark.parametrize("direction", ["outgoing", "incoming"])
@pytest.mark.parametrize("gate", ["after", "before"])
def test_torch_back_end_is_the_definition(device, monkeypatch, direction, gate):
    monkeypatch.delenv("TRINORM_BACKEND")
    x, weights, mask = make_case(device, 5, 6, 4, leading=(2,), dtype=torch.float64, gate=gate)
    options = {"direction": direction, "gate": gate, "add_input": True, "eps": 0.1}
    y = trinorm.triangle_multiply(x, weights, mask, **options)
    torch.testing.assert_close(y, definition(x, weights, mask, **options), rtol=1e-12, atol=1e-12)

"""The fused backward's values, against float64 and beside eager PyTorch's."""

import dataclasses

import pytest
import torch
from support.triangle_gradients import (
    assert_gradients_are_accurate,
    assert_same,
    draw,
    exact_gradients,
    fused_gradients,
    gradients,
)
from support.triangles import cast

import trinorm
from trinorm.runtime.plan.launch import recording

BF16, FP16, FP32 = torch.bfloat16, torch.float16, torch.float32


@pytest.mark.parametrize(
    ("length", "width", "hidden", "dtype", "direction", "gate", "bias", "add_input"),
    [
        (5, 24, 20, FP32, "outgoing", "after", True, False),
        (3, 50, 33, FP32, "incoming", "before", True, True),
        (6, 64, 64, BF16, "incoming", "after", False, True),
        (4, 130, 70, BF16, "outgoing", "after", True, False),
        (3, 70, 130, FP16, "outgoing", "before", False, False),
    ],
)
def test_gradients_are_as_accurate_as_eager(device, length, width, hidden, dtype, direction, gate, bias, add_input):
    inputs = draw(length, width, hidden, device, dtype=dtype, gate=gate, bias=bias)
    assert_gradients_are_accurate(*inputs, direction=direction, gate=gate, add_input=add_input)


def test_a_width_between_powers_of_two_with_a_large_mean(device):
    x, weights, mask, dy = draw(3, 192, 192, device)
    assert_same(fused_gradients(x + 3, weights, mask, dy), exact_gradients(x + 3, weights, mask, dy), 1e-5)


def test_autocast_gives_each_gradient_its_tensors_dtype(device):
    assert_gradients_are_accurate(*draw(4, 32, 32, device), autocast=BF16, add_input=True)


def test_bf16_input_with_fp32_weights(device):
    x, weights, mask, dy = draw(3, 32, 32, device, dtype=BF16)
    weights = cast(weights, FP32)
    ours = fused_gradients(x, weights, mask, dy)
    assert {name: gradient.dtype for name, gradient in ours.items()} == dict.fromkeys(ours, FP32) | {"x": BF16}
    assert_same(ours, exact_gradients(x, weights, mask, dy), 2e-2)


def test_sums_carry_over_from_block_to_block(device, monkeypatch):
    monkeypatch.setattr("trinorm.ops.triangle_multiply.rows.BACKWARD_BYTES", (50_000, 50_000))
    with recording() as records:
        assert_gradients_are_accurate(*draw(3, 16, 16, device, batch=(3,)))
    assert [launch.name for launch, _ in records].count("gated_backward_kernel") == 3 * 3


def test_strided_batches_a_broadcast_mask_and_norm_weights_with_zeros(device):
    x, weights, mask, dy = draw(2, 16, 8, device, batch=(2, 1))
    zeros = {name: getattr(weights, name).clamp(min=1) - 1 for name in ("norm_in_weight", "norm_out_weight")}
    inputs = x.transpose(-2, -3), dataclasses.replace(weights, **zeros), mask[0, 0] > 0, dy
    assert_same(fused_gradients(*inputs), exact_gradients(*inputs), 1e-5)


def test_padding_stays_out_of_the_sums_with_zero_eps(device):
    x, weights, _, dy = draw(3, 8, 8, device, batch=())
    assert_same(fused_gradients(x, weights, None, dy, eps=0), exact_gradients(x, weights, None, dy, eps=0), 1e-5)


def test_one_hidden_channel_passes_nothing_back_through_its_norm(device):
    ours = fused_gradients(*draw(2, 3, 1, device, dtype=BF16))
    assert not ours["left_weight"].any()
    assert all(gradient.isfinite().all() for gradient in ours.values())


def test_fp16_scaled_loss_under_a_padded_mask(device):
    """In a masked row t is zero, so its norm multiplies gradients by 316. Their sums over the row then overflow."""
    x, weights, mask, dy = draw(6, 16, 16, device, dtype=FP16)
    mask[:, 4:], mask[:, :, 4:] = 0, 0
    weights = dataclasses.replace(weights, right_weight=16 * weights.right_weight)
    inputs = x, weights, mask, 32 * dy
    assert_same(fused_gradients(*inputs), exact_gradients(*inputs), 4e-3)


def test_fp16_overflow_reaches_the_gradients_for_a_scaler_to_see(device):
    x, weights, mask, dy = draw(2, 16, 16, device, dtype=FP16)
    dy[0, 0, 0, 0] = torch.inf
    assert not fused_gradients(x, weights, mask, dy)["out_weight"].isfinite().all()


@pytest.mark.parametrize("memory", [None, "low"])
@pytest.mark.parametrize(("batch", "length"), [((0,), 3), ((2,), 0)])
def test_no_pairs_give_zero_weight_gradients(device, batch, length, memory):
    x, weights, mask, dy = draw(length, 8, 4, device, batch=batch)
    ours = gradients(trinorm.triangle_multiply, x, weights, mask, dy, memory=memory)
    assert ours["x"].shape == x.shape
    assert not any(gradient.any() for gradient in ours.values())

"""Results and gradients on the kernels, beside a definition of the tests' own."""

import pytest
import torch
from support.msa import assert_right, draw_average, fused_average, plain_average

from trinorm.runtime.plan.launch import recording


def padded_mask(length, device):
    mask = torch.rand(length, length, device=device) > 0.3
    mask[-1], mask[:, -1] = False, False
    return mask


def test_blocks_of_sequences_with_dropout_and_a_row_that_keeps_no_pair(device, monkeypatch):
    monkeypatch.setattr("trinorm.ops.pair_weighted_average.plan.BLOCK_BYTES", {False: 1})
    tensors, scale = draw_average((18, 6), (12, 10, 2, 6), device), (torch.rand(18, 1, 1, device=device) > 0.2) * 1.25
    launches = assert_right(
        tensors, autocast=torch.bfloat16, mask=padded_mask(6, device), add_input=True, update_scale=scale
    )
    assert (launches.count("average_finish_kernel"), launches.count("gated_backward_kernel")) == (2, 2)


def test_a_16_bit_alignment_gets_its_sum_in_fp32(device):
    tensors = draw_average((3, 6), (12, 10, 2, 6), device)
    m = tensors.pop("m").bfloat16().requires_grad_()
    with recording() as records, torch.autocast(device.type, torch.bfloat16):
        y, widened = (
            fused_average(each, **tensors, add_input=True, out_dtype=torch.float32) for each in (m, m.float())
        )
    assert records
    torch.testing.assert_close(y, widened)
    torch.testing.assert_close(*(torch.autograd.grad(each.square().sum(), m) for each in (y, widened)))
    with pytest.raises(ValueError, match=r"^out_dtype "):
        fused_average(m.detach(), **tensors, inplace=True, out_dtype=torch.float32)


def test_a_penalty_leaves_masked_pairs_a_weight_and_a_gradient(device):
    tensors = draw_average((3, 6), (12, 10, 2, 6), device)
    assert_right(tensors, ["z"], mask=padded_mask(6, device) * 0.75, mask_penalty=2.0)


def test_large_logits_in_a_row_longer_than_a_tile_of_the_softmax(device, monkeypatch):
    monkeypatch.setattr("trinorm.ops.pair_weighted_average.triton.softmax._COLUMNS", 16)
    tensors = draw_average((2, 19), (8, 8, 1, 4), device)
    tensors["pair_weight"] *= 30
    assert_right(tensors, ["z"])


@pytest.mark.parametrize("width", [12, 130], ids=["narrow", "wide"])
def test_in_place_with_tokens_first(device, width):
    tensors = draw_average((5, 5), (width, 10, 2, 6), device)
    m = tensors["m"] = tensors["m"].transpose(0, 1)
    expected = plain_average(**tensors, add_input=True)
    with recording() as records:
        assert fused_average(**tensors, add_input=True, inplace=True) is m
    assert ("average_finish_kernel" in {launch.name for launch, _ in records}) == (width == 12) and records
    torch.testing.assert_close(m, expected)


@pytest.mark.parametrize(
    "change",
    [
        {"m": torch.zeros(5, 8)},
        {"z": torch.zeros(5, 4, 6)},
        {"mask": torch.zeros(3, 5)},
        {"update_scale": torch.zeros(5, 1, 1)},
        {"value_weight": torch.zeros(5, 8)},
        {"pair_norm_weight": torch.zeros(8)},
        {"mask_penalty": float("inf")},
    ],
    ids=lambda change: next(iter(change)),
)
def test_bad_input_is_named(change):
    with pytest.raises(ValueError, match=f"^{next(iter(change))} "):
        fused_average(**draw_average((3, 5), (8, 6, 2, 4), "cpu") | change)


@pytest.mark.gpu
def test_more_than_2_to_the_31_elements_in_bounded_memory(device):
    tensors = draw_average((1, 520), (64, 128, 8, 256), device, torch.bfloat16)
    m = tensors["m"] = torch.randn(65537, 520, 64, dtype=torch.bfloat16, device=device)
    sequences = [0, 40000, 65536]
    exact = plain_average(**{name: each.double() for name, each in (tensors | {"m": m[sequences]}).items()})
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    fused_average(**tensors, inplace=True)
    assert torch.cuda.max_memory_allocated() - before < 600 << 20
    torch.testing.assert_close(m[sequences].double(), exact, rtol=0.02, atol=0.02)

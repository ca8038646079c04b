"""Results and gradients on the kernels, beside a definition of the tests' own."""

import pytest
import torch
from support.msa import assert_right, draw_outer, fused_outer, plain_outer

from trinorm.runtime.plan.launch import recording

ALPHAFOLD = {"count_offset": 1e-3, "min_count": 0.0, "divide_bias": True}


def padded_mask(*shape, device):
    mask = torch.rand(shape, device=device) > 0.3
    mask[..., -1] = False
    return mask


@pytest.mark.parametrize("rule", [{}, ALPHAFOLD, {"divide_bias": True}], ids=["Boltz", "AlphaFold", "ESMFold2"])
def test_each_rule_for_the_count_with_a_token_that_no_sequence_has(device, rule):
    tensors = draw_outer((6, 5), (12, 3, 10), device)
    assert_right(tensors, ["out_bias"], mask=padded_mask(6, 5, device=device), **rule)


@pytest.mark.parametrize("autocast", [None, torch.float16])
def test_a_mask_of_weights_is_counted_as_exactly_as_the_sums(device, autocast):
    tensors = draw_outer((2, 70, 3), (8, 2, 4), device)
    # Rounding it would move every count the same way.
    mask = torch.full((2, 70, 3), 0.30176, device=device) * torch.tensor([1, 4], device=device)[:, None, None]
    assert "mask_parts_kernel" in assert_right(tensors, ["out_bias"], autocast=autocast, mask=mask)


@pytest.mark.parametrize(("size", "blocks"), [(1, (4, 2)), (2 * 16 * 25 * 32, (2, 2))], ids=["tokens", "rows"])
def test_blocks_of_pairs_and_of_sequences(device, monkeypatch, size, blocks):
    monkeypatch.setattr("trinorm.ops.outer_product_mean.plan.BLOCK_BYTES", {False: size})
    tensors = draw_outer((18, 17), (12, 5, 10), device, residual=True)
    launches = assert_right(tensors, autocast=torch.bfloat16, mask=padded_mask(18, 17, device=device))
    assert (launches.count("outer_finish_kernel"), launches.count("rows_norm_backward_kernel")) == blocks


def test_in_place_on_transposed_views_with_one_bias(device):
    tensors = draw_outer((2, 5, 5), (12, 3, 10), device, residual=True)
    tensors |= {name: tensors[name].transpose(-2, -3) for name in ("m", "residual")} | {"left_bias": None}
    mask = padded_mask(5, device=device)
    expected = plain_outer(**tensors, mask=mask)
    with recording() as records:
        assert fused_outer(**tensors, mask=mask, inplace=True) is tensors["residual"]
    assert records
    torch.testing.assert_close(tensors["residual"], expected)


def test_fp16_holds_a_sum_beyond_its_range_and_the_gradient_of_a_pair_without_sequences(device):
    tensors = draw_outer((64, 2), (8, 2, 4), device, torch.float16)
    tensors["left_bias"][:], tensors["right_bias"][:], tensors["out_bias"][:] = 40, 40, 0
    m, mask = tensors["m"].requires_grad_(), torch.tensor([True, False], device=device)
    y = fused_outer(**tensors, mask=mask, **ALPHAFOLD)
    exact = plain_outer(**{name: tensor.double() for name, tensor in tensors.items()}, mask=mask, **ALPHAFOLD)
    torch.testing.assert_close(y.double(), exact, rtol=0, atol=4e-3 * exact.abs().max().item())
    assert torch.autograd.grad(y, m, torch.full_like(y, 100))[0].isfinite().all()


def test_an_alignment_without_sequences_gives_the_bias(device):
    tensors = draw_outer((0, 3), (8, 2, 4), device)
    assert torch.equal(fused_outer(**tensors), tensors["out_bias"].expand(3, 3, 4))


@pytest.mark.parametrize(
    "change",
    [
        {"m": torch.zeros(5, 8)},
        {"mask": torch.zeros(5, 5)},
        {"right_weight": torch.zeros(3, 8)},
        {"out_weight": torch.zeros(4, 2)},
        {"residual": torch.zeros(5, 5, 8)},
        {"residual": None, "inplace": True},
        {"count_offset": -1.0},
        {"min_count": 0},
        {"memory": "least"},
    ],
    ids=lambda change: next(iter(change)),
)
def test_bad_input_is_named(change):
    with pytest.raises(ValueError, match=f"^{next(iter(change))} "):
        fused_outer(**draw_outer((3, 5), (8, 2, 4), "cpu") | change)


@pytest.mark.gpu
def test_more_than_2_to_the_31_elements_in_bounded_memory(device):
    tensors = draw_outer((1, 2100), (64, 32, 128), device, torch.bfloat16)
    m = tensors["m"] = torch.randn(16384, 2100, 64, dtype=torch.bfloat16, device=device)
    torch.cuda.reset_peak_memory_stats()
    before, y = torch.cuda.memory_allocated(), fused_outer(**tensors)
    assert torch.cuda.max_memory_allocated() - before - y.nbytes < 900 << 20
    tokens = [0, 1000, 2099]
    exact = plain_outer(**{name: each.double() for name, each in (tensors | {"m": m[:, tokens]}).items()})
    torch.testing.assert_close(y[tokens][:, tokens].double(), exact, rtol=0.02, atol=0.02)

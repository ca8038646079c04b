"""Results and gradients on the kernels, for each option."""

import pytest
import torch
from support.attention import check_triangle, fused_triangle, on_kernels, plain_triangle, random_weights, with_gradients


@pytest.fixture
def length(device):
    return 77 if device.type == "cuda" else 5


def padded_mask(length, device):
    mask = torch.rand(length, length, device=device) > 0.2
    mask[-1], mask[:, -1] = False, False
    return mask


@pytest.mark.parametrize(
    ("node", "transpose_bias", "dtype"),
    [("starting", False, torch.bfloat16), ("ending", False, torch.float16), ("ending", True, torch.float32)],
)
def test_each_node(device, length, node, transpose_bias, dtype):
    x, weights = (
        torch.randn(length, length, 50, device=device).to(dtype),
        random_weights(50, 2, 24, device, dtype, True),
    )
    check_triangle(x, weights, padded_mask(length, device), node=node, transpose_bias=transpose_bias)


def test_a_width_between_powers_of_two_with_a_large_mean(device, length):
    check_triangle(torch.randn(length, length, 192, device=device) + 3, random_weights(192, 1, 8, device))


@pytest.mark.parametrize("shape", [(2, "N", 1, 1), (1, "N", 16)])
def test_a_batch_with_dropout_and_the_residual(device, length, shape):
    x = torch.randn(2, length, length, 16, device=device)
    scale = (torch.rand([length if size == "N" else size for size in shape], device=device) > 0.25) / 0.75
    check_triangle(x, random_weights(16, 1, 8, device), node="ending", add_input=True, update_scale=scale)


@pytest.mark.parametrize("transpose_bias", [False, True])
def test_low_memory_goes_by_blocks_and_keeps_only_the_inputs(device, length, transpose_bias):
    x, weights = torch.randn(length, length, 16, device=device), random_weights(16, 2, 8, device, biases=True)
    check_triangle(x, weights, padded_mask(length, device), "low", add_input=True, transpose_bias=transpose_bias)
    with on_kernels() as records:
        y = fused_triangle(x.requires_grad_(), weights, memory="low")
    assert sum(launch.name == "attention_finish_kernel" for launch, _ in records) > 1
    inputs = {tensor.data_ptr() for tensor in (x, *weights.values())}
    assert all(saved is None or saved.data_ptr() in inputs for saved in y.grad_fn.saved_tensors)


@pytest.mark.parametrize("memory", [None, "low"])
def test_in_place_on_a_transposed_view(device, length, memory):
    x, weights = torch.randn(length, length, 16, device=device).transpose(0, 1), random_weights(16, 1, 8, device)
    options = {"mask": padded_mask(length, device), "add_input": True, "precision": "bfloat16"}
    expected = fused_triangle(x.contiguous(), weights, **options)
    with on_kernels():
        assert fused_triangle(x, weights, **options, inplace=True, memory=memory) is x
    torch.testing.assert_close(x, expected)


def test_leading_dimensions_that_do_not_merge_and_strided_channels(device):
    x = torch.randn(2, 2, 16, 2, 2, device=device).permute(1, 0, 3, 4, 2)
    weights, mask = random_weights(16, 1, 8, device), torch.rand(2, 1, 2, 2, device=device) > 0.3
    expected = plain_triangle(x, weights, mask, node="ending")
    with on_kernels():
        fused_triangle(x, weights, mask, node="ending", inplace=True)
    torch.testing.assert_close(x, expected)


def test_frozen_weights_leave_out_their_kernels(device):
    x, weights = torch.randn(3, 3, 16, device=device), random_weights(16, 1, 8, device)
    with on_kernels() as records:
        ours = with_gradients(lambda x: fused_triangle(x, weights), {"x": x})
    torch.testing.assert_close(ours, with_gradients(lambda x: plain_triangle(x, weights), {"x": x}))
    assert not any("weight_gradient" in launch.name for launch, _ in records)


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"node": "outgoing"}, ValueError, "node is 'outgoing', expected one of 'starting', 'ending'"),
        ({"x": torch.zeros(4, 5, 16)}, ValueError, r"x has shape \(4, 5, 16\), expected \(..., N, N, C\)"),
        ({"mask": torch.ones(4)}, ValueError, r"mask has shape \(4,\), expected \(..., 4, 4\)"),
        ({"update_scale": torch.ones(4, 4)}, ValueError, r"update_scale has shape \(4, 4\)"),
        ({"pair_weight": torch.zeros(3, 16)}, ValueError, r"query_weight has shape \(16, 16\), .* H = 3"),
        ({"key_weight": torch.zeros(8, 16)}, ValueError, r"key_weight has shape \(8, 16\), expected \(16, 16\)"),
        ({"gate_weight": None}, TypeError, "gate_weight is None"),
        ({"pair_weight": None}, TypeError, "pair_weight is a NoneType"),
    ],
)
def test_an_error_names_the_argument(change, error, message):
    weights = {name: change.get(name, weight) for name, weight in random_weights(16, 2, 8, "cpu").items()}
    arguments = {"x": torch.zeros(4, 4, 16)} | {name: value for name, value in change.items() if name not in weights}
    with pytest.raises(error, match=message):
        fused_triangle(weights=weights, **arguments)

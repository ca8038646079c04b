"""What only a card can show: real widths, memory, and the longest sequences."""

import pytest
import torch
from support.accuracy import relative_error
from support.attention import (
    check_triangle,
    fused_triangle,
    on_kernels,
    plain_attention,
    random_weights,
    with_gradients,
)

pytestmark = pytest.mark.gpu


@pytest.mark.parametrize(
    ("width", "heads", "head_size", "memory"), [(128, 4, 32, "low"), (64, 4, 16, None), (256, 8, 32, None)]
)
def test_the_models_widths(device, width, heads, head_size, memory):
    x = torch.randn(2, 150, 150, width, device=device).bfloat16()
    weights, mask = (
        random_weights(width, heads, head_size, device, torch.bfloat16),
        torch.rand(2, 150, 150, device=device),
    )
    check_triangle(x, weights, mask > 0.2, memory, node="ending", add_input=True, update_scale=mask[:, :1, :, None])


@pytest.mark.parametrize(("memory", "inference", "training"), [(None, 2.5, 6), ("low", 1, 3)])
def test_peak_memory_in_pair_tensors_and_the_same_bits(device, memory, inference, training):
    tensors = {"x": torch.randn(512, 512, 128, device=device), **random_weights(128, 4, 32, device)}
    upstream = torch.randn_like(tensors["x"]).bfloat16()

    @torch.autocast("cuda", torch.bfloat16)
    def forward(x, **weights):
        return fused_triangle(x, weights, memory=memory)

    for call, limit in (
        (lambda: forward(**tensors), inference),
        (lambda: with_gradients(forward, tensors, None, upstream), training),
    ):
        first = call()
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_allocated()
        second = call()
        assert torch.cuda.max_memory_allocated() - before <= limit * tensors["x"].nbytes
        torch.testing.assert_close(first, second, rtol=0, atol=0)


@pytest.mark.parametrize(("length", "inplace"), [(4097, False), (10_000, True)])
def test_the_last_row_of_a_long_sequence_is_right(device, length, inplace):
    torch.cuda.empty_cache()
    if torch.cuda.mem_get_info()[0] < 70 << 30:
        pytest.skip("needs 70 GiB")
    x, weights = torch.randn(length, length, 128, device=device), random_weights(128, 4, 32, device)

    def mapped(name, pairs):
        z = torch.nn.functional.layer_norm(pairs, (128,), weights["norm_weight"], weights["norm_bias"])
        return z @ weights[f"{name}_weight"].T

    q, k, v = (mapped(name, x[-1]).view(length, 4, 32).transpose(0, 1) for name in ("query", "key", "value"))
    attended = plain_attention(q[:, -64:], k, v, mapped("pair", x[-64:]).movedim(-1, 0)).transpose(0, 1).flatten(1)
    expected = (mapped("gate", x[-1, -64:]).sigmoid() * attended) @ weights["out_weight"].T
    with on_kernels() if not inplace else torch.no_grad():
        y = fused_triangle(x, weights, inplace=inplace, precision="bfloat16")
    assert relative_error(y[-1, -64:], expected) < 2e-2

"""`trinorm.nn.TriangleAttention`."""

import pytest
import torch
from support.attention import on_kernels, plain_triangle

from trinorm.nn import TriangleAttention


def test_it_starts_as_alphafolds():
    module = TriangleAttention(256, 2, 64, bias=True, device="meta").to_empty(device="cpu")
    module.reset_parameters()
    state = module.state_dict()
    assert [name for name in state if name.endswith("bias")] == ["norm.bias", "gate.bias", "out.bias"]
    for name in ("query", "key", "value"):
        assert state.pop(f"{name}.weight").std().item() == pytest.approx((2 / (256 + 128)) ** 0.5, rel=0.02)
    assert state.pop("pair.weight").std().item() == pytest.approx(256**-0.5, rel=0.1)
    for name, tensor in state.items():
        assert (tensor == (name in ("norm.weight", "gate.bias"))).all(), name


@pytest.mark.parametrize("is_hooked", [False, True])
def test_it_runs_the_kernels_with_its_options_and_calls_a_hooked_child(device, is_hooked):
    options, seen = {"node": "ending", "transpose_bias": True}, []
    module = TriangleAttention(12, 2, 8, bias=True, device=device, **options)
    for parameter in module.parameters():
        torch.nn.init.normal_(parameter, std=0.4)
    if is_hooked:
        module.pair.register_forward_hook(lambda child, inputs, output: seen.append(output.shape))
    x, mask = torch.randn(3, 3, 12, device=device), torch.rand(3, 3, device=device) > 0.3
    with on_kernels():
        y = module(x, mask)
    weights = {name.replace(".", "_"): tensor for name, tensor in module.state_dict().items()}
    torch.testing.assert_close(y, plain_triangle(x, weights, mask, **options))
    assert seen == [(3, 3, 2)] * is_hooked


@pytest.mark.parametrize("bad", [{"dim": 0}, {"heads": 0}, {"head_dim": 129}, {"node": "end"}, {"memory": "high"}])
def test_a_bad_argument_is_named(bad):
    with pytest.raises(ValueError, match=f"^{next(iter(bad))} is"):
        TriangleAttention(**{"dim": 4} | bad)

"""`nn.Transition`. What it shares with the other fused modules is tested with `TriangleMultiplication`."""

import pickle

import pytest
import torch
from support.transitions import definition

import trinorm
from trinorm.runtime.plan.launch import recording


@pytest.mark.parametrize(
    ("options", "linears"),
    [
        ({}, "gate up down"),
        ({"activation": "relu"}, "up down"),
        ({"activation": "relu", "gated": True}, "gate up down"),
    ],
)
def test_fused_and_with_a_hook_on_a_child(device, options, linears):
    module = trinorm.nn.Transition(12, 20, 7, bias=True, eps=0.1, device=device, **options)
    assert [name for name, _ in module.named_children()] == ["norm", *linears.split()]
    weights = {name.replace(".", "_"): torch.nn.init.normal_(p, std=0.5) for name, p in module.named_parameters()}
    x, mask, calls = torch.randn(3, 5, 12, device=device), torch.rand(3, 5, device=device) > 0.3, []
    expected = definition(x, mask, activation=module.activation, eps=0.1, **weights)
    with recording() as records:
        torch.testing.assert_close(module(x, mask), expected)
    assert records
    module.up.register_forward_hook(lambda *_: calls.append(1))
    torch.testing.assert_close(module(x, mask), expected)
    assert calls == [1]


def test_it_starts_as_zero_and_four_times_as_wide(device):
    module = pickle.loads(pickle.dumps(trinorm.nn.Transition(32, device=device)))
    assert (module.up.weight.shape, module.down.weight.shape, module.up.bias) == ((128, 32), (32, 128), None)
    assert module.gate.weight.std().item() == pytest.approx((2 / 32) ** 0.5, rel=0.05)
    assert not module(torch.randn(3, 32, device=device)).any()


@pytest.mark.parametrize("options", [{"hidden_dim": 0}, {"out_dim": -1}, {"activation": "gelu"}])
def test_bad_options(options):
    with pytest.raises(ValueError, match=f"^{next(iter(options))} is"):
        trinorm.nn.Transition(8, **options)

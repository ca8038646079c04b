"""The modules for an alignment. What they share with the other fused ones is tested with `TriangleMultiplication`."""

import pickle

import pytest
import torch
from support.msa import plain_average, plain_outer

from trinorm.nn import OuterProductMean, PairWeightedAverage
from trinorm.runtime.plan.launch import recording


@pytest.mark.parametrize(
    ("kind", "options"),
    [
        (OuterProductMean, {"min_count": 2.0}),
        (OuterProductMean, {"count_offset": 0.5, "divide_bias": True}),
        (PairWeightedAverage, {"mask_penalty": 2.0}),
    ],
)
def test_zero_at_first_then_fused_and_with_a_hook_on_a_child(device, kind, options):
    module = pickle.loads(pickle.dumps(kind(12, 3, 2, bias=True, eps=0.1, device=device, **options)))
    m, z, mask, calls = torch.randn(5, 5, 12), torch.randn(5, 5, 3), (torch.rand(5, 5) > 0.3).float(), []
    plain, inputs = (plain_outer, (m, mask)) if kind is OuterProductMean else (plain_average, (m, z, mask))
    inputs = [each.to(device) for each in inputs]
    assert not module.out.weight.any() and not module.out.bias.any()
    weights = {name.replace(".", "_"): torch.nn.init.normal_(p, std=0.5) for name, p in module.named_parameters()}
    expected = plain(*inputs, eps=0.1, **options, **weights)
    with recording() as records:
        torch.testing.assert_close(module(*inputs), expected)
    assert records
    module.out.register_forward_hook(lambda *_: calls.append(1))
    torch.testing.assert_close(module(*inputs), expected)
    assert calls == [1]

"""What the contract test's cases leave out: the range of split operands, and training."""

import pytest
import torch

from trinorm.ops.pair_bias_attention import cases, reference
from trinorm.ops.pair_bias_attention.api import PAIR_BIAS_ATTENTION, pair_bias_attention
from trinorm.ops.pair_bias_attention.weights import AttentionWeights
from trinorm.runtime.plan.launch import recording
from trinorm.runtime.verify.random_pass import draw, relative_error, widened


def fused(inputs, kernel):
    tensors = (inputs["x"], inputs["pair"], AttentionWeights.among(inputs), inputs["mask"])
    with recording() as records:
        y = pair_bias_attention(*tensors, heads=1, eps=1e-5, precision="ieee")
    assert kernel in {launch.name for launch, _ in records}
    return y


def exact(inputs):
    options = reference.Options(1, 1e-5, "ieee", torch.float32)
    return reference.pair_bias_attention(*widened(inputs, options, torch.float64))["y"]


def test_split_operands_have_the_range_of_fp32(device):
    """Each row and each output channel has a scale of its own, far outside that of fp16."""
    inputs = draw(PAIR_BIAS_ATTENTION, cases.case((3, 2), 16, 1), device)
    rows, channels = (torch.logspace(-12, 12, count, device=device) for count in (3, 16))
    inputs["x"] *= rows[:, None, None]
    inputs["out_weight"] *= channels[:, None]
    for name in ("key_weight", "gate_weight"):
        inputs[name].zero_()
    scales = (rows[:, None, None] * channels).double()
    assert relative_error(fused(inputs, "projection_kernel") / scales, exact(inputs) / scales) < 1e-6


@pytest.mark.parametrize("norm", ["norm", "pair_norm"])
def test_a_norms_bias_without_its_weight_is_refused(norm, device):
    case = cases.case((1, 3), 16, 1, optional=[f"{norm}_bias"])
    with pytest.raises(ValueError, match=f"^{norm}_bias is given, expected None since {norm}_weight is None"):
        PAIR_BIAS_ATTENTION.settle(draw(PAIR_BIAS_ATTENTION, case, device), None, case.arguments)


def test_training_runs_on_the_kernels_of_attention(device):
    inputs = draw(PAIR_BIAS_ATTENTION, cases.case((1, 2, 3), 16, 1, optional=["pair_weight"], pair=4), device)
    leaves = [tensor.requires_grad_() for name, tensor in inputs.items() if tensor is not None and name != "mask"]
    upstream = torch.randn_like(inputs["x"])

    def gradients(y):
        return torch.cat([each.flatten() for each in torch.autograd.grad(y, leaves, upstream.to(y.dtype))])

    assert relative_error(gradients(fused(inputs, "attention_kernel")), gradients(exact(inputs))) < 2e-6

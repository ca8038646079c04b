"""What the contract test's cases leave out: broadcasting, stacks, runs and training."""

import pytest
import torch
from support.accuracy import assert_as_accurate

from trinorm.ops.diffusion_transformer import cases, reference
from trinorm.ops.diffusion_transformer.api import DIFFUSION_TRANSFORMER, diffusion_layer
from trinorm.ops.diffusion_transformer.weights import LayerWeights
from trinorm.runtime.plan.launch import recording
from trinorm.runtime.verify.random_pass import draw, relative_error, widened

OPTIONS = reference.Options(1, 1e-5, "ieee", torch.float32)


def call(inputs):
    tensors = (inputs["x"], inputs["condition"], inputs["pair"], LayerWeights.among(inputs), inputs["mask"])
    return diffusion_layer(
        *tensors, keys=inputs["keys"], update_mask=inputs["update_mask"], heads=1, eps=1e-5, precision="ieee"
    )


def fused(inputs, kernel="projection_kernel"):
    with recording() as records:
        y = call(inputs)
    assert kernel in {launch.name for launch, _ in records}
    return y


def exact(inputs):
    return reference.diffusion_transformer(*widened(inputs, OPTIONS, torch.float64))["y"]


def layer(device, rows=(1, 3), **keywords):
    return draw(DIFFUSION_TRANSFORMER, cases.case(rows, 16, 1, condition=8, **keywords), device)


@pytest.mark.parametrize("shared", [(2, 1, 2), (1, 2, 1)], ids=str)
def test_any_leading_dimensions_may_be_shared(shared, device):
    inputs = layer(device, (2, 2, 2, 3))
    inputs |= {
        name: torch.randn(*shared, 3, *end, device=device) for name, end in (("condition", [8]), ("pair", [3, 1]))
    }
    inputs["update_mask"] = torch.tensor([True, False, True], device=device)
    # Sums this short do not hide the two bits that split operands lack.
    assert_as_accurate(fused(inputs), reference.diffusion_transformer(inputs, OPTIONS)["y"], exact(inputs), ulps=4)


def test_hidden_blocks_far_beyond_fp16_each_keep_their_scale_through_shares(device):
    inputs, sizes = layer(device), 1e12 * 4.0 ** torch.arange(8, device=device).repeat_interleave(64)
    activated, up, down = torch.randn(3, 512, 16, device=device) / 4
    inputs |= {"activated_weight": activated, "up_weight": up * sizes[:, None], "down_weight": down.T / sizes}
    with recording() as records:
        y = call(inputs)
    assert records[-1][0].settings["SHARES"] == 2
    assert_as_accurate(y, reference.diffusion_transformer(inputs, OPTIONS)["y"], exact(inputs))


def test_a_nan_stays_in_its_own_sample(device):
    inputs = layer(device, (2, 3))
    inputs["x"][1, 0, 0] = torch.nan
    inputs["mask"].fill_(1)
    y = fused(inputs)
    assert y[0].isfinite().all() and y[1].isnan().all()


@pytest.mark.gpu
def test_a_call_allocates_only_its_result_and_one_workspace(device):
    inputs = layer(device, (2, 70), optional=["third_weight"], keys=50)
    watched, before = fused(inputs), torch.cuda.memory_stats()["allocation.all.allocated"]
    y = call(inputs)
    assert torch.cuda.memory_stats()["allocation.all.allocated"] - before == 2
    assert torch.equal(y, watched)


def test_training_runs_on_the_kernels_of_attention(device):
    inputs = layer(device, (1, 2, 3), optional=["third_weight"])
    leaves = [tensor.requires_grad_() for name, tensor in inputs.items() if tensor is not None and name != "mask"]
    upstream = torch.randn_like(inputs["x"])

    def gradients(y):
        return torch.cat([each.flatten() for each in torch.autograd.grad(y, leaves, upstream.to(y.dtype))])

    assert relative_error(gradients(fused(inputs, "attention_kernel")), gradients(exact(inputs))) < 2e-6


@pytest.mark.parametrize(
    "name, shape", [("pair", (1, 3, 4, 1)), ("pair", (1, 3, 3, 2)), ("condition", (2, 3, 8)), ("keys", (1, 3, 5))]
)
def test_a_wrong_shape_is_named(name, shape, device):
    with pytest.raises(ValueError, match=f"^{name} has shape"):
        fused(layer(device) | {name: torch.zeros(shape, device=device)})

"""Gated and grouped norms, against float64."""

import itertools

import pytest
import torch
import torch.nn.functional as F
from support.accuracy import assert_as_accurate
from support.norms import CENTERS, by_formula, by_torch, draw

import trinorm
from trinorm.ops.norm.triton.configs import Config
from trinorm.runtime.plan.launch import recording

CONFIGS = {
    "chunks": Config(4, 16, 1, stages=3),
    "streamed": Config(8, 16, 1, streamed=True, programs_per_sm=0),
    "segments": Config(16, 16, 1, streamed=True, programs_per_sm=2),
}


def check(function, x, gate, weight=None, bias=None, *, first=False, activation="silu", offset=0.0):
    """Judges the result and each gradient. Returns the launches."""
    tensors = {"input": x, "gate": gate, "weight": weight, "bias": bias}
    tensors = {name: tensor for name, tensor in tensors.items() if tensor is not None}
    upstream = torch.randn_like(x)

    def with_gradients(norm, dtype=None):
        given = {name: t.detach().to(dtype or t.dtype).requires_grad_(t.requires_grad) for name, t in tensors.items()}
        y, leaves = norm(**given), {name: tensor for name, tensor in given.items() if tensor.requires_grad}
        gradients = torch.autograd.grad(y, list(leaves.values()), upstream.to(y.dtype))
        return {"output": y.detach(), **dict(zip(leaves, gradients, strict=True))}

    def unfused(norm):
        def run(input, gate=None, weight=None, bias=0):
            opening = 1 if gate is None else getattr(F, activation)(gate)
            y = norm(input * opening if first else input, 1, None, None, 1e-5, CENTERS[function])
            return (y * (1 if weight is None else weight + offset) + bias) * (1 if first else opening)

        return run

    options = {"eps": 1e-5, "gate_first": first, "gate_activation": activation, "weight_offset": offset}
    with recording() as records:
        actual = with_gradients(lambda **t: getattr(trinorm, function)(**t, normalized_shape=x.shape[-1], **options))
    eager, exact = with_gradients(unfused(by_torch), torch.float32), with_gradients(unfused(by_formula), torch.float64)
    for name, value in actual.items():
        assert_as_accurate(value, eager[name].to(tensors.get(name, x).dtype), exact[name], name=name)
    return records


def names(records):
    return [launch.name for launch, _ in records]


@pytest.mark.parametrize("config", CONFIGS.values(), ids=CONFIGS)
@pytest.mark.parametrize("first", [False, True])
@pytest.mark.parametrize(
    ("function", "activation", "dtype", "groups"),
    [("rms_norm", "silu", torch.bfloat16, ()), ("layer_norm", "sigmoid", torch.float32, (3,))],
)
def test_every_kernel(function, activation, dtype, groups, first, config, force_config, device):
    force_config(config)
    x, gate = (draw(5 if groups else 13, *groups, 24, device=device, dtype=dtype) for _ in range(2))
    vectors = [draw(*groups, 24, device=device) for _ in range(1 + CENTERS[function])]
    ran = names(check(function, x, gate, *vectors, first=first, activation=activation, offset=1.0))
    assert ("norm_streamed_backward" if config.streamed else "norm_backward") in ran
    assert ("norm_segment_moments" in ran) == (config is CONFIGS["segments"])


@pytest.mark.parametrize("first", [False, True])
def test_a_gate_sliced_from_a_projection_takes_one_kernel_each_way(first, device):
    x, packed = draw(2, 3, 32, device=device), draw(2, 3, 80, device=device)
    records = check("rms_norm", x, packed[..., 16:48], first=first)
    assert names(records) == ["norm_forward", "norm_backward"]
    assert records[0][1][2].data_ptr() == packed[..., 16:].data_ptr()


@pytest.mark.parametrize(("wanted", "first"), list(itertools.product(range(3), (False, True))))
def test_one_gradient_alone(wanted, first, device):
    tensors = [draw(*shape, device=device, grad=at == wanted) for at, shape in enumerate([(5, 16), (5, 16), (16,)])]
    assert "norm_backward" in names(check("rms_norm", *tensors, first=first))


def test_groups_need_no_gate_and_views_may_be_transposed(device):
    x, weight = draw(16, 2, 45, device=device).permute(2, 1, 0), draw(2, 16, device=device)
    assert "norm_backward" in names(check("rms_norm", x, None, weight))
    assert "norm_backward" in names(
        check("layer_norm", x, draw(16, 2, 45, device=device).permute(2, 1, 0), None, weight)
    )


@pytest.mark.filterwarnings("ignore:overflow")
@pytest.mark.parametrize(("first", "activation"), [(False, "sigmoid"), (True, "silu")])
def test_saturated_gates(first, activation, device):
    gate = torch.tensor([-1e4, -100, -20, 0, 1, 20, 100, 1e4], device=device).repeat(3, 2).bfloat16().requires_grad_()
    x = draw(3, 16, device=device, dtype=torch.bfloat16)
    assert check("rms_norm", x, gate, first=first, activation=activation)


@pytest.mark.parametrize("first", [False, True])
def test_shifted_rows(first, force_config, device):
    force_config(Config(2, 256, 1))
    x, gate = (draw(11, 387, device=device, dtype=torch.bfloat16) for _ in range(2))
    records = check("layer_norm", x, gate, draw(387, device=device), draw(387, device=device), first=first)
    assert [launch.settings["SHIFTED"] for launch, _ in records[:2]] == [True, True]


@pytest.mark.parametrize("first", [False, True])
def test_second_derivatives(first):
    tensors = [draw(*shape, device="cpu", dtype=torch.float64) for shape in [(2, 2, 3), (2, 2, 3), (2, 3), (2, 3)]]

    def norm(x, gate, weight, bias):
        return trinorm.layer_norm(x, 3, weight, bias, gate=gate, gate_first=first)

    narrow = [tensor.detach().float().requires_grad_() for tensor in tensors]

    def second(leaves):
        gradients = torch.autograd.grad(norm(*leaves).square().sum(), leaves, create_graph=True)
        return torch.autograd.grad(sum(each.square().sum() for each in gradients), leaves)

    # In fp32 the first pass is the kernels', and in float64 it is all autograd's.
    torch.testing.assert_close(second(narrow), second(tensors), rtol=1e-3, atol=1e-3, check_dtype=False)


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ({"gate": torch.ones(8)}, r"gate has shape \(8,\), expected \(4, 2, 8\)"),
        ({"gate": torch.ones(4, 2, 8, dtype=torch.int32)}, "gate has dtype torch.int32"),
        ({"gate": torch.ones(4, 2, 8), "gate_activation": "gelu"}, "gate_activation is 'gelu'"),
        ({"weight": torch.ones(4, 8)}, r"weight has shape \(4, 8\), expected \(2, 8\)"),
    ],
)
def test_bad_arguments(arguments, cause):
    with pytest.raises((TypeError, ValueError), match=cause):
        trinorm.rms_norm(torch.ones(4, 2, 8), 8, **arguments)


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("shape", "first"), [((70001, 128), False), ((1201, 4096), True), ((1201, 8, 1024), True), ((301, 12288), False)]
)
def test_many_rows(shape, first):
    x, gate = (draw(*shape, device="cuda", dtype=torch.bfloat16) for _ in range(2))
    assert check("rms_norm", x, gate, draw(*shape[1:], device="cuda"), first=first)

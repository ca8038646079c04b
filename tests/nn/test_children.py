"""Every module honours a child that is wrapped, hooked or replaced, and stays fused under LoRA."""

import contextlib
import copy
from unittest import mock

import pytest
import torch
from support.patching import assert_same, output_and_gradients, randomized
from torch import nn

import trinorm

MODULES = {
    "outgoing": lambda: trinorm.nn.TriangleMultiplication(16, 8, bias=True, eps=1e-2),
    "incoming": lambda: trinorm.nn.TriangleMultiplication(16, direction="incoming", gate="before"),
}


@pytest.fixture(params=MODULES)
def module(request, isolated, monkeypatch, device):
    if device.type == "cpu":
        monkeypatch.setenv("TRINORM_BACKEND", "torch")
    return randomized(MODULES[request.param]()).to(device)


@pytest.fixture
def inputs(device):
    return torch.randn(2, 5, 5, 16, device=device), torch.rand(2, 5, 5, device=device) > 0.3


@contextlib.contextmanager
def fused(module, expected=True):
    with mock.patch.object(type(module), "_fused", autospec=True, side_effect=type(module)._fused) as spy:
        yield
    assert spy.called == expected


def by_children(module, *inputs):
    with nn.modules.module.register_module_forward_hook(lambda *_: None), fused(module, False):
        return output_and_gradients(module, *inputs)


def test_the_children_compute_what_the_operation_does(module, inputs, device):
    x, mask = inputs
    for dtype, autocast in [(x.dtype, None), (torch.bfloat16, None), (x.dtype, torch.float16)]:
        with torch.autocast(device.type, autocast, enabled=autocast is not None):
            with fused(module):
                expected = output_and_gradients(module, x.to(dtype), mask)
            assert_same(
                by_children(module, x.to(dtype), mask), expected, 1e-4 if x.dtype == dtype and not autocast else 0.1
            )


def test_each_child_may_be_hooked_wrapped_or_replaced(module, inputs):
    for name, child in list(module.named_children()):
        doubled = copy.deepcopy(module)
        with torch.no_grad():
            for parameter in doubled.get_submodule(name).parameters():
                parameter.mul_(2)
            expected = doubled(*inputs)
            with child.register_forward_hook(lambda _, args, y: 2 * y):
                assert_same(module(*inputs), expected)
            for other in (nn.Sequential(doubled.get_submodule(name)), doubled.get_submodule(name)):
                setattr(module, name, other)
                assert_same(module(*inputs), expected)
            setattr(module, name, child)


def test_epsilon_may_be_set_on_the_module_or_on_a_norm(module, inputs):
    other = copy.deepcopy(module)
    module.eps = 0.5
    for name in other._norms:
        other.get_submodule(name).eps = 0.5
    with fused(module):
        y = module(*inputs)
    assert_same(other(*inputs), y)


def test_offloading(module, inputs, device):
    accelerate = pytest.importorskip("accelerate")
    with torch.no_grad():
        expected = module(*inputs)
        assert_same(accelerate.cpu_offload(module, device)(*inputs), expected)
        accelerate.hooks.remove_hook_from_module(module, recurse=True)
        with fused(module):
            assert_same(module.to(device)(*inputs), expected)


def adapted(module, kind="LoraConfig", **options):
    peft = pytest.importorskip("peft")
    names = [name for name in module._linears if getattr(module, name) is not None]
    return randomized(peft.get_peft_model(module, getattr(peft, kind)(target_modules=names[::2], **options)))


def test_lora_stays_fused(module, inputs):
    model = adapted(module, lora_alpha=4, lora_dropout=0.5).eval()
    expected = by_children(module, *inputs)
    assert any("lora_A" in name for name in expected)
    with fused(module):
        assert_same(output_and_gradients(module, *inputs), expected, 1e-4)
    with model.disable_adapter():
        without = by_children(module, *inputs)["output"]
        with fused(module):
            assert_same(module(*inputs), without)
    assert (without - expected["output"]).abs().max() > 0.1
    model.merge_adapter()
    with fused(module):
        assert_same(module(*inputs), expected["output"])
    with model.disable_adapter():
        assert_same(module(*inputs), without)


def test_lora_compiles_to_one_graph(module, inputs):
    adapted(module)
    torch.compiler.reset()
    with torch.no_grad():
        assert_same(torch.compile(module, fullgraph=True, backend="eager")(*inputs), module(*inputs))


@pytest.mark.parametrize(
    "options", [{"lora_dropout": 0.5}, {"use_dora": True}, {"kind": "IA3Config", "feedforward_modules": []}]
)
def test_other_adapters_are_called(module, inputs, options):
    adapted(module, **options).train()
    with fused(module, False):
        gradients = output_and_gradients(module, *inputs)
    assert gradients.keys() - {"output", "x"} == {name for name, p in module.named_parameters() if p.requires_grad}


def test_a_hooked_triangle_sums_past_the_range_of_fp16(device):
    module = randomized(trinorm.nn.TriangleMultiplication(8, bias=True)).to(device)
    with torch.no_grad():
        module.left.bias.fill_(300), module.right.bias.fill_(300)
        module.out.register_forward_hook(lambda *_: None)
        x = torch.randn(6, 6, 8, device=device)
        expected = module(x)
        assert_same(module.half()(x.half()).float(), expected, 1e-2)

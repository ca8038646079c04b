"""PEFT's adapters and Accelerate's hooks, added before `patch` or after it."""

import copy

import pytest
import torch
from support.folding import boltz_attention, boltz_transition, boltz_update, load
from support.patching import Block, assert_same, ours, output_and_gradients, randomized
from torch import nn

import trinorm

# The module, its children with adapters, its operation, and flags with which its own forward would skip them.
MODULES = {
    "update": (boltz_update, ["p_in", "g_out"], "triangle", {"use_kernels": True}),
    "attention": (boltz_attention, ["linear", "linear_v"], "triangle_attention", {"use_kernels": True}),
    "transition": (boltz_transition, ["fc1", "fc3"], "transition", {"chunk_size": 4}),
}


@pytest.fixture(params=MODULES)
def case(request):
    return MODULES[request.param]


@pytest.fixture(params=["patched first", "adapted first"])
def adapted(request, case, device):
    """A PEFT model, unpatched and patched, and the report."""
    peft, (build, targets, *_) = load("peft"), case

    def both(kind="LoraConfig", **options):
        plain = randomized(nn.ModuleDict({"layer": build()})).to(device)
        patched = copy.deepcopy(plain)
        report = trinorm.patch(patched) if request.param == "patched first" else None
        models = [
            peft.get_peft_model(each, getattr(peft, kind)(target_modules=targets, **options))
            for each in (plain, patched)
        ]
        models[1].load_state_dict(randomized(models[0]).state_dict())
        return models[0].eval(), models[1].eval(), report or trinorm.patch(patched)

    return both


@pytest.fixture
def inputs(case, z, mask):
    return (z,) if case[2] == "transition" else (z, mask)


def test_lora_stays_fused(adapted, case, inputs):
    (plain, patched, _), (*_, operation, flags) = adapted(lora_alpha=4, lora_dropout=0.5), case
    expected = output_and_gradients(plain.layer, *inputs)
    assert any("lora_A" in name for name in expected)
    with ours(operation):
        assert_same(output_and_gradients(patched.layer, *inputs, **flags), expected, 1e-4)
    with torch.no_grad():
        with plain.disable_adapter(), patched.disable_adapter(), ours(operation):
            without = plain.layer(*inputs)
            assert_same(patched.layer(*inputs, **flags), without, 1e-4)
        assert (without - expected["output"]).abs().max() > 0.1
        for merge in (patched.merge_adapter, patched.merge_and_unload):
            merge()
            with ours(operation):
                assert_same(patched.layer(*inputs, **flags), expected["output"], 1e-4)


@pytest.mark.filterwarnings("ignore:Already following adapters")
@pytest.mark.parametrize(
    "options, reason",
    [
        ({"lora_dropout": 0.5}, "dropout"),
        ({"use_dora": True}, "DoRA"),
        ({"kind": "IA3Config", "feedforward_modules": []}, "not LoRA"),
    ],
)
def test_other_adapters_are_called_whatever_the_flags(adapted, case, inputs, options, reason):
    plain, patched, report = adapted(**options)
    results = []
    for model, flags in ((plain, {}), (patched, case[-1])):
        for part in model.modules():
            part.training = isinstance(part, nn.Dropout)
        torch.manual_seed(1)
        with ours():
            results.append(output_and_gradients(model.layer, *inputs, **flags))
    assert_same(*results)
    (given,) = report.fell_back["layer"]
    assert reason in given


def test_lora_compiles_to_one_graph(adapted, case, inputs):
    plain, patched, _ = adapted()
    torch.compiler.reset()
    with torch.no_grad():
        compiled = torch.compile(patched.layer, fullgraph=True, backend="eager")
        assert_same(compiled(*inputs, **case[-1]), plain.layer(*inputs), 1e-4)


@pytest.mark.parametrize("patch_first", [True, False])
def test_accelerates_hooks(z, device, patch_first):
    accelerate = load("accelerate")
    model = randomized(Block()).to(device).requires_grad_(False)
    expected = model(z)
    hooks = [
        (lambda: accelerate.cpu_offload(model, device), ["norm"]),
        (lambda: accelerate.cpu_offload(model, device, preload_module_classes=["Update"]), ["norm", "triangle"]),
        (lambda: accelerate.hooks.attach_align_device_hook(model, device), ["norm", "triangle"]),
    ]
    for attach, fused in hooks:
        if patch_first:
            trinorm.patch(model)
        attach()
        assert list(trinorm.patch(model).switched) == ["update", "norm"]
        with ours(*fused):
            assert_same(model(z), expected)
        accelerate.hooks.remove_hook_from_module(model, recurse=True)
        with ours("norm", "triangle"):
            assert_same(model.to(device)(z), expected)
        trinorm.unpatch(model)
        with ours():
            assert_same(model(z), expected)

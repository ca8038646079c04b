"""The real diffusion layers and attention with pair bias of Boltz-2, OpenFold 3 and Protenix."""

import functools

import pytest
import torch
from support.folding import WIDTH, load
from support.patching import assert_same, randomized, served, with_patched_copy

import trinorm
from trinorm.runtime.plan.launch import recording

CONDITION, PAIR, HEADS, TOKENS, ATOMS = 12, 6, 2, 5, 11


def normal(*shape):
    return torch.randn(shape)


def keeping(*shape):
    """The last token is padding."""
    return torch.ones(shape).index_fill(-1, torch.tensor(shape[-1] - 1), 0)


def boltz_trunk():
    module = load("boltz.model.layers.attentionv2").AttentionPairBias(WIDTH, PAIR, HEADS)
    s = normal(2, TOKENS, WIDTH)
    return module, {"s": s, "z": normal(2, TOKENS, TOKENS, PAIR), "mask": keeping(2, TOKENS), "k_in": s}


def boltz_1_trunk():
    module = load("boltz.model.layers.attention").AttentionPairBias(WIDTH, PAIR, HEADS)
    return module, {"s": normal(2, TOKENS, WIDTH), "z": normal(2, TOKENS, TOKENS, PAIR), "mask": keeping(2, TOKENS)}


def boltz_tokens():
    layers = load("boltz.model.modules.transformersv2")
    module = layers.DiffusionTransformer(2, HEADS, WIDTH, CONDITION, post_layer_norm=True)
    rows = {"a": normal(4, TOKENS, WIDTH), "s": normal(4, TOKENS, CONDITION), "mask": keeping(4, TOKENS)}
    return module, {**rows, "bias": normal(2, TOKENS, TOKENS, 2 * HEADS), "multiplicity": 2}


def boltz_atoms():
    layers, encoders = load("boltz.model.modules.transformersv2"), load("boltz.model.modules.encodersv2")
    module = layers.AtomTransformer(4, 8, depth=1, heads=HEADS, dim=WIDTH, dim_single_cond=CONDITION)
    matrix = encoders.get_indexing_matrix(3, 4, 8, torch.get_default_device())
    to_keys = functools.partial(encoders.single_to_keys, indexing_matrix=matrix, W=4, H=8)
    rows = {"q": normal(2, 12, WIDTH), "c": normal(2, 12, CONDITION), "mask": keeping(2, 12)}
    return module, {**rows, "bias": normal(1, 3, 4, 8, HEADS), "to_keys": to_keys, "multiplicity": 2}


def openfold3_trunk():
    layers = load("openfold3.core.model.layers.attention_pair_bias")
    module = layers.AttentionPairBias(WIDTH, WIDTH, WIDTH, WIDTH, PAIR, 8, HEADS)
    return module, {"a": normal(2, TOKENS, WIDTH), "z": normal(2, TOKENS, TOKENS, PAIR), "mask": keeping(2, TOKENS)}


def openfold3_stack(*windows):
    layers = load("openfold3.core.model.layers.diffusion_transformer")
    return layers.DiffusionTransformer(WIDTH, CONDITION, PAIR, 8, HEADS, 1, 2, *windows, 1e9)


def openfold3_tokens():
    rows = {"a": normal(1, 2, TOKENS, WIDTH), "s": normal(1, 1, TOKENS, CONDITION), "mask": keeping(1, 1, TOKENS)}
    return openfold3_stack(None, None), {**rows, "z": normal(1, 1, TOKENS, TOKENS, PAIR)}


def openfold3_atoms():
    rows = {"a": normal(1, 2, ATOMS, WIDTH), "s": normal(1, 1, ATOMS, CONDITION), "mask": torch.ones(1, 1, ATOMS)}
    return openfold3_stack(4, 8), {**rows, "z": normal(1, 1, 3, 4, 8, PAIR)}


def protenix_trunk():
    module = load("protenix.model.modules.transformer").AttentionPairBias(False, True, HEADS, WIDTH, c_z=PAIR)
    return module, {"a": normal(TOKENS, WIDTH), "s": None, "z": normal(TOKENS, TOKENS, PAIR)}


def protenix_tokens():
    module = load("protenix.model.modules.transformer").DiffusionTransformer(WIDTH, CONDITION, PAIR, 1, HEADS)
    rows = {"a": normal(2, TOKENS, WIDTH), "s": normal(2, TOKENS, CONDITION)}
    return module, {**rows, "z": normal(1, TOKENS, TOKENS, PAIR)}


def protenix_tokens_with_fusion():
    module, inputs = protenix_tokens()
    return module, {**inputs, "z": normal(1, PAIR, TOKENS, TOKENS), "enable_efficient_fusion": True}


def protenix_atoms():
    module = load("protenix.model.modules.transformer").AtomTransformer(WIDTH, PAIR, 1, HEADS, 4, 8)
    return module, {"q": normal(2, ATOMS, WIDTH), "c": normal(1, ATOMS, WIDTH), "p": normal(1, 3, 4, 8, PAIR)}


FAMILIES = [
    *(boltz_trunk, boltz_1_trunk, boltz_tokens, boltz_atoms),
    *(openfold3_trunk, openfold3_tokens, openfold3_atoms),
    *(protenix_trunk, protenix_tokens, protenix_tokens_with_fusion, protenix_atoms),
]


@pytest.fixture(autouse=True)
def exact_convolutions():
    with torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
        yield


def built(family, device, **options):
    with device:
        module, inputs = family()
    module = randomized(module).to(device).eval()
    patched, report = with_patched_copy(module, **options)
    assert not report.skipped, report
    return patched, module, inputs, report


def gradients(module, inputs):
    inputs = {
        name: value.detach().requires_grad_(name != "mask") if torch.is_tensor(value) else value
        for name, value in inputs.items()
    }
    leaves = {name: value for name, value in inputs.items() if getattr(value, "requires_grad", False)}
    leaves |= dict(module.named_parameters())
    y = module.train()(**inputs)
    found = torch.autograd.grad(y.square().sum(), list(leaves.values()), materialize_grads=True)
    return {"output": y, **dict(zip(leaves, found, strict=True))}


@pytest.mark.parametrize("family", FAMILIES)
def test_outputs_gradients_and_dtypes(family, device, monkeypatch):
    patched, module, inputs, report = built(family, device)
    with torch.no_grad(), monkeypatch.context() as scope, recording() as records:
        scope.setenv("TRINORM_BACKEND", "triton")
        assert_same(patched(**inputs), module(**inputs))
    assert {"pair_bias_kernel", "halves_kernel"} <= {launch.name for launch, _ in records}
    with torch.no_grad(), torch.autocast(device.type, torch.bfloat16):
        assert_same(patched(**inputs), module(**inputs), 5e-2)
    assert_same(gradients(patched, inputs), gradients(module, inputs), 1e-4)
    assert served(report) and not report.fell_back, report.summary()


@pytest.mark.parametrize(
    "family", [boltz_trunk, boltz_1_trunk, boltz_tokens, boltz_atoms, openfold3_trunk, openfold3_tokens]
)
def test_a_fraction_in_the_mask_drops_its_key(family, device):
    patched, module, inputs, report = built(family, device)
    inputs["mask"][..., 1::2] = 0.5
    with torch.no_grad():
        assert_same(patched(**inputs), module(**inputs))
    assert served(report) and not report.fell_back


@pytest.mark.filterwarnings("ignore:.*CUDA is not available")
@pytest.mark.parametrize("family", [openfold3_trunk, openfold3_tokens, openfold3_atoms])
def test_openfold_3s_high_precision_attention_is_never_narrowed(family, device):
    patched, module, inputs, report = built(family, device)
    inputs["use_high_precision_attention"] = True
    with torch.no_grad():
        assert_same(patched(**inputs), module(**inputs))
        assert not report.fell_back
        with torch.autocast(device.type, torch.bfloat16):
            assert_same(patched(**inputs), module(**inputs), 2e-2)
    assert "fp32 attention" in str(report.fell_back)


def test_lora_in_the_adaptive_norm_of_a_bf16_atom_layer(device):
    peft = load("peft")
    patched, module, inputs, report = built(boltz_atoms, device)
    inputs = {name: value.bfloat16() if torch.is_tensor(value) else value for name, value in inputs.items()}
    # Boltz's own makes windows by a product with an fp32 matrix.
    inputs["to_keys"] = lambda rows: rows.view(2, 3, 4, -1).repeat(1, 1, 2, 1)
    for each in (patched, module):
        torch.manual_seed(2)
        peft.get_peft_model(each.bfloat16(), peft.LoraConfig(target_modules=["s_scale"], init_lora_weights=False))
    with torch.no_grad():
        assert_same(patched(**inputs), module(**inputs), 5e-2)
    assert served(report) and not report.fell_back


def test_precision_reaches_the_layers(device):
    patched, module, inputs, _ = built(boltz_tokens, device, precision="bfloat16")
    with torch.no_grad():
        assert_same(patched(**inputs), module(**inputs), 5e-2)
        assert not torch.allclose(patched(**inputs), module(**inputs), atol=1e-4)


def test_new_weights_and_hooks_are_seen(device):
    patched, module, inputs, report = built(boltz_tokens, device)
    with torch.no_grad():
        patched(**inputs)
        for each in (patched, module):
            each.layers[0].transition.b_to_a.weight.data.mul_(3)
            each.layers[1].pair_bias_attn.proj_v.register_forward_hook(lambda layer, args, y: 2 * y)
        assert_same(patched(**inputs), module(**inputs))
    assert "hooked" in report.summary()


def test_it_compiles_as_one_graph(device):
    patched, module, inputs, _ = built(boltz_tokens, device)
    with torch.no_grad():
        assert_same(torch.compile(patched, fullgraph=True, backend="aot_eager")(**inputs), module(**inputs))


def test_a_layer_that_computes_something_else_is_left_alone():
    module, _ = boltz_tokens()
    module.layers[0].transition.output_projection[1] = torch.nn.Tanh()
    module.layers[1].transition.adaln.a_norm.eps = 1e-3
    report = trinorm.patch(module)
    assert "runs tanh" in report.skipped["layers.0"] and "layer_norm with 0.001" in report.skipped["layers.1"]

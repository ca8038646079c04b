"""The real layers of the folding models. Each test skips where its package is absent."""

import copy
import functools
import os
from types import SimpleNamespace

import pytest
import torch
from support.patching import assert_same, kernels, ours, output_and_gradients, randomized, with_patched_copy

import trinorm

WIDTH, LENGTH = 16, 6
# Protenix would otherwise compile a CUDA extension on import.
os.environ.setdefault("LAYERNORM_TYPE", "torch")
load = functools.partial(pytest.importorskip, exc_type=ImportError)


def boltz(direction):
    return getattr(load("boltz.model.layers.triangular_mult"), f"TriangleMultiplication{direction}")(WIDTH)


def openfold3(direction, variant=""):
    layers = load("openfold3.core.model.layers.triangular_multiplicative_update")
    return getattr(layers, f"{variant}TriangleMultiplication{direction}")(WIDTH, WIDTH // 2 if variant else WIDTH)


def protenix(direction):
    return getattr(load("protenix.model.triangular.triangular"), f"TriangleMultiplication{direction}")(WIDTH, 2 * WIDTH)


def esmfold(direction):
    layer = load("transformers.models.esm.modeling_esmfold").EsmFoldTriangleMultiplicativeUpdate
    return layer(SimpleNamespace(pairwise_state_dim=WIDTH), direction == "Outgoing")


def esmfold2(direction):
    layer = load("transformers.models.esmfold2.modeling_esmfold2").EsmFold2TriangleMultiplicativeUpdate
    return layer(SimpleNamespace(pairwise_hidden_size=WIDTH, chunk_size=4), direction == "Outgoing")


def openfold3_fused(direction):
    return openfold3(direction, "Fused")


WITH_FLAGS = [openfold3, openfold3_fused, protenix, esmfold]


@pytest.fixture
def z(device):
    return torch.randn(2, LENGTH, LENGTH, WIDTH, device=device)


@pytest.fixture
def mask(device):
    return (torch.rand(2, LENGTH, LENGTH, device=device) > 0.2).float()


@pytest.fixture
def pair(device):
    def build(module):
        module = randomized(module).to(device).eval()
        patched, report = with_patched_copy(module)
        assert report.switched and not report.skipped, report
        return patched, module

    return build


@pytest.mark.parametrize("direction", ["Outgoing", "Incoming"])
@pytest.mark.parametrize("family", [boltz, esmfold2, *WITH_FLAGS])
def test_outputs_gradients_and_dtypes(family, direction, pair, z, mask, device):
    patched, module = pair(family(direction))
    with (kernels if direction == "Incoming" else ours)("triangle"):
        assert_same(output_and_gradients(patched, z[:1], mask[:1]), output_and_gradients(module, z[:1], mask[:1]))
    for x in (z, z.bfloat16()):
        with torch.no_grad(), torch.autocast(device.type, torch.bfloat16), ours("triangle"):
            assert_same(patched(x, mask), module(x, mask), 3e-2)


@pytest.mark.filterwarnings("ignore:Using a non-tuple sequence")
@pytest.mark.parametrize("add, direction", [(True, "Outgoing"), (False, "Incoming")])
@pytest.mark.parametrize("family", WITH_FLAGS)
def test_in_place_flags(family, add, direction, pair, z, mask):
    patched, module = pair(family(direction))
    trinorm.patch(patched, memory="low")
    mine, theirs = z.clone(), z.clone()
    with torch.no_grad():
        expected = module(theirs, mask, inplace_safe=True, _add_with_inplace=add)
        with (kernels if family is openfold3 and add else ours)("triangle"):
            actual = patched(mine, mask, inplace_safe=True, _add_with_inplace=add)
    assert_same(actual, expected)
    assert_same(mine, theirs)
    assert (actual is mine) == (expected is theirs)


def test_flags_are_read_by_each_models_own_positions(pair, z, mask):
    patched, module = pair(openfold3("Outgoing"))
    with torch.no_grad():
        update = module(z, mask)
        assert_same(patched(z.clone(), mask, True, False, False, True), z + update)
        assert_same(patched(z.clone(), mask, False, False, False, True), update)
        # The fourth chooses cuEquivariance, with which OpenFold 3 neither adds nor overwrites.
        kept = z.clone()
        assert_same(patched(kept, mask, True, True, False, True), update)
        assert torch.equal(kept, z)

        patched, module = pair(protenix("Outgoing"))
        assert_same(patched(z.clone(), mask, True, True, 4, "cuequivariance"), z + module(z, mask))
        assert_same(patched(kept, mask, True, False, 4, "cuequivariance"), module(z, mask))
        assert torch.equal(kept, z)


def test_in_place_with_gradients_is_the_models_own_business(pair, z, mask):
    patched, module = pair(openfold3("Outgoing"))
    with ours():
        assert_same(patched(z.clone(), mask, inplace_safe=True), module(z.clone(), mask, inplace_safe=True), 0)


def test_template_stacks_and_masks_without_a_batch(pair, z, mask):
    patched, module = pair(protenix("Incoming"))
    with torch.no_grad(), ours("triangle"):
        assert_same(patched(z[:, None], mask[0]), module(z[:, None], mask[0]))
        assert_same(patched(z[0]), module(z[0]))


def test_esmfold2_may_change_its_chunk_size(pair, z, mask):
    patched, module = pair(esmfold2("Outgoing"))
    patched.chunk_size = None
    with torch.no_grad(), ours("triangle"):
        assert_same(patched(z, visibility=mask), module(z, mask))


def test_boltz_needs_no_cuequivariance_for_use_kernels(pair, z, mask):
    patched, module = pair(boltz("Outgoing"))
    with torch.no_grad(), ours("triangle"):
        assert_same(patched(z, mask=mask, use_kernels=True), module(z, mask))


def boltz_layer(z, mask):
    return load("boltz.model.layers.pairformer").PairformerNoSeqLayer(WIDTH, 0.25, 4, 2), (z, mask)


def openfold3_layer(z, mask):
    block = load("openfold3.core.model.latent.base_blocks").PairBlock
    return block(WIDTH, WIDTH, 4, 2, "swiglu", 2, 0.25, False, 1e9), (z, mask)


def protenix_layer(z, mask):
    # The whole Pairformer block imports the rest of Protenix's stack.
    return load("protenix.model.triangular.triangular").TriangleAttention(WIDTH, 4, 2), (z, mask)


def esmfold_layer(z, mask):
    sizes = SimpleNamespace(
        sequence_state_dim=WIDTH, pairwise_state_dim=WIDTH, sequence_head_width=8, pairwise_head_width=8, dropout=0.0
    )
    block = load("transformers.models.esm.modeling_esmfold").EsmFoldTriangularSelfAttentionBlock(sizes)
    return block, (z[:, 0], z, torch.ones_like(mask[:, 0]))


def esmfold2_layer(z, mask):
    sizes = SimpleNamespace(pairwise_hidden_size=WIDTH, pair_transition_intermediate_size=32, chunk_size=None)
    return load("transformers.models.esmfold2.modeling_esmfold2").EsmFold2PairUpdateLayer(sizes), (z, mask)


@pytest.mark.parametrize("family", [boltz_layer, openfold3_layer, protenix_layer, esmfold_layer, esmfold2_layer])
def test_whole_layers(family, pair, z, mask, device):
    layer, inputs = family(z[:1], mask[:1])
    patched, layer = pair(layer)
    operations = ["norm"] if family is protenix_layer else ["norm", "triangle"]
    with (kernels if family in (boltz_layer, protenix_layer) else ours)(*operations):
        assert_same(output_and_gradients(patched, *inputs), output_and_gradients(layer, *inputs), 1e-4)
    with torch.no_grad(), torch.autocast(device.type, torch.bfloat16), ours(*operations):
        assert_same(*({"output": model(*inputs)[-1]} for model in (patched, layer)), 5e-2)


def test_boltz_compiles_to_one_graph(pair, z, mask):
    patched, layer = pair(boltz_layer(z, mask)[0])
    torch.compiler.reset()
    graphs = []
    compiled = torch.compile(patched, fullgraph=True, backend=lambda graph, _: graphs.append(graph) or graph)
    with torch.no_grad():
        assert_same(compiled(z, mask), layer(z, mask), 1e-4)
    assert sum(str(node.target).startswith("trinorm.") for node in graphs[0].graph.nodes) == 2


@pytest.mark.parametrize("patch_first", [True, False])
def test_lora(patch_first, z, mask, device):
    peft = load("peft")
    model = randomized(torch.nn.ModuleDict({"tri_mul": boltz("Outgoing")})).to(device)
    patched = with_patched_copy(model)[0] if patch_first else copy.deepcopy(model)
    with torch.no_grad():
        without = model.tri_mul(z, mask)
    adapted = []
    for each in (model, patched):
        torch.manual_seed(1)
        adapted.append(peft.get_peft_model(each, peft.LoraConfig(target_modules=["p_in"], init_lora_weights=False)))
    if not patch_first:
        assert "p_in is wrapped" in trinorm.patch(patched).skipped["tri_mul"]

    expected = output_and_gradients(model.tri_mul, z, mask)
    assert any("lora_A" in name for name in expected) and (expected["output"] - without).abs().max() > 0.1
    assert_same(output_and_gradients(patched.tri_mul, z, mask), expected)

    adapted[1].merge_and_unload()
    if not patch_first:
        trinorm.patch(patched)
    with torch.no_grad(), ours("triangle"):
        assert_same(patched.tri_mul(z, mask), expected["output"])

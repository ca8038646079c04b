"""The real pair blocks of the folding models."""

from types import SimpleNamespace

import pytest
import torch
from support.folding import WIDTH, load
from support.patching import assert_same, kernels, ours, output_and_gradients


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

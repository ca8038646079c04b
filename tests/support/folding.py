"""Small layers of the real folding models. A test that builds one skips where its package is absent."""

import functools
import os
from types import SimpleNamespace

import pytest
import torch

WIDTH, LENGTH = 16, 6
# Protenix would otherwise compile a CUDA extension on import.
os.environ.setdefault("LAYERNORM_TYPE", "torch")
load = functools.partial(pytest.importorskip, exc_type=ImportError)


def esmfold_layers():
    return load("transformers.models.esm.modeling_esmfold")


def esmfold2_layers():
    return load("transformers.models.esmfold2.modeling_esmfold2")


def boltz_update(direction="Outgoing"):
    return getattr(load("boltz.model.layers.triangular_mult"), f"TriangleMultiplication{direction}")(WIDTH)


def openfold3_update(direction="Outgoing", variant=""):
    layers = load("openfold3.core.model.layers.triangular_multiplicative_update")
    return getattr(layers, f"{variant}TriangleMultiplication{direction}")(WIDTH, WIDTH // 2 if variant else WIDTH)


def openfold3_fused_update(direction="Outgoing"):
    return openfold3_update(direction, "Fused")


def protenix_update(direction="Outgoing"):
    return getattr(load("protenix.model.triangular.triangular"), f"TriangleMultiplication{direction}")(WIDTH, 2 * WIDTH)


def esmfold_update(direction="Outgoing"):
    sizes = SimpleNamespace(pairwise_state_dim=WIDTH)
    return esmfold_layers().EsmFoldTriangleMultiplicativeUpdate(sizes, direction == "Outgoing")


def esmfold2_update(direction="Outgoing"):
    sizes = SimpleNamespace(pairwise_hidden_size=WIDTH, chunk_size=4)
    return esmfold2_layers().EsmFold2TriangleMultiplicativeUpdate(sizes, direction == "Outgoing")


def boltz_attention(starting=True):
    return load("boltz.model.layers.triangular_attention.attention").TriangleAttention(WIDTH, 8, 2, starting)


def openfold3_attention(starting=True):
    return load("openfold3.core.model.layers.triangular_attention").TriangleAttention(WIDTH, 16, 2, starting)


def protenix_attention(starting=True):
    return load("protenix.model.triangular.triangular").TriangleAttention(WIDTH, 8, 1, starting)


def esmfold_attention(starting=True):
    return esmfold_layers().EsmFoldTriangleAttention(WIDTH, 8, 2, starting)


def boltz_transition(out_dim=None):
    return load("boltz.model.layers.transition").Transition(WIDTH, 2 * WIDTH, out_dim)


def openfold3_transition():
    return load("openfold3.core.model.layers.transition").SwiGLUTransition(WIDTH, 2)


def openfold3_relu_transition():
    return load("openfold3.core.model.layers.transition").ReLUTransition(WIDTH, 1)


def protenix_transition():
    return load("protenix.model.modules.primitives").Transition(WIDTH, 2)


def esmfold_transition(dropout=0.0):
    return esmfold_layers().EsmFoldResidueMLP(WIDTH, 2 * WIDTH, dropout)


def esmfold2_transition():
    return esmfold2_layers().EsmFold2Transition(WIDTH, 2 * WIDTH, 4)


# The blocks, each with a function that makes its arguments from a pair representation and its mask.


def boltz_block():
    return load("boltz.model.layers.pairformer").PairformerNoSeqLayer(WIDTH, 0.25, 8, 2), _pairs


def boltz1_block():
    return load("boltz.model.modules.trunk").PairformerLayer(WIDTH, WIDTH, 2, 0.25, 8, 2), _with_single_and_mask


def boltz2_block():
    block = load("boltz.model.layers.pairformer").PairformerLayer(WIDTH, WIDTH, 2, 0.25, 8, 2, v2=True)
    return block, _with_single_and_mask


def boltz1_msa_block():
    block = load("boltz.model.modules.trunk").MSALayer(WIDTH, WIDTH, 0.15, 0.25, 8, 2)
    return block, lambda z, mask: (z, z[:, :3].clone(), mask, mask[:, :3])


def openfold3_block(transition="swiglu", fused=False):
    block = load("openfold3.core.model.latent.base_blocks").PairBlock
    return block(WIDTH, WIDTH, 8, 2, transition, 2, 0.25, fused, 1e9), _pairs


def openfold3_variant_block():
    return openfold3_block("relu", fused=True)


def openfold3_template_block(updates_first=True, checkpoints=False):
    block = load("openfold3.core.model.latent.template_module").TemplatePairBlock
    block = block(WIDTH, WIDTH, 8, 2, "swiglu", 2, 0.25, updates_first, False, checkpoints, 1e9)
    return block, lambda z, mask: (z[None], mask[None])


def openfold3_template_variant_block():
    return openfold3_template_block(updates_first=False)


def protenix_block():
    block = load("protenix.model.modules.pairformer").PairformerBlock(2, WIDTH, WIDTH, WIDTH, 8, 2, 2)
    return block, lambda z, mask: (z[:, 0].clone(), z, mask)


def protenix_template_block():
    """With no single track, no batch and no mask."""
    block = load("protenix.model.modules.pairformer").PairformerBlock(2, WIDTH, 0, 2 * WIDTH, 8, 2, 2)
    return block, lambda z, mask: (None, z[0], None)


def esmfold_block():
    sizes = SimpleNamespace(
        sequence_state_dim=WIDTH, pairwise_state_dim=WIDTH, sequence_head_width=8, pairwise_head_width=8, dropout=0.1
    )
    block = esmfold_layers().EsmFoldTriangularSelfAttentionBlock(sizes)
    return block, lambda z, mask: (z[:, 0].clone(), z, torch.ones_like(mask[:, 0]))


def esmfold2_block():
    sizes = SimpleNamespace(pairwise_hidden_size=WIDTH, pair_transition_intermediate_size=32, chunk_size=None)
    return esmfold2_layers().EsmFold2PairUpdateLayer(sizes), _pairs


def _pairs(z, mask):
    return z, mask


def _with_single_and_mask(z, mask):
    return z[:, 0].clone(), z, mask[:, 0], mask

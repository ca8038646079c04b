"""Small layers of the real folding models. A test that builds one skips where its package is absent."""

import functools
import os
from types import SimpleNamespace

import pytest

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

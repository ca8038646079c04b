"""Boltz-2 as a whole."""

from typing import Any

import torch

from trinorm.patch.layers.whole_model import WholeModel


def _largest(feats: Any) -> tuple[int, torch.device]:
    """The pairs in fp32, or the alignment's one-hot code."""
    *_, sequences, tokens = feats["msa"].shape
    return tokens * max(tokens * 128 * 4, sequences * 33 * 8), feats["msa"].device


BOLTZ_2 = WholeModel(
    "Boltz-2",
    ("input_embedder", "msa_module", "pairformer_module", "diffusion_conditioning"),
    _largest,
    ("confidence_module.pairformer_stack",),
)

"""Boltz-2 as a whole."""

from typing import Any

from trinorm.patch.layers.whole_model import WholeModel


def _largest(feats: Any) -> int:
    """The pairs in fp32, or half of the alignment's one-hot code, of which there is only one."""
    *_, sequences, tokens = feats["msa"].shape
    return int(tokens * max(tokens * 128 * 4, sequences * 33 * 8 // 2))


BOLTZ_2 = WholeModel(
    "Boltz-2", ("input_embedder", "msa_module", "pairformer_module", "diffusion_conditioning"), _largest
)

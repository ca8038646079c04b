"""A whole Boltz-2 with random weights, and synthetic features for it. Neither needs a download."""

from collections.abc import Mapping
from functools import partial
from typing import Any
from unittest import mock

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from trinorm.bench.case import Draw

ATOMS_A_TOKEN = 8


def _sizes(single: int, pair: int, atom: int, depth: Any) -> dict[str, Any]:
    atoms = {"atom_encoder_depth": depth(3), "atom_encoder_heads": 4}
    diffusion = {"token_transformer_depth": depth(24), "token_transformer_heads": 16}
    decoder = {"atom_decoder_depth": depth(3), "atom_decoder_heads": 4, "conditioning_transition_layers": 2}
    confidence = {
        "pairformer_args": {"num_blocks": depth(8), "num_heads": 16, "dropout": 0.0},
        "confidence_args": {"num_plddt_bins": 50, "num_pde_bins": 64, "num_pae_bins": 64},
    }
    return {
        **{"token_s": single, "token_z": pair, "atom_s": atom, "atom_z": 16, "num_bins": 64, "atom_feature_dim": 388},
        "embedder_args": atoms,
        "template_args": {"template_dim": pair // 2, "template_blocks": depth(2)},
        "msa_args": {"msa_s": 64, "msa_blocks": depth(4), "msa_dropout": 0.0, "z_dropout": 0.0},
        "pairformer_args": {"num_blocks": depth(64), "num_heads": 16, "dropout": 0.0, "v2": True},
        "score_model_args": {"sigma_data": 16, "dim_fourier": 256, **atoms, **diffusion, **decoder},
        "confidence_model_args": confidence
        | dict.fromkeys(("add_s_to_z_prod", "add_s_input_to_s", "add_z_input_to_z"), True),
        "diffusion_process_args": {"sigma_min": 1e-4, "alignment_reverse_diff": True, "synchronize_sigmas": True},
        "steering_args": dict.fromkeys(("fk_steering", "physical_guidance_update"), False)
        | {"contact_guidance_update": True, "num_gd_steps": 20},
        **{name: {} for name in ("training_args", "validation_args", "diffusion_loss_args")},
        **{"use_templates": True, "use_templates_v2": True, "validate_structure": False, "alpha_pae": 1.0},
    }


# The trunk's depths are those of `boltz predict`. The other sizes live in the checkpoint, and are not confirmed.
FULL = _sizes(384, 128, 128, lambda layers: layers)
TINY = _sizes(64, 32, 32, lambda layers: 1)


def random_model(sizes: Mapping[str, Any], device: torch.device) -> Any:
    from boltz.model.layers import initialize
    from boltz.model.models.boltz2 import Boltz2

    # That initialization is slow, and would be overwritten.
    with own_random_state(device), device, mock.patch.object(initialize, "trunc_normal_init_"):
        model = Boltz2(**sizes)
    return randomized(model.to(device), Draw(device)).eval()


def own_random_state(device: torch.device) -> Any:
    return torch.random.fork_rng([device] if device.type == "cuda" else [])


@torch.no_grad()
def randomized(model: nn.Module, draw: Draw) -> Any:
    """Output projections start at zero, which would hide any error. They stay the smaller ones."""
    for module in model.modules():
        if isinstance(module, nn.Linear):
            scale = torch.where(module.weight.any(), 1, 0.3) * module.in_features**-0.5
            module.weight.copy_(scale * draw.normal(*module.weight.shape))
        elif isinstance(module, nn.Embedding):
            module.weight.copy_(0.3 * draw.normal(*module.weight.shape))
        elif "LayerNorm" in type(module).__name__:
            for name, parameter in module.named_parameters():
                parameter.copy_(0.1 * draw.normal(*parameter.shape) + (name == "weight"))
    return model


def features(tokens: int, sequences: int, draw: Draw) -> dict[str, Any]:
    """One chain of residues, with an alignment, an empty template and no constraint."""
    from boltz.data import const

    zeros, ones = (partial(fill, 1, device=draw.device) for fill in (torch.zeros, torch.ones))
    atoms = -(-ATOMS_A_TOKEN * tokens // 32) * 32
    index, atom = (torch.arange(count, device=draw.device)[None] for count in (tokens, atoms))
    token, is_real = (atom // ATOMS_A_TOKEN).clamp(max=tokens - 1), atom < ATOMS_A_TOKEN * tokens
    types = F.one_hot(2 + draw.integers(20, 1, tokens), const.num_tokens)

    def each(names: str, values: Tensor) -> dict[str, Tensor]:
        return dict.fromkeys(names.split(), values)

    return {
        **each("asym_id entity_id sym_id mol_type", zeros(tokens).long()),
        **each("cyclic_period deletion_mean", zeros(tokens)),
        **each("deletion_value has_deletion msa_paired", zeros(sequences, tokens)),
        **each("template_ca template_cb template_frame_t", zeros(1, tokens, 3)),
        **each("template_mask template_mask_cb template_mask_frame", ones(1, tokens)),
        **each("residue_index token_index", index),
        **each("atom_pad_mask atom_resolved_mask", is_real.float()),
        "pdb_id": ["synthetic"],
        "token_pad_mask": ones(tokens),
        "token_bonds": zeros(tokens, tokens, 1),
        "atom_to_token": F.one_hot(token, tokens) * is_real[..., None],
        "token_to_rep_atom": F.one_hot(index * ATOMS_A_TOKEN + 1, atoms),
        "frames_idx": index[..., None] * ATOMS_A_TOKEN + atom[0, :3],
        "contact_conditioning": F.one_hot(zeros(tokens, tokens).long(), len(const.contact_conditioning_info)).float(),
        "contact_threshold": zeros(tokens, tokens),
        "contact_thresholds": zeros(0),
        "contact_negation_mask": zeros(0).bool(),
        "contact_pair_index": zeros(2, 0).long(),
        "contact_union_index": zeros(0).long(),
        "msa": 2 + draw.integers(20, 1, sequences, tokens),
        "msa_mask": ones(sequences, tokens),
        "profile": types.float(),
        "res_type": types,
        "ref_atom_name_chars": F.one_hot(draw.integers(64, 1, atoms, 4), 64),
        "ref_charge": zeros(atoms),
        "ref_space_uid": token,
        "ref_element": F.one_hot(5 + draw.integers(4, 1, atoms), 128),
        "ref_pos": draw.normal(1, atoms, 3),
        "template_frame_rot": zeros(1, tokens, 3, 3),
        "template_restype": types[:, None],
        "visibility_ids": zeros(1, tokens),
    }

"""A prediction as `run_openfold predict` makes it: in fp32 with TF32, on OpenFold 3's own Triton kernels."""

import copy
from functools import partial
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from trinorm.bench.case import Draw
from trinorm.bench.limits import tf32
from trinorm.bench.suites.boltz_model import ATOMS_A_TOKEN
from trinorm.bench.suites.whole_model import SAMPLES, TEMPLATES, Tool, one_hot, quickly_built

_JUDGED = {"single": "si_trunk", "pair": "zij_trunk", "coordinates": "atom_positions_predicted", "PAE": "pae_logits"}


def _model(is_shallow: bool) -> Any:
    import yaml  # type: ignore[import-untyped]
    from ml_collections import ConfigDict
    from openfold3.projects.of3_all_atom.config import model_config as defaults
    from openfold3.projects.of3_all_atom.model import OpenFold3

    config, presets = (
        copy.deepcopy(defaults.model_config),
        Path(defaults.__file__).with_name("model_setting_presets.yml"),
    )
    config.update(ConfigDict(yaml.safe_load(presets.read_text())["predict"]))
    if is_shallow:
        config.architecture.pairformer.no_blocks = (
            config.architecture.diffusion_module.diffusion_transformer.no_blocks
        ) = 1
    with quickly_built("openfold3.core.model.primitives.initialization.trunc_normal_init_"):
        return OpenFold3(config)


def _features(tokens: int, sequences: int, draw: Draw) -> dict[str, Any]:
    zeros, ones = (partial(fill, device=draw.device) for fill in (torch.zeros, torch.ones))
    atoms, types = ATOMS_A_TOKEN * tokens, one_hot(draw, 20, 32, tokens)
    index, atom = (torch.arange(count, device=draw.device) for count in (tokens, atoms))
    by_names = {
        "asym_id entity_id sym_id is_protein": ones(tokens).long(),
        "is_rna is_dna is_ligand is_atomized": zeros(tokens).long(),
        "has_deletion deletion_value": zeros(sequences, tokens),
        "template_pseudo_beta_mask template_backbone_frame_mask": ones(TEMPLATES, tokens),
        "residue_index token_index": index,
        "atom_to_token_index ref_space_uid": atom // ATOMS_A_TOKEN,
        "atom_mask ref_mask": ones(atoms),
        "token_mask": ones(tokens),
        "token_bonds": zeros(tokens, tokens).long(),
        "restype": types,
        "profile": types.float(),
        "deletion_mean": zeros(tokens),
        "num_atoms_per_token": torch.full_like(index, ATOMS_A_TOKEN),
        "start_atom_index": ATOMS_A_TOKEN * index,
        "ref_pos": draw.normal(atoms, 3),
        "ref_charge": zeros(atoms),
        "ref_element": one_hot(draw, 9, 119, atoms),
        "ref_atom_name_chars": one_hot(draw, 64, 64, atoms, 4),
        "msa": one_hot(draw, 20, 32, sequences, tokens),
        "msa_mask": ones(sequences, tokens),
        "num_paired_seqs": ones(1).long(),
        "template_restype": types.repeat(TEMPLATES, 1, 1),
        "template_distogram": one_hot(draw, 39, 39, TEMPLATES, tokens, tokens).float(),
        "template_unit_vector": F.normalize(draw.normal(TEMPLATES, tokens, tokens, 3), dim=-1),
    }
    narrowed = {names: each if each.is_floating_point() else each.int() for names, each in by_names.items()}
    return {name: each[None] for names, each in narrowed.items() for name in names.split()}


def _predict(model: Any, features: dict[str, Any], passes: int, steps: int, is_exact: bool) -> dict[str, Tensor]:
    model.settings.memory.eval.use_triton_triangle_kernels = features["msa"].is_cuda and not is_exact
    model.shared.num_recycles, diffusion = passes - 1, model.shared.diffusion
    diffusion.no_full_rollout_steps, diffusion.no_full_rollout_samples = steps, SAMPLES
    with torch.inference_mode(), tf32(not is_exact):
        _, results = model(features)
    return {name: results[key] for name, key in _JUDGED.items()}


TOOL = Tool(_model, _features, _predict, trunk_passes=4)
SUITE = TOOL.suite("An OpenFold 3 prediction with random weights")

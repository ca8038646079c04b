"""A prediction as `protenix pred` makes it: a bf16 trunk on cuEquivariance, and the rest in fp32 with TF32."""

import copy
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from trinorm.bench.case import Draw
from trinorm.bench.limits import tf32
from trinorm.bench.suites.boltz_model import ATOMS_A_TOKEN
from trinorm.bench.suites.whole_model import SAMPLES, TEMPLATES, Tool, one_hot, quickly_built

_MODEL = "protenix_base_default_v1.0.0"
_JUDGED = {"contacts": "contact_probs", "coordinates": "coordinate", "PAE": "pae"}


def _model(is_shallow: bool) -> Any:
    from configs import configs_base, configs_data, configs_inference, configs_model_type
    from ml_collections import ConfigDict
    from protenix.config.config import parse_configs
    from protenix.model.protenix import Protenix

    settings = {**configs_base.configs, "data": configs_data.data_configs, **configs_inference.inference_configs}
    configs = parse_configs(copy.deepcopy(settings), fill_required_with_null=True)
    configs.update(ConfigDict(configs_model_type.model_configs[_MODEL]))
    if is_shallow:
        configs.model.pairformer.n_blocks = configs.model.diffusion_module.transformer.n_blocks = 1
    slow = [f"protenix.model.{file}.trunc_normal_init_" for file in ("triangular.layers", "modules.primitives")]
    # The constructor sets TF32 for the whole process.
    with quickly_built(*slow), tf32(True):
        return Protenix(configs)


def _features(tokens: int, sequences: int, draw: Draw) -> dict[str, Any]:
    zeros, ones = (partial(fill, device=draw.device) for fill in (torch.zeros, torch.ones))
    atoms, types = ATOMS_A_TOKEN * tokens, draw.integers(20, tokens)
    index, atom = (torch.arange(count, device=draw.device) for count in (tokens, atoms))
    by_names = {
        "asym_id entity_id sym_id": zeros(tokens).long(),
        "has_deletion deletion_value": zeros(sequences, tokens),
        "template_pseudo_beta_mask template_backbone_frame_mask": ones(TEMPLATES, tokens, tokens),
        "residue_index token_index": index,
        "restype profile": F.one_hot(types, 32).float(),
        "atom_to_token_idx ref_space_uid": atom // ATOMS_A_TOKEN,
        "is_ligand ref_charge": zeros(atoms).long(),
        "token_bonds": zeros(tokens, tokens),
        "has_frame": ones(tokens).long(),
        "deletion_mean": zeros(tokens),
        "atom_to_tokatom_idx": atom % ATOMS_A_TOKEN,
        "distogram_rep_atom_mask": (atom % ATOMS_A_TOKEN == 4).long(),
        "ref_pos": draw.normal(atoms, 3),
        "ref_mask": ones(atoms).long(),
        "ref_element": one_hot(draw, 9, 128, atoms).float(),
        "ref_atom_name_chars": one_hot(draw, 64, 64, atoms, 4).float(),
        "msa": draw.integers(20, sequences, tokens),
        "template_aatype": types.repeat(TEMPLATES, 1),
        "template_distogram": one_hot(draw, 39, 39, TEMPLATES, tokens, tokens).float(),
        "template_unit_vector": F.normalize(draw.normal(TEMPLATES, tokens, tokens, 3), dim=-1),
    }
    return {name: each for names, each in by_names.items() for name in names.split()}


def _predict(model: Any, features: dict[str, Any], passes: int, steps: int, is_exact: bool) -> dict[str, Tensor]:
    configs, is_default = model.configs, features["msa"].is_cuda and not is_exact
    configs.triangle_multiplicative = configs.triangle_attention = "cuequivariance" if is_default else "torch"
    model.N_cycle, configs.sample_diffusion.N_step, configs.sample_diffusion.N_sample = passes, steps, SAMPLES
    configs.skip_amp.sample_diffusion = configs.skip_amp.confidence_head = True
    with torch.no_grad(), torch.autocast("cuda", torch.bfloat16, enabled=is_default), tf32(not is_exact):
        results = model(features, None, None, mode="inference", mc_dropout_apply_rate=configs.mc_dropout_apply_rate)[0]
    return {name: results[key] for name, key in _JUDGED.items()}


# The seed is the command's. It sets each pass's number of sequences, and draws no dropout.
TOOL = Tool(_model, _features, _predict, trunk_passes=10, seed=101)
SUITE = TOOL.suite("A Protenix prediction with random weights")

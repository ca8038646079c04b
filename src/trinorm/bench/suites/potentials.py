"""A prediction as `boltz predict --use_potentials` makes it: three particles, steered by Boltz's own loop."""

from importlib.util import find_spec
from typing import Any

import torch
from torch import Tensor

from trinorm.bench.case import Draw
from trinorm.bench.limits import tf32
from trinorm.bench.suites.boltz_model import FULL, TINY, features, random_model
from trinorm.bench.suites.whole_model import Tool

_STEERING: dict[str, Any] = {"fk_steering": True, "physical_guidance_update": True, "contact_guidance_update": True}
_STEERING |= {"num_particles": 3, "fk_lambda": 4.0, "fk_resampling_interval": 3, "num_gd_steps": 20}
# A protein alone has none of these. By dtype and the leading sizes.
_EMPTY: dict[str, Any] = {
    "rdkit_bounds_index connected_atom_index connected_chain_index symmetric_chain_index": (torch.int64, 2),
    "contact_pair_index": (torch.int64, 2),
    "stereo_bond_index chiral_atom_index": (torch.int64, 4),
    "planar_bond_index": (torch.int64, 6),
    "contact_union_index": (torch.int64,),
    "rdkit_bounds_bond_mask rdkit_bounds_angle_mask contact_negation_mask": (torch.bool,),
    "stereo_bond_orientations chiral_atom_orientations": (torch.bool,),
    "rdkit_lower_bounds rdkit_upper_bounds contact_thresholds": (torch.float32,),
}


def _model(is_tiny: bool) -> Any:
    return random_model({**(TINY if is_tiny else FULL), "steering_args": _STEERING}, torch.get_default_device())


def _features(tokens: int, sequences: int, draw: Draw) -> dict[str, Any]:
    empty = {
        names: torch.zeros(1, *sizes, 0, dtype=dtype, device=draw.device) for names, (dtype, *sizes) in _EMPTY.items()
    }
    return features(tokens, sequences, draw) | {name: each for names, each in empty.items() for name in names.split()}


def _predict(model: Any, batch: dict[str, Any], passes: int, steps: int, is_exact: bool) -> dict[str, Tensor]:
    is_default = batch["msa"].is_cuda and not is_exact
    model.use_kernels = is_default and bool(find_spec("cuequivariance_ops_torch"))
    effort = {"recycling_steps": passes - 1, "num_sampling_steps": steps, "max_parallel_samples": 5}
    with torch.inference_mode(), torch.autocast("cuda", torch.bfloat16, enabled=is_default), tf32(False):
        results = model(batch, **effort, run_confidence_sequentially=True)
    return {"pair": results["z"], "coordinates": results["sample_atom_coords"]}


TOOL = Tool(_model, _features, _predict, trunk_passes=4)
SUITE = TOOL.suite("A Boltz-2 prediction with potentials and random weights")

"""What `boltz predict` needs to run offline: a cache of molecules, and checkpoints with random weights."""

import dataclasses
import pickle
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import pytorch_lightning
import torch
from boltz import main
from boltz.data import const
from pytorch_lightning.utilities.parsing import AttributeDict
from rdkit import Chem
from rdkit.Chem import rdDepictor

from trinorm.bench.suites.boltz_model import random_model


def write_cache(folder: Path, sizes: Mapping[str, Any], device: torch.device, affinity_blocks: int) -> None:
    """Boltz would download whichever of these files is missing."""
    (folder / "mols").mkdir(parents=True)
    (folder / "mols.tar").touch()
    Chem.SetDefaultPickleProperties(Chem.PropertyPickleOptions.AllProps)
    for name in const.canonical_tokens:
        molecule = Chem.MolFromSequence(const.prot_token_to_letter[name].replace("X", "A"))
        for atom in molecule.GetAtoms():
            atom.SetProp("name", atom.GetPDBResidueInfo().GetName().strip())
        rdDepictor.Compute2DCoords(molecule)
        (folder / "mols" / f"{name}.pkl").write_bytes(pickle.dumps(molecule))
    _write_checkpoints(folder, sizes, device, affinity_blocks)


def _write_checkpoints(folder: Path, sizes: Mapping[str, Any], device: torch.device, affinity_blocks: int) -> None:
    """The command fixes the depths of the trunk. With no `affinity_blocks`, the second checkpoint is empty."""
    fixed = {"pairformer_args": main.PairformerArgsV2(), "msa_args": main.MSAModuleArgs()}
    head = {"token_s": sizes["token_s"], "num_blocks": 1, "num_heads": 1, "activation_checkpointing": False}
    affinity = {"pairformer_args": {"num_blocks": affinity_blocks}, "transformer_args": head}
    sizes = {**sizes, **{name: dataclasses.asdict(arguments) for name, arguments in fixed.items()}}
    settings = {**sizes, "affinity_prediction": True, "affinity_model_args": affinity, "use_kernels": True}
    model = random_model(settings, device).cpu()
    (folder / "boltz2_aff.ckpt").touch()
    unused = AttributeDict(dict.fromkeys(("max_lr", "weight_decay", "diffusion_multiplicity", "recycling_steps"), 0))
    for name, has_affinity in (("boltz2_conf.ckpt", False), ("boltz2_aff.ckpt", True))[: 2 if affinity_blocks else 1]:
        weights = {key: each for key, each in model.state_dict().items() if has_affinity or "affinity" not in key}
        checkpoint = {
            "state_dict": weights,
            "hyper_parameters": {**model.hparams, "training_args": unused, "affinity_prediction": has_affinity},
            "pytorch-lightning_version": pytorch_lightning.__version__,
        }
        torch.save(checkpoint, folder / name)

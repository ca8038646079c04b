"""What `boltz predict` needs to run offline: a cache of molecules, and small checkpoints with random weights."""

import dataclasses
import pickle

import pytorch_lightning
import torch
from boltz import main
from boltz.data import const
from pytorch_lightning.utilities.parsing import AttributeDict
from rdkit import Chem
from rdkit.Chem import AllChem

from trinorm.bench.suites.boltz_model import TINY, random_model

AFFINITY = {
    "use_kernels": True,
    "affinity_prediction": True,
    "affinity_model_args": {
        "pairformer_args": {"num_blocks": 1},
        "transformer_args": {"token_s": 16, "num_blocks": 1, "num_heads": 1, "activation_checkpointing": False},
    },
}


def write_cache(folder):
    """Boltz would download whichever of these files is missing."""
    (folder / "mols").mkdir(parents=True)
    (folder / "mols.tar").touch()
    Chem.SetDefaultPickleProperties(Chem.PropertyPickleOptions.AllProps)
    for name in const.canonical_tokens:
        molecule = Chem.MolFromSequence(const.prot_token_to_letter[name].replace("X", "A"))
        for atom in molecule.GetAtoms():
            atom.SetProp("name", atom.GetPDBResidueInfo().GetName().strip())
        AllChem.Compute2DCoords(molecule)
        (folder / "mols" / f"{name}.pkl").write_bytes(pickle.dumps(molecule))
    _write_checkpoints(folder)


def _write_checkpoints(folder):
    """The command fixes the depths of the trunk, so only its widths are small."""
    fixed = {"pairformer_args": main.PairformerArgsV2(), "msa_args": main.MSAModuleArgs()}
    sizes = TINY | AFFINITY | {name: dataclasses.asdict(arguments) for name, arguments in fixed.items()}
    model = random_model(sizes, torch.device("cpu"))
    unused = AttributeDict(dict.fromkeys(("max_lr", "weight_decay", "diffusion_multiplicity", "recycling_steps"), 0))
    for name, has_affinity in (("boltz2_conf.ckpt", False), ("boltz2_aff.ckpt", True)):
        weights = {key: each for key, each in model.state_dict().items() if has_affinity or "affinity" not in key}
        checkpoint = {
            "state_dict": weights,
            "hyper_parameters": {**model.hparams, "training_args": unused, "affinity_prediction": has_affinity},
            "pytorch-lightning_version": pytorch_lightning.__version__,
        }
        torch.save(checkpoint, folder / name)

"""`protenix pred` for a sequence, offline in the current folder, at its real widths with few layers."""

import copy
import json
import os
import pickle
import sys
from pathlib import Path

import numpy as np
import torch
from biotite.structure import info
from biotite.structure.io import pdbx
from rdkit import Chem
from rdkit.Chem import AllChem

from support import unused_packages
from trinorm.bench.case import Draw
from trinorm.bench.suites.boltz_model import randomized

MODEL = "protenix_base_default_v1.0.0"


def predict(sequence):
    unused_packages.stand_in()
    os.environ["PROTENIX_ROOT_DIR"] = os.getcwd()
    _write_components(Path("common"), sequence)
    _write_checkpoint(Path("checkpoint"))
    protein = {"proteinChain": {"sequence": sequence, "count": 1}}
    Path("input.json").write_text(json.dumps([{"name": "job", "sequences": [protein]}]))
    from runner.batch_inference import protenix_cli

    effort = ["--cycle", "1", "--step", "2", "--use_msa", "false"]
    protenix_cli(["pred", "--input", "input.json", "--out_dir", "results", *effort], standalone_mode=False)


def _write_components(folder, sequence):
    """Protenix would download whichever of these files is missing. Biotite has the chemical components too."""
    folder.mkdir()
    (folder / "clusters-by-entity-40.txt").touch()
    (folder / "obsolete_release_date.csv").touch()
    components, molecules = pdbx.CIFFile(), {}
    for letter in set(sequence):
        molecule = Chem.MolFromSequence(letter)
        name = molecule.GetAtomWithIdx(0).GetPDBResidueInfo().GetResidueName()
        molecule.ref_conf_id = AllChem.Compute2DCoords(molecule)
        molecule.atom_map = {atom.GetPDBResidueInfo().GetName().strip(): atom.GetIdx() for atom in molecule.GetAtoms()}
        molecule.ref_mask = np.ones(molecule.GetNumAtoms(), bool)
        molecules[name], components[name] = molecule, pdbx.CIFBlock()
        for kind in ("chem_comp", "chem_comp_atom", "chem_comp_bond"):
            columns = info.get_from_ccd(kind, name).items()
            components[name][kind] = pdbx.CIFCategory({key: column.as_array(str) for key, column in columns})
    components.write(folder / "components.cif")
    (folder / "components.cif.rdkit_mol.pkl").write_bytes(pickle.dumps(molecules))


def _write_checkpoint(folder):
    from configs import configs_base, configs_data, configs_inference, configs_model_type
    from ml_collections import ConfigDict
    from protenix.config.config import parse_configs
    from protenix.model.protenix import Protenix

    one, two = {"n_blocks": 1}, {"n_blocks": 2}
    configs_model_type.model_configs[MODEL]["model"] |= {
        **{"template_embedder": one, "msa_module": two, "pairformer": two, "confidence_head": one},
        "diffusion_module": {"atom_encoder": one, "transformer": two, "atom_decoder": one},
    }
    settings = {**configs_base.configs, "data": configs_data.data_configs, **configs_inference.inference_configs}
    configs = parse_configs(copy.deepcopy(settings), fill_required_with_null=True)
    configs.update(ConfigDict(configs_model_type.model_configs[MODEL]))
    model = randomized(Protenix(configs), Draw(torch.device("cpu")))
    folder.mkdir()
    torch.save({"model": model.state_dict()}, folder / f"{MODEL}.pt")


if __name__ == "__main__":
    predict(sys.argv[1])

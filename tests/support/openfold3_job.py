"""`run_openfold predict` for a sequence, offline in the current folder, at its real widths with few layers."""

import json
import os
import sys
from pathlib import Path

import torch

from support import unused_packages
from trinorm.bench.case import Draw
from trinorm.bench.suites.boltz_model import randomized

ONE, TWO = {"no_blocks": 1}, {"no_blocks": 2}
ARCHITECTURE = {
    "shared": {"num_recycles": 0, "diffusion": {"no_full_rollout_steps": 2}},
    "input_embedder": {"atom_attn_enc": ONE},
    "template": {"template_pair_stack": ONE},
    "msa": {"msa_module": TWO},
    "pairformer": TWO,
    "diffusion_module": {"atom_attn_enc": ONE, "diffusion_transformer": TWO, "atom_attn_dec": ONE},
    "heads": {"pairformer_embedding": {"pairformer": ONE}},
}


def predict(sequence):
    unused_packages.stand_in()
    os.environ["OPENFOLD_CACHE"] = os.getcwd()
    has_gpu = torch.cuda.is_available()
    # Its own Triton kernels, the default, need a GPU.
    custom = {"architecture": ARCHITECTURE, "settings": {"memory": {"eval": {"use_triton_triangle_kernels": has_gpu}}}}
    settings = {
        "model_update": {"presets": ["predict"], "custom": custom},
        "pl_trainer_args": {"accelerator": "gpu" if has_gpu else "cpu"},
        "data_module_args": {"num_workers": 0},
    }
    Path("runner.yml").write_text(json.dumps(settings))
    _write_checkpoint("weights.pt", settings["model_update"])
    chain = {"molecule_type": "protein", "chain_ids": ["A"], "sequence": sequence}
    Path("input.json").write_text(json.dumps({"queries": {"job": {"chains": [chain]}}}))
    from openfold3.run_openfold import cli

    files = ["--query_json", "input.json", "--inference_ckpt_path", "weights.pt", "--output_dir", "results"]
    cli(["predict", *files, "--use_msa_server", "false", "--use_templates", "false"], standalone_mode=False)


def _write_checkpoint(path, update):
    from openfold3.projects.of3_all_atom.model import OpenFold3
    from openfold3.projects.of3_all_atom.project_entry import ModelUpdate, OF3ProjectEntry

    model = OpenFold3(OF3ProjectEntry().get_model_config_with_update(ModelUpdate(**update)))
    torch.save(randomized(model, Draw(torch.device("cpu"))).state_dict(), path)


if __name__ == "__main__":
    predict(sys.argv[1])

"""Wrote layers/ and schemas.txt, with the src/ and tests/ of commit a5b6474 on PYTHONPATH and TRITON_INTERPRET=1.

NAME.pt is a pickle of a module, NAME.pt2 its strict export, and calls.pt has each one's inputs and result.
"""

import os
from pathlib import Path
from unittest import mock

import torch
from patch import test_single_layers as single
from support import folding
from support.patching import randomized
from write_listings import save

import trinorm

torch.manual_seed(0)
FOLDER = Path(__file__).with_name("layers")
z, mask = torch.randn(1, 5, 5, 16), ((torch.rand(1, 5, 5) > 0.2) | torch.eye(5).bool()).float()


def boltz_layer():
    layer = folding.load("boltz.model.modules.transformersv2").DiffusionTransformerLayer(2, 16, 12)
    rows = {"a": torch.randn(2, 5, 16), "s": torch.randn(2, 5, 12), "mask": single.keeping(2, 5)}
    return layer, {**rows, "bias": torch.randn(1, 5, 5, 2), "multiplicity": 2}


MODULES = {
    "layer_norm": (trinorm.nn.LayerNorm(16), {"input": z}),
    "rms_norm": (trinorm.nn.RMSNorm(16), {"x": z}),
    "transition": (trinorm.nn.Transition(16, 32, bias=True), {"x": z, "mask": mask}),
    "triangle_attention": (trinorm.nn.TriangleAttention(16, 2, 8, node="ending"), {"x": z, "mask": mask}),
    "triangle_multiplication": (trinorm.nn.TriangleMultiplication(16, 8, gate="before"), {"x": z, "mask": mask}),
}
PATCHED = {
    "boltz_pair_block": (folding.boltz_block()[0], {"z": z, "pair_mask": mask}),
    "boltz_diffusion_layer": boltz_layer(),
    "boltz_pair_bias_attention": single.boltz_trunk(),
    "openfold3_atom_layer": single.openfold3_atoms(),
    "protenix_diffusion_layer": single.protenix_tokens(),
}

calls = {}
for name, (module, inputs) in (MODULES | PATCHED).items():
    randomized(module).eval().requires_grad_(False)
    inputs = {key: value.clone() if torch.is_tensor(value) else value for key, value in inputs.items()}
    with mock.patch.dict(os.environ, TRINORM_BACKEND="torch"):
        calls[name] = {"inputs": inputs, "result": module(**inputs)}
    if name in PATCHED:
        assert not trinorm.patch(module).skipped
    save(torch.export.export(module, (), inputs, strict=True), FOLDER / f"{name}.pt2")
    torch.save(module, FOLDER / f"{name}.pt")
torch.save(calls, FOLDER / "calls.pt")

# `single_layer` had no backward pass of its own, so no program names its gradients.
names = sorted(set(torch._C._dispatch_get_all_op_names()) - {"trinorm::single_layer_gradients"})
schemas = [getattr(torch.ops.trinorm, name[9:]).default._schema for name in names if name.startswith("trinorm::")]
FOLDER.with_name("schemas.txt").write_text("".join(f"{schema}\n" for schema in schemas))

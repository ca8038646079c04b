"""The tools' real commands, and their layers with their default flags. Each skips without its package."""

import importlib.util
import json
import math
import os
import re
from pathlib import Path

import pytest
import torch
from support.folding import load
from support.unused_packages import NEEDED

from trinorm.bench.suites.boltz_model import TINY

PROTEIN = """
sequences:
  - protein: {{id: A, sequence: {}, msa: empty}}
"""
WITH_LIGAND = (
    PROTEIN
    + """\
  - ligand: {{id: B, smiles: CCO}}
properties:
  - affinity: {{binder: B}}
"""
)
LITTLE_EFFORT = ["--cache", "cache", "--recycling_steps", 0, "--sampling_steps", 2]
ACCELERATOR = ["--accelerator", "gpu" if torch.cuda.is_available() else "cpu"]

# Without a GPU, `setup` would turn `use_kernels` off.
BOLTZ_WITH_KERNELS = """
from boltz.main import Boltz2, cli

assert Boltz2.load_from_checkpoint.__module__ == "trinorm.launcher.checkpoints"
Boltz2.setup = lambda model, stage: print("use_kernels:", model.use_kernels)
cli()
"""

WITHOUT_CUEQUIVARIANCE = """
import importlib.util, torch
from unittest import mock
from boltz.model.layers.pairformer import PairformerNoSeqLayer
from protenix.model.triangular.triangular import TriangleAttention, TriangleMultiplicationOutgoing
from trinorm.bench.suites.boltz_model import randomized
from trinorm.bench.case import Draw
from trinorm.launcher import watch

with mock.patch("torch.cuda.is_available", lambda: True):
    from openfold3.core.kernels.cueq_utils import is_cuequivariance_available
    assert not is_cuequivariance_available()

z, mask = torch.randn(1, 20, 20, 32), torch.ones(1, 20, 20)
for patch in (lambda *_, **__: 1 / 0, watch.patch):
    watch.patch = patch
    for layer, default, plain in [
        (PairformerNoSeqLayer(32), {"use_kernels": True}, {}),
        (TriangleMultiplicationOutgoing(32, 32), {"triangle_multiplicative": "cuequivariance"}, {}),
        (TriangleAttention(32, 16, 2), {"triangle_attention": "cuequivariance"}, {}),
    ]:
        layer = randomized(layer, Draw(z.device)).eval()
        torch.testing.assert_close(layer(z, mask, **default), layer(z, mask, **plain), rtol=1e-4, atol=1e-4)
"""


@pytest.fixture(scope="module")
def boltz_cache(tmp_path_factory):
    folder = tmp_path_factory.mktemp("boltz")
    load("trinorm.bench.suites.boltz_cache").write_cache(folder, TINY, torch.device("cpu"), affinity_blocks=1)
    return folder


@pytest.fixture
def boltz(launch, boltz_cache):
    (launch.folder / "cache").symlink_to(boltz_cache)
    (launch.folder / "inputs").mkdir()
    return launch


def assert_structure(folder, sequence, name="*.cif"):
    gemmi = load("gemmi")
    [file] = folder.glob(name)
    chain = gemmi.read_structure(str(file))[0]["A"]
    assert gemmi.one_letter_code([residue.name for residue in chain]) == sequence
    assert torch.tensor([atom.pos.tolist() for residue in chain for atom in residue]).isfinite().all()


@pytest.fixture(autouse=True)
def references_without_a_gpu(launch):
    """Or else every layer would run its own forward."""
    if not torch.cuda.is_available():
        launch.environment["TRINORM_BACKEND"] = "torch"


def fused_calls(lines):
    line = lines[0 if torch.cuda.is_available() else 1]
    return {name: int(count) for name, count in re.findall(r"[:,] ([^,]+) \((\d+) calls?\)", line)}


def assert_only_the_device_kept_kernels_out(lines):
    # Boltz turns autocast off for its sampler, but only CUDA's.
    expected = "so small a call" if torch.cuda.is_available() else "TRINORM_BACKEND is torch|its loop is not in fp32"
    assert [line for line in lines[1:] if not re.search(f"{expected}|has no kernel for it", line)] == []


def assert_every_layer_ran_fused(lines, *, trunk_passes, other_stacks, diffusion_steps):
    """The command fixes 4 MSA layers, each with a pair block."""
    calls, pair_blocks = fused_calls(lines), trunk_passes * 4
    assert_only_the_device_kept_kernels_out(lines)
    assert calls["pair block"] == pair_blocks
    assert calls["triangle_multiply"] == calls["triangle_attention"] == 2 * pair_blocks
    assert calls["pair stack"] == trunk_passes + other_stacks
    assert f"empty template pass ({trunk_passes} calls)" in lines[0]
    assert calls["Boltz's denoiser"] >= diffusion_steps
    assert calls.get("Boltz's sampler", 0) == 2 * torch.cuda.is_available()


def test_boltz_predict_on_two_devices_writes_structures(boltz):
    sequences = {"first": "GASVG", "second": "MKW"}
    for name, sequence in sequences.items():
        boltz.write(f"inputs/{name}.yaml", PROTEIN.format(sequence))
    devices = ["--devices", min(2, torch.cuda.device_count() or 2)]
    _, errors = boltz("boltz", "predict", "inputs", *LITTLE_EFFORT, *ACCELERATOR, *devices, "--num_workers", 1)
    for name, sequence in sequences.items():
        assert_structure(boltz.folder / "boltz_results_inputs" / "predictions" / name, sequence)
    # Each input also passes the confidence module's stack.
    assert_every_layer_ran_fused(boltz.closing_lines(errors), trunk_passes=2, other_stacks=2, diffusion_steps=4)


def test_boltz_and_its_affinity_model_never_import_an_installed_cuequivariance(boltz):
    boltz.write("cuequivariance_torch.py", "raise SystemExit('cuEquivariance was imported')")
    boltz.environment["PYTHONPATH"] += f"{os.pathsep}{boltz.folder}"
    boltz.write("inputs/bound.yaml", WITH_LIGAND.format("GAS"))
    effort = [*LITTLE_EFFORT, "--sampling_steps_affinity", 2, "--diffusion_samples_affinity", 2, "--num_workers", 0]
    output, errors = boltz(boltz.write("job.py", BOLTZ_WITH_KERNELS), "predict", "inputs", *effort, *ACCELERATOR)
    assert output.count("use_kernels: True") == 2
    results = boltz.folder / "boltz_results_inputs" / "predictions" / "bound"
    assert_structure(results, "GAS")
    assert math.isfinite(json.loads((results / "affinity_bound.json").read_text())["affinity_pred_value"])
    # The second model makes six passes. The confidence module runs for three samples, and the affinity module once.
    assert_every_layer_ran_fused(boltz.closing_lines(errors), trunk_passes=7, other_stacks=4, diffusion_steps=4)


@pytest.mark.parametrize(
    ("tool", "structure"), [("openfold3", "**/job_*_sample_5_model.cif"), ("protenix", "**/job_sample_4.cif")]
)
def test_the_other_tools_commands_write_structures(launch, tool, structure):
    for package in (tool, *NEEDED):
        load(package)
    launch.environment["PYTHONPATH"] += os.pathsep + str(Path(__file__).parent.parent)
    launch.environment.pop("LAYERNORM_TYPE")
    _, errors = launch("-m", f"support.{tool}_job", "GASVK")
    assert_structure(launch.folder / "results", "GASVK", structure)
    lines = launch.closing_lines(errors)
    assert_only_the_device_kept_kernels_out(lines)
    calls = fused_calls(lines)
    assert calls["triangle_multiply"] == calls["triangle_attention"] >= 2 * calls["pair block"] > 0, calls
    assert calls["pair stack"] >= 2, calls
    assert calls["Protenix's denoiser" if tool == "protenix" else "OpenFold 3's denoiser"] == 2


@pytest.mark.skipif(importlib.util.find_spec("cuequivariance_torch") is not None, reason="cuEquivariance is installed")
def test_default_flags_need_no_cuequivariance_even_if_patching_fails(launch):
    for module in ("boltz.model.layers.pairformer", "protenix.model.triangular.triangular", "openfold3.core.kernels"):
        load(module)
    _, errors = launch(launch.write("job.py", WITHOUT_CUEQUIVARIANCE))
    lines = launch.closing_lines(errors)
    assert sum(line.startswith("Ran unpatched") for line in lines) == 3
    assert fused_calls(lines)["triangle_multiply"]

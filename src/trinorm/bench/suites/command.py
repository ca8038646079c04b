"""The wall time of the real `boltz predict` with its default flags, offline, from the start of Python to its end."""

import functools
import os
import random
import shutil
import subprocess
import sys
import tempfile
import weakref
from collections.abc import Iterator, Mapping, Sequence
from functools import partial
from importlib.util import find_spec
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch

from trinorm.bench.case import Case, Contest, Scale, Suite, WithShortRun, relative_error
from trinorm.bench.report import Row
from trinorm.bench.suites.boltz_model import FULL, TINY

_RESIDUES = "ACDEFGHIKLMNPQRSTVWY"
# Imatinib, nilotinib and dasatinib.
_LIGANDS = (
    "Cc1ccc(cc1Nc1nccc(n1)c1cccnc1)NC(=O)c1ccc(cc1)CN1CCN(C)CC1",
    "Cc1cn(cn1)c1cc(NC(=O)c2ccc(C)c(Nc3nccc(n3)c3cccnc3)c2)cc(c1)C(F)(F)F",
    "Cc1nc(Nc2ncc(s2)C(=O)Nc2c(C)cccc2Cl)cc(n1)N1CCN(CCO)CC1",
)
_FURTHER = "each further ligand"
# Rounding grows over a whole run. So the one that is judged, and that fills the caches, has one pass and few steps.
_SHORT = ("--recycling_steps", "0", "--sampling_steps", "10", "--sampling_steps_affinity", "2", "--seed", "0")


class _Job(NamedTuple):
    sizes: Mapping[str, Any]
    residues: int
    sequences: int
    ligands: Sequence[str] = ()
    flags: Sequence[str] = ()


class _Folder:
    """A job's inputs and checkpoints, and each run's results and kernels."""

    def __init__(self, job: _Job, device: torch.device) -> None:
        from trinorm.bench.suites.boltz_cache import write_cache

        self._job, self._on_gpu = job, device.type == "cuda"
        self._path = Path(tempfile.mkdtemp(prefix="trinorm-bench-"))
        weakref.finalize(self, shutil.rmtree, self._path)
        write_cache(self._path / "cache", job.sizes, device, affinity_blocks=8 if job.ligands else 0)
        _write_inputs(self._path, job)

    def run(self, *flags: str, is_ours: bool, caches: str | None) -> dict[str, Any]:
        """Runs with one name for `caches` share their kernels and proofs. With None, a run starts with none."""
        results = Path(tempfile.mkdtemp(dir=self._path))
        kept = self._path / caches if caches else results
        variables = {"TRITON_CACHE_DIR": f"{kept}/kernels", "TRINORM_CACHE_DIR": f"{kept}/trinorm"}
        variables["PYTHONPATH"] = os.pathsep.join(map(os.path.abspath, sys.path))
        launcher = ("trinorm_command", "run", "-m") if is_ours else ()
        places = ("inputs", "--cache", "cache", "--out_dir", results)
        done = subprocess.run(
            [sys.executable, "-m", *launcher, "boltz.main", "predict", *places, *self._job.flags, *flags],
            cwd=self._path,
            env=os.environ | variables,
            capture_output=True,
            text=True,
        )
        structures, affinities = sorted(results.rglob("*.cif")), list(results.rglob("affinity_*.json"))
        # Boltz ends with status 0 even if it has skipped an input.
        ligands = len(self._job.ligands)
        if done.returncode or (len(structures), len(affinities)) != (ligands or 1, ligands):
            raise RuntimeError(f"boltz predict did not write every result: {done.stderr[-1000:]!r}")
        ours = [line for line in done.stderr.splitlines() if line.startswith("trinorm: ")]
        print(*ours, sep="\n", end="\n" * bool(ours), file=sys.stderr)
        if is_ours and self._on_gpu and not any("Ran fused" in line and "triangle" in line for line in ours):
            raise RuntimeError(f"no triangle layer ran fused: {ours}")
        parts = {_FURTHER: 1e6 * (_interval(structures) + _interval(affinities))} if affinities else {}
        return {"folder": structures[0].parent, "parts": parts}


def _interval(files: Sequence[Path]) -> float:
    """The mean time from one's writing to the next."""
    times = [file.stat().st_mtime for file in files]
    return (max(times) - min(times)) / (len(times) - 1)


def _write_inputs(folder: Path, job: _Job) -> None:
    draw = random.Random(0)
    query = "".join(draw.choices(_RESIDUES, k=job.residues))
    with open(folder / "alignment.a3m", "w") as alignment:
        for index in range(job.sequences):
            row = [draw.choice(_RESIDUES + "-") if index and draw.random() < 0.5 else each for each in query]
            alignment.write(f">{index}\n{''.join(row)}\n")
    protein = f"sequences:\n  - protein: {{id: A, sequence: {query}, msa: alignment.a3m}}\n"
    bound = "  - ligand: {{id: B, smiles: '{}'}}\nproperties:\n  - affinity: {{binder: B}}\n"
    (folder / "inputs").mkdir()
    for index, ligand in enumerate([bound.format(smiles) for smiles in job.ligands] or [""]):
        (folder / "inputs" / f"{index}.yaml").write_text(protein + ligand)


def _judged(result: Mapping[str, Any]) -> dict[str, torch.Tensor]:
    import gemmi

    [embeddings], [structure] = (result["folder"].glob(pattern) for pattern in ("embeddings_*.npz", "*.cif"))
    atoms = [each.atom.pos.tolist() for each in gemmi.read_structure(str(structure))[0].all()]
    with np.load(embeddings) as trunk:
        arrays = {"single": trunk["s"], "pair": trunk["z"], "coordinates": atoms}
    return {name: torch.tensor(values, dtype=torch.float64) for name, values in arrays.items()}


def _contest(device: torch.device, job: _Job) -> Contest:
    folder = _Folder(job, device)
    peer = "cuEquivariance" if device.type == "cuda" and find_spec("cuequivariance_ops_torch") else "eager"
    runs = {
        "trinorm": partial(folder.run, is_ours=True, caches="warm"),
        peer: partial(folder.run, *["--no_kernels"] * (peer == "eager"), is_ours=False, caches="peer"),
    }
    short = {name: functools.cache(partial(run, *_SHORT, "--write_embeddings")) for name, run in runs.items()}
    contenders = {name: partial(WithShortRun, short[name], run) for name, run in runs.items()}
    if not job.ligands:
        cold = partial(runs["trinorm"], caches=None)
        contenders["trinorm, empty caches"] = partial(WithShortRun, short["trinorm"], cold)

    def errors(result: Mapping[str, Any]) -> dict[str, float]:
        unpatched = _judged(short[peer]())
        return {name: relative_error(values, unpatched[name]) for name, values in _judged(result).items()}

    return Contest(contenders, errors, tolerance=0.1, parts=lambda result: result["parts"])


def _cases(scale: Scale) -> Iterator[Case]:
    jobs = {"400 residues": _Job(FULL, 400, 4096), "300 residues, 3 ligands": _Job(FULL, 300, 4096, _LIGANDS)}
    if scale == "tiny":
        jobs = {"5 residues": _Job(TINY, 5, 4, (), ("--accelerator", "cpu", *_SHORT))}
    for name in list(jobs)[: None if scale == "full" else 1]:
        yield Case(name, partial(_contest, job=jobs[name]), clocks=("wall",))


def _summary(rows: Sequence[Row]) -> Iterator[str]:
    yield "Each figure is one run. The errors are distances from the unpatched command, after one pass and ten steps."
    for row in rows:
        times = [f"{cell.contender} {cell.wall_us / 1e6:.1f}" for cell in row.cells if cell.wall_us]
        further = [f"{cell.contender} {cell.parts_us[_FURTHER] / 1e6:.1f}" for cell in row.cells if cell.parts_us]
        for what, figures in (("the whole command", times), (_FURTHER, further)):
            if figures:
                yield f"{row.case}, {what}, in seconds: {'; '.join(figures)}."


SUITE = Suite("The command `boltz predict`, with random weights", _cases, _summary, plots=())

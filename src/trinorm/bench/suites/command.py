"""The wall time of the real `boltz predict`, offline, with a seed and otherwise its default flags."""

import functools
import os
import random
import shutil
import subprocess
import sys
import tempfile
import time
import weakref
from collections.abc import Iterator, Mapping, Sequence
from functools import partial
from importlib.util import find_spec
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch

from trinorm.bench.case import Case, Contest, Scale, Suite, relative_error
from trinorm.bench.report import Row
from trinorm.bench.suites.boltz_model import FULL, TINY

_RESIDUES = "ACDEFGHIKLMNPQRSTVWY"
# Imatinib, nilotinib, dasatinib and gefitinib.
_LIGANDS = (
    "Cc1ccc(cc1Nc1nccc(n1)c1cccnc1)NC(=O)c1ccc(cc1)CN1CCN(C)CC1",
    "Cc1cn(cn1)c1cc(NC(=O)c2ccc(C)c(Nc3nccc(n3)c3cccnc3)c2)cc(c1)C(F)(F)F",
    "Cc1nc(Nc2ncc(s2)C(=O)Nc2c(C)cccc2Cl)cc(n1)N1CCN(CCO)CC1",
    "COc1cc2ncnc(Nc3ccc(F)c(Cl)c3)c2cc1OCCCN1CCOCC1",
)
_WHOLE, _FURTHER = "the whole command", "each further ligand"
_LITTLE_EFFORT = ("--recycling_steps", "0", "--sampling_steps", "2")
# For an unpatched run whose start is not timed.
_WITH_A_QUICK_START = """
from boltz.main import Boltz2, cli
from trinorm.launcher.checkpoints import hasten_boltz
hasten_boltz(Boltz2, notice=lambda model: None)
cli()
"""
_PATCHED = ("-m", "trinorm_command", "run", "-m", "boltz.main")


class _Job(NamedTuple):
    residues: int
    sequences: int
    ligands: Sequence[str] = ()
    flags: Sequence[str] = ()


class _Result(NamedTuple):
    coordinates: torch.Tensor  # of the first input
    parts: dict[str, float]


class _Runs:
    """Each happens once, and is both judged and timed. One that comes first fills a later one's caches."""

    def __init__(self, sizes: Mapping[str, Any], one: _Job, screen: _Job | None, device: torch.device) -> None:
        from trinorm.bench.suites.boltz_cache import write_cache

        self._one, self._on_gpu = one, device.type == "cuda"
        self._path = Path(tempfile.mkdtemp(prefix="trinorm-bench-"))
        weakref.finalize(self, shutil.rmtree, self._path)
        write_cache(self._path / "cache", sizes, device, affinity_blocks=8 if screen else 0)
        self._peer = "cuEquivariance" if self._on_gpu and find_spec("cuequivariance_ops_torch") else "eager"
        self._cold = functools.cache(partial(self._run, one, _PATCHED))
        # A ligand takes it half a minute, so two must do. The first also fills its caches.
        first = (
            screen._replace(ligands=screen.ligands[:2]) if screen else one._replace(flags=(*one.flags, *_LITTLE_EFFORT))
        )
        self._peers_first = functools.cache(partial(self._run, first, ("-c", _WITH_A_QUICK_START)))

    def one_protein(self) -> Contest:
        self._cold(), self._peers_first()
        unpatched = self._run(self._one, ("-m", "boltz.main"))
        return self._contest(
            unpatched, {"trinorm": partial(self._run, self._one, _PATCHED), "trinorm, empty caches": self._cold}
        )

    def screen(self, job: _Job) -> Contest:
        self._cold()
        return self._contest(self._peers_first(), {"trinorm": partial(self._run, job, _PATCHED)})

    def _contest(self, unpatched: _Result, ours: Mapping[str, Any]) -> Contest:
        runs = {**ours, self._peer: lambda: unpatched}
        return Contest(
            {name: partial(functools.cache, run) for name, run in runs.items()},
            # Two hundred steps amplify rounding, so only the size of the structures is compared.
            lambda result: {"radius": relative_error(*(it.coordinates.std(0).norm() for it in (result, unpatched)))},
            tolerance=0.05,
            parts=lambda result: result.parts,
        )

    def _run(self, job: _Job, program: Sequence[str]) -> _Result:
        import gemmi

        folder, is_ours = Path(tempfile.mkdtemp(dir=self._path)), program == _PATCHED
        _write_inputs(folder, job)
        caches = self._path / ("ours" if is_ours else "peers")
        variables = {"TRITON_CACHE_DIR": f"{caches}/kernels", "TRINORM_CACHE_DIR": f"{caches}/trinorm"}
        variables["PYTHONPATH"] = os.pathsep.join(map(os.path.abspath, sys.path))
        flags = [
            "--cache",
            "../cache",
            "--seed",
            "0",
            *job.flags,
            *["--no_kernels"] * (self._peer == "eager" and not is_ours),
        ]
        command, began = [sys.executable, *program, "predict", "inputs", *flags], time.perf_counter()
        done = subprocess.run(command, cwd=folder, env=os.environ | variables, capture_output=True, text=True)
        seconds = time.perf_counter() - began
        structures, affinities = sorted(folder.rglob("*.cif")), list(folder.rglob("affinity_*.json"))
        # Boltz ends with status 0 even if it has skipped an input.
        if done.returncode or (len(structures), len(affinities)) != (len(job.ligands) or 1, len(job.ligands)):
            raise RuntimeError(f"boltz predict did not write every result: {done.stderr[-1000:]!r}")
        lines = [line for line in done.stderr.splitlines() if line.startswith("trinorm: ")]
        print(
            *lines, f"A run {'with' if is_ours else 'without'} trinorm took {seconds:.1f} s.", sep="\n", file=sys.stderr
        )
        if is_ours and self._on_gpu and not any("Ran fused" in line and "sampler" in line for line in lines):
            raise RuntimeError(f"the sampler did not run fused: {lines}")
        parts = {_FURTHER: _interval(structures) + _interval(affinities)} if affinities else {_WHOLE: seconds}
        atoms = [each.atom.pos.tolist() for each in gemmi.read_structure(str(structures[0]))[0].all()]
        return _Result(torch.tensor(atoms), {name: 1e6 * each for name, each in parts.items()})


def _interval(files: Sequence[Path]) -> float:
    """The median time from one's writing to the next."""
    return float(np.median(np.diff(sorted(file.stat().st_mtime for file in files))))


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


def _cases(scale: Scale) -> Iterator[Case]:
    one = _Job(5, 4, (), ("--accelerator", "cpu", *_LITTLE_EFFORT)) if scale == "tiny" else _Job(400, 4096)
    screen = _Job(300, 4096, _LIGANDS) if scale == "full" else None
    runs = functools.cache(partial(_Runs, TINY if scale == "tiny" else FULL, one, screen))
    yield Case(f"{one.residues} residues", lambda device: runs(device).one_protein(), clocks=())
    if screen:
        yield Case(f"{screen.residues} residues with affinities", lambda device: runs(device).screen(screen), clocks=())


def _summary(rows: Sequence[Row]) -> Iterator[str]:
    yield "Each figure is one run. The errors are those of the structure's radius, beside the unpatched command's."
    for row in rows:
        for what in (_WHOLE, _FURTHER):
            times = {cell.contender: cell.parts_us[what] / 1e6 for cell in row.cells if what in cell.parts_us}
            if unpatched := times.get("cuEquivariance") or times.get("eager"):
                figures = [f"{name} {seconds:.1f} s ({unpatched / seconds:.2f}×)" for name, seconds in times.items()]
                yield f"{row.case}, {what}: {'; '.join(figures)}."


SUITE = Suite("The command `boltz predict`, with random weights", _cases, _summary, plots=())

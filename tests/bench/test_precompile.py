"""Compiling a suite ahead, in other processes."""

import os
from pathlib import Path

import torch

from trinorm.bench import precompile
from trinorm.bench.suites import load_suite


def test_the_shares_cover_every_case_once_and_time_none(monkeypatch):
    seen = []
    monkeypatch.setattr(precompile, "measure", lambda case, device: seen.append((case.name, case.clocks)))
    for share in "012":
        precompile._compile_share("norm", "full", "cpu", share, "3")
    assert sorted(seen) == sorted((case.name, ()) for case in load_suite("norm").cases("full"))


def test_kernels_are_kept_but_not_what_was_tuned_on_the_crowded_card(monkeypatch):
    def compile_and_tune(*arguments):
        folder = Path(os.environ["TORCHINDUCTOR_CACHE_DIR"], "ab")
        folder.mkdir()
        (folder / "kernel.py").touch()
        (folder / "kernel.best_config").touch()

    monkeypatch.setattr(precompile, "_compile_in_processes", compile_and_tune)
    before = dict(os.environ)
    with precompile.precompiled("norm", "tiny", torch.device("cpu"), 2):
        folder = Path(os.environ["TORCHINDUCTOR_CACHE_DIR"])
        assert [path.name for path in folder.glob("*/*")] == ["kernel.py"]
    assert (dict(os.environ), folder.exists()) == (before, False)

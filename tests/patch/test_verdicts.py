"""Verdicts on disk spare a later process its comparisons, and cannot make it wrong."""

import importlib

import pytest
import torch
import torch.nn.functional as F
from support.patching import Block, FeedForward, assert_same, ours, randomized, with_patched_copy

compare = importlib.import_module("trinorm.patch.proof.compare")
verdicts = importlib.import_module("trinorm.patch.proof.verdicts")


@pytest.fixture
def folder(tmp_path, monkeypatch):
    monkeypatch.setenv("TRINORM_CACHE_DIR", str(tmp_path))
    return tmp_path / "verdicts"


@pytest.fixture
def new_process(z, device, monkeypatch):
    """Patches and calls a model with nothing known in memory. Returns how many stand-ins with values that took."""
    benches, build = [], compare.Bench.__init__
    monkeypatch.setattr(compare.Bench, "__init__", lambda *args: benches.append(build(*args)))

    def run(model=None, operations=("norm", "triangle"), x=z):
        verdicts._known.clear()
        benches.clear()
        patched, _ = with_patched_copy(model := randomized(model or Block()).to(device))
        with torch.no_grad(), ours(*operations):
            assert_same(patched(x), model(x), 1e-4)
        return len(benches)

    return run


def test_a_later_process_compares_nothing_even_at_another_length(folder, new_process, device):
    assert new_process() > 0
    assert new_process() == new_process(x=torch.randn(2, 19, 19, 16, device=device)) == 0


def test_they_are_not_read_when_the_cache_is_ignored(folder, new_process, monkeypatch):
    first = new_process()
    monkeypatch.setenv("TRINORM_IGNORE_CACHE", "1")
    assert new_process() == first


def test_changed_code_is_proved_again(folder, new_process, monkeypatch):
    new_process(FeedForward(), ["transition"])
    monkeypatch.setattr(FeedForward, "activate", lambda self, gate: F.silu(2 * gate))
    assert new_process(FeedForward(), ["norm"]) > 0


@pytest.mark.parametrize("damage", ["cut", "bytes", "edited", "swapped"])
def test_damaged_files_cost_time_only(damage, folder, new_process):
    first, files = new_process(), sorted(folder.iterdir())
    contents = [file.read_bytes() for file in files]
    for file, own, other in zip(files, contents, contents[1:] + contents[:1], strict=True):
        kinds = {"cut": own[:-3], "bytes": b"\xff\x00", "edited": own.replace(b"\n", b"\n "), "swapped": other}
        file.write_bytes(kinds[damage])
    assert new_process() == first
    assert new_process() == 0


def test_a_folder_that_cannot_be_written_costs_time_only(folder, new_process):
    folder.write_text("a file is in its place")
    assert new_process() == new_process() > 0

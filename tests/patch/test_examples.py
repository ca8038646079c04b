"""The examples that the docs point to, and the benchmark suites."""

import runpy
from pathlib import Path

import pytest

from trinorm.bench.measure import measure
from trinorm.bench.suites import load_suite

EXAMPLES = Path(__file__).parents[2] / "examples"


def test_boltz_example(capsys):
    pytest.importorskip("boltz")
    runpy.run_path(str(EXAMPLES / "patch_boltz.py"))
    *_, counts, difference = capsys.readouterr().out.splitlines()
    assert counts == "13 switched, 0 skipped"
    assert float(difference.split()[-1]) < 2e-2


def test_transformers_example(capsys):
    pytest.importorskip("transformers")
    try:
        runpy.run_path(str(EXAMPLES / "patch_transformers.py"))
    except OSError as error:
        pytest.skip(f"cannot download the model: {error}")
    *_, counts, text = capsys.readouterr().out.splitlines()
    assert counts == "61 switched, 0 skipped"
    assert text.startswith("The capital of France is Paris")


@pytest.mark.parametrize("suite, package", [("models", "transformers"), ("layer", "boltz"), ("pairformer", "boltz")])
def test_the_suites_pass_their_own_checks(suite, package, device):
    pytest.importorskip(package)
    rows = [measure(case, device) for case in load_suite(suite).cases("tiny")]
    assert {(cell.status, cell.note) for row in rows for cell in row.cells[:2]} == {("ok", "")}
    assert all(max(row.cell("trinorm").errors.values()) > 0 for row in rows)

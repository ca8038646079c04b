"""Programs that the first release exported."""

from pathlib import Path

import pytest
import torch

import trinorm  # noqa: F401
from trinorm.runtime.plan.launch import recording

FOLDER = Path(__file__).parent
OPERATORS = {
    "inference": {"norm", "norm_inplace", "triangle_multiply", "triangle_multiply_"},
    "gradient": {"norm", "norm_backward", "triangle_multiply_training", "triangle_multiply_backward"},
}


@pytest.mark.skipif(torch.__version__ < "2.14", reason="torch reads no program that a later release of it wrote")
@pytest.mark.parametrize("name", OPERATORS)
def test_its_operators_still_run_the_kernels(name):
    program, stored = torch.export.load(FOLDER / f"{name}.pt2"), torch.load(FOLDER / "results.pt")
    targets = [str(node.target).split(".") for node in program.graph.nodes]
    assert {target[1] for target in targets if target[0] == "trinorm"} == OPERATORS[name]
    with recording() as records:
        torch.testing.assert_close(program.module()(stored["x"]), stored[name], rtol=1e-3, atol=1e-4)
    assert records or torch.cuda.is_available()

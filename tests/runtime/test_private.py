"""Operations that users cannot call."""

import dataclasses

import pytest
import torch
from support.toy_operation import DOUBLE, Options

from trinorm.runtime.plan.launch import recording
from trinorm.runtime.torch.tie import tie

double = tie(dataclasses.replace(DOUBLE, name="private_toy", is_private=True))


class Doubling(torch.nn.Module):
    def forward(self, x):
        return double([x], Options(torch.float32))[0]


@pytest.mark.parametrize("strict", [False, True])
def test_an_export_names_no_operator_of_ours(device, strict):
    x = torch.randn(4, 8, device=device)
    program = torch.export.export(Doubling(), (x,), strict=strict)
    assert not [node for node in program.graph.nodes if "trinorm" in str(node.target)]
    assert torch.equal(program.module()(x), 2 * x)


def test_the_compiler_still_runs_its_kernels(device):
    x = torch.randn(4, 8, device=device)
    with recording() as records:
        assert torch.equal(torch.compile(Doubling(), fullgraph=True, backend="aot_eager")(x), 2 * x)
    assert records

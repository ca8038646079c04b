"""Wrote the .pt2 files beside it, with the source of commit a3d3d3b on PYTHONPATH and TRITON_INTERPRET=1."""

import os
from pathlib import Path

import torch
from torch.fx.experimental.proxy_tensor import make_fx

import trinorm


class Model(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.norm, self.update = trinorm.nn.LayerNorm(8), trinorm.nn.TriangleMultiplication(8, 4)
        for parameter in self.parameters():
            torch.nn.init.normal_(parameter, std=0.5)

    def forward(self, x):
        return self.update(self.norm(x))


class InPlace(Model):
    def forward(self, x):
        named = {name.replace(".", "_"): weight for name, weight in self.update.named_parameters()}
        y, total = trinorm.add_rms_norm(super().forward(x), x.clone(), 8, self.norm.weight, inplace=True)
        return trinorm.triangle_multiply(y, trinorm.TriangleWeights(**named), inplace=True) + total


def with_gradient(x):
    x = x.detach().requires_grad_()
    return torch.autograd.grad(frozen(x).square().sum(), x)[0]


torch.manual_seed(0)
FOLDER, x = Path(__file__).parent, torch.randn(1, 3, 3, 8)
frozen, in_place = Model().requires_grad_(False), InPlace().requires_grad_(False)
results = {"x": x}
for name, function in (("inference", in_place), ("gradient", with_gradient)):
    graph = make_fx(function)(x)
    program = torch.export.export(graph, (x,))
    for node in program.graph.nodes:
        node.meta.pop("stack_trace", None)
    torch.export.save(program, FOLDER / f"{name}.pt2")
    os.environ["TRINORM_BACKEND"] = "torch"
    results[name] = function(x)
    del os.environ["TRINORM_BACKEND"]
torch.save(results, FOLDER / "results.pt")

"""Wrote the .pt files beside it, with the source of commit a3d3d3b and this repository's tests/ on PYTHONPATH."""

from pathlib import Path

import torch
from support.released_models import Trunk

import trinorm

torch.manual_seed(0)
FOLDER = Path(__file__).parent
x, mask = torch.randn(1, 5, 5, 16), (torch.rand(1, 5, 5) > 0.2).float()


def randomized(model):
    for parameter in model.parameters():
        torch.nn.init.normal_(parameter, std=0.3)
    return model.requires_grad_(False)


patched = randomized(Trunk())
trinorm.patch(patched, precision="ieee", memory="low")
torch.save({"model": patched, "inputs": (x, mask), "result": patched(x, mask)}, FOLDER / "patched.pt")

update = trinorm.nn.TriangleMultiplication(16, 8, direction="incoming", bias=True, eps=1e-3)
modules = randomized(torch.nn.Sequential(trinorm.nn.LayerNorm(16), update, trinorm.nn.RMSNorm(16)))
trinorm.patch(modules, memory="low")
torch.save({"model": modules, "state": modules.state_dict(), "x": x, "result": modules(x)}, FOLDER / "modules.pt")

weights = trinorm.TriangleWeights(**{name.replace(".", "_"): t for name, t in update.state_dict().items()})
torch.save({"weights": weights, "x": x, "result": trinorm.triangle_multiply(x, weights)}, FOLDER / "weights.pt")

"""The classes that the pickles in tests/released name. They must stay as they are."""

import torch
from torch import nn


class Update(nn.Module):
    """With OpenFold's in-place flags."""

    def __init__(self):
        super().__init__()
        self.norm_in, self.norm_out = nn.LayerNorm(16), nn.LayerNorm(8)
        self.sides, self.out, self.gate = nn.Linear(16, 32), nn.Linear(8, 16), nn.Linear(16, 16)

    def forward(self, x, mask, inplace_safe=False, _add_with_inplace=False):
        z = self.norm_in(x)
        sides, gates = self.sides(z).chunk(2, -1)
        a, b = (sides * gates.sigmoid() * mask[..., None]).chunk(2, -1)
        y = self.gate(z).sigmoid() * self.out(self.norm_out(torch.einsum("bikh,bjkh->bijh", a, b)))
        return x.copy_(y + x * _add_with_inplace) if inplace_safe else y


class Trunk(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.second = Update(), Update()
        self.norms = nn.Sequential(nn.LayerNorm(16), nn.RMSNorm(16))

    def forward(self, x, mask):
        return self.norms(self.second(x + self.first(x, mask), mask, inplace_safe=True, _add_with_inplace=True))

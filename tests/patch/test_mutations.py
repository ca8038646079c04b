"""A right module, changed at random, either stays right when patched or keeps its own forward."""

import random

import pytest
import torch
import torch.nn.functional as F
from support.patching import assert_same, output_and_gradients, randomized, served, with_patched_copy
from torch import nn


class Mutant(nn.Module):
    """Its forward passes each value through `self.at`, where one of them meets the mutation."""

    def at(self, place, value):
        return type(self).mutation(self, value) if place == self.place else value


class Norm(Mutant):
    places = 4

    def __init__(self):
        super().__init__()
        self.weight, self.eps = nn.Parameter(torch.ones(8)), 1e-6

    def forward(self, x):
        x = self.at(0, x)
        scale = self.at(2, (self.at(1, x.square()).mean(-1, keepdim=True) + self.eps).rsqrt())
        return self.at(3, x * scale * self.weight)


class Transition(Mutant):
    places = 5

    def __init__(self):
        super().__init__()
        self.norm, self.gate, self.up, self.down = nn.LayerNorm(8), nn.Linear(8, 12), nn.Linear(8, 12), nn.Linear(12, 8)

    def forward(self, x):
        z = self.at(1, self.norm(self.at(0, x)))
        return self.at(4, self.down(self.at(3, F.silu(self.at(2, self.gate(z))) * self.up(z))))


class Update(Mutant):
    places = 4

    def __init__(self):
        super().__init__()
        self.norm_in, self.norm_out = nn.LayerNorm(8), nn.LayerNorm(8)
        self.sides, self.gates, self.out, self.gate = (
            nn.Linear(8, 16),
            nn.Linear(8, 16),
            nn.Linear(8, 8),
            nn.Linear(8, 8),
        )

    def forward(self, x):
        z = self.norm_in(x)
        a, b = (self.at(0, self.sides(z)) * self.at(1, self.gates(z)).sigmoid()).chunk(2, -1)
        products = self.at(2, torch.einsum("bikh,bjkh->bijh", a, b))
        return self.at(3, self.gate(z).sigmoid() * self.out(self.norm_out(products)))


def with_slice_doubled(value, start):
    value = value.clone()
    value[:, start:] *= 2
    return value


def draw_mutation(rng):
    """A function of the module and a value, and the module's buffer if it needs one."""
    bound, length, factor = rng.choice([7, 40, 100]), rng.randint(6, 14), rng.choice([0.5, 2, 1.01, 1.0003, -1])
    change = rng.choice(
        [
            lambda m, v: v,
            lambda m, v: v.contiguous() * 1.0,
            lambda m, v: v.clamp(-bound, bound),
            lambda m, v: torch.where(v.abs() > bound, 0, v),
            lambda m, v: bound * (v / bound).tanh(),
            lambda m, v: v * factor,
            lambda m, v: v + factor - 1,
            lambda m, v: v / v.shape[1],
            lambda m, v: v.transpose(1, 2),
            lambda m, v: v.detach() + 0 * v,
            lambda m, v: v.bfloat16().float(),
            lambda m, v: with_slice_doubled(v, length),
            lambda m, v: torch.cat([v[:, :length], 0 * v[:, length:]], 1),
            lambda m, v: v * m.kept,
            lambda m, v: v if m.kept else 0 * v,
        ]
    )
    condition = rng.choice(
        [
            lambda m, v: True,
            lambda m, v: True,
            lambda m, v: v.shape[1] > length,
            lambda m, v: len(v) in (1, 3),
            lambda m, v: v.numel() % 3 == 0,
            lambda m, v: m.training,
            lambda m, v: torch.is_grad_enabled(),
            lambda m, v: not v.is_contiguous(),
            lambda m, v: v.abs().max() > bound,
        ]
    )
    buffer = torch.tensor(rng.random() < 0.5) if "kept" in change.__code__.co_names else None
    return (lambda m, v: change(m, v) if condition(m, v) else v), buffer


def finite(results):
    """A mutant may take the root of a negative number, or return nothing but zeros."""
    results = results if isinstance(results, dict) else {"output": results}
    return {name: tensor.nan_to_num(7, 8, 9) + 1e-30 for name, tensor in results.items()}


@pytest.mark.parametrize("kind", [Norm, Transition, Update])
def test_no_mutation_gives_a_wrong_result(kind, device):
    rng, fused, kept = random.Random(kind.__name__), 0, 0
    for _ in range(40):
        mutation, buffer = draw_mutation(rng)
        module = randomized(type(kind.__name__, (kind,), {"mutation": mutation})())
        module.place = rng.randrange(kind.places)
        module.register_buffer("kept", buffer)
        with torch.no_grad():
            for parameter in module.parameters():
                parameter.mul_(rng.choice([0.3, 4, 30]))
        patched, report = with_patched_copy(module.to(device))
        for batch, length in ((2, 6), (rng.randint(1, 3), rng.randint(15, 18))):
            x = torch.randn(batch, length, length, 8, device=device) * rng.choice([1e-3, 1, 30])
            x, training = x.transpose(1, 2) if rng.random() < 0.3 else x, rng.random() < 0.5
            with torch.set_grad_enabled(rng.random() < 0.5):
                run = output_and_gradients if torch.is_grad_enabled() else nn.Module.__call__
                assert_same(*(finite(run(each.train(training), x)) for each in (patched, module)), 2e-4)
        fused += served(report).get("", 0)
        kept += 2 - served(report).get("", 0)
    assert min(fused, kept) >= 15

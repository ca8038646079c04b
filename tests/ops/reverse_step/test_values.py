import pytest
import torch

from trinorm.ops.reverse_step.api import reverse_step
from trinorm.runtime.plan.launch import recording


def by_singular_vectors(x, target, weight):
    x, target, weight = x.double(), target.double(), weight.double()[:, None]
    centre, target_centre = ((each * weight).sum(1, keepdim=True) / weight.sum() for each in (x, target))
    u, _, vh = torch.linalg.svd((weight * (x - centre)).mT @ (target - target_centre))
    u[..., 2] *= torch.det(u @ vh)[:, None]
    return (x - centre) @ u @ vh + target_centre


TARGETS = {
    "unrelated": lambda x: x.roll(1, 1),
    "half a turn": lambda x: x * x.new_tensor([1, -1, -1]) + 50,
    "mirrored": lambda x: -x,
    "flat": lambda x: x.roll(1, 2) * x.new_tensor([1, 1, 0]),
    "far smaller": lambda x: x.roll(1, 1) * 1e-4,
}


def test_the_alignment_is_that_of_the_singular_vectors(device):
    x = (2000 * torch.randn(1, 1100, 3, generator=torch.Generator().manual_seed(0))).to(device)
    weight, target = (torch.arange(1100, device=device) % 3).float(), torch.cat([each(x) for each in TARGETS.values()])
    x = x.expand_as(target)
    with recording() as records:
        y = reverse_step(x, x.new_tensor([0, 1, 0, 0]), target, weight, None, aligns=True)
    assert records
    errors = (y - by_singular_vectors(x, target, weight)).abs().amax((1, 2)) / x.abs().max()
    assert dict(zip(TARGETS, errors.tolist(), strict=True)) == pytest.approx(dict.fromkeys(TARGETS, 0), abs=2e-5)


def test_a_lone_atom_is_moved_and_nothing_is_turned(device):
    x, target = torch.randn(2, 1, 4, 3, device=device)
    y = reverse_step(x, x.new_tensor([0, 1, 0, 0]), target, x.new_tensor([1, 0, 0, 0]), None, aligns=True)
    torch.testing.assert_close(y, x - x[:, :1] + target[:, :1])

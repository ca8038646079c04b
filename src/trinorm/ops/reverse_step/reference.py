"""The formula."""

from typing import NamedTuple

import torch
from torch import Tensor

from trinorm.runtime.plan.record import Tensors

# The search for the best rotation squares a matrix this often, which parts eigenvalues that differ by 1e-9.
SQUARINGS = 36


class Options(NamedTuple):
    aligns: bool
    out_dtype: torch.dtype


def reverse_step(inputs: Tensors, options: Options) -> Tensors:
    wide = torch.promote_types(options.out_dtype, torch.float32)
    x, (skip, out, stride, spread) = inputs["x"].to(wide), inputs["factors"].to(wide).unbind()
    if inputs["update"] is not None:
        denoised = skip * x + out * inputs["update"]
        x = _aligned(x, denoised, inputs["atom_weight"].to(wide)[:, None]) if options.aligns else x
        x = x + stride * (x - denoised)
    if inputs["noise"] is not None:
        x = _turned(x - x.mean(1, keepdim=True), _rotation(inputs["quaternions"].to(wide)))
        x = x + inputs["shifts"][:, None] + spread * inputs["noise"]
    return {"y": x.to(options.out_dtype).contiguous()}


def _turned(x: Tensor, rotation: Tensor) -> Tensor:
    """`x @ rotation`, whatever the TF32 setting."""
    return (x[..., None] * rotation[:, None]).sum(-2)


def _rotation(quaternions: Tensor) -> Tensor:
    """Their length does not count."""
    r, i, j, k = quaternions.unbind(-1)
    rows = (
        (r * r + i * i - j * j - k * k, 2 * (i * j - k * r), 2 * (i * k + j * r)),
        (2 * (i * j + k * r), r * r - i * i + j * j - k * k, 2 * (j * k - i * r)),
        (2 * (i * k - j * r), 2 * (j * k + i * r), r * r - i * i - j * j + k * k),
    )
    return torch.stack([torch.stack(row, -1) for row in rows], -2) / quaternions.square().sum(-1)[:, None, None]


def _aligned(x: Tensor, target: Tensor, weights: Tensor) -> Tensor:
    """Horn's method: the best rotation's quaternion is the largest eigenvector of a 4 by 4 matrix."""
    centre, target_centre = ((each * weights).sum(1, keepdim=True) / weights.sum() for each in (x, target))
    covariance = ((weights * (x - centre))[..., None] * (target - target_centre)[..., None, :]).sum(1)
    xx, xy, xz, yx, yy, yz, zx, zy, zz = covariance.double().flatten(1).unbind(1)
    shift = 2 * covariance.double().square().sum((1, 2)).sqrt() + 1e-30  # no eigenvalue stays negative
    rows = (
        (shift + xx + yy + zz, yz - zy, zx - xz, xy - yx),
        (yz - zy, shift + xx - yy - zz, xy + yx, zx + xz),
        (zx - xz, xy + yx, shift - xx + yy - zz, yz + zy),
        (xy - yx, zx + xz, yz + zy, shift - xx - yy + zz),
    )
    power = torch.stack([torch.stack(row, -1) for row in rows], -2)
    for _ in range(SQUARINGS):
        power = power / power.diagonal(0, 1, 2).sum(1)[:, None, None]
        power = power @ power
    best = power.diagonal(0, 1, 2).argmax(1)[:, None, None].expand(-1, 1, 4)
    return _turned(x - centre, _rotation(power.gather(1, best)[:, 0]).mT.to(x.dtype)) + target_centre

"""Random inputs and weights, drawn without the global random state."""

from collections.abc import Sequence

import torch
from torch import Tensor


class Probe:
    def __init__(self, device: torch.device, seed: int = 0) -> None:
        self.device = device
        self._generator = torch.Generator(device).manual_seed(seed)

    def normal(self, shape: Sequence[int]) -> Tensor:
        return torch.randn(tuple(shape), generator=self._generator, dtype=torch.float32, device=self.device)

    def weight(self, shape: Sequence[int]) -> Tensor:
        return self.normal(shape) / (shape[-1] ** 0.5 if len(shape) == 2 else 1)

    def rows(self, shape: Sequence[int], powers: tuple[float, float], channels: int = 1) -> Tensor:
        """Off-centre rows with scales between these powers of ten, so that some have a variance near any epsilon."""
        count = torch.Size(shape[: len(shape) - channels]).numel()
        rows = self.normal(shape).view(count, -1).add_(0.5)
        rows[0, 0] = 30  # an outlier
        scales = torch.logspace(powers[1], powers[0], count, dtype=torch.float32, device=self.device)
        return rows.mul_(scales[:, None]).view(tuple(shape))

    def mask(self, shape: Sequence[int]) -> Tensor:
        """Zeros, halves and ones. Each row and column has a one, since models differ in those that are all padding."""
        mask = (self.normal(shape) + 1.2).clamp_(0, 1).mul_(2).round_().div_(2)
        if len(shape) > 1 and shape[-1] == shape[-2]:
            mask.diagonal(0, -2, -1).fill_(1)
        elif shape:
            mask[..., 0] = 1
        return mask

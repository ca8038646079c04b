"""Replacements for torch's norm modules."""

import torch
from torch import Tensor

from trinorm.ops.norm.api import layer_norm, rms_norm

# `torch.fx.symbolic_trace` records torch's own norms as one call each, and so it does these.
torch.fx.wrap("layer_norm")
torch.fx.wrap("rms_norm")


class LayerNorm(torch.nn.LayerNorm):
    """`torch.nn.LayerNorm`, with the same arguments and state dict, on trinorm's kernels."""

    def forward(self, input: Tensor) -> Tensor:
        return layer_norm(input, self.normalized_shape, self.weight, self.bias, self.eps)


class RMSNorm(torch.nn.RMSNorm):
    """`torch.nn.RMSNorm`, with the same arguments and state dict, on trinorm's kernels."""

    def forward(self, x: Tensor) -> Tensor:
        return rms_norm(x, self.normalized_shape, self.weight, self.eps)

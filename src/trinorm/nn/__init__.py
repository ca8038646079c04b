"""Modules that run on trinorm's kernels."""

from trinorm.nn.norm import LayerNorm, RMSNorm

__all__ = [
    "LayerNorm",
    "RMSNorm",
]

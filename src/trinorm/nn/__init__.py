"""Modules that run on trinorm's kernels."""

from trinorm.nn.attention import TriangleAttention
from trinorm.nn.msa import OuterProductMean, PairWeightedAverage
from trinorm.nn.norm import LayerNorm, RMSNorm
from trinorm.nn.transition import Transition
from trinorm.nn.triangle import TriangleMultiplication

__all__ = [
    "LayerNorm",
    "OuterProductMean",
    "PairWeightedAverage",
    "RMSNorm",
    "Transition",
    "TriangleAttention",
    "TriangleMultiplication",
]

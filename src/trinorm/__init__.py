"""Fused normalization and triangle-multiplication kernels for PyTorch."""

from trinorm import compat, nn
from trinorm.norm.api import add_layer_norm, add_rms_norm, layer_norm, layer_norm_transpose, rms_norm

__all__ = [
    "add_layer_norm",
    "add_rms_norm",
    "compat",
    "layer_norm",
    "layer_norm_transpose",
    "nn",
    "rms_norm",
]

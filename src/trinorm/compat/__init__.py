"""Other libraries' functions, under their own names and signatures."""

from trinorm.compat.norm import (
    FusedLayerNorm,
    fused_add_rms_norm,
    layer_norm,
    layer_norm_transpose,
    rmsnorm,
    skip_layer_norm,
)

__all__ = [
    "FusedLayerNorm",
    "fused_add_rms_norm",
    "layer_norm",
    "layer_norm_transpose",
    "rmsnorm",
    "skip_layer_norm",
]

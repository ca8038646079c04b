"""Other libraries' functions, under their own names and signatures."""

from trinorm.compat.attention import DS4Sci_EvoformerAttention, mask_to_kv_lengths, triangle_attention
from trinorm.compat.norm import (
    FusedLayerNorm,
    fused_add_rms_norm,
    layer_norm,
    layer_norm_transpose,
    rmsnorm,
    skip_layer_norm,
)
from trinorm.compat.pair_bias import attention_pair_bias
from trinorm.compat.triangle import TriMulPrecision, custom_kernel, triangle_multiplicative_update

__all__ = [
    "DS4Sci_EvoformerAttention",
    "FusedLayerNorm",
    "TriMulPrecision",
    "attention_pair_bias",
    "custom_kernel",
    "fused_add_rms_norm",
    "layer_norm",
    "layer_norm_transpose",
    "mask_to_kv_lengths",
    "rmsnorm",
    "skip_layer_norm",
    "triangle_attention",
    "triangle_multiplicative_update",
]

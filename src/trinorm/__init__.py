"""Fused kernels for normalization and for the layers of AlphaFold-style models."""

from trinorm import compat, nn
from trinorm.ops.attention.api import biased_attention
from trinorm.ops.norm.api import add_layer_norm, add_rms_norm, layer_norm, layer_norm_transpose, rms_norm
from trinorm.ops.outer_product_mean.api import OuterProductMeanWeights, outer_product_mean
from trinorm.ops.pair_weighted_average.api import PairWeightedAverageWeights, pair_weighted_average
from trinorm.ops.transition.api import TransitionWeights, transition
from trinorm.ops.triangle_attention.api import TriangleAttentionWeights, triangle_attention
from trinorm.ops.triangle_multiply.api import triangle_multiply
from trinorm.ops.triangle_multiply.weights import TriangleWeights
from trinorm.patch import patch, unpatch
from trinorm.stored import operators as _released_operators  # noqa: F401
from trinorm.stored import pickles as _pickles
from trinorm.stored import single_layer as _released_single_layer  # noqa: F401

__version__ = "0.1.0"

__all__ = [
    "OuterProductMeanWeights",
    "PairWeightedAverageWeights",
    "TransitionWeights",
    "TriangleAttentionWeights",
    "TriangleWeights",
    "add_layer_norm",
    "add_rms_norm",
    "biased_attention",
    "compat",
    "layer_norm",
    "layer_norm_transpose",
    "nn",
    "outer_product_mean",
    "pair_weighted_average",
    "patch",
    "rms_norm",
    "transition",
    "triangle_attention",
    "triangle_multiply",
    "unpatch",
]

_pickles.publish("trinorm")
_pickles.publish("trinorm.nn")
_pickles.keep_released_names()

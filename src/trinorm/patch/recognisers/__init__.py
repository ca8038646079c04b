"""A file for each kind of module that `patch` switches."""

from trinorm.patch.recognisers import (
    gated_norm,
    norm,
    pair_block,
    single_layer,
    transition,
    triangle_attention,
    triangle_multiply,
)

RECOGNISERS = (
    pair_block.RECOGNISER,
    single_layer.RECOGNISER,
    triangle_multiply.RECOGNISER,
    triangle_attention.RECOGNISER,
    transition.RECOGNISER,
    gated_norm.RECOGNISER,
    norm.RECOGNISER,
)

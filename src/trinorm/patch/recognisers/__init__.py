"""A file for each kind of module that `patch` switches."""

from trinorm.patch.recognisers import norm, pair_block, transition, triangle_attention, triangle_multiply

RECOGNISERS = (
    pair_block.RECOGNISER,
    triangle_multiply.RECOGNISER,
    triangle_attention.RECOGNISER,
    transition.RECOGNISER,
    norm.RECOGNISER,
)

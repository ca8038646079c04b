"""The layers that are found by their structure, in any model, and the kinds of recipe that models' files fill in."""

from trinorm.patch.layers import gated_norm, norm, transition, triangle_attention, triangle_multiply

LAYERS = (
    triangle_multiply.RECOGNISER,
    triangle_attention.RECOGNISER,
    transition.RECOGNISER,
    gated_norm.RECOGNISER,
    norm.RECOGNISER,
)

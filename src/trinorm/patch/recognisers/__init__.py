"""A file for each kind of module that `patch` switches."""

from trinorm.patch.recognisers import norm, triangle_multiply

RECOGNISERS = (
    triangle_multiply.RECOGNISER,
    norm.RECOGNISER,
)

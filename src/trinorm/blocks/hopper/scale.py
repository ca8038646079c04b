"""An `update_scale`, as `blocks.pairs.batched_scale` gives it."""

from torch import Tensor

from trinorm.blocks.hopper.layouts import indices
from trinorm.runtime.gluon import gl, gluon


def scale_form(scale: Tensor | None) -> int:
    """0 for none. Else 1, plus 2 if it varies along a row, plus 4 if it varies over the channels."""
    return 0 if scale is None else 1 + 2 * bool(scale.stride(2)) + 4 * bool(scale.stride(3))


@gluon.jit
def load_scale(Scale, strides, place, shape, like, first_channel, FORM: gl.constexpr, CHANNEL_AXIS: gl.constexpr = 1):
    """The factors of the block `like`, ready to broadcast. Past the ends of `shape`, the last ones repeat."""
    for axis in gl.static_range(2):
        Scale += gl.minimum(place[axis], shape[axis] - 1).to(gl.int64) * strides[axis]
    if FORM & 2:
        column = gl.minimum(place[2] + indices(like, 1 - CHANNEL_AXIS), shape[2] - 1).to(gl.int64)
        Scale += gl.expand_dims(column * strides[2], CHANNEL_AXIS)
    if FORM & 4:
        Scale += gl.expand_dims(first_channel + indices(like, CHANNEL_AXIS), 1 - CHANNEL_AXIS)
    return gl.load(Scale).to(gl.float32)

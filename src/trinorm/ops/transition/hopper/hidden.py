"""The hidden layer and its gradient. `maps` holds the activated map's result, and then the other's, if any."""

from trinorm.blocks.hopper.activations import exact_sigmoid, tanh
from trinorm.runtime.gluon import gl, gluon


@gluon.jit
def activation(x, dtype: gl.constexpr, RELU: gl.constexpr):
    """Its value and its slope."""
    if RELU:
        value, slope = gl.where(x <= 0, 0.0, x), gl.where(x <= 0, 0.0, gl.full_like(x, 1.0))
    elif dtype == gl.float32:
        opening = exact_sigmoid(x)
        value = x * opening
        slope = opening + value * (1 - opening)
    else:
        half = 0.5 * x
        swing = tanh(half)
        value = half * swing + half
        slope = value * (0.5 - 0.5 * swing) + (0.5 + 0.5 * swing)
    return value, slope


@gluon.jit
def hidden_layer(maps, dtype: gl.constexpr, RELU: gl.constexpr):
    hidden = activation(maps[0], dtype, RELU)[0]
    if len(maps) == 2:
        hidden *= maps[1]
    return hidden


@gluon.jit
def map_gradients(maps, d_hidden, dtype: gl.constexpr, RELU: gl.constexpr):
    value, slope = activation(maps[0], dtype, RELU)
    if len(maps) == 2:
        gradients = (d_hidden * maps[1] * slope).to(dtype), (d_hidden * value).to(dtype)
    else:
        gradients = ((d_hidden * slope).to(dtype),)
    return gradients

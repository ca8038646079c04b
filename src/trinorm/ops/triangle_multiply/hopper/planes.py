"""What the triangle's kernels alone share: channel-first planes, and maps of values packed beside their gates."""

from trinorm.blocks.hopper.activations import sigmoid, tanh
from trinorm.blocks.hopper.layouts import halves, indices
from trinorm.blocks.hopper.linear import with_bias
from trinorm.runtime.gluon import gl, gluon

# For the CHANNEL_FIRST parameters.
PLANES = gl.constexpr(True)


@gluon.constexpr_function
def planes_layout(warps):
    """Whole pairs for each warp, of a channel-first tile. It is what a transposing `ldmatrix` gives."""
    return gl.BlockedLayout([2, 1], [4, 8], [1, warps], [0, 1])


@gluon.constexpr_function
def planes_vector_layout(width):
    """The order that puts four of a thread's channels in `planes_layout` side by side."""
    return gl.SharedLinearLayout([[step] for step in (1, 8, 2, 4, 16, 32, 64) if step < width])


@gluon.jit
def gated_values(total, Biases, mask, HAS_BIAS: gl.constexpr):
    """From the halved product with 64 rows of values and their 64 rows of gates."""
    value, gate = halves(total)
    mask = mask.to(gl.float32)[:, None]
    return with_bias(value, Biases, HAS_BIAS) * (tanh(with_bias(gate, Biases + 64, HAS_BIAS)) * mask + mask)


@gluon.jit
def through_gate(upstream, value, gate, ValueBias, GateBias, sums, S: gl.constexpr):
    """The gradients of `value` and `gate`, from that of `value * sigmoid(gate)`. Adds to their biases' sums."""
    if S.has_bias:
        channel = indices(value, 0)
        value, gate = value + gl.load(ValueBias + channel)[:, None], gate + gl.load(GateBias + channel)[:, None]
    opening = sigmoid(gate)
    d_value = upstream * opening
    d_gate = d_value * (value - value * opening)
    if S.has_bias and S.summing:
        sums = sums[0] + gl.sum(d_value, 1), sums[1] + gl.sum(d_gate, 1)
    return d_value, d_gate, sums

"""What the triangle's kernels alone share: channel-first planes, and maps of values packed beside their gates."""

from trinorm.blocks.hopper.activations import exact_sigmoid, sigmoid, tanh
from trinorm.blocks.hopper.layouts import DOUBLE, halves, indices, side_by_side
from trinorm.blocks.hopper.linear import streamed_linear, with_bias
from trinorm.blocks.hopper.tiles import prefetch_tile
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
def opening_of(halved_gate, dtype: gl.constexpr):
    """The gate's sigmoid, as exact as this arithmetic needs it."""
    return exact_sigmoid(2 * halved_gate) if dtype == gl.float32 else 0.5 * tanh(halved_gate) + 0.5


@gluon.jit
def streamed_openings(z, weights, ring, Biases, FACTOR: gl.constexpr, dtype: gl.constexpr, S: gl.constexpr):
    """The output gate's one or two groups of 128 channels, and the ring's new position. FACTOR halves the gate."""
    KEPT: gl.constexpr = gl.float32 if dtype == gl.float32 else gl.float16
    # Without a loop, the assembler would put off each sigmoid until its use, and spill meanwhile.
    first, last = gl.zeros([64, 128], KEPT, DOUBLE), gl.zeros([64, 128], KEPT, DOUBLE)
    for group in range((len(z) + 1) // 2):
        total, ring = streamed_linear(z, weights, ring)
        left, right = halves(total)
        left = with_bias(left, Biases + group * 128, S.has_bias)
        right = with_bias(right, Biases + group * 128 + 64, S.has_bias)
        first, last = last, opening_of(FACTOR * side_by_side(left, right), dtype).to(KEPT)
    return first if len(z) > 2 else last, last, ring


@gluon.jit
def prefetch_pairs(Pairs, X, place, BLOCKS: gl.constexpr):
    """Bring a tile of the descriptor X into L2. Unlike a load, this may come before the wait for x's writer."""
    inside = gl.minimum(place[0], X.shape[0] - 1), gl.minimum(place[1], X.shape[1] - 1), place[2]
    prefetch_tile(Pairs, X.strides, inside, X.shape[2], 64 * BLOCKS)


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

"""Where a tile lies in global memory, and the loads that go straight to registers."""

import triton

from trinorm.blocks.hopper.layouts import CHANNELS, ROWS, THREADS
from trinorm.runtime.gluon import gl, gluon


@gluon.jit
def corner(place, channel, CHANNEL_FIRST: gl.constexpr = False):
    """A block's coordinates. A channel-first tensor has the channels before the tile's rows, and not after them."""
    channel = gl.to_tensor(channel)
    if CHANNEL_FIRST:
        return place[: len(place) - 1] + (channel, place[len(place) - 1])
    else:
        return place + (channel,)


@gluon.jit
def tile_rows(place, LAYOUT: gl.constexpr = ROWS):
    """The last index of each of the tile's rows."""
    return place[len(place) - 1] + gl.arange(0, 64, layout=LAYOUT)


@gluon.jit
def offsets(place, rows, strides):
    """Of these rows of the tile at `place`, in a tensor with these strides."""
    start = gl.to_tensor(0).to(gl.int64)
    for axis in gl.static_range(len(place) - 1):
        start += place[axis].to(gl.int64) * strides[axis]
    return start + rows.to(gl.int64) * strides[len(place) - 1]


@gluon.jit
def rows_inside(Tensor, place):
    """Which of the tile's rows the descriptor's tensor has."""
    is_inside = gl.to_tensor(True)
    for axis in gl.static_range(len(place) - 1):
        is_inside &= place[axis] < Tensor.shape[axis]
    return is_inside & (tile_rows(place) < Tensor.shape[len(place) - 1])


@gluon.jit
def load_mask(Mask, strides, place, inside, HAS_MASK: gl.constexpr = True):
    """In its own dtype, so that nothing waits for it yet. Padding gets zero."""
    mask = inside
    if HAS_MASK:
        LAYOUT: gl.constexpr = inside.type.layout
        mask = gl.load(Mask + offsets(place, tile_rows(place, LAYOUT), strides), mask=inside, other=0)
    return mask


@gluon.jit
def load_block(X, strides, place, inside, number):
    channel = number * 64 + gl.arange(0, 64, layout=CHANNELS)
    return gl.load(X + offsets(place, tile_rows(place), strides)[:, None] + channel[None, :], mask=inside[:, None])


@gluon.jit
def per_channel(Vector):
    return gl.load(Vector + gl.arange(0, 64, layout=CHANNELS))[None, :]


@gluon.jit
def prefetch_vector(Vector, LENGTH: gl.constexpr):
    """Bring fp32 values into L1 while the first tile is on its way. Its arithmetic would wait for each line in turn."""
    sector = gl.minimum(8 * gl.arange(0, 128, layout=THREADS), LENGTH - 1)
    gl.inline_asm_elementwise("prefetch.global.L1 [$1]; // $0", "=r,l", [Vector + sector], gl.int32, False, 1)


@gluon.jit
def prefetch_tile(X, strides, place, end, WIDTH: gl.constexpr):
    """Bring a tile's rows before `end` into L2."""
    LAYOUT: gl.constexpr = gl.BlockedLayout([1, 1], [8, 4], [gl.num_warps(), 1], [1, 0])
    DOWN: gl.constexpr = gl.SliceLayout(1, LAYOUT)
    LINES: gl.constexpr = WIDTH * X.dtype.element_ty.primitive_bitwidth // 1024
    rows = gl.minimum(tile_rows(place, DOWN), end - 1)
    line = gl.minimum(gl.arange(0, triton.next_power_of_2(LINES), layout=gl.SliceLayout(0, LAYOUT)), LINES - 1)
    address = (X + offsets(place, rows, strides)).to(gl.int64)[:, None] + line[None, :] * 128
    gl.inline_asm_elementwise("prefetch.global.L2 [$1]; // $0", "=r,l", [address], gl.int32, False, 1)

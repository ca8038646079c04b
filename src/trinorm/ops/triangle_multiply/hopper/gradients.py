"""Building blocks of the Hopper backward kernels.

One thread block stays on each multiprocessor, with two matrices' gradients in its registers: at C = H = 128, half of
all there are. Its warps work through a tile of 64 pairs together. Products come out channel-first, `[channels, 64]`,
16 channels to a warp. So the gradient of a map's result is already the left operand for its weight's gradient, and sums
over pairs stay within a warp. Norms sum over channels instead: their values pass through shared memory into layouts
that give each warp whole pairs.
"""

from trinorm.ops.triangle_multiply.hopper.blocks import tanh
from trinorm.runtime.gluon import gl, gluon, mbarrier, reinterpret, tma_load, warpgroup_mma

SWIZZLED = gl.constexpr(gl.NVMMASharedLayout(swizzle_byte_width=128, element_bitwidth=16, rank=2))
PLAIN = gl.constexpr(gl.SwizzledSharedLayout(1, 1, 1, [0]))


@gluon.constexpr_function
def product_layout(rows, columns, warps):
    down = min(warps, rows // 16)
    return gl.NVMMADistributedLayout([3, 0], [down, warps // down], [16, columns * down // warps, 16])


@gluon.constexpr_function
def pairs_layout(warps):
    """Whole pairs for each warp, of a channel-last tile."""
    return gl.BlockedLayout([1, 8], [4, 8], [warps, 1], [1, 0])


@gluon.constexpr_function
def planes_layout(warps):
    """Whole pairs for each warp, of a channel-first tile. It is what a transposing `ldmatrix` gives."""
    return gl.BlockedLayout([2, 1], [4, 8], [1, warps], [0, 1])


@gluon.constexpr_function
def planes_vector_layout(width):
    """The order that puts four of a thread's channels in `planes_layout` side by side."""
    return gl.SharedLinearLayout([[step] for step in (1, 8, 2, 4, 16, 32, 64) if step < width])


@gluon.jit
def find_place(tile, rows, tiles_per_row):
    """A tile's batch, row and first column."""
    line = tile // tiles_per_row
    return line // rows, line % rows, tile % tiles_per_row * 64


@gluon.jit
def advance(place, step, rows, tiles_per_row):
    """The place of the sum of two tiles' numbers. Dividing again would take a tenth of a turn's instructions."""
    column = place[2] + step[2]
    ends_row = column >= tiles_per_row * 64
    row = place[1] + step[1] + ends_row.to(gl.int32)
    ends_batch = row >= rows
    batch = place[0] + step[0] + ends_batch.to(gl.int32)
    return batch, gl.where(ends_batch, row - rows, row), gl.where(ends_row, column - tiles_per_row * 64, column)


@gluon.jit
def new_sum(ROWS: gl.constexpr, COLUMNS: gl.constexpr):
    return gl.zeros([ROWS, COLUMNS], gl.float32, product_layout(ROWS, COLUMNS, gl.num_warps()))


@gluon.jit
def new_vector_sum(ROWS: gl.constexpr):
    return gl.zeros([ROWS], gl.float32, gl.SliceLayout(1, product_layout(ROWS, 64, gl.num_warps())))


@gluon.jit
def indices(like, AXIS: gl.constexpr):
    return gl.arange(0, like.shape[AXIS], layout=gl.SliceLayout(1 - AXIS, like.type.layout))


@gluon.jit
def load_weights(Matrix, ROWS: gl.constexpr, COLUMNS: gl.constexpr, GAP: gl.constexpr):
    """Copy a matrix to shared memory, skipping GAP rows after each 64."""
    LAYOUT: gl.constexpr = pairs_layout(gl.num_warps())
    row = gl.arange(0, ROWS, layout=gl.SliceLayout(1, LAYOUT))[:, None]
    column = gl.arange(0, COLUMNS, layout=gl.SliceLayout(0, LAYOUT))[None, :]
    values = gl.load(Matrix + (row + row // 64 * GAP) * COLUMNS + column)
    return gl.allocate_shared_memory(values.dtype, [ROWS, COLUMNS], SWIZZLED, values)


@gluon.jit
def load_norm(Norm, WIDTH: gl.constexpr, LAYOUT: gl.constexpr):
    """Copy a norm's weight and bias to shared memory, where reading them takes no 64-bit addresses."""
    channel = gl.arange(0, WIDTH, layout=gl.BlockedLayout([1], [32], [gl.num_warps()], [0]))
    weight, bias = gl.load(Norm + channel), gl.load(Norm + WIDTH + channel)
    return (
        gl.allocate_shared_memory(gl.float32, [WIDTH], LAYOUT, weight),
        gl.allocate_shared_memory(gl.float32, [WIDTH], LAYOUT, bias),
    )


@gluon.jit
def spread(vector, like, AXIS: gl.constexpr):
    """A vector from shared memory that broadcasts against `like`, along AXIS."""
    return gl.expand_dims(vector.load(gl.SliceLayout(1 - AXIS, like.type.layout)), 1 - AXIS)


@gluon.jit
def new_barrier():
    """Each has an allocation of its own, or the compiler would make the warps meet between the uses of any two."""
    ready = gl.allocate_shared_memory(gl.int64, [1], mbarrier.MBarrierLayout())
    mbarrier.init(ready, count=1)
    return ready


@gluon.jit
def new_buffer(Source):
    return gl.allocate_shared_memory(Source.dtype, Source.block_type.shape, Source.layout)


@gluon.jit
def flat(buffer):
    return buffer.reshape([buffer.shape[2], buffer.shape[3]])


@gluon.jit
def pairs_corner(place):
    return place[0], place[1], place[2], 0


@gluon.jit
def planes_corner(place):
    return place[0], place[1], 0, place[2]


@gluon.jit
def request(Source, corner, buffer, ready, wanted):
    mbarrier.expect(ready, Source.block_type.nbytes, pred=wanted)
    tma_load(Source, corner, ready, buffer, pred=wanted)


@gluon.jit
def widen(values):
    """To fp32. For two bf16 values the compiler's own conversion takes three instructions, and this takes two."""
    if values.dtype == gl.bfloat16:
        return gl.inline_asm_elementwise(
            "{ .reg .b32 v; mov.b32 v, $2; shl.b32 $0, v, 16; and.b32 $1, v, 0xffff0000; }",
            "=r,=r,r", [values], gl.float32, True, 2,
        )  # fmt: skip
    else:
        return values.to(gl.float32)


@gluon.jit
def standardize(values, eps, AXIS: gl.constexpr):
    """The values with zero mean and unit variance along AXIS, and the factor that scaled them."""
    SHARE: gl.constexpr = 1.0 / values.shape[AXIS]
    values = widen(values)
    values -= gl.expand_dims(gl.sum(values, AXIS) * SHARE, AXIS)
    rstd = gl.expand_dims(gl.rsqrt(gl.sum(values * values, AXIS) * SHARE + eps), AXIS)
    return values * rstd, rstd


@gluon.jit
def affine(values, norm, AXIS: gl.constexpr):
    return gl.fma(values, spread(norm[0], values, AXIS), spread(norm[1], values, AXIS))


@gluon.jit
def through_affine(gradient, standardized, norm, sums, SUM: gl.constexpr):
    """Take a channel-first gradient back through a norm's weight and bias, and add to their sums."""
    if SUM:
        sums = sums[0] + gl.sum(gradient * widen(standardized), 1), sums[1] + gl.sum(gradient, 1)
    return gradient * spread(norm[0], gradient, 0), sums


@gluon.jit
def through_standardize(gradient, standardized, rstd, AXIS: gl.constexpr):
    SHARE: gl.constexpr = -1.0 / gradient.shape[AXIS]
    gradient, standardized = widen(gradient), widen(standardized)
    offset = gl.expand_dims(gl.sum(gradient, AXIS) * SHARE, AXIS) * rstd
    slope = gl.expand_dims(gl.sum(gradient * standardized, AXIS) * SHARE, AXIS) * rstd
    return gl.fma(gradient, rstd, gl.fma(standardized, slope, offset))


@gluon.jit
def through_gate(upstream, value, gate, ValueBias, GateBias, sums, S: gl.constexpr):
    """The gradients of `value` and `gate`, from that of `value * sigmoid(gate)`. Adds to their biases' sums."""
    if S.has_bias:
        channel = indices(value, 0)
        value, gate = value + gl.load(ValueBias + channel)[:, None], gate + gl.load(GateBias + channel)[:, None]
    opening = 0.5 * tanh(0.5 * gate) + 0.5
    d_value = upstream * opening
    d_gate = d_value * (value - value * opening)
    if S.has_bias and S.summing:
        sums = sums[0] + gl.sum(d_value, 1), sums[1] + gl.sum(d_gate, 1)
    return d_value, d_gate, sums


@gluon.jit
def hidden_zero(tile):
    """Zero, which the compiler takes for a value that changes with each tile and is the same across a warp."""
    return gl.inline_asm_elementwise(
        "{ .reg .b32 z; shr.u32 z, $1, 31; shfl.sync.idx.b32 $0, z, 0, 31, -1; }", "=r,r", [tile], gl.int32, False, 1
    )


@gluon.jit
def anew(buffer, zero):
    """The same buffer. Otherwise the products' eighty address descriptors are made before the loop, and spill."""
    return reinterpret(buffer, buffer.dtype, [1, buffer.shape[0], buffer.shape[1]], SWIZZLED).index(zero)


@gluon.jit
def transposed(buffer, zero):
    return anew(buffer, zero).permute((1, 0))


@gluon.jit
def start_product(left, right):
    return warpgroup_mma(left, right, new_sum(left.shape[0], right.shape[1]), use_acc=False, is_async=True)


@gluon.jit
def start_weight_gradient(total, gradient, inputs):
    operand = gl.convert_layout(gradient, gl.DotOperandLayout(0, total.type.layout, 2), assert_trivial=True)
    return warpgroup_mma(operand, inputs, total, is_async=True)


@gluon.jit
def store_sums(Sums, matrices, norm, biases, S: gl.constexpr):
    """This program's row of `Sums`: two matrices, a norm's weight and bias, and two biases if any map has one."""
    Sums += gl.program_id(0) * S.sums_length
    for index in gl.static_range(2):
        matrix = matrices[index]
        gl.store(Sums + indices(matrix, 0)[:, None] * matrix.shape[1] + indices(matrix, 1)[None, :], matrix)
        Sums += matrix.numel
    for index in gl.static_range(4 if S.has_bias else 2):
        vector = (norm + biases)[index]
        gl.store(Sums + gl.arange(0, vector.shape[0], layout=vector.type.layout), vector)
        Sums += vector.numel

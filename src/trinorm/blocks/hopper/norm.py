"""LayerNorm and its gradient. `Norm` points to a weight in fp32, followed by its bias."""

from trinorm.blocks.hopper.layouts import ROWS, vector_layout, widen
from trinorm.blocks.hopper.linear import as_operand, held, to_operand
from trinorm.blocks.hopper.tiles import per_channel
from trinorm.runtime.gluon import barrier, gl, gluon


@gluon.jit
def center(tile, eps):
    """A worker's tile in fp32, less each row's mean, and each row's reciprocal standard deviation."""
    SHARE: gl.constexpr = 1.0 / (64 * len(tile))
    wide = ()
    for index in gl.static_range(len(tile)):
        wide = wide + (widen(tile[index]),)
    total = wide[0]
    for index in gl.static_range(1, len(tile)):
        total += wide[index]
    total = gl.sum(total, axis=1)
    mean = (total * SHARE)[:, None]
    centered = ()
    for index in gl.static_range(len(tile)):
        centered = centered + (wide[index] - mean,)
    squares = gl.sum(centered[0] * centered[0], axis=1)
    for index in gl.static_range(1, len(tile)):
        squares += gl.sum(centered[index] * centered[index], axis=1)
    return centered, gl.rsqrt(squares * SHARE + eps)[:, None]


@gluon.jit
def normalized_block(centered, rstd, Norm, INDEX: gl.constexpr):
    Weight = Norm + INDEX * 64
    return centered[INDEX] * rstd * per_channel(Weight) + per_channel(Weight + 64 * len(centered))


@gluon.jit
def normalize(tile, Norm, eps, dtype: gl.constexpr, RESULT: gl.constexpr, WAITS: gl.constexpr = True):
    """LayerNorm, as operands for products whose result has the layout RESULT.

    Unless it WAITS in registers while other work goes on, it saves the instructions of `held`.
    """
    centered, rstd = center(tile, eps)
    operands = ()
    for index in gl.static_range(len(tile)):
        block = normalized_block(centered, rstd, Norm, index)
        operands = operands + (as_operand(held(block, dtype) if WAITS else block, dtype, RESULT),)
    return operands


@gluon.jit
def _own_sums(block):
    """As far as each thread can sum its rows without the others."""
    return gl.sum(block.reshape([64, 8, 8]), 1)


@gluon.jit
def statistics(loader, eps):
    """The factor and the addend that standardize the tile in the loader. A loop takes a quarter of the code."""
    SHARE: gl.constexpr = 1.0 / (64 * loader.blocks)
    # Around the first block's mean, the squares can be summed in one reading with little cancellation.
    guess = gl.sum(widen(loader.read_block(0)), axis=1) * (1 / 64)
    total = gl.zeros_like(_own_sums(widen(loader.read_block(0))))
    squares = total
    for index in range(loader.blocks):
        block = widen(loader.read_block(index)) - guess[:, None]
        total, squares = total + _own_sums(block), squares + _own_sums(block * block)
    total, squares = [gl.convert_layout(gl.sum(each, 1), ROWS, assert_trivial=True) for each in (total, squares)]
    rstd = gl.rsqrt((squares - total * total * SHARE) * SHARE + eps)
    return rstd[:, None], (-(guess + total * SHARE) * rstd)[:, None]


@gluon.jit
def read_standardized(loader, index, stats):
    return gl.fma(widen(loader.read_block(index)), stats[0], stats[1])


@gluon.jit
def read_normalized(loader, index, stats, Norm):
    Weight = Norm + index * 64
    return read_standardized(loader, index, stats) * per_channel(Weight) + per_channel(Weight + 64 * loader.blocks)


@gluon.jit
def read_normalized_tile(loader, Norm, eps, dtype: gl.constexpr, RESULT: gl.constexpr, WAITS: gl.constexpr = True):
    """`normalize` for the tile that has arrived. A wide one is read twice, which takes few registers."""
    if loader.blocks <= 2:
        operands = normalize(loader.read(), Norm, eps, dtype, RESULT, WAITS)
    else:
        stats, operands = statistics(loader, eps), ()
        for index in gl.static_range(loader.blocks):
            # This wait returns at once. Its branch keeps the assembler from starting all loads early, which spills.
            loader.wait()
            operands = operands + (to_operand(read_normalized(loader, index, stats, Norm), dtype, RESULT),)
    return operands


@gluon.jit
def _nth_block(earlier, loader, INDEX: gl.constexpr):
    if len(earlier) > INDEX:
        block = earlier[INDEX]
    else:
        block = loader.read_block(INDEX - len(earlier))
    return widen(block)


@gluon.jit
def normalize_in_two_readings(earlier, loader, Norm, eps, dtype: gl.constexpr, RESULT: gl.constexpr):
    """`normalize` for a tile that would fill the registers: the `earlier` blocks, then those that are in the loader."""
    BLOCKS: gl.constexpr = len(earlier) + loader.blocks
    mean, squares = gl.zeros([64], gl.float32, ROWS), gl.zeros([64], gl.float32, ROWS)
    for index in gl.static_range(BLOCKS):
        # Chan's update, from the block's own mean and squared deviations.
        block = _nth_block(earlier, loader, index)
        block_mean = gl.sum(block, axis=1) * (1 / 64)
        block -= block_mean[:, None]
        shift = block_mean - mean
        mean += shift * (1 / (index + 1))
        squares += gl.sum(block * block, axis=1) + shift * shift * (64 * index / (index + 1))
    rstd = gl.rsqrt(squares * (1 / (64 * BLOCKS)) + eps)
    barrier()  # keeps the compiler from holding on to the first reading
    operands = ()
    for index in gl.static_range(BLOCKS):
        # This wait returns at once. Its branch keeps the assembler from starting all loads early, which spills.
        loader.wait()
        block = (_nth_block(earlier, loader, index) - mean[:, None]) * rstd[:, None]
        block = block * per_channel(Norm + index * 64) + per_channel(Norm + (BLOCKS + index) * 64)
        operands = operands + (to_operand(block, dtype, RESULT),)
    return operands


@gluon.jit
def load_norm(Norm, WIDTH: gl.constexpr, LAYOUT: gl.constexpr):
    """Copy a team's weight and bias to shared memory, where reading them takes no 64-bit addresses."""
    channel = gl.arange(0, WIDTH, layout=vector_layout(gl.num_warps()))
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

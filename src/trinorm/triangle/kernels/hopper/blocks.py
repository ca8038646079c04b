"""Building blocks of the Hopper kernels.

One thread block stays on each multiprocessor. Its *workers*, of one or two warpgroups each, share the weights in shared
memory and take tiles independently, so one's products overlap another's arithmetic. A tile is 64 pairs for each
warpgroup: a tuple of *blocks* of 64 channels, held in the register layout that the tensor cores read and write.
"""

from trinorm.runtime.gluon import (
    barrier,
    fence_async_shared,
    gl,
    gluon,
    mbarrier,
    tma_load,
    tma_store,
    tma_store_wait,
    warpgroup_mma,
)


@gluon.constexpr_function
def product_layout(warps, columns):
    return gl.NVMMADistributedLayout(version=[3, 0], warps_per_cta=[warps, 1], instr_shape=[16, columns, 16])


# The layouts of a worker with one warpgroup.
BLOCK = gl.constexpr(product_layout(4, 64))
DOUBLE = gl.constexpr(product_layout(4, 128))
PAIRS = gl.constexpr(gl.SliceLayout(1, BLOCK.value))
CHANNELS = gl.constexpr(gl.SliceLayout(0, BLOCK.value))


@gluon.jit
def next_slot(slot, phase, SLOTS: gl.constexpr):
    wraps = slot == SLOTS - 1
    return gl.where(wraps, 0, slot + 1), phase ^ wraps


@gluon.jit
def as_block(buffer):
    return buffer.reshape([buffer.shape[2], buffer.shape[3]])


@gluon.jit
def new_barriers(COUNT: gl.constexpr, ARRIVALS: gl.constexpr):
    barriers = gl.allocate_shared_memory(gl.int64, [COUNT, 1], mbarrier.MBarrierLayout())
    for index in gl.static_range(COUNT):
        mbarrier.init(barriers.index(index), count=ARRIVALS)
    return barriers


@gluon.jit
def wait_for_earlier_kernels():
    """These kernels start before the one ahead of them ends. Nothing may touch global memory before this call."""
    gl.inline_asm_elementwise(
        "griddepcontrol.wait; griddepcontrol.launch_dependents; // $0", "=r,~{memory}", [], gl.int32, False, 1
    )


@gluon.jit
def locate(tile, rows, tiles_per_row):
    """A tile's batch, row and first column. Past the last tile, loads give zeros and stores do nothing."""
    line = tile // tiles_per_row
    return line // rows, line % rows, tile % tiles_per_row * (16 * gl.num_warps())


@gluon.jit
def claim_tile(Counter, tiles, started):
    """The first tile that no worker has taken. The first `started` tiles were handed out at the start.

    Tiles taken in order keep neighbours together in time, which DRAM rewards. A worker calls this once for each tile
    that it does, so the last call knows that it is the last, and leaves the counter at zero for the next launch.
    """
    Counter = Counter.to(gl.pointer_type(gl.int32))
    ticket = gl.atomic_add(Counter, 1, sem="relaxed")
    gl.store(Counter, 0, mask=ticket == tiles - 1)
    return started + ticket


@gluon.jit
def request_pairs(Pairs, place, first_block, buffers, first_buffer, ready, wanted, COUNT: gl.constexpr):
    """Start loading blocks of a channel-last tensor."""
    for index in gl.static_range(COUNT):
        corner = [place[0], place[1], place[2], (first_block + index) * 64]
        tma_load(Pairs, corner, ready, buffers.index(first_buffer + index), pred=wanted)


@gluon.jit
def request_planes(Planes, place, first_block, buffers, first_buffer, ready, wanted, COUNT: gl.constexpr):
    """Start loading blocks of channel-first planes."""
    for index in gl.static_range(COUNT):
        corner = [place[0], place[1], (first_block + index) * 64, place[2]]
        tma_load(Planes, corner, ready, buffers.index(first_buffer + index), pred=wanted)


@gluon.jit
def read_pairs(buffers, first, COUNT: gl.constexpr):
    tile = ()
    for index in gl.static_range(COUNT):
        tile = tile + (as_block(buffers.index(first + index)).load(product_layout(gl.num_warps(), 64)),)
    return tile


@gluon.jit
def read_planes(buffers, first, COUNT: gl.constexpr):
    tile = ()
    for index in gl.static_range(COUNT):
        tile = tile + (as_block(buffers.index(first + index)).permute((1, 0)).load(product_layout(gl.num_warps(), 64)),)
    return tile


@gluon.jit
def send(Target, corner, block, staging, worker, sent, TRANSPOSE: gl.constexpr, STAGING: gl.constexpr):
    """Store a block through the least recently used of this worker's STAGING buffers. Returns the next `sent`."""
    buffer = staging.index(worker * STAGING + sent)
    block = block.to(buffer.dtype)
    tma_store_wait(STAGING - 1)
    barrier()
    if TRANSPOSE:
        as_block(buffer).permute((1, 0)).store(block)
    else:
        as_block(buffer).store(block)
    fence_async_shared()
    barrier()
    tma_store(Target, corner, buffer)
    return gl.where(sent == STAGING - 1, 0, sent + 1)


@gluon.jit
def per_channel(Vector):
    return gl.load(Vector + gl.arange(0, 64, layout=gl.SliceLayout(0, product_layout(gl.num_warps(), 64))))[None, :]


@gluon.jit
def center(tile, eps):
    """The tile in fp32, less each pair's mean, and each pair's reciprocal standard deviation."""
    SHARE: gl.constexpr = 1.0 / (64 * len(tile))
    total = gl.sum(tile[0].to(gl.float32), axis=1)
    for index in gl.static_range(1, len(tile)):
        total += gl.sum(tile[index].to(gl.float32), axis=1)
    mean = (total * SHARE)[:, None]
    centered = ()
    for index in gl.static_range(len(tile)):
        centered = centered + (tile[index].to(gl.float32) - mean,)
    squares = gl.sum(centered[0] * centered[0], axis=1)
    for index in gl.static_range(1, len(tile)):
        squares += gl.sum(centered[index] * centered[index], axis=1)
    return centered, gl.rsqrt(squares * SHARE + eps)[:, None]


@gluon.jit
def normalized_block(centered, rstd, Norm, INDEX: gl.constexpr):
    Weight = Norm + INDEX * 64
    return centered[INDEX] * rstd * per_channel(Weight) + per_channel(Weight + 64 * len(centered))


@gluon.jit
def to_operand(block, dtype: gl.constexpr, RESULT: gl.constexpr):
    # The assembler would put off the rounding until the product, and hold twice the registers meanwhile.
    # An exclusive or with a zero that it cannot see is put off in its place.
    block = block.to(dtype)
    block = gl.inline_asm_elementwise(
        "{ .reg .b32 z; mov.u32 z, %ctaid.y; xor.b32 $0, $1, z; }", "=r,r", [block], block.dtype, False, 2
    )
    return gl.convert_layout(block, gl.DotOperandLayout(0, RESULT, 2), assert_trivial=True)


@gluon.jit
def normalize(tile, Norm, eps, dtype: gl.constexpr, RESULT: gl.constexpr):
    """LayerNorm, as operands for products whose result has the layout RESULT."""
    centered, rstd = center(tile, eps)
    operands = ()
    for index in gl.static_range(len(tile)):
        operands = operands + (to_operand(normalized_block(centered, rstd, Norm, index), dtype, RESULT),)
    return operands


@gluon.jit
def start_linear(operands, weights, first, total):
    """Start a product with consecutive buffers of weights. `total` gives only its shape."""
    for index in gl.static_range(len(operands)):
        block = weights.index(first + index).permute((1, 0))
        total = warpgroup_mma(operands[index], block, total, use_acc=index > 0, is_async=True)
    return total


@gluon.jit
def tanh(x):
    """With the halved norm weights, products come halved, and `v * sigmoid(g) = v/2 * (1 + tanh(g/2))`."""
    return gl.inline_asm_elementwise("tanh.approx.f32 $0, $1;", "=f,f", [x], gl.float32, True, 1)


@gluon.jit
def work(task, index: gl.constexpr, function: gl.constexpr, S: gl.constexpr):
    function(task, index, S)


@gluon.jit
def run_workers(function: gl.constexpr, task, S: gl.constexpr):
    """Call `function(task, index, S)` in each of `S.workers` warpgroups."""
    if S.workers == 1:
        work(task, 0, function, S)
    elif S.workers == 2 and gl.num_warps() == 8:
        gl.warp_specialize([(work, (task, 0, function, S)), (work, (task, 1, function, S))], [8], [128])
    elif S.workers == 2:
        gl.warp_specialize([(work, (task, 0, function, S)), (work, (task, 1, function, S))], [4], [248])
    elif S.workers == 3:
        gl.warp_specialize(
            [(work, (task, 0, function, S)), (work, (task, 1, function, S)), (work, (task, 2, function, S))],
            [4, 4],
            [168, 168],
        )
    else:
        gl.warp_specialize(
            [(work, (task, 0, function, S)), (work, (task, 1, function, S)),
             (work, (task, 2, function, S)), (work, (task, 3, function, S))],
            [4, 4, 4],
            [128, 128, 128],
        )  # fmt: skip

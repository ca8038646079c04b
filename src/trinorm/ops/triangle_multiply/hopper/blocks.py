"""Building blocks of the Hopper kernels.

Thread blocks stay on their multiprocessors. Their *workers*, of one warpgroup each, share the weights in shared memory
and take tiles of pairs independently, so one's products overlap another's arithmetic. A tile is a tuple of *blocks* of
64 pairs and 64 channels, held in the register layout that the tensor cores read and write.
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


BLOCK = gl.constexpr(product_layout(4, 64))
DOUBLE = gl.constexpr(product_layout(4, 128))
PAIRS = gl.constexpr(gl.SliceLayout(1, BLOCK.value))
CHANNELS = gl.constexpr(gl.SliceLayout(0, BLOCK.value))
THREADS = gl.constexpr(gl.BlockedLayout([1], [32], [4], [0]))


@gluon.jit
def new_barriers(COUNT: gl.constexpr, ARRIVALS: gl.constexpr):
    barriers = gl.allocate_shared_memory(gl.int64, [COUNT, 1], mbarrier.MBarrierLayout())
    for index in gl.static_range(COUNT):
        mbarrier.init(barriers.index(index), count=ARRIVALS)
    return barriers


@gluon.jit
def new_buffers(Tensor, COUNT: gl.constexpr):
    return gl.allocate_shared_memory(Tensor.dtype, [COUNT] + Tensor.block_type.shape, Tensor.layout)


@gluon.jit
def next_slot(slot, phase, SLOTS: gl.constexpr):
    wraps = slot == SLOTS - 1
    return gl.where(wraps, 0, slot + 1), phase ^ wraps


@gluon.jit
def wait_for_earlier_kernels():
    """These kernels may start before the one ahead of them ends, and must wait before they touch its data."""
    gl.inline_asm_elementwise("griddepcontrol.wait; // $0", "=r,~{memory}", [], gl.int32, False, 1)


@gluon.jit
def release_next_kernel():
    """Let the next kernel take over each multiprocessor as this one leaves it."""
    gl.inline_asm_elementwise("griddepcontrol.launch_dependents; // $0", "=r", [], gl.int32, False, 1)


@gluon.jit
def locate(tile, rows, tiles_per_row, LENGTH: gl.constexpr = 64):
    """A tile's batch, row and first column. Past the last tile, loads give zeros and stores do nothing."""
    tile, rows, tiles_per_row = tile.to(gl.uint32), gl.cast(rows, gl.uint32), gl.cast(tiles_per_row, gl.uint32)
    line = tile // tiles_per_row
    column = tile % tiles_per_row * LENGTH
    return (line // rows).to(gl.int32), (line % rows).to(gl.int32), column.to(gl.int32)


@gluon.jit
def new_boards(WORKERS: gl.constexpr):
    """Where the thread that holds a ticket shows it to the rest of its worker."""
    return gl.allocate_shared_memory(gl.int32, [WORKERS, 128], gl.SwizzledSharedLayout(1, 1, 1, [0]))


@gluon.jit
def take_ticket(Counter, tiles):
    """Ask for another tile, without waiting for the answer. Only the worker's first thread gets one.

    Tiles taken in order keep neighbours together in time, which DRAM rewards with 7%. A worker takes one ticket for
    each tile that it does, so the counter wraps to zero with the last, ready for the next launch.
    """
    # After an atomic addition, the assembler would wait at once, to share the result within the warp.
    return gl.inline_asm_elementwise(
        "{ .reg .pred p; setp.eq.u32 p, $1, 0; mov.u32 $0, 0; @p atom.relaxed.gpu.global.inc.u32 $0, [$2], $3; }",
        "=&r,r,l,r",
        [gl.arange(0, 128, layout=THREADS), Counter, tiles - 1],
        gl.int32,
        False,
        1,
    )


@gluon.jit
def redeem_ticket(ticket, board, WORKERS: gl.constexpr):
    """The ticket's tile. The worker's warps meet here, so whatever they have read before may then be overwritten."""
    board.store(ticket)
    barrier()
    return gl.num_programs(0) * WORKERS + gl.max(board.slice(0, 1).load(THREADS), 0)


@gluon.jit
def prefetch(Vector, LENGTH: gl.constexpr):
    """Bring fp32 values into L1 while the first tile is on its way. Its arithmetic would wait for each line in turn."""
    sector = gl.minimum(8 * gl.arange(0, 128, layout=THREADS), LENGTH - 1)
    gl.inline_asm_elementwise("prefetch.global.L1 [$1]; // $0", "=r,l", [Vector + sector], gl.int32, False, 1)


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
def request_matrix(Matrix, first_row, buffers, first_buffer, ready, ROWS: gl.constexpr, COLUMNS: gl.constexpr):
    """Start loading ROWS × COLUMNS blocks of weights, row by row."""
    for index in range(ROWS * COLUMNS):
        corner = [(first_row + index // COLUMNS) * Matrix.block_type.shape[0], index % COLUMNS * 64]
        tma_load(Matrix, corner, ready, buffers.index(first_buffer + index))


@gluon.jit
def as_matrix(buffer):
    return buffer.reshape([buffer.shape[2], buffer.shape[3]])


@gluon.jit
def read_pairs(buffers, first, COUNT: gl.constexpr, START: gl.constexpr = 0):
    tile = ()
    for index in gl.static_range(COUNT):
        tile = tile + (as_matrix(buffers.index(first + index)).slice(START, 64).load(BLOCK),)
    return tile


@gluon.jit
def read_planes(buffers, first, COUNT: gl.constexpr):
    tile = ()
    for index in gl.static_range(COUNT):
        tile = tile + (as_matrix(buffers.index(first + index)).permute((1, 0)).load(BLOCK),)
    return tile


@gluon.jit
def wait_for_staging(RUNNING: gl.constexpr):
    """Until all but this worker's last RUNNING stores have read their buffers."""
    tma_store_wait(RUNNING)
    barrier()


@gluon.jit
def publish_staging():
    """Let the tensor memory accelerator see what every warp has staged."""
    fence_async_shared()
    barrier()


@gluon.jit
def send(Target, corner, block, staging, worker, sent, TRANSPOSE: gl.constexpr, STAGING: gl.constexpr):
    """Store a block through the least recently used of this worker's STAGING buffers. Returns the next `sent`."""
    buffer = staging.index(worker * STAGING + sent)
    block = block.to(buffer.dtype)
    wait_for_staging(STAGING - 1)
    if TRANSPOSE:
        as_matrix(buffer).permute((1, 0)).store(block)
    else:
        as_matrix(buffer).store(block)
    publish_staging()
    tma_store(Target, corner, buffer)
    return gl.where(sent == STAGING - 1, 0, sent + 1)


@gluon.jit
def pair_offsets(place, strides):
    """Of the 64 pairs at `place`, in a tensor with these strides."""
    column = place[2] + gl.arange(0, 64, layout=PAIRS)
    return place[0].to(gl.int64) * strides[0] + place[1].to(gl.int64) * strides[1] + column.to(gl.int64) * strides[2]


@gluon.jit
def pairs_inside(Pairs, place):
    column = place[2] + gl.arange(0, 64, layout=PAIRS)
    return (place[0] < Pairs.shape[0]) & (place[1] < Pairs.shape[1]) & (column < Pairs.shape[2])


@gluon.jit
def load_mask(Mask, strides, place, inside, HAS_MASK: gl.constexpr):
    """In its own dtype, so that nothing waits for it yet. Padding gets zero."""
    mask = inside
    if HAS_MASK:
        mask = gl.load(Mask + pair_offsets(place, strides), mask=inside, other=0)
    return mask


@gluon.jit
def load_residual(X, strides, place, inside, block):
    channel = block * 64 + gl.arange(0, 64, layout=CHANNELS)
    return gl.load(X + pair_offsets(place, strides)[:, None] + channel[None, :], mask=inside[:, None])


@gluon.jit
def per_channel(Vector):
    return gl.load(Vector + gl.arange(0, 64, layout=CHANNELS))[None, :]


@gluon.jit
def with_bias(block, Bias, HAS_BIAS: gl.constexpr):
    if HAS_BIAS:
        block += per_channel(Bias)
    return block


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
def start_linear(operands, weights, first):
    """Start a product with consecutive buffers of weights."""
    COLUMNS: gl.constexpr = weights.shape[1]
    total = gl.zeros([64, COLUMNS], gl.float32, product_layout(4, COLUMNS))
    for index in gl.static_range(len(operands)):
        block = weights.index(first + index).permute((1, 0))
        total = warpgroup_mma(operands[index], block, total, use_acc=index > 0, is_async=True)
    return total


@gluon.jit
def split_blocks(total):
    """A product of 64 or 128 channels, as a tile."""
    if total.shape[1] == 64:
        tile = (total,)
    else:
        low, high = total.reshape([64, 2, 64]).permute((0, 2, 1)).split()
        tile = gl.convert_layout(low, BLOCK, assert_trivial=True), gl.convert_layout(high, BLOCK, assert_trivial=True)
    return tile


@gluon.jit
def tanh(x):
    """With the halved norm weights, products come halved, and `v * sigmoid(g) = v/2 * (1 + tanh(g/2))`."""
    return gl.inline_asm_elementwise("tanh.approx.f32 $0, $1;", "=f,f", [x], gl.float32, True, 1)


@gluon.jit
def gated_values(total, Biases, mask, HAS_BIAS: gl.constexpr):
    """From the halved product with 64 rows of values and their 64 rows of gates."""
    value, gate = split_blocks(total)
    mask = mask.to(gl.float32)[:, None]
    return with_bias(value, Biases, HAS_BIAS) * (tanh(with_bias(gate, Biases + 64, HAS_BIAS)) * mask + mask)

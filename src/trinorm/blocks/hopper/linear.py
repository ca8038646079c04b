"""Products on the tensor cores. Each `start_` function returns at once, and `warpgroup_mma_wait` gives its result."""

from trinorm.blocks.hopper.layouts import SWIZZLED, product_layout, rows_layout
from trinorm.blocks.hopper.tiles import per_channel
from trinorm.runtime.gluon import gl, gluon, reinterpret, tma_load, warpgroup_mma, warpgroup_mma_wait


@gluon.jit
def new_sum(ROWS: gl.constexpr, COLUMNS: gl.constexpr, BITS: gl.constexpr = 16):
    return gl.zeros([ROWS, COLUMNS], gl.float32, product_layout(ROWS, COLUMNS, gl.num_warps(), BITS))


@gluon.jit
def to_tf32(values):
    """The tensor cores would truncate, which shrinks every product."""
    return gl.inline_asm_elementwise("cvt.rna.tf32.f32 $0, $1;", "=r,r", [values], gl.float32, True, 1)


@gluon.jit
def as_operand(values, dtype: gl.constexpr, RESULT: gl.constexpr):
    """The left operand of a product whose result has the layout RESULT. fp32 stands for TF32."""
    if dtype == gl.float32:
        return gl.convert_layout(to_tf32(values), gl.DotOperandLayout(0, RESULT, 1))
    else:
        return gl.convert_layout(values.to(dtype), gl.DotOperandLayout(0, RESULT, 2), assert_trivial=True)


@gluon.jit
def held(block, dtype: gl.constexpr):
    """Rounded at once, for a block that waits in registers while other work goes on."""
    if dtype != gl.float32:
        # The assembler would put off the rounding until its use, and hold twice the registers meanwhile.
        # An exclusive or with a zero that it cannot see is put off in its place.
        block = block.to(dtype)
        block = gl.inline_asm_elementwise(
            "{ .reg .b32 z; mov.u32 z, %ctaid.y; xor.b32 $0, $1, z; }", "=r,r", [block], block.dtype, False, 2
        )
    return block


@gluon.jit
def to_operand(block, dtype: gl.constexpr, RESULT: gl.constexpr):
    return as_operand(held(block, dtype), dtype, RESULT)


@gluon.jit
def with_bias(block, Bias, HAS_BIAS: gl.constexpr):
    if HAS_BIAS:
        block += per_channel(Bias)
    return block


@gluon.jit
def start_linear(operands, weights, first):
    """Start a worker's product with consecutive buffers of weights."""
    total = new_sum(64, weights.shape[1], weights.dtype.primitive_bitwidth)
    for index in gl.static_range(len(operands)):
        block = weights.index(first + index).permute((1, 0))
        total = warpgroup_mma(operands[index], block, total, use_acc=index > 0, is_async=True)
    return total


@gluon.jit
def stream_matrix(Matrix, first_row, weights, ring, ROWS: gl.constexpr, COLUMNS: gl.constexpr):
    """Feed ROWS × COLUMNS blocks of weights to `streamed_linear`, row by row. Returns the ring's new position."""
    IN_SLOT: gl.constexpr = weights.shape[0] // ring.full.shape[0]
    for first in range(0, ROWS * COLUMNS, IN_SLOT):
        row, ready = (first_row + first // COLUMNS) * weights.shape[1], ring.claim(IN_SLOT * Matrix.block_type.nbytes)
        for index in gl.static_range(IN_SLOT):
            tma_load(Matrix, [row, (first % COLUMNS + index) * 64], ready, weights.index(ring.slot * IN_SLOT + index))
        ring = ring.next()
    return ring


@gluon.jit
def streamed_linear(operands, weights, ring):
    """A worker's product with the ring's next slots of weights, and the ring's new position."""
    IN_SLOT: gl.constexpr = weights.shape[0] // ring.full.shape[0]
    total, previous = new_sum(64, weights.shape[1], weights.dtype.primitive_bitwidth), ring
    for first in gl.static_range(0, len(operands), IN_SLOT):
        ring.wait()
        for index in gl.static_range(first, first + IN_SLOT):
            block = weights.index(ring.slot * IN_SLOT + (index - first)).permute((1, 0))
            total = warpgroup_mma(operands[index], block, total, use_acc=index > 0, is_async=True)
        if first > 0:
            warpgroup_mma_wait(IN_SLOT, deps=[operands[first - 1] if isinstance(operands[0], gl.tensor) else total])
            previous.release()
        previous, ring = ring, ring.next()
    total = warpgroup_mma_wait(0, deps=[total])
    previous.release()
    return total, ring


@gluon.jit
def load_weights(Matrix, ROWS: gl.constexpr, COLUMNS: gl.constexpr, GAP: gl.constexpr = 0):
    """Copy a team's matrix to shared memory, skipping GAP rows after each 64."""
    LAYOUT: gl.constexpr = rows_layout(gl.num_warps())
    row = gl.arange(0, ROWS, layout=gl.SliceLayout(1, LAYOUT))[:, None]
    column = gl.arange(0, COLUMNS, layout=gl.SliceLayout(0, LAYOUT))[None, :]
    values = gl.load(Matrix + (row + row // 64 * GAP) * COLUMNS + column)
    return gl.allocate_shared_memory(values.dtype, [ROWS, COLUMNS], SWIZZLED, values)


@gluon.jit
def hidden_zero(tile):
    """Zero, which the compiler takes for a value that changes with each tile and is the same across a warp."""
    return gl.inline_asm_elementwise(
        "{ .reg .b32 z; shr.u32 z, $1, 31; shfl.sync.idx.b32 $0, z, 0, 31, -1; }", "=r,r", [tile], gl.int32, False, 1
    )


@gluon.jit
def anew(buffer, zero):
    """The same buffer. Otherwise the products' eighty address descriptors are made before the loop, and spill."""
    # Triton 3.9 would make them all at the first product, but cannot move them above this copy.
    zero = gl.inline_asm_elementwise("mov.b32 $0, $1;", "=r,r", [zero], gl.int32, False, 1)
    return reinterpret(buffer, buffer.dtype, [1, buffer.shape[0], buffer.shape[1]], SWIZZLED).index(zero)


@gluon.jit
def transposed(buffer, zero):
    return anew(buffer, zero).permute((1, 0))


@gluon.jit
def start_product(left, right):
    total = new_sum(left.shape[0], right.shape[1], right.dtype.primitive_bitwidth)
    return warpgroup_mma(left, right, total, use_acc=False, is_async=True)


@gluon.jit
def start_weight_gradient(total, gradient, inputs):
    operand = gl.convert_layout(gradient, gl.DotOperandLayout(0, total.type.layout, 2), assert_trivial=True)
    return warpgroup_mma(operand, inputs, total, is_async=True)

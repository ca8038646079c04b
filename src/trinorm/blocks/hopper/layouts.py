"""How values lie in registers and in shared memory."""

from trinorm.runtime.gluon import gl, gluon


@gluon.constexpr_function
def product_layout(rows, columns, warps=4, bits=16):
    """`bits` are those of the operands."""
    down = min(warps, rows // 16)
    return gl.NVMMADistributedLayout([3, 0], [down, warps // down], [16, columns * down // warps, 256 // bits])


@gluon.constexpr_function
def rows_layout(warps):
    """Whole rows for each warp, of a channel-last tile."""
    return gl.BlockedLayout([1, 8], [4, 8], [warps, 1], [1, 0])


@gluon.constexpr_function
def vector_layout(warps):
    return gl.BlockedLayout([1], [32], [warps], [0])


BLOCK = gl.constexpr(product_layout(64, 64))
DOUBLE = gl.constexpr(product_layout(64, 128))
ROWS = gl.constexpr(gl.SliceLayout(1, BLOCK.value))
CHANNELS = gl.constexpr(gl.SliceLayout(0, BLOCK.value))
THREADS = gl.constexpr(vector_layout(4))
SWIZZLED = gl.constexpr(gl.NVMMASharedLayout(swizzle_byte_width=128, element_bitwidth=16, rank=2))
PLAIN = gl.constexpr(gl.SwizzledSharedLayout(1, 1, 1, [0]))


@gluon.jit
def new_buffers(Tensor, COUNT: gl.constexpr = None):
    """Shared memory for one of a tensor descriptor's blocks, or for an array of COUNT."""
    if COUNT is None:
        return gl.allocate_shared_memory(Tensor.dtype, Tensor.block_type.shape, Tensor.layout)
    else:
        return gl.allocate_shared_memory(Tensor.dtype, [COUNT] + Tensor.block_type.shape, Tensor.layout)


@gluon.jit
def as_matrix(buffer, TRANSPOSED: gl.constexpr = False):
    """A buffer without its leading dimensions of one."""
    RANK: gl.constexpr = len(buffer.shape)
    if RANK > 2:
        matrix = buffer.reshape([buffer.shape[RANK - 2], buffer.shape[RANK - 1]])
    else:
        matrix = buffer
    return matrix.permute((1, 0)) if TRANSPOSED else matrix


@gluon.jit
def indices(like, AXIS: gl.constexpr):
    return gl.arange(0, like.shape[AXIS], layout=gl.SliceLayout(1 - AXIS, like.type.layout))


@gluon.jit
def halves(product):
    """A product's left and right columns, which stay in their registers."""
    HEIGHT: gl.constexpr = product.shape[0]
    WIDTH: gl.constexpr = product.shape[1] // 2
    LAYOUT: gl.constexpr = product_layout(HEIGHT, WIDTH, gl.num_warps())
    left, right = product.reshape([HEIGHT, 2, WIDTH]).permute((0, 2, 1)).split()
    return gl.convert_layout(left, LAYOUT, assert_trivial=True), gl.convert_layout(right, LAYOUT, assert_trivial=True)


@gluon.jit
def side_by_side(left, right):
    """The reverse of `halves`, for two blocks."""
    return gl.convert_layout(gl.join(left, right).permute((0, 2, 1)).reshape([64, 128]), DOUBLE, assert_trivial=True)


@gluon.jit
def split_blocks(product):
    """A product of 64 or 128 channels, as a tile."""
    if product.shape[1] == 64:
        tile = (product,)
    else:
        tile = halves(product)
    return tile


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

"""The stream of weights that the forward kernel and the input's gradient share.

The weights do not fit in shared memory. So one warp streams them from L2 through a ring, a *chunk* of hidden units to a
slot, once for each *round*, in which every worker does one tile of 64 rows.
"""

from dataclasses import dataclass
from typing import Any

from trinorm.blocks.hopper.layouts import halves, indices, new_buffers, product_layout
from trinorm.blocks.hopper.linear import as_operand, start_product
from trinorm.blocks.hopper.ring import Ring, new_ring
from trinorm.blocks.hopper.tiles import tile_rows
from trinorm.ops.transition.matrices import Matrices
from trinorm.ops.transition.packing import Packed
from trinorm.ops.transition.reference import Options
from trinorm.runtime.gluon import Blocks, Constants, aggregate, gl, gluon, tma_load, warpgroup_mma, warpgroup_mma_wait
from trinorm.runtime.plan.record import Plan
from trinorm.runtime.sizes import ceil_div

# What the barriers, the norm and the compiler's own scratch take, at most.
_SPARE_BYTES = 8192


@dataclass(frozen=True)
class Formula(Constants):
    width: int
    hidden: int
    out_width: int
    maps: int
    relu: bool
    has_mask: bool
    has_map_biases: bool
    has_down_bias: bool
    add_input: bool
    chunk: int
    slots: int
    workers: int


def streaming_launch(
    plan: Plan, rows: Matrices, packed: Packed, options: Options, workers: int, chunk: int, worker_bytes: int
) -> tuple[tuple[int], tuple[Any, ...], dict[str, Any]]:
    """The grid, the last pointers and the settings. The ring gets the shared memory that the workers leave."""
    (count, hidden, width), out = packed.maps.shape, len(packed.down)
    widths = rows.x.shape[1], rows.y.shape[1]
    plan.require(widths == (width, out), f"it needs widths of 64, 128 or 256, and they are {widths}")
    plan.require(len(rows.x) < 2**31 - 2**20, "it counts rows in 32 bits")
    optional = rows.mask, packed.map_biases, packed.down_bias
    slot_bytes = chunk * (count * width + out) * packed.maps.itemsize
    slots = (plan.facts.shared_memory - _SPARE_BYTES - workers * worker_bytes) // slot_bytes
    has_mask, has_map_biases, has_down_bias = (each is not None for each in optional)
    formula = Formula(
        *(width, hidden, out, count, options.activation == "relu", has_mask, has_map_biases, has_down_bias),
        *(options.add_input, chunk, min(slots, 8), workers),
    )
    # Workers cannot be passed None, so what is absent gets a stand-in that they never touch.
    vectors = [packed.norm if each is None else each for each in optional]
    down = Blocks(packed.down, (out, chunk)) if packed.down.is_contiguous() else Blocks(packed.down.T, (chunk, out))
    # A thread starts with an equal part of the registers, where the streaming warp counts as a warpgroup.
    launch = {"num_warps": 4, "maxnreg": 512 // (workers + 1) // 8 * 8, "launch_pdl": True}
    grid = (min(plan.facts.sm_count, ceil_div(len(rows.x), 64 * workers)),)
    return (
        grid,
        (packed.norm, *vectors, Blocks(packed.maps, (count, chunk, width)), down),
        {**rows.sizes(), "eps": options.eps, "S": formula, **launch},
    )


@aggregate
class Chunks:
    """A position in the stream of weights."""

    all_maps: gl.shared_memory_descriptor
    all_downs: gl.shared_memory_descriptor
    ring: Ring

    @gluon.jit
    def start(self):
        return Chunks(self.all_maps, self.all_downs, self.ring.for_consumer())

    @gluon.jit
    def release(self):
        """Returns the next position."""
        self.ring.release()
        return Chunks(self.all_maps, self.all_downs, self.ring.next())

    @gluon.jit
    def maps(self):
        """`[units, C]`: those of the activated map, and then the same units of the other."""
        maps = self.all_maps.index(self.ring.slot)
        return maps.reshape([maps.shape[0] * maps.shape[1], maps.shape[2]])

    @gluon.jit
    def down(self):
        """`[units, O]`. The tensor cores transpose only 16-bit operands, so TF32 ones lie the other way."""
        down = self.all_downs.index(self.ring.slot)
        return down.permute((1, 0)) if down.dtype == gl.float32 else down

    @gluon.jit
    def start_maps(self, z):
        """Wait for the chunk, and start its maps' product."""
        self.ring.wait()
        return start_product(z, self.maps().permute((1, 0)))


@gluon.jit
def new_chunks(Maps, Down, S: gl.constexpr):
    return Chunks(new_buffers(Maps, S.slots), new_buffers(Down, S.slots), new_ring(S.slots, S.workers))


@gluon.jit
def rounds(S: gl.constexpr):
    """The first row of this program's first round, and the distance to that of its next."""
    return gl.program_id(0) * (64 * S.workers), gl.num_programs(0) * (64 * S.workers)


@gluon.jit
def stream_chunks(Maps, Down, chunks, rows, S: gl.constexpr):
    ring = chunks.ring.for_producer()
    first, stride = rounds(S)
    for _ in range(first, rows, stride):
        for unit in range(0, S.hidden, S.chunk):
            ready = ring.claim(Maps.block_type.nbytes + Down.block_type.nbytes)
            tma_load(Maps, [0, unit, 0], ready, chunks.all_maps.index(ring.slot))
            tma_load(
                Down, [0, unit] if Down.dtype == gl.float32 else [unit, 0], ready, chunks.all_downs.index(ring.slot)
            )
            ring = ring.next()


@gluon.jit
def add_bias(product, Bias, HAS_BIAS: gl.constexpr):
    if HAS_BIAS:
        product += gl.load(Bias + indices(product, 1))[None, :]
    return product


@gluon.jit
def split_maps(product, Biases, S: gl.constexpr):
    """From the product that `start_maps` began, each map's results."""
    if S.maps == 2:
        gate, up = halves(product)
        maps = add_bias(gate, Biases, S.has_map_biases), add_bias(up, Biases + S.hidden, S.has_map_biases)
    else:
        maps = (add_bias(product, Biases, S.has_map_biases),)
    return maps


@gluon.jit
def add_product(total, values, weights):
    RESULT: gl.constexpr = total.type.layout
    operand = as_operand(values, weights.dtype, RESULT)
    return warpgroup_mma_wait(0, deps=[warpgroup_mma(operand, weights, total, is_async=True), operand])[0]


@gluon.jit
def rows_before(end, row, WIDTH: gl.constexpr):
    return tile_rows((row,), gl.SliceLayout(1, product_layout(64, WIDTH))) < end


@gluon.jit
def addresses(Matrix, step, row, end, WIDTH: gl.constexpr, LAYOUT: gl.constexpr):
    """Of the tile that starts at this row, and which of them lie before the row `end`."""
    rows = tile_rows((row,), gl.SliceLayout(1, LAYOUT))[:, None]
    return Matrix + rows.to(gl.int64) * step + gl.arange(0, WIDTH, layout=gl.SliceLayout(0, LAYOUT))[
        None, :
    ], rows < end


@gluon.jit
def load_tile(Matrix, step, row, end, WIDTH: gl.constexpr):
    pointers, inside = addresses(Matrix, step, row, end, WIDTH, product_layout(64, WIDTH))
    return gl.load(pointers, inside, 0.0)


@gluon.jit
def store_tile(Matrix, step, row, end, product):
    """Neighbouring threads first swap values, so that each stores 16 bytes at a time. That saves up to 12%."""
    dtype: gl.constexpr = Matrix.dtype.element_ty
    LAYOUT: gl.constexpr = gl.DotOperandLayout(0, product.type.layout, 128 // dtype.primitive_bitwidth)
    pointers, inside = addresses(Matrix, step, row, end, product.shape[1], LAYOUT)
    gl.store(pointers, gl.convert_layout(product.to(dtype), LAYOUT), inside)

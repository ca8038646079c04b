"""Loads through the tensor memory accelerator, requested by the warps that will read them."""

from trinorm.blocks.hopper.layouts import BLOCK, as_matrix
from trinorm.blocks.hopper.tiles import corner
from trinorm.runtime.gluon import aggregate, gl, gluon, mbarrier, tma, tma_load


@gluon.jit
def request(Source, position, buffer, ready, wanted):
    """Start loading one of the descriptor's blocks, which has the barrier to itself."""
    mbarrier.expect(ready, Source.block_type.nbytes, pred=wanted)
    tma_load(Source, position, ready, buffer, pred=wanted)


@gluon.jit
def load_matrix(Matrix, first_row, buffers, ready, ROWS: gl.constexpr, COLUMNS: gl.constexpr, first=0):
    """Start loading ROWS × COLUMNS blocks of weights, row by row, for a barrier that expects them."""
    for index in range(ROWS * COLUMNS):
        position = [(first_row + index // COLUMNS) * Matrix.block_type.shape[0], index % COLUMNS * 64]
        tma_load(Matrix, position, ready, buffers.index(first + index))


@aggregate
class TileLoader:
    """A worker's buffers for `blocks` blocks of a tile, and the barrier that says when they have arrived."""

    Source: tma.tensor_descriptor
    buffers: gl.shared_memory_descriptor
    ready: gl.shared_memory_descriptor
    phase: gl.tensor
    worker: gl.tensor
    blocks: gl.constexpr
    channel_first: gl.constexpr

    @gluon.jit
    def request(self, place, wanted, first_block=0):
        """Start loading. Every warp must have read what the buffers held."""
        mbarrier.expect(self.ready, self.blocks * self.Source.block_type.nbytes, pred=wanted)
        self.load(place, wanted, first_block)

    @gluon.jit
    def expect_with(self, other, wanted):
        """For two loaders that share a barrier. Each then calls `load`."""
        BYTES: gl.constexpr = self.blocks * self.Source.block_type.nbytes
        mbarrier.expect(self.ready, BYTES + other.blocks * other.Source.block_type.nbytes, pred=wanted)

    @gluon.jit
    def load(self, place, wanted, first_block=0):
        for index in gl.static_range(self.blocks):
            position = corner(place, (first_block + index) * 64, self.channel_first)
            buffer = self.buffers.index(self.worker * self.blocks + index)
            tma_load(self.Source, position, self.ready, buffer, pred=wanted)

    @gluon.jit
    def wait(self):
        mbarrier.wait(self.ready, self.phase)

    @gluon.jit
    def next(self):
        """The loader whose `wait` is for the next request."""
        phase = self.phase ^ 1
        return TileLoader(self.Source, self.buffers, self.ready, phase, self.worker, self.blocks, self.channel_first)

    @gluon.jit
    def swapped(self):
        """For a worker with two neighbouring sets of buffers: the loader of the other set."""
        worker = self.worker ^ 1
        return TileLoader(self.Source, self.buffers, self.ready, self.phase, worker, self.blocks, self.channel_first)

    @gluon.jit
    def read_block(self, index, FIRST_ROW: gl.constexpr = 0):
        matrix = as_matrix(self.buffers.index(self.worker * self.blocks + index), self.channel_first)
        return (matrix if matrix.shape[0] == 64 else matrix.slice(FIRST_ROW, 64)).load(BLOCK)

    @gluon.jit
    def read(self, FIRST_ROW: gl.constexpr = 0):
        tile = ()
        for index in gl.static_range(self.blocks):
            tile = tile + (self.read_block(index, FIRST_ROW),)
        return tile


@gluon.jit
def open_loader(
    Source, buffers, ready, WORKER: gl.constexpr, BLOCKS: gl.constexpr, CHANNEL_FIRST: gl.constexpr = False
):
    """`buffers` has BLOCKS for each worker."""
    return TileLoader(Source, buffers, ready, gl.to_tensor(0), gl.to_tensor(WORKER), BLOCKS, CHANNEL_FIRST)

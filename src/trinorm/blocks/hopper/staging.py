"""Stores through shared memory and the tensor memory accelerator."""

from trinorm.blocks.hopper.layouts import as_matrix
from trinorm.blocks.hopper.tiles import corner
from trinorm.runtime.gluon import aggregate, barrier, fence_async_shared, gl, gluon, tma, tma_store, tma_store_wait


@gluon.jit
def wait_for_staging(RUNNING: gl.constexpr):
    """Until all but this worker's last RUNNING stores have read their buffers."""
    tma_store_wait(RUNNING)
    barrier()


@gluon.jit
def publish():
    """Let the tensor memory accelerator and the tensor cores see what every warp has written to shared memory."""
    fence_async_shared()
    barrier()


@aggregate
class Staging:
    """A worker's `count` buffers for results on their way out. It calls `tma_store_wait(0)` before it ends."""

    Target: tma.tensor_descriptor
    buffers: gl.shared_memory_descriptor
    turn: gl.tensor  # the buffer that was used longest ago
    worker: gl.tensor
    count: gl.constexpr
    channel_first: gl.constexpr

    @gluon.jit
    def buffer(self, index):
        return self.buffers.index(self.worker * self.count + index)

    @gluon.jit
    def put(self, index, values):
        as_matrix(self.buffer(index), self.channel_first).store(values.to(self.buffers.dtype))

    @gluon.jit
    def store(self, index, place, channel):
        """Start storing a buffer that has been put and published."""
        tma_store(self.Target, corner(place, channel, self.channel_first), self.buffer(index))

    @gluon.jit
    def send(self, place, channel, values):
        """Store values through the buffer whose turn it is. Returns the staging for the next ones."""
        values = values.to(self.buffers.dtype)
        wait_for_staging(self.count - 1)
        self.put(self.turn, values)
        return self.dispatch(place, channel)

    @gluon.jit
    def dispatch(self, place, channel):
        """The end of `send`, for a worker that has filled the buffer itself."""
        publish()
        self.store(self.turn, place, channel)
        turn = gl.where(self.turn == self.count - 1, 0, self.turn + 1)
        return Staging(self.Target, self.buffers, turn, self.worker, self.count, self.channel_first)

    @gluon.jit
    def to(self, Target):
        """The same buffers, for another tensor with the same blocks."""
        return Staging(Target, self.buffers, self.turn, self.worker, self.count, self.channel_first)


@gluon.jit
def open_staging(Target, buffers, WORKER, COUNT: gl.constexpr, CHANNEL_FIRST: gl.constexpr = False):
    """`buffers` has COUNT for each worker."""
    return Staging(Target, buffers, gl.to_tensor(0), gl.to_tensor(WORKER), COUNT, CHANNEL_FIRST)

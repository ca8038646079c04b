"""Barriers, and the ring of slots through which one warp feeds the others."""

from trinorm.runtime.gluon import aggregate, gl, gluon, keep_alive, mbarrier


@gluon.jit
def new_barriers(COUNT: gl.constexpr = None, ARRIVALS: gl.constexpr = 1):
    """One barrier, or an array of COUNT. The compiler makes the warps meet between the uses of any two in an array."""
    if COUNT is None:
        barriers = gl.allocate_shared_memory(gl.int64, [1], mbarrier.MBarrierLayout())
        mbarrier.init(barriers, count=ARRIVALS)
    else:
        barriers = gl.allocate_shared_memory(gl.int64, [COUNT, 1], mbarrier.MBarrierLayout())
        for index in gl.static_range(COUNT):
            mbarrier.init(barriers.index(index), count=ARRIVALS)
    return barriers


@aggregate
class Ring:
    """One party's position in a ring. The buffers are the kernel's, since a slot may have several."""

    full: gl.shared_memory_descriptor
    empty: gl.shared_memory_descriptor
    slot: gl.tensor
    phase: gl.tensor

    @gluon.jit
    def for_producer(self):
        # A new barrier counts as having passed phase 1.
        return Ring(self.full, self.empty, gl.to_tensor(0), gl.to_tensor(1))

    @gluon.jit
    def for_consumer(self):
        return Ring(self.full, self.empty, gl.to_tensor(0), gl.to_tensor(0))

    @gluon.jit
    def next(self):
        wraps = self.slot == self.full.shape[0] - 1
        return Ring(self.full, self.empty, gl.where(wraps, 0, self.slot + 1), self.phase ^ wraps)

    @gluon.jit
    def claim(self, BYTES: gl.constexpr):
        """Wait until the slot is empty. Returns the barrier for the loads that fill it."""
        mbarrier.wait(self.empty.index(self.slot), self.phase)
        ready = self.full.index(self.slot)
        mbarrier.expect(ready, BYTES)
        return ready

    @gluon.jit
    def wait(self):
        """Until the slot is full."""
        mbarrier.wait(self.full.index(self.slot), self.phase)

    @gluon.jit
    def release(self):
        mbarrier.arrive(self.empty.index(self.slot))

    @gluon.jit
    def release_previous(self, wanted=True):
        SLOTS: gl.constexpr = self.full.shape[0]
        mbarrier.arrive(self.empty.index((self.slot + SLOTS - 1) % SLOTS), pred=wanted)


@gluon.jit
def new_ring(SLOTS: gl.constexpr, CONSUMERS: gl.constexpr):
    return Ring(new_barriers(SLOTS), new_barriers(SLOTS, CONSUMERS), gl.to_tensor(0), gl.to_tensor(0))


@gluon.jit
def keep_barriers(memory):
    """A kernel's last step, for every barrier and ring in these nested tuples.

    Otherwise the compiler gives a barrier's memory to other data after its last use, and at once if it has none. But
    the hardware may write the barrier there at any later time, and its bits are those of a NaN.
    """
    if isinstance(memory, gl.tuple):
        for index in gl.static_range(len(memory)):
            keep_barriers(memory[index])
    elif isinstance(memory, Ring):
        keep_barriers((memory.full, memory.empty))
    elif isinstance(memory, gl.shared_memory_descriptor) and memory.dtype == gl.int64:
        keep_alive(memory)

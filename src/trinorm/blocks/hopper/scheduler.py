"""Who does which tile, and when a kernel may start."""

from trinorm.blocks.hopper.layouts import PLAIN, THREADS
from trinorm.blocks.hopper.ring import keep_barriers
from trinorm.runtime.gluon import aggregate, barrier, gl, gluon


@gluon.jit
def wait_for_earlier_kernels():
    """These kernels may start before the one ahead of them ends, and must wait before they touch its data."""
    gl.inline_asm_elementwise("griddepcontrol.wait; // $0", "=r,~{memory}", [], gl.int32, False, 1)


@gluon.jit
def release_next_kernel():
    """Let the next kernel take over each multiprocessor as this one leaves it."""
    gl.inline_asm_elementwise("griddepcontrol.launch_dependents; // $0", "=r", [], gl.int32, False, 1)


@gluon.jit
def _run(worker: gl.constexpr, arguments, WORKER: gl.constexpr, S: gl.constexpr):
    # Triton 3.6 cannot specialize warps on a function that came as an argument, but it can call one.
    worker(arguments, WORKER, S)


@gluon.jit
def run_workers(worker: gl.constexpr, arguments, WORKERS: gl.constexpr, S: gl.constexpr):
    """Run `worker(arguments, WORKER, S)` on up to three warpgroups. No argument may be None."""
    if WORKERS == 1:
        worker(arguments, 0, S)
    elif WORKERS == 2:
        gl.warp_specialize([(_run, (worker, arguments, 0, S)), (_run, (worker, arguments, 1, S))], [4], [248])
    else:
        gl.warp_specialize(
            [(_run, (worker, arguments, 0, S)), (_run, (worker, arguments, 1, S)), (_run, (worker, arguments, 2, S))],
            [4, 4],
            [168, 168],
        )
    keep_barriers(arguments)


@gluon.jit
def run_fed_workers(worker: gl.constexpr, feeder: gl.constexpr, arguments, S: gl.constexpr):
    """Two workers, and one warp that feeds their ring. So both must do every round, even one that is empty for them."""
    gl.warp_specialize(
        [(_run, (worker, arguments, 0, S)), (_run, (worker, arguments, 1, S)), (_run, (feeder, arguments, 2, S))],
        [4, 1],
        [240, 24],
    )
    keep_barriers(arguments)


@gluon.jit
def locate(tile, rows, tiles_per_row, LENGTH: gl.constexpr = 64):
    """A tile's batch, row and first column. Past the last tile, loads give zeros and stores do nothing."""
    tile, rows, tiles_per_row = tile.to(gl.uint32), gl.cast(rows, gl.uint32), gl.cast(tiles_per_row, gl.uint32)
    line = tile // tiles_per_row
    column = tile % tiles_per_row * LENGTH
    return (line // rows).to(gl.int32), (line % rows).to(gl.int32), column.to(gl.int32)


@gluon.jit
def advance(place, step, rows, tiles_per_row):
    """The place of the sum of two tiles' numbers. Dividing again would take a tenth of a turn's instructions."""
    column = place[2] + step[2]
    ends_row = column >= tiles_per_row * 64
    row = place[1] + step[1] + ends_row.to(gl.int32)
    ends_batch = row >= rows
    batch = place[0] + step[0] + ends_batch.to(gl.int32)
    return batch, gl.where(ends_batch, row - rows, row), gl.where(ends_row, column - tiles_per_row * 64, column)


@aggregate
class TileQueue:
    """Hands out tiles in order, which keeps neighbours together in time. DRAM rewards that with 7%.

    A worker takes one ticket for each tile that it does, so the counter wraps to zero with the last, ready for the
    next launch.
    """

    Counter: gl.tensor
    tiles: gl.tensor
    boards: gl.shared_memory_descriptor
    worker: gl.constexpr

    @gluon.jit
    def first_tile(self):
        return gl.program_id(0) * self.boards.shape[0] + self.worker

    @gluon.jit
    def has(self, tile):
        return tile < self.tiles

    @gluon.jit
    def take(self):
        """Ask for another tile, without waiting for the answer. Only the worker's first thread gets one."""
        # After an atomic addition, the assembler would wait at once, to share the result within the warp.
        return gl.inline_asm_elementwise(
            "{ .reg .pred p; setp.eq.u32 p, $1, 0; mov.u32 $0, 0; @p atom.relaxed.gpu.global.inc.u32 $0, [$2], $3; }",
            "=&r,r,l,r", [gl.arange(0, 128, layout=THREADS), self.Counter, self.tiles - 1], gl.int32, False, 1,
        )  # fmt: skip

    @gluon.jit
    def redeem(self, ticket):
        """The ticket's tile. The worker's warps meet here, so whatever they have read may then be overwritten."""
        board = self.boards.index(self.worker)
        board.store(ticket)
        barrier()
        return gl.num_programs(0) * self.boards.shape[0] + gl.max(board.slice(0, 1).load(THREADS), 0)


@aggregate
class Rounds:
    """In a `TileQueue`'s place, for the two workers of `run_fed_workers`. A worker's ticket is its present tile."""

    tiles: gl.tensor
    worker: gl.constexpr

    @gluon.jit
    def first_tile(self):
        return 2 * gl.program_id(0) + self.worker

    @gluon.jit
    def has(self, tile):
        return tile - self.worker < self.tiles

    @gluon.jit
    def redeem(self, ticket):
        barrier()
        return ticket + 2 * gl.num_programs(0)


@gluon.jit
def open_queue(Counter, tiles, boards, WORKER: gl.constexpr, IN_ROUNDS: gl.constexpr):
    if IN_ROUNDS:
        return Rounds(tiles, WORKER)
    else:
        return TileQueue(Counter, tiles, boards, WORKER)


@gluon.jit
def new_boards(WORKERS: gl.constexpr):
    """Where the thread that holds a ticket shows it to the rest of its worker."""
    return gl.allocate_shared_memory(gl.int32, [WORKERS, 128], PLAIN)

"""What the two backward kernels for C = H = 256 have in common.

The weights' gradients would fill the registers twice over, so these kernels store operands, and cuBLAS sums them. Each
of two workers has one tile of shared memory, which holds a norm's input, then its result, and then its input again.
One warp streams the maps from L2 through a ring.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from trinorm.blocks.hopper.launching import THREE_WARPGROUPS, pair_blocks
from trinorm.blocks.hopper.layouts import as_matrix, indices, new_buffers, widen
from trinorm.blocks.hopper.linear import stream_matrix
from trinorm.blocks.hopper.norm import read_normalized, read_standardized
from trinorm.blocks.hopper.ring import new_barriers, new_ring
from trinorm.blocks.hopper.staging import open_staging, publish, wait_for_staging
from trinorm.blocks.hopper.tiles import per_channel
from trinorm.blocks.rows.rows import PAIRS_MULTIPLE, Rows
from trinorm.blocks.rows.sums import Sums
from trinorm.ops.triangle_multiply.packing import Packed
from trinorm.ops.triangle_multiply.rows import backward_blocks
from trinorm.ops.triangle_multiply.sums import add_up
from trinorm.runtime.gluon import barrier, gl, gluon
from trinorm.runtime.plan.record import Plan, Tensors
from trinorm.runtime.sizes import ceil_div, round_up

WIDTH = gl.constexpr(256)
BLOCKS = gl.constexpr(4)
GROUPS = gl.constexpr(2)
SIZES = ["first", "tiles", "tiles_per_row", "padded_rows", "factor_batch", "factor_row"]
# A thread has two channels of its warp's 16 pairs.
_BY_CHANNEL = gl.constexpr(gl.BlockedLayout([16, 2], [1, 32], [4, 1], [1, 0]))


class Sweep:
    """A stage's launches, one for each block of tiles. Tiles cover the planes, and have 64 rows in each operand."""

    def __init__(
        self, plan: Plan, packed: Packed, x: Tensor, planes: Tensor, norm: str, widths: Sequence[int], totals: Tensors
    ) -> None:
        _, batch, rows, columns = planes.shape
        self._plan, self._sizes = plan, {"padded_rows": rows, "tiles_per_row": ceil_div(columns, 64)}
        length = round_up(batch * rows * round_up(columns, 64), PAIRS_MULTIPLE)
        self.blocks = backward_blocks(Rows.of_matrix(plan, packed.options.arithmetic, length), x, widths)
        self.sums = Sums(plan, totals)
        self._norm, self._totals, self.sums_norm = norm, totals, self.sums.wants(norm)
        self._programs = min(plan.facts.sm_count, length // 128)
        # One for each of the workers' warps.
        self._shares = plan.new((self._programs * 8, 2, packed.width), torch.float32)
        plan.call(Tensor.zero_, self._shares)

    def launch(
        self, kernel: Any, block: Rows, pointers: Sequence[Any], operands: Sequence[Tensor], **settings: Any
    ) -> None:
        tiles, described = block.length // 64, (pair_blocks(operand[None, None]) for operand in operands)
        settings |= self._sizes | {"first": block.first // 64, "tiles": tiles}
        options = {"num_warps": 4, "maxnreg": THREE_WARPGROUPS, "launch_pdl": True}
        grid = (min(self._programs, tiles // 2),)
        self._plan.launch(kernel, grid, *pointers, *described, self._shares, **settings, **options)

    def write_totals(self) -> None:
        self.sums.write()
        weight, bias = self._shares.unbind(1)
        add_up(self._plan, {f"{self._norm}_weight": weight, f"{self._norm}_bias": bias}, self._totals)


@gluon.jit
def new_memory(Pairs, Matrix):
    """The ring's slots and the ring; and the workers' tiles, blocks of upstream gradient, staging and barriers."""
    SLOTS: gl.constexpr = 7
    workers = new_buffers(Pairs, 2 * BLOCKS), new_buffers(Pairs, 2), new_buffers(Pairs, 4), new_barriers(6)
    return (new_buffers(Matrix, SLOTS), new_ring(SLOTS, 2)), workers


@gluon.jit
def stream_weights(arguments, WORKER: gl.constexpr, S: gl.constexpr):
    """Either stage takes four maps, stacked, in each round."""
    Maps, weights, ring = arguments[0]
    ring = ring.for_producer()
    for _ in range(gl.program_id(0) * 2, arguments[1][0], gl.num_programs(0) * 2):
        ring = stream_matrix(Maps, 0, weights, ring, 4 * GROUPS, BLOCKS)


@gluon.jit
def normalize_in_place(loader, stats, Norm, Operand, row):
    """Turn the tile into an operand for the tensor cores, and start storing that from this row of `Operand` on."""
    staging = open_staging(Operand, loader.buffers, loader.worker, BLOCKS)
    for index in range(BLOCKS):
        block = read_normalized(loader, index, stats, Norm)
        barrier()  # every warp has read what the buffer held
        staging.put(index, block)
    publish()
    for index in range(BLOCKS):
        staging.store(index, in_operand(row), index * 64)


@gluon.jit
def operand_in(loader, zero=0):
    """With a `hidden_zero`, the products' address descriptors are not made ahead of its loop, where they may spill."""
    return [as_matrix(loader.buffers.index(loader.worker * BLOCKS + index + zero)) for index in (0, 1, 2, 3)]


@gluon.jit
def in_operand(row):
    return gl.to_tensor(0), gl.to_tensor(0), row


@gluon.jit
def through_gate(upstream, value, opening, dtype: gl.constexpr):
    d_value = upstream * opening
    return d_value.to(dtype), (d_value * (value - value * opening)).to(dtype)


@gluon.jit
def send_gradients(staging, Value, value_channel, d_value, Gate, gate_channel, d_gate, row):
    wait_for_staging(0)
    staging.put(0, d_value)
    staging.put(1, d_gate)
    publish()
    staging.to(Value).store(0, in_operand(row), value_channel)
    staging.to(Gate).store(1, in_operand(row), gate_channel)


@gluon.jit
def add_to_shares(Shares, values):
    """Only one thread adds to each entry, so the order is fixed."""
    sums = gl.sum(values.reshape([4, 16, 64]), 1)
    gl.atomic_add(Shares + indices(sums, 0)[:, None] * (2 * WIDTH) + indices(sums, 1)[None, :], sums, sem="relaxed")


@gluon.jit
def rotated(blocks):
    """A loop cannot index registers, so it takes the first block each time."""
    return blocks[1:] + blocks[:1]


@gluon.jit
def start_norm_backward(totals, loader, stats, Norm, Shares, staging, SUM: gl.constexpr):
    """Take the sums over the gradient of a norm's result, for `input_gradient`. The norm's input is arriving."""
    Shares += (gl.program_id(0) * 2 + loader.worker) * 8 * WIDTH
    blocks, offset, slope = (), gl.zeros_like(stats[0]), gl.zeros_like(stats[0])
    for index in gl.static_range(BLOCKS):
        blocks = blocks + (totals[index].to(loader.buffers.dtype),)
    wait_for_staging(0)
    loader.wait()
    for index in range(BLOCKS):
        x_hat, weighted = read_standardized(loader, index, stats), widen(blocks[0]) * per_channel(Norm + index * 64)
        offset, slope = offset + gl.sum(weighted, 1)[:, None], slope + gl.sum(weighted * x_hat, 1)[:, None]
        if SUM:
            # Sums over pairs are quicker through shared memory than through shuffles.
            staging.put(0, blocks[0])
            staging.put(1, x_hat)
            barrier()
            gradient = widen(as_matrix(staging.buffer(0)).load(_BY_CHANNEL))
            add_to_shares(Shares + index * 64, gradient * widen(as_matrix(staging.buffer(1)).load(_BY_CHANNEL)))
            add_to_shares(Shares + WIDTH + index * 64, gradient)
            barrier()
        blocks = rotated(blocks)
    return blocks, (offset * (-1 / WIDTH), slope * (-1 / WIDTH))


@gluon.jit
def input_gradient(block, means, loader, index, stats, Norm):
    """One block of the gradient of the norm's input."""
    through_means = gl.fma(read_standardized(loader, index, stats), means[1], means[0])
    return gl.fma(widen(block), per_channel(Norm + index * 64), through_means) * stats[0]

"""What the Hopper kernels share that hold some positions and sweep over the others: queries over keys, or the reverse.

A tile is a few rows of one head, by a few blocks of 64 held positions. Its rows share each block of the bias and its
blocks each block of the swept tensors, since L2 could not deliver either for one alone. One warp loads them all. A
worker takes one block, in all of the rows or in one.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from torch import Tensor

from trinorm.blocks.hopper.layouts import PLAIN, as_matrix, indices, new_buffers, product_layout, widen
from trinorm.blocks.hopper.linear import as_operand, new_sum
from trinorm.blocks.hopper.ring import keep_barriers, new_ring
from trinorm.blocks.triton.softmax import LOG2E
from trinorm.ops.attention.problem import Key, Problem
from trinorm.runtime.device import DeviceFacts
from trinorm.runtime.gluon import (
    Blocks,
    Constants,
    barrier,
    fence_async_shared,
    gl,
    gluon,
    mbarrier,
    reinterpret,
    tma_load,
    warpgroup_mma,
    warpgroup_mma_wait,
)
from trinorm.runtime.plan.record import Plan
from trinorm.runtime.sizes import ceil_div

# Triton takes the first barriers, one for each warpgroup. We take four for the workers and four for the slots.
TURN_BARRIERS, SLOT_BARRIERS = gl.constexpr(8), gl.constexpr(12)


@dataclass(frozen=True)
class Config:
    workers: int
    rows: int
    step: int  # swept positions
    in_registers: bool  # whether the held blocks are, or stay in shared memory

    @property
    def blocks(self) -> int:
        return self.workers


@dataclass(frozen=True)
class RowConfig(Config):
    """Each worker takes one row."""

    @property
    def blocks(self) -> int:
        return self.workers // self.rows


@dataclass(frozen=True)
class Sweep(Constants):
    workers: int
    blocks: int
    rows: int
    step: int
    in_registers: bool
    slots: int
    head_size: int
    holds_keys: bool


def slots(config: Config, key: Key, facts: DeviceFacts, held: int) -> int:
    """As many as fit beside two tiles of the `held` tensors. The forward pass holds one, and stages its result."""
    own = max(2 * held, 3) * config.blocks * config.rows * 64 * key.head_size * 2
    step = config.rows * (4 * key.head_size + 8) + config.blocks * 64 * (4 if key.wide_bias else 2)
    return min(4, (facts.shared_memory - own - 12288) // (config.step * step))


def fitting(configs: Sequence[Config], key: Key, facts: DeviceFacts, held: int) -> list[Config]:
    return [config for config in configs if slots(config, key, facts, held) >= 2]


def launch_sweep(
    plan: Plan, kernel: Any, problem: Problem, config: Config, held: Sequence[Tensor], swept: Sequence[Tensor],
    vectors: Blocks, *pointers: Tensor | Blocks, holds_keys: bool = False, **settings: Any,
) -> None:  # fmt: skip
    batch, rows, heads, length, head_size = held[0].shape
    across, programs = ceil_div(length, 64 * config.blocks), plan.facts.sm_count
    tiles = batch * heads * ceil_div(rows, config.rows) * across
    # Where a row's last tile has idle workers and is quicker, each program must get its share of such tiles.
    while ceil_div(length, 64) % config.blocks and math.gcd(programs, across) > 1:
        programs -= 1
    ring = slots(config, problem.key, plan.facts, len(held))
    plan.launch(
        kernel,
        (min(tiles, programs),),
        *[Blocks(tensor, (1, 1, 1, 64, problem.padded_head_size)) for tensor in held],
        *[Blocks(tensor, (1, 1, 1, config.step, problem.padded_head_size)) for tensor in swept],
        Blocks(problem.bias, (1, 1, 64, config.step)),
        vectors,
        problem.keys.spans,
        *pointers,
        tiles=tiles,
        scale=problem.scale,
        S=Sweep(**vars(config), blocks=config.blocks, slots=ring, head_size=head_size, holds_keys=holds_keys),
        **settings,
    )


@gluon.jit
def locate(tile, Held, S: gl.constexpr):
    """A tile's batch, first row, head and first position."""
    tile, heads = tile.to(gl.uint32), Held.shape[2].to(gl.uint32)
    blocks, groups = gl.cdiv(Held.shape[3], 64 * S.blocks).to(gl.uint32), gl.cdiv(Held.shape[1], S.rows).to(gl.uint32)
    group = tile // blocks
    plane = group // groups
    row, first = (group - plane * groups) * S.rows, (tile - group * blocks) * (64 * S.blocks)
    return (plane // heads).to(gl.int32), row.to(gl.int32), (plane % heads).to(gl.int32), first.to(gl.int32)


@gluon.jit
def count_steps(Swept, Spans, place, S: gl.constexpr):
    """The range of a tile's steps that have no masked key; the number of all its steps; and the end of its keys."""
    rows, length = Swept.shape[1], Swept.shape[3]
    begin, stop, end = 0, length + S.step, 0
    for row in gl.static_range(S.rows):
        Span = Spans + 4 * (place[0].to(gl.int64) * rows + gl.minimum(place[1] + row, rows - 1))
        begin, stop = gl.maximum(begin, gl.load(Span)), gl.minimum(stop, gl.load(Span + 1))
        end = gl.maximum(end, gl.load(Span + 2))
    if S.holds_keys:
        steps = gl.where(place[3] < end, gl.cdiv(length, S.step), 0)
    else:
        steps = gl.cdiv(gl.maximum(end, 1), S.step)
    return gl.cdiv(begin, S.step), stop // S.step, steps, end


@gluon.jit
def write_label(label, numbers):
    """The loader tells the workers of each tile. To work it out themselves would take them as long as a step."""
    index = gl.arange(0, 8, layout=gl.BlockedLayout([8], [32], [1], [0]))
    values = gl.zeros_like(index)
    for each in gl.static_range(8):
        values = gl.where(index == each, numbers[each], values)
    label.store(values)


@gluon.jit
def read_label(label):
    LAYOUT: gl.constexpr = gl.BlockedLayout([8], [32], [4], [0])
    values, numbers = label.load(LAYOUT), ()
    for each in gl.static_range(8):
        numbers += (gl.sum(gl.where(gl.arange(0, 8, layout=LAYOUT) == each, values, 0), 0),)
    return numbers


@gluon.jit
def load_tiles(tensors, memory, tiles, S: gl.constexpr):
    Held, Swept, Bias, Vectors, Spans = tensors
    held, swept, biases, vectors, held_ring, ring = memory
    held, labels = held
    held_ring, ring = held_ring.for_producer(), ring.for_producer()
    BLOCKS: gl.constexpr = len(Held) * S.blocks * S.rows
    VECTORS: gl.constexpr = S.rows if S.holds_keys else 1
    MATRIX_BYTES: gl.constexpr = 2 * S.rows * Swept[0].block_type.nbytes + S.blocks * Bias.block_type.nbytes
    for tile in range(gl.program_id(0), tiles, gl.num_programs(0)):
        place = locate(tile, Held[0], S)
        batch, row, head, first = place
        steps = count_steps(Swept[0], Spans, place, S)
        mbarrier.wait(held_ring.empty.index(held_ring.slot), held_ring.phase)
        write_label(labels.index(held_ring.slot), place + steps)
        ready = held_ring.claim(BLOCKS * Held[0].block_type.nbytes)
        for index in gl.static_range(BLOCKS):
            corner = [batch, row + index // len(Held) % S.rows, head, first + index // len(Held) // S.rows * 64, 0]
            tma_load(Held[index % len(Held)], corner, ready, held.index(held_ring.slot * BLOCKS + index))
        held_ring = held_ring.next()
        for start in range(0, steps[2] * S.step, S.step):
            meet("sync", SLOT_BARRIERS + ring.slot, 128 * S.workers + 32)
            ready = ring.full.index(ring.slot)
            mbarrier.expect(ready, MATRIX_BYTES + VECTORS * Vectors.block_type.nbytes)
            for index in gl.static_range(2 * S.rows):
                buffer = swept.index(ring.slot * 2 * S.rows + index)
                tma_load(Swept[index % 2], [batch, row + index // 2, head, start, 0], ready, buffer)
            for block in gl.static_range(S.blocks):
                buffer = biases.index(ring.slot * S.blocks + block)
                tma_load(Bias, [batch, head, first + block * 64, start], ready, buffer)
            for index in gl.static_range(VECTORS):
                begin = [batch, row + index, head, 0, start] if S.holds_keys else [batch, row, start]
                tma_load(Vectors, begin, ready, vectors.index(ring.slot * VECTORS + index))
            ring = ring.next()


@gluon.jit
def new_memory(tensors, S: gl.constexpr):
    Held, Swept, Bias, Vectors, _ = tensors
    return (
        (new_buffers(Held[0], 2 * len(Held) * S.blocks * S.rows), gl.allocate_shared_memory(gl.int32, [2, 8], PLAIN)),
        new_buffers(Swept[0], S.slots * 2 * S.rows),
        new_buffers(Bias, S.slots * S.blocks),
        new_buffers(Vectors, S.slots * (S.rows if S.holds_keys else 1)),
        new_ring(2, S.workers),
        new_ring(S.slots, S.workers),  # its slots come back through `release`
    )


@gluon.jit
def _work(worker: gl.constexpr, arguments, WORKER: gl.constexpr, S: gl.constexpr):
    # Triton 3.6 cannot specialize warps on a function that came as an argument, but it can call one.
    for slot in gl.static_range(S.slots):
        release(slot, S)
    worker(arguments[0], arguments[1], arguments[2], arguments[3], WORKER, S)


@gluon.jit
def run(worker: gl.constexpr, tensors, tiles, more, S: gl.constexpr):
    """Run `worker(tensors, memory, tiles, more, WORKER, S)` on each warpgroup, beside the warp that loads."""
    memory = new_memory(tensors, S)
    given = (tensors, memory, tiles, more)
    if S.workers == 2:
        gl.warp_specialize(
            [(_work, (worker, given, 0, S)), (_work, (worker, given, 1, S)), (load_tiles, (tensors, memory, tiles, S))],
            [4, 1], [232, 40],
        )  # fmt: skip
    elif S.workers == 3:
        gl.warp_specialize(
            [
                (_work, (worker, given, 0, S)), (_work, (worker, given, 1, S)), (_work, (worker, given, 2, S)),
                (load_tiles, (tensors, memory, tiles, S)),
            ],
            [4, 4, 1], [160, 160, 32],
        )  # fmt: skip
    else:
        gl.warp_specialize(
            [
                (_work, (worker, given, 0, S)), (_work, (worker, given, 1, S)), (_work, (worker, given, 2, S)),
                (_work, (worker, given, 3, S)), (load_tiles, (tensors, memory, tiles, S)),
            ],
            [4, 4, 4, 1], [112, 112, 112, 32],
        )  # fmt: skip
    keep_barriers(memory)


@gluon.jit
def sweep(add: gl.constexpr, given, sums, ring, steps, WORKER: gl.constexpr, S: gl.constexpr):
    """Take the sums through `add(given, sums, ring, MASKED, WORKER, S)` in each of the worker's `count_steps`."""
    plain, own, total = steps
    # With a loop for each branch, ptxas 12.8 lets the second use registers that are set only if the first runs.
    for step in range(total):
        ring.wait()
        if step < own if S.holds_keys else (step >= plain[0]) & (step < gl.minimum(plain[1], own)):
            sums = add(given, sums, ring, False, WORKER, S)
        elif not S.holds_keys and step < own:
            sums = add(given, sums, ring, True, WORKER, S)
        release(ring.slot, S)
        ring = ring.next()
    return sums, ring


@gluon.jit
def zeros(COUNT: gl.constexpr, Held):
    sums = ()
    for _ in gl.static_range(COUNT):
        sums += (new_sum(64, Held.block_type.shape[4]),)
    return sums


@gluon.jit
def finished(started, operands):
    """The results of a step's products. Their `operands` keep their registers until then."""
    done, sums = warpgroup_mma_wait(0, deps=started + operands), ()
    for index in gl.static_range(len(started)):
        sums += (done[index],)
    return sums


@gluon.constexpr_function
def _meeting(kind):
    return f"{{ .reg .pred p; setp.ne.u32 p, $3, 0; @p bar.{kind} $1, $2; }}"


@gluon.jit
def meet(KIND: gl.constexpr, number, THREADS: gl.constexpr, wanted=1):
    """Wait at a numbered barrier ("sync"), or only "arrive" there."""
    gl.inline_asm_elementwise(_meeting(KIND), "=r,r,n,r,~{memory}", [number, THREADS, wanted], gl.int32, False, 1)


@gluon.jit
def release(slot, S: gl.constexpr, wanted=1):
    """Once this warp has used what it read from a slot. The ring's own way would first make the warps meet."""
    meet("arrive", SLOT_BARRIERS + slot, 128 * S.workers + 32, wanted)


@gluon.jit
def release_after_loads(ring):
    """A barrier does not wait for loads whose values are not yet used, and the next copy could overtake them."""
    fence_async_shared()
    barrier()
    ring.release()


@gluon.jit
def take_tile(Held, held, ring, WORKER: gl.constexpr, S: gl.constexpr):
    """The next tile's place, this worker's steps in it, and its blocks as left operands, row by row.

    The steps are the range of those that have no masked key, the number of its own, and that of the tile's.
    """
    ring.wait()
    batch, row, head, first, begin, stop, steps, end = read_label(held[1].index(ring.slot))
    own = gl.where(first + 64 * (WORKER % S.blocks) < (end if S.holds_keys else Held[0].shape[3]), steps, 0)
    OWN: gl.constexpr = len(Held) * S.rows * S.blocks // S.workers
    FIRST: gl.constexpr = WORKER % S.blocks * len(Held) * S.rows + WORKER // S.blocks * OWN
    blocks = ()
    for index in gl.static_range(OWN):
        block = as_matrix(held[0].index(ring.slot * S.workers * OWN + FIRST + index))
        if S.in_registers:
            blocks += (block.load(gl.DotOperandLayout(0, product_layout(64, S.step), 2)),)
        else:
            blocks += (block,)
    return (batch, row, head, first), ((begin, stop), own, steps), blocks


@gluon.jit
def drop_tile(ring):
    release_after_loads(ring)
    return ring.next()


@gluon.jit
def swept_block(swept, slot, ROW: gl.constexpr, WHICH: gl.constexpr, S: gl.constexpr):
    return as_matrix(swept.index((slot * S.rows + ROW) * 2 + WHICH))


@gluon.jit
def read_bias(biases, ring, WORKER: gl.constexpr, S: gl.constexpr):
    return widen(as_matrix(biases.index(ring.slot * S.blocks + WORKER % S.blocks)).load(product_layout(64, S.step)))


@gluon.jit
def read_vector(vectors, index, COUNT: gl.constexpr, LENGTH: gl.constexpr):
    """One of the COUNT vectors in an array of buffers, as a row beside a block of logits."""
    vector = reinterpret(vectors, gl.float32, [COUNT, LENGTH], PLAIN).index(index)
    return vector.load(gl.SliceLayout(0, product_layout(64, LENGTH)))[None, :]


@gluon.jit
def masked(logits, vectors, ring, ROW: gl.constexpr, MASKED: gl.constexpr, S: gl.constexpr):
    if MASKED:
        logits += read_vector(vectors, ring.slot * 4 + ROW, S.slots * 4, S.step)
    return logits


@gluon.jit
def exponential(x):
    return gl.exp2(x * LOG2E)


@gluon.jit
def to_logits(products, bias, scale):
    """Rounded as the portable kernels round them."""
    return gl.fma(products, gl.full(products.shape, scale, gl.float32, products.type.layout), bias)


@gluon.jit
def start_products(left, right):
    """Of each position on the left with each on the right."""
    return warpgroup_mma(left, right.permute((1, 0)), new_sum(64, right.shape[0]), use_acc=False, is_async=True)


@gluon.jit
def left_of(block, weights):
    """The weights as the left operand of a product with this block."""
    return as_operand(weights, block.dtype, product_layout(64, block.shape[1]))


@gluon.jit
def line_number(place, row, Held):
    return (place[0].to(gl.int64) * Held.shape[1] + place[1] + row) * Held.shape[2] + place[2]


@gluon.jit
def store_block(Target, strides, place, row, position, values, Held, S: gl.constexpr):
    """Straight from registers. A block is stored once in many steps, and staging would take a slot's memory."""
    channel = indices(values, 1)
    position = gl.convert_layout(position, gl.SliceLayout(1, values.type.layout), assert_trivial=True)
    line = place[0].to(gl.int64) * (strides[0] >> 1) + (place[1] + row).to(gl.int64) * (strides[1] >> 1)
    offsets = (line + place[2].to(gl.int64) * (strides[2] >> 1) + position.to(gl.int64) * (strides[3] >> 1)) * 8
    inside = (position < Held.shape[3]) & (place[1] + row < Held.shape[1])
    mask = inside[:, None] & (channel < S.head_size)[None, :]
    gl.store(Target + offsets[:, None] + channel[None, :], values.to(Target.dtype.element_ty), mask)


def store_strides(tensor: Tensor) -> tuple[int, ...]:
    """The strides for `store_block`, made odd. Triton would compile anew for each pattern of multiples of 16."""
    return tuple(stride // 8 * 2 + 1 for stride in tensor.stride()[:4])

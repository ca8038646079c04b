"""The kernel of `rows.project` on Hopper. One warp loads steps of both operands into a ring, ahead into the next tile.

Two warpgroups take 64 rows each at their own pace, so one multiplies while the other adds or stores its sums.
"""

from dataclasses import dataclass

from trinorm.blocks.hopper.activations import exact_sigmoid, sigmoid
from trinorm.blocks.hopper.launching import BLOCK_BYTES, THREE_WARPGROUPS
from trinorm.blocks.hopper.layouts import CHANNELS, ROWS, halves, new_buffers, product_layout
from trinorm.blocks.hopper.linear import new_sum
from trinorm.blocks.hopper.product import wait_for_all_but
from trinorm.blocks.hopper.ring import new_ring
from trinorm.blocks.hopper.scheduler import release_next_kernel, run_fed_workers, wait_for_earlier_kernels
from trinorm.blocks.hopper.staging import publish, wait_for_staging
from trinorm.blocks.rows.operands import Operand, Split, pointers
from trinorm.blocks.rows.projection import SIZES, Product, locate
from trinorm.blocks.triton.halves import parts_of, scale_of
from trinorm.runtime.device import DeviceFacts
from trinorm.runtime.gluon import (
    Blocks,
    Constants,
    gl,
    gluon,
    tma_load,
    tma_store,
    tma_store_wait,
    warpgroup_mma,
    warpgroup_mma_wait,
)
from trinorm.runtime.sizes import ceil_div
from trinorm.tuning.store import configure
from trinorm.tuning.tunable import Tunable


@dataclass(frozen=True)
class Key:
    parts: int
    suits_narrow: bool  # whether narrow tiles should end sooner, for the multiprocessors that wide ones leave idle


@dataclass(frozen=True)
class Config:
    width: int  # of a tile of 128 rows. In SwiGLU it is always 64, for each factor


def candidates(key: Key, facts: DeviceFacts) -> list[Config]:
    return [Config(64), Config(128)] if key.suits_narrow else [Config(128), Config(64)]


TUNABLE = Tunable("single_layer.project_hopper", Key, candidates)


@dataclass(frozen=True)
class Shape(Constants):
    factors: int
    width: int
    slots: int
    parts: int
    is_scaled: bool
    is_in_blocks: bool
    has_bias: bool
    has_addend: bool


def multiply(product: Product, result: Operand) -> None:
    """As the portable one, for a result of whole blocks of columns."""
    plan, factors, (target, target_units) = product.rows.plan, product.factors, pointers(result)
    (x, x_units), (weights, weight_units) = pointers(product.x), pointers(product.weights)
    shares, width = 1 if factors > 1 else len(target), 64
    if factors == 1 and product.columns % 128 == 0:
        narrow, wide = (ceil_div(product.tiles(each) * shares, plan.facts.sm_count) for each in (64, 128))
        width = configure(plan, TUNABLE, Key(product.parts, 0.6 * narrow < wide)).width
    tiles, is_staged = product.tiles(width) * shares, target.itemsize == 2 and product.addend is None
    # The barriers take part of a block.
    free = plan.facts.shared_memory // BLOCK_BYTES - 4 * is_staged
    slots = min(8, free // (product.parts * (2 + factors * width // 64)))
    flags = isinstance(product.x, Split), product.is_in_blocks, product.bias is not None, product.addend is not None
    plan.launch(
        projection_hopper_kernel,
        (min(tiles, plan.facts.sm_count),),
        Blocks(x.flatten(1), (64, 64)),
        Blocks(weights.flatten(1), (width, 64)),
        Blocks(target.flatten(1) if factors > 1 else target[0], (64, 64)) if is_staged else target,
        # No worker's argument may be None.
        *(x if each is None else each for each in (x_units, weight_units, product.bias, product.addend, target_units)),
        **product.grid(128, width, 64, shares),
        tiles=tiles,
        S=Shape(factors, width, slots, product.parts, *flags),
        num_warps=4,
        maxnreg=THREE_WARPGROUPS,
        launch_pdl=True,
    )


@gluon.jit
def corner_of(tile, grid, S: gl.constexpr):
    """A tile's first row and column, and its share."""
    top, left, share = locate(tile, grid[0], grid[1], grid[2], grid[3])
    return top * 128, left * S.width, share


@gluon.jit
def feed(arguments, WORKER: gl.constexpr, S: gl.constexpr):
    X, Weights, xs, weights, ring, grid, tiles, steps, columns, depth = arguments[0]
    ring = ring.for_producer()
    for tile in range(gl.program_id(0), tiles, gl.num_programs(0)):
        row, column, share = corner_of(tile, grid, S)
        for step in range(share * steps, (share + 1) * steps):
            ready = ring.claim(S.parts * (2 * X.block_type.nbytes + S.factors * Weights.block_type.nbytes))
            for part in gl.static_range(S.parts):
                k, place = part * depth + step * 64, ring.slot * S.parts + part
                for factor in gl.static_range(S.factors):
                    first = column + factor * columns
                    tma_load(Weights, [first, k], ready, weights.index(place * S.factors + factor))
                for worker in gl.static_range(2):
                    tma_load(X, [row + 64 * worker, k], ready, xs.index(2 * place + worker))
            ring = ring.next()


@gluon.jit
def start_product_of_parts(left, right):
    """As the portable `product_of_parts`."""
    total = new_sum(64, right[0].shape[1])
    if len(left) == 2:
        total = warpgroup_mma(left[0], right[1], total, use_acc=False, is_async=True)
        total = warpgroup_mma(left[1], right[0], total, is_async=True)
    return warpgroup_mma(left[0], right[0], total, use_acc=len(left) == 2, is_async=True)


@gluon.jit
def summed(xs, weights, ring, Units, first, steps, length, WORKER: gl.constexpr, S: gl.constexpr):
    """A tile's sums, and the ring's new position. `Units` are those of its rows in the first block."""
    LAYOUT: gl.constexpr = product_layout(64, S.width)
    ADDS_OUTSIDE: gl.constexpr = S.parts == 2 or S.is_in_blocks
    totals = ()
    for _ in gl.static_range(S.factors):
        totals = totals + (new_sum(64, S.width),)
    for step in range(gl.maximum(steps, 1)):
        if S.is_in_blocks:
            units = gl.load(Units + (first + step) * length + gl.arange(0, 64, gl.SliceLayout(1, LAYOUT)))
        ring.wait()
        place, x, sums = ring.slot * S.parts, (), ()
        for part in gl.static_range(S.parts):
            buffer = xs.index(2 * (place + part) + WORKER)
            x = x + (buffer.load(gl.DotOperandLayout(0, LAYOUT, 2)) if ADDS_OUTSIDE and S.factors > 1 else buffer,)
        for factor in gl.static_range(S.factors):
            own = ()
            for part in gl.static_range(S.parts):
                own = own + (weights.index((place + part) * S.factors + factor).permute((1, 0)),)
            if ADDS_OUTSIDE:
                term = warpgroup_mma_wait(0, deps=[start_product_of_parts(x, own)])
                if factor == S.factors - 1:
                    ring.release()
                sums = sums + (totals[factor] + (term * units[:, None] if S.is_in_blocks else term),)
            else:
                sums = sums + (warpgroup_mma(x[0], own[0], totals[factor], is_async=True),)
        if ADDS_OUTSIDE:
            totals = sums
        else:
            totals = wait_for_all_but(S.factors, sums)
            ring.release_previous(step > 0)
        ring = ring.next()
    if not ADDS_OUTSIDE:
        totals = wait_for_all_but(0, totals)
        ring.release_previous()
    return totals, ring


@gluon.jit
def send(Result, row, column, values, staging, turn):
    """Through a worker's two buffers in turn."""
    wait_for_staging(1)
    staging.index(turn).store(values.to(staging.dtype))
    publish()
    tma_store(Result, [row, column], staging.index(turn))
    return turn ^ 1


@gluon.jit
def work(arguments, WORKER: gl.constexpr, S: gl.constexpr):
    _, _, xs, weights, ring, grid, tiles, steps, columns, _ = arguments[0]
    Result, XUnits, WeightUnits, Bias, Addend, ResultUnits, staging, count, length, biases = arguments[1]
    ring, turn = ring.for_consumer(), gl.to_tensor(2 * WORKER)
    for tile in range(gl.program_id(0), tiles, gl.num_programs(0)):
        top, left, share = corner_of(tile, grid, S)
        top += 64 * WORKER
        row = top + gl.arange(0, 64, ROWS)
        if S.is_scaled and not S.is_in_blocks:
            units = gl.load(XUnits + row)[:, None]
        totals, ring = summed(xs, weights, ring, XUnits + top, share * steps, steps, length, WORKER, S)
        blocks = totals if S.width == 64 else halves(totals[0])
        for index in gl.static_range(S.width // 64):
            first = left + 64 * index
            column = first + gl.arange(0, 64, CHANNELS)
            for factor in gl.static_range(S.factors):
                block = blocks[factor + index]
                if S.is_scaled:
                    block *= gl.load(WeightUnits + factor * columns + column)[None, :]
                    if not S.is_in_blocks:
                        block *= units
                if factor > 0:
                    values *= block  # noqa: F821
                elif S.factors > 1:
                    values = block * (exact_sigmoid(block) if S.is_scaled else sigmoid(block))
                else:
                    values = block
            if S.has_bias:
                if first < biases:
                    values += gl.load(Bias + column, column < biases, 0.0).to(gl.float32)[None, :]
            if S.factors > 1 and S.is_scaled:
                scale, unit = scale_of(values, 1)
                gl.store(ResultUnits + first // 64 * length + row, unit)
                parts = parts_of(values * scale[:, None], S.parts)
                for part in gl.static_range(S.parts):
                    turn = send(Result, top, part * columns + first, parts[part], staging, turn)
            elif isinstance(Result, gl.tensor):
                place = (share * count + row).to(gl.int64)[:, None] * columns + column[None, :]
                if S.has_addend:
                    values += gl.load(Addend + place, (row < count)[:, None])
                gl.store(Result + place, values, (row < count)[:, None])
            else:
                turn = send(Result, top, first, values, staging, turn)
    tma_store_wait(0)


@gluon.jit(do_not_specialize=[*SIZES, "tiles"])
def projection_hopper_kernel(
    X, Weights, Result, XUnits, WeightUnits, Bias, Addend, ResultUnits,
    count, down, across, row_turn, column_turn, steps, length, columns, depth, biases, tiles, S: gl.constexpr,
):  # fmt: skip
    xs, weights = new_buffers(X, S.slots * S.parts * 2), new_buffers(Weights, S.slots * S.parts * S.factors)
    staging = xs if isinstance(Result, gl.tensor) else new_buffers(Result, 4)
    grid = (down, across, row_turn, column_turn)
    arguments = (
        (X, Weights, xs, weights, new_ring(S.slots, 2), grid, tiles, steps, columns, depth),
        (Result, XUnits, WeightUnits, Bias, Addend, ResultUnits, staging, count, length, biases),
    )
    wait_for_earlier_kernels()
    release_next_kernel()
    run_fed_workers(work, feed, arguments, S)

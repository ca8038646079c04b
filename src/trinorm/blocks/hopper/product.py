"""A batched matrix product on Hopper, which starts and ends with less delay than cuBLAS's.

One warp loads steps of 64 along k into a ring, and runs ahead into the next tile while two warpgroups store this one.
"""

from dataclasses import dataclass

from torch import Tensor

from trinorm.blocks.hopper.launching import BLOCK_BYTES, THREE_WARPGROUPS
from trinorm.blocks.hopper.layouts import as_matrix, halves, new_buffers, product_layout
from trinorm.blocks.hopper.linear import new_sum
from trinorm.blocks.hopper.ring import keep_barriers, new_ring
from trinorm.blocks.hopper.scheduler import release_next_kernel, wait_for_earlier_kernels
from trinorm.blocks.hopper.staging import publish, wait_for_staging
from trinorm.blocks.triton.product import transposition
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
from trinorm.runtime.plan.record import Plan
from trinorm.runtime.sizes import ceil_div, round_up
from trinorm.tuning.store import configure
from trinorm.tuning.tunable import Tunable

# One tile can span this many columns.
_WIDEST_TILE = 384
_SHORT, _LONGEST = 512, 1024


@dataclass(frozen=True)
class Key:
    arithmetic: str
    transposed: int  # 1 if the left matrix is column-major, plus 2 if the right one is
    columns: int  # rounded up to a multiple of 128


@dataclass(frozen=True)
class Config:
    panels: int  # a tile of the product is 128 rows by this many panels
    panel_width: int


def suits(left: Tensor, right: Tensor, out: Tensor) -> bool:
    """Ours costs less host time than cuBLAS, and keeps up with it on short lengths, or whole tiles in aligned rows."""
    longest = max(*out.shape[1:], left.shape[2])
    alignment = 8 if longest <= _SHORT else 64
    if longest > _SHORT and (out.shape[2] % 256 or longest > _LONGEST):
        return False
    return out.stride(2) == 1 and all(
        matrices.numel() > 0
        and 1 in matrices.stride()[1:]
        and sorted(stride % alignment for stride in matrices.stride()) == [0, 0, 1]
        for matrices in (left, right, out)
    )


def candidates(key: Key, facts: DeviceFacts) -> list[Config]:
    """First the widest tile that wastes no columns."""
    configs = [Config(1, 256), Config(3, 128), Config(1, 128)]
    if key.columns <= _WIDEST_TILE:
        # Only a tile that spans its rows leaves the product in L2, which the next stage gains from.
        configs = [config for config in configs if config.panels * config.panel_width >= key.columns]
    return sorted(configs, key=lambda config: round_up(key.columns, config.panels * config.panel_width))


TUNABLE = Tunable("triangle.multiply_hopper", Key, candidates)


def stays_in_l2(product: Tensor) -> bool:
    """Whether the next stage can find much of a product in the 50 MB of L2, if all else is evicted first.

    In longer rows, several blocks share each operand's tile, and one would evict it before the others have read it.
    """
    return product.nbytes <= 40e6 and product.shape[-1] <= _WIDEST_TILE


@dataclass(frozen=True)
class MultiplyShape(Constants):
    panels: int  # a tile is 128 rows by this many panels
    panel_width: int
    slots: int
    left_transposed: bool  # whether it is stored as [k, row]
    right_transposed: bool  # whether it is stored as [column, k]
    scaled: bool
    deferred: bool  # whether a tile is stored during the next one's products, which takes half as many registers again


def multiply(plan: Plan, left: Tensor, right: Tensor, out: Tensor, arithmetic: str, scale: float) -> None:
    config = configure(plan, TUNABLE, Key(arithmetic, transposition(left, right), round_up(out.shape[2], 128)))
    batch, rows, columns = out.shape
    left_transposed, right_transposed = left.stride(2) != 1, right.stride(2) != 1
    width = config.panels * config.panel_width
    # The staging buffer takes four blocks, and the barriers part of one more.
    slots = (plan.facts.shared_memory // BLOCK_BYTES - 4) // (2 + width // 64)
    tiles = batch * ceil_div(rows, 128) * ceil_div(columns, width)

    def stored(matrices: Tensor, transposed: bool, height: int, length: int) -> Blocks:
        matrices, block = (matrices.mT, (1, length, height)) if transposed else (matrices, (1, height, length))
        return Blocks(matrices, block)

    plan.launch(
        multiply_hopper_kernel,
        (min(plan.facts.sm_count, tiles),),
        stored(left, left_transposed, 128, 64),
        stored(right, right_transposed, 64, config.panel_width),
        stored(out, False, 128, 128),
        evict_first=("loads",) if stays_in_l2(out) and columns <= width else (),
        tiles=tiles,
        depth=left.shape[2],
        scale=scale,
        S=MultiplyShape(
            panels=config.panels,
            panel_width=config.panel_width,
            slots=slots,
            left_transposed=left_transposed,
            right_transposed=right_transposed,
            scaled=scale != 1,
            deferred=config.panel_width == 256,
        ),
        num_warps=8,
        maxnreg=THREE_WARPGROUPS,
        launch_pdl=True,
    )


@gluon.jit
def locate_tile(tile, Out, S: gl.constexpr):
    WIDTH: gl.constexpr = S.panels * S.panel_width
    row_tiles, column_tiles = gl.cdiv(Out.shape[1], 128), gl.cdiv(Out.shape[2], WIDTH)
    line = tile // column_tiles
    return line // row_tiles, line % row_tiles * 128, tile % column_tiles * WIDTH


@gluon.jit
def load_steps(Left, Right, Out, lefts, rights, ring, tiles, depth, S: gl.constexpr):
    ring = ring.for_producer()
    for tile in range(gl.program_id(0), tiles, gl.num_programs(0)):
        batch, row, column = locate_tile(tile, Out, S)
        for k in range(0, depth, 64):
            ready = ring.claim(Left.block_type.nbytes + S.panels * Right.block_type.nbytes)
            tma_load(Left, [batch, k, row] if S.left_transposed else [batch, row, k], ready, lefts.index(ring.slot))
            for panel in gl.static_range(S.panels):
                start = column + panel * S.panel_width
                position = [batch, start, k] if S.right_transposed else [batch, k, start]
                tma_load(Right, position, ready, rights.index(ring.slot * S.panels + panel))
            ring = ring.next()


@gluon.jit
def wait_for_all_but(RUNNING: gl.constexpr, totals):
    done = warpgroup_mma_wait(RUNNING, deps=totals)
    if len(totals) == 1:
        result = (done,)
    elif len(totals) == 2:
        result = (done[0], done[1])
    else:
        result = (done[0], done[1], done[2])
    return result


@gluon.jit
def cut(panels):
    """Into pieces of 128 columns, which is what the staging buffer holds."""
    if panels[0].shape[1] == 256:
        pieces = halves(panels[0])
    else:
        pieces = panels
    return pieces


@gluon.jit
def send_piece(Out, position, values, staging):
    wait_for_staging(0)
    as_matrix(staging).store(values)
    publish()
    tma_store(Out, position, staging)


@gluon.jit
def multiply_steps(Out, lefts, rights, staging, ring, tiles, depth, scale, S: gl.constexpr):
    ring = ring.for_consumer()
    # The first tile has no predecessor to store, so a stand-in goes past the last batch, where stores do nothing.
    batch, row, column = Out.shape[0] + 0, gl.to_tensor(0), gl.to_tensor(0)
    pieces = cut((gl.zeros([128, S.panel_width], Out.dtype, product_layout(128, S.panel_width, 8)),))
    for tile in range(gl.program_id(0), tiles, gl.num_programs(0)):
        totals = ()
        for _ in gl.static_range(S.panels):
            totals = totals + (new_sum(128, S.panel_width),)
        for k in range(0, depth, 64):
            ring.wait()
            left = as_matrix(lefts.index(ring.slot), S.left_transposed)
            started = ()
            for panel in gl.static_range(S.panels):
                right = as_matrix(rights.index(ring.slot * S.panels + panel), S.right_transposed)
                started = started + (warpgroup_mma(left, right, totals[panel], use_acc=k > 0, is_async=True),)
            totals = wait_for_all_but(S.panels, started)
            ring.release_previous(k > 0)
            if S.deferred:
                for piece in gl.static_range(len(pieces)):
                    if k == gl.minimum(piece * 128, (depth - 1) // 64 * 64):
                        send_piece(Out, [batch, row, column + piece * 128], pieces[piece], staging)
            ring = ring.next()
        results = wait_for_all_but(0, totals)
        ring.release_previous()

        batch, row, column = locate_tile(tile, Out, S)
        rounded = ()
        for panel in gl.static_range(S.panels):
            rounded = rounded + ((results[panel] * scale if S.scaled else results[panel]).to(Out.dtype),)
        if S.deferred:
            pieces = cut(rounded)
        else:
            now = cut(rounded)
            for piece in gl.static_range(len(now)):
                send_piece(Out, [batch, row, column + piece * 128], now[piece], staging)
    if S.deferred:
        for piece in gl.static_range(len(pieces)):
            send_piece(Out, [batch, row, column + piece * 128], pieces[piece], staging)
    tma_store_wait(0)


@gluon.jit(do_not_specialize=["tiles", "depth"])
def multiply_hopper_kernel(Left, Right, Out, tiles, depth, scale, S: gl.constexpr):
    lefts, rights = new_buffers(Left, S.slots), new_buffers(Right, S.slots * S.panels)
    staging, ring = new_buffers(Out), new_ring(S.slots, 1)
    wait_for_earlier_kernels()
    release_next_kernel()
    gl.warp_specialize(
        [
            (multiply_steps, (Out, lefts, rights, staging, ring, tiles, depth, scale, S)),
            (load_steps, (Left, Right, Out, lefts, rights, ring, tiles, depth, S)),
        ],
        [1],
        [40],
    )
    keep_barriers(ring)

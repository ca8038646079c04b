"""A batched matrix product on Hopper, which starts and ends with less delay than cuBLAS's.

One warp loads steps of 64 along k into a ring, and runs ahead into the next tile while two warpgroups store this one.
"""

from dataclasses import dataclass

from trinorm.ops.triangle_multiply.hopper.blocks import (
    new_barriers,
    next_slot,
    product_layout,
    publish_staging,
    release_next_kernel,
    wait_for_earlier_kernels,
    wait_for_staging,
)
from trinorm.runtime.gluon import (
    Constants,
    gl,
    gluon,
    mbarrier,
    tma_load,
    tma_store,
    tma_store_wait,
    warpgroup_mma,
    warpgroup_mma_wait,
)


@dataclass(frozen=True)
class MultiplyShape(Constants):
    panels: int  # a tile is 128 rows by this many panels
    panel_width: int
    slots: int
    left_transposed: bool  # whether it is stored as [k, row]
    right_transposed: bool  # whether it is stored as [column, k]
    scaled: bool
    deferred: bool  # whether a tile is stored during the next one's products, which takes half as many registers again


@gluon.jit
def locate_tile(tile, Out, S: gl.constexpr):
    WIDTH: gl.constexpr = S.panels * S.panel_width
    row_tiles, column_tiles = gl.cdiv(Out.shape[1], 128), gl.cdiv(Out.shape[2], WIDTH)
    line = tile // column_tiles
    return line // row_tiles, line % row_tiles * 128, tile % column_tiles * WIDTH


@gluon.jit
def load_steps(Left, Right, Out, lefts, rights, full, empty, tiles, depth, S: gl.constexpr):
    slot, phase = gl.to_tensor(0), gl.to_tensor(1)  # a new barrier counts as having passed phase 1
    for tile in range(gl.program_id(0), tiles, gl.num_programs(0)):
        batch, row, column = locate_tile(tile, Out, S)
        for k in range(0, depth, 64):
            mbarrier.wait(empty.index(slot), phase)
            ready = full.index(slot)
            mbarrier.expect(ready, Left.block_type.nbytes + S.panels * Right.block_type.nbytes)
            tma_load(Left, [batch, k, row] if S.left_transposed else [batch, row, k], ready, lefts.index(slot))
            for panel in gl.static_range(S.panels):
                start = column + panel * S.panel_width
                corner = [batch, start, k] if S.right_transposed else [batch, k, start]
                tma_load(Right, corner, ready, rights.index(slot * S.panels + panel))
            slot, phase = next_slot(slot, phase, S.slots)


@gluon.jit
def matrix(buffer, TRANSPOSED: gl.constexpr):
    view = buffer.reshape([buffer.shape[1], buffer.shape[2]])
    return view.permute((1, 0)) if TRANSPOSED else view


@gluon.jit
def wait_for_all_but(RUNNING: gl.constexpr, totals):
    done = warpgroup_mma_wait(RUNNING, deps=totals)
    if len(totals) == 1:
        result = (done,)
    else:
        result = (done[0], done[1], done[2])
    return result


@gluon.jit
def cut(panels):
    """Into pieces of 128 columns, which is what the staging buffer holds."""
    if panels[0].shape[1] == 256:
        low, high = panels[0].reshape([128, 2, 128]).permute((0, 2, 1)).split()
        layout: gl.constexpr = product_layout(8, 128)
        pieces = (
            gl.convert_layout(low, layout, assert_trivial=True),
            gl.convert_layout(high, layout, assert_trivial=True),
        )
    else:
        pieces = panels
    return pieces


@gluon.jit
def send_panel(Out, corner, values, staging):
    wait_for_staging(0)
    matrix(staging, False).store(values)
    publish_staging()
    tma_store(Out, corner, staging)


@gluon.jit
def multiply_steps(Out, lefts, rights, staging, full, empty, tiles, depth, scale, S: gl.constexpr):
    slot, phase = gl.to_tensor(0), gl.to_tensor(0)
    # The first tile has no predecessor to store, so a stand-in goes past the last batch, where stores do nothing.
    batch, row, column = Out.shape[0] + 0, gl.to_tensor(0), gl.to_tensor(0)
    pieces = cut((gl.zeros([128, S.panel_width], Out.dtype, product_layout(8, S.panel_width)),))
    for tile in range(gl.program_id(0), tiles, gl.num_programs(0)):
        totals = ()
        for _ in gl.static_range(S.panels):
            zero = gl.zeros([128, S.panel_width], gl.float32, product_layout(8, S.panel_width))
            totals = totals + (zero,)
        for k in range(0, depth, 64):
            mbarrier.wait(full.index(slot), phase)
            left = matrix(lefts.index(slot), S.left_transposed)
            started = ()
            for panel in gl.static_range(S.panels):
                right = matrix(rights.index(slot * S.panels + panel), S.right_transposed)
                started = started + (warpgroup_mma(left, right, totals[panel], use_acc=k > 0, is_async=True),)
            totals = wait_for_all_but(S.panels, started)
            mbarrier.arrive(empty.index((slot + S.slots - 1) % S.slots), pred=k > 0)
            if S.deferred:
                for piece in gl.static_range(len(pieces)):
                    if k == gl.minimum(piece * 128, (depth - 1) // 64 * 64):
                        send_panel(Out, [batch, row, column + piece * 128], pieces[piece], staging)
            slot, phase = next_slot(slot, phase, S.slots)
        results = wait_for_all_but(0, totals)
        mbarrier.arrive(empty.index((slot + S.slots - 1) % S.slots))

        batch, row, column = locate_tile(tile, Out, S)
        rounded = ()
        for panel in gl.static_range(S.panels):
            rounded = rounded + ((results[panel] * scale if S.scaled else results[panel]).to(Out.dtype),)
        if S.deferred:
            pieces = cut(rounded)
        else:
            now = cut(rounded)
            for piece in gl.static_range(len(now)):
                send_panel(Out, [batch, row, column + piece * 128], now[piece], staging)
    if S.deferred:
        for piece in gl.static_range(len(pieces)):
            send_panel(Out, [batch, row, column + piece * 128], pieces[piece], staging)
    tma_store_wait(0)


@gluon.jit(do_not_specialize=["tiles", "depth"])
def multiply_hopper_kernel(Left, Right, Out, tiles, depth, scale, S: gl.constexpr):
    lefts = gl.allocate_shared_memory(Left.dtype, [S.slots] + Left.block_type.shape, Left.layout)
    rights = gl.allocate_shared_memory(Right.dtype, [S.slots * S.panels] + Right.block_type.shape, Right.layout)
    staging = gl.allocate_shared_memory(Out.dtype, [1, 128, 128], Out.layout)
    full, empty = new_barriers(S.slots, 1), new_barriers(S.slots, 1)
    wait_for_earlier_kernels()
    release_next_kernel()
    gl.warp_specialize(
        [
            (multiply_steps, (Out, lefts, rights, staging, full, empty, tiles, depth, scale, S)),
            (load_steps, (Left, Right, Out, lefts, rights, full, empty, tiles, depth, S)),
        ],
        [1],
        [40],
    )

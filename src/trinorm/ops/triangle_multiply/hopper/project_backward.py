"""The first stage's backward on Hopper, for one side. Each tile's input is normalized at the end of the turn before."""

from dataclasses import dataclass

from torch import Tensor

from trinorm.blocks.hopper.launching import pair_blocks
from trinorm.blocks.hopper.layouts import (
    PLAIN,
    SWIZZLED,
    as_matrix,
    indices,
    new_buffers,
    product_layout,
    rows_layout,
    vector_layout,
    widen,
)
from trinorm.blocks.hopper.linear import (
    anew,
    hidden_zero,
    load_weights,
    new_sum,
    start_product,
    start_weight_gradient,
    transposed,
)
from trinorm.blocks.hopper.loader import request
from trinorm.blocks.hopper.norm import affine, load_norm, spread, standardize, through_affine, through_standardize
from trinorm.blocks.hopper.ring import keep_barriers, new_barriers
from trinorm.blocks.hopper.scheduler import advance, locate, wait_for_earlier_kernels
from trinorm.blocks.hopper.staging import publish
from trinorm.blocks.hopper.sums import new_vector_sums, store_sums
from trinorm.blocks.hopper.tiles import corner, load_mask, offsets, prefetch_tile, tile_rows
from trinorm.blocks.triton.tiles import named_strides
from trinorm.ops.triangle_multiply.hopper.configs import (
    BackwardShape,
    backward_candidates,
    backward_constants,
    launch_backward,
    plane_blocks,
)
from trinorm.ops.triangle_multiply.hopper.planes import PLANES, through_gate
from trinorm.ops.triangle_multiply.packing import SIDES, Key
from trinorm.ops.triangle_multiply.stages import ProjectBackward
from trinorm.ops.triangle_multiply.sums import parts_of
from trinorm.runtime.gluon import (
    barrier,
    fence_async_shared,
    gl,
    gluon,
    mbarrier,
    tma_store,
    tma_store_wait,
    warpgroup_mma,
    warpgroup_mma_wait,
)
from trinorm.runtime.plan.record import Plan
from trinorm.tuning.store import configure
from trinorm.tuning.tunable import Tunable


@dataclass(frozen=True)
class ProjectBackwardShape(BackwardShape):
    is_last: bool  # whether dz goes on through the input norm


TUNABLE = Tunable("triangle.project_backward_hopper", Key, lambda key, facts: backward_candidates(key.hidden // 16))


def launch(plan: Plan, stage: ProjectBackward) -> None:
    """One side at a time, since its weights' gradients fill the registers."""
    of_maps = {name: total for name, total in stage.totals.items() if not name.startswith("norm_in")}
    _launch_side(plan, stage._replace(residual=None, totals=of_maps), "left", None)
    _launch_side(plan, stage, "right", stage.dx)


def _launch_side(plan: Plan, stage: ProjectBackward, side: str, dx: Tensor | None) -> None:
    packed, x, mask, gradient_of, dz, residual, _, totals = stage
    planes = gradient_of(side)
    width, hidden, parts = packed.width, packed.hidden, parts_of(packed, side, "norm_in")
    x_tiles, dz_tiles = (pair_blocks(pairs, depth=width) for pairs in (x, dz))
    launch_backward(
        plan,
        project_backward_hopper_kernel,
        configure(plan, TUNABLE, packed.key(x, planes)),
        x.shape[:3],
        (x_tiles, mask, plane_blocks(planes, depth=hidden), packed.inputs, packed.vectors, dz_tiles, residual, dx),
        parts,
        totals,
        **named_strides("mask", mask),
        **named_strides("residual", residual),
        side=SIDES[side][0],
        eps=packed.options.eps,
        S=ProjectBackwardShape(**backward_constants(packed, parts, totals), is_last=dx is not None),
        num_warps=hidden // 16,
    )


@gluon.jit
def load_tile_mask(Mask, strides, place, X):
    inside = (place[0] < X.shape[0]) & (tile_rows(place, vector_layout(gl.num_warps())) < X.shape[2])
    return load_mask(Mask, strides, place, inside)


@gluon.jit
def normalize_tile(x_buffer, z_buffer, x_hat_buffer, norm, place, X, eps, S: gl.constexpr):
    x = as_matrix(x_buffer).load(rows_layout(gl.num_warps()))
    # Pairs past the row's end must add zeros to the sums, and with eps = 0 they would become NaN.
    x_hat, rstd = standardize(x, gl.where(place[2] + indices(x, 0) < X.shape[2], eps, 1.0), 1)
    if S.is_last:
        x_hat_buffer.store(x_hat.to(z_buffer.dtype))
    z_buffer.store(affine(x_hat, norm, 1).to(z_buffer.dtype))
    return rstd


@gluon.jit(do_not_specialize=["tiles", "tiles_per_row", "mask_batch", "mask_row", "mask_column", "side"])
def project_backward_hopper_kernel(
    X, Mask, DPlanes, Inputs, Vectors, DZ, Residual, DX, Sums,
    tiles, tiles_per_row, mask_batch, mask_row, mask_column, residual_batch, residual_row, residual_column,
    side, eps, S: gl.constexpr,
):  # fmt: skip
    C: gl.constexpr = 64 * S.x_blocks
    H: gl.constexpr = 64 * S.t_blocks
    WARPS: gl.constexpr = gl.num_warps()
    dtype: gl.constexpr = DPlanes.dtype
    mask_strides = mask_batch, mask_row, mask_column
    residual_strides = residual_batch, residual_row, residual_column
    Inputs += side * 2 * H * C
    Biases = Vectors + S.biases + side * 2 * H
    x_buffer, upstream_buffer, dz_buffer = new_buffers(X), new_buffers(DPlanes), new_buffers(DZ)
    z_buffers = gl.allocate_shared_memory(dtype, [2, 64, C], SWIZZLED)
    d_value_buffer = gl.allocate_shared_memory(dtype, [H, 64], SWIZZLED)
    d_gate_buffer = gl.allocate_shared_memory(dtype, [H, 64], SWIZZLED)
    # It holds the standardized input for the last side, and otherwise dz on its way out.
    spare_buffer = new_buffers(DZ)
    mask_buffer = gl.allocate_shared_memory(gl.float32, [64], PLAIN)
    x_ready, upstream_ready, dz_ready = new_barriers(), new_barriers(), new_barriers()
    wait_for_earlier_kernels()

    place = locate(gl.program_id(0), X.shape[1], tiles_per_row)
    step = locate(gl.num_programs(0), X.shape[1], tiles_per_row)
    request(X, corner(place, 0), x_buffer, x_ready, True)
    request(DPlanes, corner(place, 0, PLANES), upstream_buffer, upstream_ready, True)
    if Mask is not None:
        mask_buffer.store(load_tile_mask(Mask, mask_strides, place, X).to(gl.float32))
    value_weights, gate_weights = load_weights(Inputs, H, C, 64), load_weights(Inputs + 64 * C, H, C, 64)
    norm = load_norm(Vectors + S.norm_in, C, PLAIN)
    value_sum, gate_sum = new_sum(H, C), new_sum(H, C)
    norm_sums, bias_sums = new_vector_sums(C), new_vector_sums(H)
    # The maps' biases lie as their weights do, and `through_gate` indexes them by channel.
    Biases += indices(new_sum(H, 64), 0) // 64 * 64
    barrier()
    mbarrier.wait(x_ready, 0)
    rstd = normalize_tile(x_buffer, z_buffers.index(0), as_matrix(spare_buffer), norm, place, X, eps, S)
    publish()

    phase = gl.to_tensor(0)
    for tile in range(gl.program_id(0), tiles, gl.num_programs(0)):
        following, has_more = advance(place, step, X.shape[1], tiles_per_row), tile + gl.num_programs(0) < tiles
        zero, z_buffer = hidden_zero(tile), z_buffers.index(phase)
        request(DZ, corner(place, 0), dz_buffer, dz_ready, True)
        request(X, corner(following, 0), x_buffer, x_ready, has_more)
        if Residual is not None:
            prefetch_tile(Residual, residual_strides, place, X.shape[2], C)
        gate = start_product(anew(gate_weights, zero), transposed(z_buffer, zero))
        value = start_product(anew(value_weights, zero), transposed(z_buffer, zero))

        mbarrier.wait(upstream_ready, phase)
        upstream = widen(as_matrix(upstream_buffer).load(product_layout(H, 64, WARPS)))
        if Mask is not None:
            mask = spread(mask_buffer, upstream, 1)
            upstream *= mask
            if dtype == gl.float16:
                # A masked pair's gradient can overflow, and then its product with zero is not zero.
                upstream = gl.where(mask == 0, 0.0, upstream)
        gate, value = warpgroup_mma_wait(0, deps=[gate, value])
        d_value, d_gate, bias_sums = through_gate(upstream, value, gate, Biases, Biases + 64, bias_sums, S)
        d_value, d_gate = d_value.to(dtype), d_gate.to(dtype)
        d_value_buffer.store(d_value)
        d_gate_buffer.store(d_gate)
        fence_async_shared()
        if not S.is_last:
            tma_store_wait(0)
        barrier()

        request(DPlanes, corner(following, 0, PLANES), upstream_buffer, upstream_ready, has_more)
        if Mask is not None:
            next_mask = load_tile_mask(Mask, mask_strides, following, X)
        dz = start_product(transposed(value_weights, zero), anew(d_value_buffer, zero))
        dz = warpgroup_mma(transposed(gate_weights, zero), anew(d_gate_buffer, zero), dz, is_async=True)
        mbarrier.wait(dz_ready, phase)
        earlier = as_matrix(dz_buffer, TRANSPOSED=True).load(product_layout(C, 64, WARPS))
        if S.summing:
            value_total = start_weight_gradient(value_sum, d_value, anew(z_buffer, zero))
            gate_total = start_weight_gradient(gate_sum, d_gate, anew(z_buffer, zero))
        dz = warpgroup_mma_wait(2 if S.summing else 0, deps=[dz]) + widen(earlier)
        if S.is_last:
            x_hat = as_matrix(spare_buffer, TRANSPOSED=True).load(dz.type.layout)
            dz, norm_sums = through_affine(dz, x_hat, norm, norm_sums, S.summing)
            as_matrix(dz_buffer, TRANSPOSED=True).store(dz.to(dtype))
            barrier()
            gradient = as_matrix(dz_buffer).load(rows_layout(WARPS))
            x_hat = as_matrix(spare_buffer).load(rows_layout(WARPS))
            dx = through_standardize(gradient, x_hat, rstd, 1)
            column, channel = place[2] + indices(dx, 0), indices(dx, 1)[None, :]
            inside = (column < X.shape[2])[:, None]
            if Residual is not None:
                dx += gl.load(Residual + offsets(place, column, residual_strides)[:, None] + channel, inside)
            Line = DX + (place[0].to(gl.int64) * X.shape[1] + place[1]) * X.shape[2] * C
            gl.store(Line + (column[:, None] * C + channel), dx, inside)
        else:
            as_matrix(spare_buffer, TRANSPOSED=True).store(dz.to(dtype))

        mbarrier.wait(x_ready, phase ^ 1, pred=has_more)
        rstd = normalize_tile(x_buffer, z_buffers.index(phase ^ 1), as_matrix(spare_buffer), norm, following, X, eps, S)
        if Mask is not None:
            mask_buffer.store(next_mask.to(gl.float32))
        if S.summing:
            value_sum, gate_sum, _, _ = warpgroup_mma_wait(0, deps=[value_total, gate_total, d_value, d_gate])
        publish()
        if not S.is_last:
            tma_store(DZ, corner(place, 0), spare_buffer)
        place, phase = following, phase ^ 1

    if S.summing:
        store_sums(Sums, S.sums_length, (value_sum, gate_sum) + norm_sums + (bias_sums if S.has_bias else ()))
    tma_store_wait(0)
    keep_barriers((x_ready, upstream_ready, dz_ready))

"""The last stage's backward on Hopper, for a gate after the output projection."""

from dataclasses import dataclass

from trinorm.blocks.hopper.launching import pair_blocks
from trinorm.blocks.hopper.layouts import (
    PLAIN,
    SWIZZLED,
    as_matrix,
    indices,
    new_buffers,
    product_layout,
    rows_layout,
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
from trinorm.blocks.hopper.norm import affine, load_norm, standardize, through_affine, through_standardize
from trinorm.blocks.hopper.ring import keep_barriers, new_barriers
from trinorm.blocks.hopper.scale import load_scale, scale_form
from trinorm.blocks.hopper.scheduler import advance, locate, wait_for_earlier_kernels
from trinorm.blocks.hopper.staging import publish
from trinorm.blocks.hopper.sums import new_vector_sums, store_sums
from trinorm.blocks.hopper.tiles import corner
from trinorm.blocks.triton.tiles import named_strides
from trinorm.ops.triangle_multiply.hopper.configs import (
    BackwardShape,
    backward_candidates,
    backward_constants,
    launch_backward,
    plane_blocks,
)
from trinorm.ops.triangle_multiply.hopper.planes import PLANES, planes_layout, planes_vector_layout, through_gate
from trinorm.ops.triangle_multiply.packing import Key
from trinorm.ops.triangle_multiply.stages import FinishBackward
from trinorm.ops.triangle_multiply.sums import parts_of
from trinorm.runtime.gluon import (
    barrier,
    fence_async_shared,
    gl,
    gluon,
    mbarrier,
    reinterpret,
    tma_load,
    tma_store,
    tma_store_wait,
    warpgroup_mma_wait,
)
from trinorm.runtime.plan.record import Plan
from trinorm.tuning.store import configure
from trinorm.tuning.tunable import Tunable


@dataclass(frozen=True)
class FinishBackwardShape(BackwardShape):
    scale_form: int


TUNABLE = Tunable("triangle.finish_backward_hopper", Key, lambda key, facts: backward_candidates(key.width // 16))


def launch(plan: Plan, stage: FinishBackward) -> None:
    packed, x, t, dy, scale, dt, dz, factor, totals = stage
    width, hidden, parts = packed.width, packed.hidden, parts_of(packed, "out", "norm_out")
    x_tiles, dy_tiles, dz_tiles = (pair_blocks(pairs, depth=width) for pairs in (x, dy, dz))
    t_tiles, dt_tiles = (plane_blocks(planes, depth=hidden) for planes in (t, dt))
    launch_backward(
        plan,
        finish_backward_hopper_kernel,
        configure(plan, TUNABLE, packed.key(x, t)),
        t.shape[1:],
        (x_tiles, t_tiles, dy_tiles, scale, packed.inputs, packed.output, packed.vectors, dt_tiles, dz_tiles),
        parts,
        totals,
        **named_strides("scale", scale),
        eps=packed.options.eps,
        factor=factor,
        S=FinishBackwardShape(**backward_constants(packed, parts, totals), scale_form=scale_form(scale)),
        num_warps=width // 16,
    )


@gluon.jit
def padded_eps(like, place, X, eps, AXIS: gl.constexpr):
    """Padding must get zeros, and with eps = 0 its empty pairs would become NaN."""
    return gl.where((place[1] < X.shape[1]) & (place[2] + indices(like, AXIS) < X.shape[2]), eps, 1.0)


@gluon.jit
def request_inputs(X, T, place, x_buffer, t_buffer, ready, wanted):
    mbarrier.expect(ready, X.block_type.nbytes + T.block_type.nbytes, pred=wanted)
    tma_load(X, corner(place, 0), ready, x_buffer, pred=wanted)
    tma_load(T, corner(place, 0, PLANES), ready, t_buffer, pred=wanted)


@gluon.jit(do_not_specialize=["tiles", "tiles_per_row", "scale_batch", "scale_row"])
def finish_backward_hopper_kernel(
    X, T, DY, Scale, Inputs, Output, Vectors, DT, DZ, Sums,
    tiles, tiles_per_row, scale_batch, scale_row, scale_column, eps, factor, S: gl.constexpr,
):  # fmt: skip
    C: gl.constexpr = 64 * S.x_blocks
    H: gl.constexpr = 64 * S.t_blocks
    WARPS: gl.constexpr = gl.num_warps()
    dtype: gl.constexpr = T.dtype
    OutBias, GateBias = Vectors + S.out_bias, Vectors + S.gate_bias
    x_buffer, t_buffer, dy_buffer = new_buffers(X), new_buffers(T), new_buffers(DY)
    z_buffer = gl.allocate_shared_memory(dtype, [64, C], SWIZZLED)
    u_buffer = gl.allocate_shared_memory(dtype, [H, 64], SWIZZLED)
    t_hat_buffer = gl.allocate_shared_memory(dtype, [H, 64], SWIZZLED)
    # The results leave through the buffers of the two maps' gradients, once the products have read those.
    dt_buffer, dz_buffer = new_buffers(DT), new_buffers(DZ)
    d_out_buffer = as_matrix(dt_buffer) if C == H else gl.allocate_shared_memory(dtype, [C, 64], SWIZZLED)
    d_gate_buffer = reinterpret(dz_buffer, dtype, [C, 64], SWIZZLED)
    inputs_ready, dy_ready = new_barriers(), new_barriers()
    wait_for_earlier_kernels()

    place = locate(gl.program_id(0), T.shape[1], tiles_per_row)
    step = locate(gl.num_programs(0), T.shape[1], tiles_per_row)
    request_inputs(X, T, place, x_buffer, t_buffer, inputs_ready, True)
    request(DY, corner(place, 0), dy_buffer, dy_ready, True)
    norm_in = load_norm(Vectors + S.norm_in, C, PLAIN)
    norm_out = load_norm(Vectors + S.norm_out, H, planes_vector_layout(H))
    out_weights, gate_weights = load_weights(Output, C, H), load_weights(Inputs + 4 * H * C, C, C)
    out_sum, gate_sum = new_sum(C, H), new_sum(C, C)
    norm_sums, bias_sums = new_vector_sums(H), new_vector_sums(C)
    barrier()

    phase = gl.to_tensor(0)
    for tile in range(gl.program_id(0), tiles, gl.num_programs(0)):
        following = advance(place, step, T.shape[1], tiles_per_row)
        has_more = tile + gl.num_programs(0) < tiles
        zero = hidden_zero(tile)

        mbarrier.wait(inputs_ready, phase)
        x, t = as_matrix(x_buffer).load(rows_layout(WARPS)), as_matrix(t_buffer).load(planes_layout(WARPS))
        x_hat, _ = standardize(x, padded_eps(x, place, X, eps, 0), 1)
        t_hat, rstd = standardize(t, padded_eps(t, place, X, eps * factor * factor, 1), 0)
        z, u = affine(x_hat, norm_in, 1).to(dtype), affine(t_hat, norm_out, 0).to(dtype)
        z_buffer.store(z)
        t_hat_buffer.store(t_hat.to(dtype))
        u_buffer.store(u)
        fence_async_shared()
        tma_store_wait(0)
        barrier()

        request_inputs(X, T, following, x_buffer, t_buffer, inputs_ready, has_more)
        gate = start_product(anew(gate_weights, zero), transposed(z_buffer, zero))
        out = start_product(anew(out_weights, zero), anew(u_buffer, zero))
        mbarrier.wait(dy_ready, phase)
        dy = as_matrix(dy_buffer, TRANSPOSED=True).load(product_layout(C, 64, WARPS))
        gate, out = warpgroup_mma_wait(0, deps=[gate, out])
        dy = widen(dy)
        if S.scale_form:
            dy *= load_scale(Scale, (scale_batch, scale_row, scale_column), place, X.shape, dy, 0, S.scale_form, 0)
        d_out, d_gate, bias_sums = through_gate(dy, out, gate, OutBias, GateBias, bias_sums, S)
        d_out, d_gate = d_out.to(dtype), d_gate.to(dtype)
        d_out_buffer.store(d_out)
        d_gate_buffer.store(d_gate)
        publish()

        request(DY, corner(following, 0), dy_buffer, dy_ready, has_more)
        du = start_product(transposed(out_weights, zero), anew(d_out_buffer, zero))
        t_hat = t_hat_buffer.load(product_layout(H, 64, WARPS))
        if S.summing:
            out_total = start_weight_gradient(out_sum, d_out, transposed(u_buffer, zero))
        du = warpgroup_mma_wait(1 if S.summing else 0, deps=[du])
        du, norm_sums = through_affine(du, t_hat, norm_out, norm_sums, S.summing)
        du = du.to(dtype)
        dz = start_product(transposed(gate_weights, zero), anew(d_gate_buffer, zero))
        barrier()
        as_matrix(dt_buffer).store(du)
        dz = warpgroup_mma_wait(0, deps=[dz]).to(dtype)
        barrier()
        as_matrix(dz_buffer, TRANSPOSED=True).store(dz)
        du, t_hat = as_matrix(dt_buffer).load(planes_layout(WARPS)), t_hat_buffer.load(planes_layout(WARPS))
        if S.summing:
            gate_total = start_weight_gradient(gate_sum, d_gate, anew(z_buffer, zero))
        as_matrix(dt_buffer).store(through_standardize(du, t_hat, rstd * factor, 0).to(dtype))
        if S.summing:
            out_sum, gate_sum, _, _ = warpgroup_mma_wait(0, deps=[out_total, gate_total, d_out, d_gate])
        publish()
        tma_store(DT, corner(place, 0, PLANES), dt_buffer)
        tma_store(DZ, corner(place, 0), dz_buffer)
        place, phase = following, phase ^ 1

    if S.summing:
        store_sums(Sums, S.sums_length, (out_sum, gate_sum) + norm_sums + (bias_sums if S.has_bias else ()))
    tma_store_wait(0)
    keep_barriers((inputs_ready, dy_ready))

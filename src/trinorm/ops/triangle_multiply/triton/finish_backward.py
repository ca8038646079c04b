"""The last stage's backward, portable, for widths up to 128 in 16-bit arithmetic and a gate after the projection."""

import triton
import triton.language as tl
from torch import Tensor

from trinorm.blocks.triton.linear import load_map, sigmoid
from trinorm.blocks.triton.norm import affine, normalize_whole, standardize, through_norm
from trinorm.blocks.triton.tiles import load_channels, locate, named_strides, scale_settings, scaled, store_channels
from trinorm.ops.triangle_multiply.packing import Key, Packed
from trinorm.ops.triangle_multiply.sums import parts_of
from trinorm.ops.triangle_multiply.triton.resident import apply_map, candidates, launch_resident, store_sums
from trinorm.ops.triangle_multiply.triton.tiles import find_vectors, through_gate
from trinorm.runtime.plans import Plan, Tensors
from trinorm.tuning.store import configure
from trinorm.tuning.tunable import Tunable

TUNABLE = Tunable("triangle.finish_backward", Key, candidates)


def launch(
    plan: Plan,
    packed: Packed,
    x: Tensor,
    t: Tensor,
    dy: Tensor,
    scale: Tensor | None,
    dt: Tensor,
    dz: Tensor,
    factor: float,
    totals: Tensors,
) -> None:
    config, parts = configure(plan, TUNABLE, packed.key(x, t)), parts_of(packed, "out", "norm_out")
    if x.shape[1] < dt.shape[2]:
        plan.call(Tensor.zero_, dt[:, :, x.shape[1] :])
    settings = named_strides("dy", dy) | scale_settings(scale) | {"factor": factor}
    pointers = packed.output, dy, scale, dt, dz
    launch_resident(plan, packed, finish_backward_kernel, config, x, t, pointers, parts, totals, **settings)


@triton.jit(do_not_specialize=["tiles", "rows", "columns", "scale_batch", "scale_row"])
def finish_backward_kernel(
    X, T, Inputs, Vectors, Output, DY, Scale, DT, DZ, Sums,
    tiles, rows, columns, padded_rows, padded_columns, plane_size,
    x_batch, x_row, x_column, dy_batch, dy_row, dy_column, scale_batch, scale_row, scale_column, eps, factor,
    C: tl.constexpr, H: tl.constexpr, PADDED_C: tl.constexpr, PADDED_H: tl.constexpr, SUMS_LENGTH: tl.constexpr,
    HAS_BIAS: tl.constexpr, FAST_SIGMOID: tl.constexpr, SCALE_STEP: tl.constexpr,
    BLOCK_PAIRS: tl.constexpr, STAGES: tl.constexpr,
):  # fmt: skip
    dtype: tl.constexpr = T.dtype.element_ty
    NormIn, NormOut, OutBias, Biases = find_vectors(Vectors, PADDED_C, PADDED_H)
    channel, unit = tl.arange(0, PADDED_C), tl.arange(0, PADDED_H)
    out_weights, gate_weights = load_map(Output, channel, PADDED_H), load_map(Inputs, 4 * PADDED_H + channel, PADDED_C)
    out_sum, gate_sum = tl.zeros([PADDED_C, PADDED_H], tl.float32), tl.zeros([PADDED_C, PADDED_C], tl.float32)
    out_bias_sum, gate_bias_sum = tl.zeros([PADDED_C], tl.float32), tl.zeros([PADDED_C], tl.float32)
    norm_weight_sum, norm_bias_sum = tl.zeros([PADDED_H], tl.float32), tl.zeros([PADDED_H], tl.float32)
    for tile in tl.range(tl.program_id(0), tiles, tl.num_programs(0), num_stages=STAGES):
        batch, row, column = locate(tile, rows, padded_columns, BLOCK_PAIRS)
        inside, stored = column < columns, column < padded_columns
        position = ((batch * padded_rows + row) * padded_columns + column)[:, None]
        in_x = (batch * x_batch + row * x_row + column * x_column)[:, None]
        # With eps = 0, the padding would become NaN.
        z = normalize_whole(X + in_x, 1, inside, NormIn, tl.where(inside, eps, 1.0), C, PADDED_C).to(dtype)
        t = load_channels(T + position, plane_size, stored, unit, H)
        t_hat, rstd = standardize(t, tl.where(inside, eps * factor * factor, 1.0), H)
        u = affine(t_hat, NormOut, unit, PADDED_H).to(dtype)

        opening = sigmoid(apply_map(gate_weights, Biases, 4 * PADDED_H + channel, z, HAS_BIAS), FAST_SIGMOID)
        out = apply_map(out_weights, OutBias, channel, u, HAS_BIAS)
        dy = load_channels(DY + (batch * dy_batch + row * dy_row + column * dy_column)[:, None], 1, inside, channel, C)
        in_scale = batch * scale_batch + row * scale_row + column * scale_column
        d_out, d_gate = through_gate(scaled(dy, Scale, in_scale, inside, channel, SCALE_STEP, C).T, out, opening)
        if Sums is not None and HAS_BIAS:
            out_bias_sum, gate_bias_sum = out_bias_sum + tl.sum(d_out, 1), gate_bias_sum + tl.sum(d_gate, 1)
        d_out, d_gate = d_out.to(dtype), d_gate.to(dtype)
        if Sums is not None:
            out_sum, gate_sum = tl.dot(d_out, u, out_sum), tl.dot(d_gate, z, gate_sum)

        dense = ((batch * rows + row) * columns + column)[:, None] * C
        store_channels(DZ + dense, 1, inside, channel, tl.dot(gate_weights.T, d_gate).T, C)
        du = tl.dot(out_weights.T, d_out).to(dtype).T.to(tl.float32)
        if Sums is not None:
            norm_weight_sum, norm_bias_sum = norm_weight_sum + tl.sum(du * t_hat, 0), norm_bias_sum + tl.sum(du, 0)
        store_channels(DT + position, plane_size, stored, unit, through_norm(du, t_hat, rstd * factor, NormOut, H), H)
    if Sums is not None:
        vectors = (norm_weight_sum, norm_bias_sum) + ((out_bias_sum, gate_bias_sum) if HAS_BIAS else ())
        store_sums(Sums, SUMS_LENGTH, (out_sum, gate_sum), vectors)

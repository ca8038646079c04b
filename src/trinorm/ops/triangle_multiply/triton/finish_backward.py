"""The last stage's backward, portable, for widths up to 128 in 16-bit arithmetic and a gate after the projection."""

import triton
import triton.language as tl

from trinorm.blocks.rows.norm import normalize
from trinorm.blocks.rows.views import planes
from trinorm.blocks.triton.linear import load_map, sigmoid
from trinorm.blocks.triton.tiles import load_channels, named_strides, scale_settings, scaled, store_channels
from trinorm.ops.triangle_multiply.packing import Key
from trinorm.ops.triangle_multiply.rows import output_norm, output_norm_backward, rows_of
from trinorm.ops.triangle_multiply.stages import FinishBackward
from trinorm.ops.triangle_multiply.sums import parts_of
from trinorm.ops.triangle_multiply.triton.resident import (
    apply_map,
    candidates,
    find_tile,
    launch_resident,
    pairs_of,
    store_sums,
)
from trinorm.ops.triangle_multiply.triton.tiles import through_gate
from trinorm.runtime.plan.record import Plan
from trinorm.tuning.store import configure
from trinorm.tuning.tunable import Tunable

TUNABLE = Tunable("triangle.finish_backward", Key, candidates)


def launch(plan: Plan, stage: FinishBackward) -> None:
    packed, x, t, dy, scale, dt, dz, factor, totals = stage
    config, parts = configure(plan, TUNABLE, packed.key(x, t)), parts_of(packed, "out")
    rows = rows_of(plan, packed, x, t)
    # `dt` holds the normalized product, then its gradient, and then the product's.
    normalize(rows, planes(t), output_norm(packed, factor), planes(dt))
    pointers = packed.output, packed.split_vectors()[2], dy, scale, dz
    settings = named_strides("dy", dy) | scale_settings(scale)
    launch_resident(plan, packed, finish_backward_kernel, config, x, dt, pointers, parts, totals, **settings)
    output_norm_backward(rows, stage)


@triton.jit(do_not_specialize=["tiles", "rows", "columns", "scale_batch", "scale_row"])
def finish_backward_kernel(
    Z, U, Inputs, Biases, Output, OutBias, DY, Scale, DZ, Sums,
    tiles, rows, columns, padded_rows, padded_columns, plane_size,
    dy_batch, dy_row, dy_column, scale_batch, scale_row, scale_column,
    C: tl.constexpr, H: tl.constexpr, PADDED_C: tl.constexpr, PADDED_H: tl.constexpr, SUMS_LENGTH: tl.constexpr,
    HAS_BIAS: tl.constexpr, FAST_SIGMOID: tl.constexpr, SCALE_STEP: tl.constexpr,
    BLOCK_PAIRS: tl.constexpr, STAGES: tl.constexpr,
):  # fmt: skip
    dtype: tl.constexpr = U.dtype.element_ty
    channel, unit = tl.arange(0, PADDED_C), tl.arange(0, PADDED_H)
    out_weights, gate_weights = load_map(Output, channel, PADDED_H), load_map(Inputs, 4 * PADDED_H + channel, PADDED_C)
    out_sum, gate_sum = tl.zeros([PADDED_C, PADDED_H], tl.float32), tl.zeros([PADDED_C, PADDED_C], tl.float32)
    out_bias_sum, gate_bias_sum = tl.zeros([PADDED_C], tl.float32), tl.zeros([PADDED_C], tl.float32)
    for tile in tl.range(tl.program_id(0), tiles, tl.num_programs(0), num_stages=STAGES):
        place = find_tile(tile, tiles, rows, padded_columns, BLOCK_PAIRS)
        column = place[2] + tl.arange(0, BLOCK_PAIRS)
        inside, stored = column < columns, column < padded_columns
        position = pairs_of(place, tl.cast(padded_rows, tl.int64) * padded_columns, padded_columns, 1, BLOCK_PAIRS)
        z = tl.load(Z + position[:, None] * PADDED_C + channel[None, :], stored[:, None], 0.0)
        u = load_channels(U + position[:, None], plane_size, stored, unit, H).to(dtype)

        opening = sigmoid(apply_map(gate_weights, Biases, 4 * PADDED_H + channel, z, HAS_BIAS), FAST_SIGMOID)
        out = apply_map(out_weights, OutBias, channel, u, HAS_BIAS)
        dy = load_channels(
            DY + pairs_of(place, dy_batch, dy_row, dy_column, BLOCK_PAIRS)[:, None], 1, inside, channel, C
        )
        in_scale = pairs_of(place, scale_batch, scale_row, scale_column, BLOCK_PAIRS)
        dy = scaled(dy, Scale, in_scale, inside, channel, SCALE_STEP, C)
        if STAGES == 1:
            d_out, d_gate = through_gate(dy.T, out, opening)
        else:
            # Only in this form does Triton load dy ahead. On Ampere it spills.
            d_out, d_gate = through_gate(dy, out.T, opening.T)
            d_out, d_gate = d_out.T, d_gate.T
        if Sums is not None and HAS_BIAS:
            out_bias_sum, gate_bias_sum = out_bias_sum + tl.sum(d_out, 1), gate_bias_sum + tl.sum(d_gate, 1)
        d_out, d_gate = d_out.to(dtype), d_gate.to(dtype)
        if Sums is not None:
            out_sum, gate_sum = tl.dot(d_out, u, out_sum), tl.dot(d_gate, z, gate_sum)

        dense = pairs_of(place, tl.cast(rows, tl.int64) * columns * C, columns * C, C, BLOCK_PAIRS)[:, None]
        store_channels(DZ + dense, 1, inside, channel, tl.dot(gate_weights.T, d_gate).T, C)
        store_channels(U + position[:, None], plane_size, stored, unit, tl.dot(out_weights.T, d_out).T, H)
    if Sums is not None:
        store_sums(Sums, SUMS_LENGTH, (out_sum, gate_sum), (out_bias_sum, gate_bias_sum) if HAS_BIAS else ())

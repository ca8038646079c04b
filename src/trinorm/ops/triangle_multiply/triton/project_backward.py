"""The first stage's backward for one side, portable, for widths up to 128 in 16-bit arithmetic."""

import triton
import triton.language as tl
from torch import Tensor

from trinorm.blocks.triton.linear import load_map, sigmoid
from trinorm.blocks.triton.norm import affine, standardize, through_norm
from trinorm.blocks.triton.tiles import load_channels, locate, named_strides, store_channels
from trinorm.ops.triangle_multiply.packing import SIDES, Key, Packed
from trinorm.ops.triangle_multiply.sums import parts_of
from trinorm.ops.triangle_multiply.triton.resident import apply_map, candidates, launch_resident, store_sums
from trinorm.ops.triangle_multiply.triton.tiles import find_vectors, masked, through_gate, value_row
from trinorm.runtime.plans import Plan, Tensors
from trinorm.tuning.store import configure
from trinorm.tuning.tunable import Tunable

TUNABLE = Tunable("triangle.project_backward", Key, candidates)


def launch(
    plan: Plan,
    packed: Packed,
    x: Tensor,
    mask: Tensor | None,
    planes: Tensor,
    side: str,
    dz: Tensor,
    residual: Tensor | None,
    dx: Tensor | None,
    totals: Tensors,
) -> None:
    config, parts = configure(plan, TUNABLE, packed.key(x, planes)), parts_of(packed, side, "norm_in")
    settings = named_strides("mask", mask) | named_strides("residual", residual) | {"side": SIDES[side][0]}
    pointers = mask, dz, residual, dx
    launch_resident(plan, packed, project_backward_kernel, config, x, planes, pointers, parts, totals, **settings)


@triton.jit(do_not_specialize=["tiles", "rows", "columns", "mask_batch", "mask_row", "mask_column", "side"])
def project_backward_kernel(
    X, DPlanes, Inputs, Vectors, Mask, DZ, Residual, DX, Sums,
    tiles, rows, columns, padded_rows, padded_columns, plane_size,
    x_batch, x_row, x_column, mask_batch, mask_row, mask_column, residual_batch, residual_row, residual_column,
    side, eps,
    C: tl.constexpr, H: tl.constexpr, PADDED_C: tl.constexpr, PADDED_H: tl.constexpr, SUMS_LENGTH: tl.constexpr,
    HAS_BIAS: tl.constexpr, FAST_SIGMOID: tl.constexpr, BLOCK_PAIRS: tl.constexpr, STAGES: tl.constexpr,
):  # fmt: skip
    dtype: tl.constexpr = DPlanes.dtype.element_ty
    NormIn, _, _, Biases = find_vectors(Vectors, PADDED_C, PADDED_H)
    channel, unit = tl.arange(0, PADDED_C), tl.arange(0, PADDED_H)
    map_row = value_row(side, unit, PADDED_H)
    value_weights, gate_weights = load_map(Inputs, map_row, PADDED_C), load_map(Inputs, map_row + 64, PADDED_C)
    value_sum, gate_sum = tl.zeros([PADDED_H, PADDED_C], tl.float32), tl.zeros([PADDED_H, PADDED_C], tl.float32)
    value_bias_sum, gate_bias_sum = tl.zeros([PADDED_H], tl.float32), tl.zeros([PADDED_H], tl.float32)
    norm_weight_sum, norm_bias_sum = tl.zeros([PADDED_C], tl.float32), tl.zeros([PADDED_C], tl.float32)
    for tile in tl.range(tl.program_id(0), tiles, tl.num_programs(0), num_stages=STAGES):
        batch, row, column = locate(tile, rows, padded_columns, BLOCK_PAIRS)
        inside, stored = column < columns, column < padded_columns
        dense = ((batch * rows + row) * columns + column)[:, None] * C
        position = ((batch * padded_rows + row) * padded_columns + column)[:, None]
        x = load_channels(X + (batch * x_batch + row * x_row + column * x_column)[:, None], 1, inside, channel, C)
        # With eps = 0, the padding would become NaN.
        x_hat, rstd = standardize(x, tl.where(inside, eps, 1.0), C)
        z = affine(x_hat, NormIn, channel, PADDED_C).to(dtype)

        opening = sigmoid(apply_map(gate_weights, Biases, map_row + 64, z, HAS_BIAS), FAST_SIGMOID)
        value = apply_map(value_weights, Biases, map_row, z, HAS_BIAS)
        upstream = load_channels(DPlanes + position, plane_size, stored, unit, H)
        upstream = masked(upstream, Mask, batch * mask_batch + row * mask_row + column * mask_column, inside)
        d_value, d_gate = through_gate(upstream.T, value, opening)
        if Sums is not None and HAS_BIAS:
            value_bias_sum, gate_bias_sum = value_bias_sum + tl.sum(d_value, 1), gate_bias_sum + tl.sum(d_gate, 1)
        d_value, d_gate = d_value.to(dtype), d_gate.to(dtype)
        if Sums is not None:
            value_sum, gate_sum = tl.dot(d_value, z, value_sum), tl.dot(d_gate, z, gate_sum)

        dz = tl.dot(gate_weights.T, d_gate, tl.dot(value_weights.T, d_value)).T
        dz += load_channels(DZ + dense, 1, inside, channel, C)
        if DX is None:
            store_channels(DZ + dense, 1, inside, channel, dz, C)
        else:
            if Sums is not None:
                norm_weight_sum, norm_bias_sum = norm_weight_sum + tl.sum(dz * x_hat, 0), norm_bias_sum + tl.sum(dz, 0)
            dx = through_norm(dz, x_hat, rstd, NormIn, C)
            if Residual is not None:
                offset = batch * residual_batch + row * residual_row + column * residual_column
                dx += load_channels(Residual + offset[:, None], 1, inside, channel, C)
            store_channels(DX + dense, 1, inside, channel, dx, C)
    if Sums is not None:
        vectors = (norm_weight_sum, norm_bias_sum) + ((value_bias_sum, gate_bias_sum) if HAS_BIAS else ())
        store_sums(Sums, SUMS_LENGTH, (value_sum, gate_sum), vectors)

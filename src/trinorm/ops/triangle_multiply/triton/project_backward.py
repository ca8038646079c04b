"""The first stage's backward, portable, for widths up to 128 in 16-bit arithmetic."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from trinorm.blocks.triton.linear import load_map, masked, sigmoid
from trinorm.blocks.triton.tiles import load_channels, store_channels
from trinorm.ops.triangle_multiply.packing import Key
from trinorm.ops.triangle_multiply.rows import input_norm_backward, rows_of
from trinorm.ops.triangle_multiply.stages import ProjectBackward
from trinorm.ops.triangle_multiply.sums import parts_of
from trinorm.ops.triangle_multiply.triton.resident import (
    apply_map,
    candidates,
    find_tile,
    launch_resident,
    pairs_of,
    store_sums,
)
from trinorm.ops.triangle_multiply.triton.tiles import through_gate, value_row
from trinorm.runtime.plan.record import Plan
from trinorm.tuning.store import configure
from trinorm.tuning.tunable import Tunable

TUNABLE = Tunable("triangle.project_backward", Key, candidates)


def launch(plan: Plan, stage: ProjectBackward) -> None:
    """One side at a time, since its weights' gradients fill the registers."""
    packed, x, mask, gradient_of, dz, _, _, totals = stage
    for number, side in enumerate(("left", "right")):
        planes, parts = gradient_of(side), parts_of(packed, side)
        if number == 0 and mask is not None:
            mask = _as_plane(plan, mask, planes)
        config, pointers = configure(plan, TUNABLE, packed.key(x, planes)), (mask, dz)
        launch_resident(plan, packed, project_backward_kernel, config, x, planes, pointers, parts, totals, side=number)
    input_norm_backward(rows_of(plan, packed, x, planes), stage)


def _as_plane(plan: Plan, mask: Tensor, like: Tensor) -> Tensor:
    """Triton loads ahead only what is aligned and at least 32 bits wide."""
    plane = plan.new(like.shape[1:], torch.float32)
    if plane.shape != mask.shape:
        plan.call(Tensor.zero_, plane)
    plan.call(Tensor.copy_, plane[:, : mask.shape[1], : mask.shape[2]], mask)
    return plane


@triton.jit(do_not_specialize=["tiles", "rows", "columns", "side"])
def project_backward_kernel(
    Z, DPlanes, Inputs, Biases, Mask, DZ, Sums, tiles, rows, columns, padded_rows, padded_columns, plane_size, side,
    C: tl.constexpr, H: tl.constexpr, PADDED_C: tl.constexpr, PADDED_H: tl.constexpr, SUMS_LENGTH: tl.constexpr,
    HAS_BIAS: tl.constexpr, FAST_SIGMOID: tl.constexpr, BLOCK_PAIRS: tl.constexpr, STAGES: tl.constexpr,
):  # fmt: skip
    dtype: tl.constexpr = DPlanes.dtype.element_ty
    channel, unit = tl.arange(0, PADDED_C), tl.arange(0, PADDED_H)
    map_row = value_row(side, unit, PADDED_H)
    value_weights, gate_weights = load_map(Inputs, map_row, PADDED_C), load_map(Inputs, map_row + 64, PADDED_C)
    value_sum, gate_sum = tl.zeros([PADDED_H, PADDED_C], tl.float32), tl.zeros([PADDED_H, PADDED_C], tl.float32)
    value_bias_sum, gate_bias_sum = tl.zeros([PADDED_H], tl.float32), tl.zeros([PADDED_H], tl.float32)
    for tile in tl.range(tl.program_id(0), tiles, tl.num_programs(0), num_stages=STAGES):
        place = find_tile(tile, tiles, rows, padded_columns, BLOCK_PAIRS)
        column = place[2] + tl.arange(0, BLOCK_PAIRS)
        inside, stored = column < columns, column < padded_columns
        dense = pairs_of(place, tl.cast(rows, tl.int64) * columns * C, columns * C, C, BLOCK_PAIRS)[:, None]
        position = pairs_of(place, tl.cast(padded_rows, tl.int64) * padded_columns, padded_columns, 1, BLOCK_PAIRS)
        z = tl.load(Z + position[:, None] * PADDED_C + channel[None, :], stored[:, None], 0.0)

        opening = sigmoid(apply_map(gate_weights, Biases, map_row + 64, z, HAS_BIAS), FAST_SIGMOID)
        value = apply_map(value_weights, Biases, map_row, z, HAS_BIAS)
        upstream = load_channels(DPlanes + position[:, None], plane_size, stored, unit, H)
        if Mask is not None:
            upstream = masked(upstream, tl.load(Mask + position, stored, 0.0), dtype)
        d_value, d_gate = through_gate(upstream.T, value, opening)
        if Sums is not None and HAS_BIAS:
            value_bias_sum, gate_bias_sum = value_bias_sum + tl.sum(d_value, 1), gate_bias_sum + tl.sum(d_gate, 1)
        d_value, d_gate = d_value.to(dtype), d_gate.to(dtype)
        if Sums is not None:
            value_sum, gate_sum = tl.dot(d_value, z, value_sum), tl.dot(d_gate, z, gate_sum)

        dz = tl.dot(gate_weights.T, d_gate, tl.dot(value_weights.T, d_value)).T
        store_channels(DZ + dense, 1, inside, channel, dz + load_channels(DZ + dense, 1, inside, channel, C), C)
    if Sums is not None:
        store_sums(Sums, SUMS_LENGTH, (value_sum, gate_sum), (value_bias_sum, gate_bias_sum) if HAS_BIAS else ())

"""The hidden layer from the normalized rows, at any width. Given the upstream gradient, also the maps' gradients."""

import triton
import triton.language as tl
from torch import Tensor

from trinorm.blocks.tilings import Key, candidates, tiled
from trinorm.blocks.triton.linear import add_linear, start_sum
from trinorm.blocks.triton.operands import add_product, locate_tile, store_operand
from trinorm.ops.transition.packing import Packed
from trinorm.ops.transition.reference import Options
from trinorm.ops.transition.triton.steps import activation, hidden_settings
from trinorm.runtime.plan.record import Plan
from trinorm.tuning.tunable import Tunable

FORWARD = Tunable("transition.hidden", Key, candidates)
BACKWARD = Tunable("transition.hidden_backward", Key, candidates)


def activate(plan: Plan, z: Tensor, packed: Packed, options: Options, hidden: Tensor) -> None:
    count, units, _ = packed.maps.shape
    grid, tiling = tiled(plan, FORWARD, options.arithmetic, count, len(z), units)
    pointers = (z, None, packed.maps, packed.map_biases, None, hidden, None)
    plan.launch(hidden_kernel, grid, *pointers, **hidden_settings(plan, packed, options), **tiling)


def activate_backward(
    plan: Plan, z: Tensor, upstream: Tensor, packed: Packed, options: Options, hidden: Tensor | None, d_maps: Tensor
) -> None:
    count, units, _ = packed.maps.shape
    grid, tiling = tiled(plan, BACKWARD, options.arithmetic, count + 1, len(z), units)
    pointers = (z, upstream, packed.maps, packed.map_biases, packed.down, hidden, d_maps)
    plan.launch(hidden_kernel, grid, *pointers, **hidden_settings(plan, packed, options), **tiling)


@triton.jit
def hidden_kernel(
    Z, Upstream, Maps, MapBiases, TransposedDown, Hidden, DMaps,
    PADDED_C: tl.constexpr, PADDED_H: tl.constexpr, PADDED_O: tl.constexpr,
    GATED: tl.constexpr, RELU: tl.constexpr, FAST: tl.constexpr, PRECISION: tl.constexpr,
    BLOCK_ROWS: tl.constexpr, BLOCK_COLUMNS: tl.constexpr, BLOCK_DEPTH: tl.constexpr,
):  # fmt: skip
    row, unit = locate_tile(PADDED_H, BLOCK_ROWS, BLOCK_COLUMNS)
    first, second = start_sum(MapBiases, unit, BLOCK_ROWS, MapBiases is not None), 1.0
    if GATED:
        second = start_sum(MapBiases, PADDED_H + unit, BLOCK_ROWS, MapBiases is not None)
    for start in range(0, PADDED_C, BLOCK_DEPTH):
        channel = start + tl.arange(0, BLOCK_DEPTH)
        z = tl.load(Z + row[:, None] * PADDED_C + channel[None, :])
        first = add_linear(first, z, Maps, unit, channel, PADDED_C, PRECISION)
        if GATED:
            second = add_linear(second, z, Maps, PADDED_H + unit, channel, PADDED_C, PRECISION)
    if DMaps is not None:
        d_hidden = tl.zeros_like(first)
        d_hidden = add_product(d_hidden, Upstream, TransposedDown, row, unit, PADDED_O, BLOCK_DEPTH, PRECISION)

    value, slope = activation(first, RELU, FAST)
    if Hidden is not None:
        store_operand(Hidden, row, unit, value * second, PADDED_H, PRECISION)
    if DMaps is not None:
        WIDTH: tl.constexpr = 2 * PADDED_H if GATED else PADDED_H
        store_operand(DMaps, row, unit, d_hidden * second * slope, WIDTH, PRECISION)
        if GATED:
            store_operand(DMaps, row, PADDED_H + unit, d_hidden * value, WIDTH, PRECISION)

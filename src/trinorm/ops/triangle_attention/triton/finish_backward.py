"""From the result's gradient to those of attention's output and of the gate's map."""

import triton
import triton.language as tl
from torch import Tensor

from trinorm.blocks.triton.linear import has_fast_sigmoid, sigmoid, to_operand
from trinorm.blocks.triton.tiles import load_channels, locate, scale_settings, scaled, store_channels
from trinorm.ops.triangle_attention.packing import Packed
from trinorm.ops.triangle_attention.triton.tiles import (
    SIZES,
    Config,
    Key,
    apply_map,
    fitting,
    normalized,
    pair_number,
    pairs_at,
    tiled,
)
from trinorm.runtime.device import DeviceFacts
from trinorm.runtime.plan.record import Plan
from trinorm.tuning.tunable import Tunable


def candidates(key: Key, facts: DeviceFacts) -> list[Config]:
    configs = [Config(64, 32, 4, 2), Config(64, 64, 4, 2), Config(128, 32, 8, 2), Config(64, 64, 8, 2)]
    return fitting(configs, key, facts, tiles=2, maps=2)


TUNABLE = Tunable("triangle_attention.finish_backward", Key, candidates)


def finish_backward(
    plan: Plan, x: Tensor, attended: Tensor, scale: Tensor | None, dy: Tensor, packed: Packed,
    d_attended: Tensor, gated: Tensor, d_gate: Tensor,
) -> Tensor:  # fmt: skip
    """Fill the last three, which are columns of one buffer. Returns the update's gradient, as an operand."""
    grid, settings = tiled(plan, TUNABLE, x, packed)
    upstream = plan.new(x.shape, packed.maps.dtype)
    plan.launch(
        attention_finish_backward_kernel,
        grid,
        *(x, attended, scale, dy, packed.norm, packed.maps, packed.map_biases, packed.out),
        *(upstream, d_attended, gated, d_gate),
        **scale_settings(scale),
        dy_strides=dy.stride(),
        HIDDEN=packed.hidden,
        PITCH=gated.stride(2),
        FAST_SIGMOID=has_fast_sigmoid(packed.options.arithmetic, plan.facts),
        **settings,
    )
    return upstream


@triton.jit(do_not_specialize=SIZES)
def attention_finish_backward_kernel(
    X, Attended, Scale, DY, Norm, Maps, Biases, Out, Upstream, DAttended, Gated, DGate,
    rows, columns, x_strides, scale_batch, scale_row, scale_column, dy_strides, eps,
    C: tl.constexpr, PADDED_C: tl.constexpr, HIDDEN: tl.constexpr, PITCH: tl.constexpr, SCALE_STEP: tl.constexpr,
    PRECISION: tl.constexpr, FAST_SIGMOID: tl.constexpr, BLOCK_PAIRS: tl.constexpr, BLOCK_UNITS: tl.constexpr,
):  # fmt: skip
    dtype: tl.constexpr = Maps.dtype.element_ty
    place, channel = locate(tl.program_id(0), rows, columns, BLOCK_PAIRS), tl.arange(0, PADDED_C)
    inside, pair = place[2] < columns, pair_number(place, rows, columns)
    dy = load_channels(pairs_at(DY, dy_strides, place), dy_strides[3], inside, channel, C)
    z = normalized(X, x_strides, place, inside, Norm, eps, dtype, C, PADDED_C, PRECISION)
    offset = place[0] * scale_batch + place[1] * scale_row + place[2] * scale_column
    upstream = to_operand(scaled(dy, Scale, offset, inside, channel, SCALE_STEP, C), dtype, PRECISION)
    store_channels(Upstream + pair * C, 1, inside, channel, upstream, C)
    for start in range(0, HIDDEN, BLOCK_UNITS):
        unit = start + tl.arange(0, BLOCK_UNITS)
        gate = sigmoid(apply_map(z, Maps, Biases, 3 * HIDDEN + unit, PRECISION), FAST_SIGMOID)
        d_gated = apply_map(upstream, Out, None, unit, PRECISION)
        gated = gate * load_channels(Attended + pair * HIDDEN, 1, inside, unit, HIDDEN)
        store_channels(DAttended + pair * PITCH, 1, inside, unit, d_gated * gate, HIDDEN)
        store_channels(Gated + pair * PITCH, 1, inside, unit, gated, HIDDEN)
        store_channels(DGate + pair * PITCH, 1, inside, unit, d_gated * gated * (1 - gate), HIDDEN)

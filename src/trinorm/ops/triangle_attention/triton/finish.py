"""The last stage: the gate, the output projection, the update's scale and the residual sum.

The gate is computed here and not stored by the first stage, since the residual sum reads x anyway.
"""

import triton
import triton.language as tl
from torch import Tensor

from trinorm.blocks.triton.linear import add_linear, has_fast_sigmoid, load_map, sigmoid, start_sum, to_operand
from trinorm.blocks.triton.tiles import load_channels, locate, scale_settings, scaled, store_channels
from trinorm.ops.triangle_attention.packing import Packed
from trinorm.ops.triangle_attention.triton.tiles import (
    SIZES,
    Config,
    Key,
    apply_map,
    fitting,
    for_tf32,
    normalized,
    pair_number,
    pairs_at,
    tiled,
)
from trinorm.runtime.device import DeviceFacts
from trinorm.runtime.plan.record import Plan
from trinorm.tuning.tunable import Tunable


def candidates(key: Key, facts: DeviceFacts) -> list[Config]:
    configs = [Config(64, 128, 4, 1), Config(64, 64, 4, 2), Config(128, 64, 8, 2), Config(64, 64, 8, 2)]
    return for_tf32(Config(64, 32, 4, 2), key, facts) + fitting(configs, key, facts, tiles=1, maps=2)


TUNABLE = Tunable("triangle_attention.finish", Key, candidates)


def finish(plan: Plan, x: Tensor, attended: Tensor, scale: Tensor | None, packed: Packed, y: Tensor) -> None:
    """`y` may be `x`."""
    grid, settings = tiled(plan, TUNABLE, x, packed)
    out = packed.out if packed.upright_out is None else packed.upright_out
    plan.launch(
        attention_finish_kernel,
        grid,
        *(x, attended, scale, packed.norm, packed.maps, packed.map_biases, out, packed.out_bias, y),
        **scale_settings(scale),
        y_strides=y.stride(),
        HIDDEN=packed.hidden,
        OUT_STEP=out.stride(0),
        ADD_INPUT=packed.options.add_input,
        FAST_SIGMOID=has_fast_sigmoid(packed.options.arithmetic, plan.facts),
        **settings,
    )


@triton.jit(do_not_specialize=SIZES)
def attention_finish_kernel(
    X, Attended, Scale, Norm, Maps, Biases, Out, OutBias, Y,
    rows, columns, x_strides, scale_batch, scale_row, scale_column, y_strides, eps,
    C: tl.constexpr, PADDED_C: tl.constexpr, HIDDEN: tl.constexpr, ADD_INPUT: tl.constexpr, SCALE_STEP: tl.constexpr,
    OUT_STEP: tl.constexpr, PRECISION: tl.constexpr, FAST_SIGMOID: tl.constexpr,
    BLOCK_PAIRS: tl.constexpr, BLOCK_UNITS: tl.constexpr,
):  # fmt: skip
    dtype: tl.constexpr = Maps.dtype.element_ty
    place, channel = locate(tl.program_id(0), rows, columns, BLOCK_PAIRS), tl.arange(0, PADDED_C)
    inside = place[2] < columns
    z = normalized(X, x_strides, place, inside, Norm, eps, dtype, C, PADDED_C, PRECISION)
    Attended += pair_number(place, rows, columns) * HIDDEN
    y = start_sum(OutBias, channel, BLOCK_PAIRS, OutBias is not None)
    for start in range(0, HIDDEN, BLOCK_UNITS):
        unit = start + tl.arange(0, BLOCK_UNITS)
        gate = sigmoid(apply_map(z, Maps, Biases, 3 * HIDDEN + unit, PRECISION), FAST_SIGMOID)
        gated = to_operand(gate * load_channels(Attended, 1, inside, unit, HIDDEN), dtype, PRECISION)
        if dtype == tl.float32:
            y = add_linear(y, gated, Out, channel, unit, OUT_STEP, PRECISION)
        else:
            y = tl.dot(gated, load_map(Out, unit, PADDED_C), y, input_precision=PRECISION)
    offset = place[0] * scale_batch + place[1] * scale_row + place[2] * scale_column
    y = scaled(y, Scale, offset, inside, channel, SCALE_STEP, C)
    if ADD_INPUT:
        y += load_channels(pairs_at(X, x_strides, place), x_strides[3], inside, channel, C)
        tl.debug_barrier()  # in place, no thread may overwrite a value that another has yet to read
    store_channels(pairs_at(Y, y_strides, place), y_strides[3], inside, channel, y, C)

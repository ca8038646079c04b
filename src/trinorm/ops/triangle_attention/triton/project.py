"""The first stage: the norm, and then q, k and v, or the bias, or both."""

import triton
import triton.language as tl
from torch import Tensor

from trinorm.blocks.triton.linear import to_operand
from trinorm.blocks.triton.tiles import locate, store_channels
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
    tiled,
)
from trinorm.runtime.device import DeviceFacts
from trinorm.runtime.plan.record import Plan
from trinorm.tuning.tunable import Tunable


def candidates(key: Key, facts: DeviceFacts) -> list[Config]:
    configs = [Config(64, 32, 4, 3), Config(64, 128, 4, 1), Config(64, 64, 4, 2), Config(64, 64, 8, 2)]
    return for_tf32(Config(64, 32, 4, 3), key, facts) + fitting(configs, key, facts, tiles=1, maps=1)


TUNABLE = Tunable("triangle_attention.project", Key, candidates)


def project(plan: Plan, x: Tensor, packed: Packed, qkv: Tensor | None, pair: Tensor | None) -> None:
    """`pair` is `[batch, head, row, column]`, and its columns are padded to a multiple of 16."""
    grid, settings = tiled(plan, TUNABLE, x, packed)
    pointers = x, packed.norm, packed.maps, packed.map_biases, qkv, pair
    plan.launch(attention_project_kernel, grid, *pointers, HEADS=packed.options.heads, HIDDEN=packed.hidden, **settings)


@triton.jit(do_not_specialize=SIZES)
def attention_project_kernel(
    X, Norm, Maps, Biases, QKV, Pair, rows, columns, x_strides, eps,
    C: tl.constexpr, PADDED_C: tl.constexpr, HEADS: tl.constexpr, HIDDEN: tl.constexpr, PRECISION: tl.constexpr,
    BLOCK_PAIRS: tl.constexpr, BLOCK_UNITS: tl.constexpr,
):  # fmt: skip
    dtype: tl.constexpr = Maps.dtype.element_ty
    place = locate(tl.program_id(0), rows, columns, BLOCK_PAIRS)
    inside = place[2] < columns
    z = normalized(X, x_strides, place, inside, Norm, eps, dtype, C, PADDED_C, PRECISION)
    if Pair is not None:
        padded = tl.cdiv(columns, 16).to(tl.int64) * 16
        Pair += (((place[0] * HEADS * rows) + place[1]) * padded + place[2])[:, None]
        for start in tl.static_range(0, HEADS, 32):
            head = start + tl.arange(0, 32)  # Triton 3.6 miscompiles 16 columns on 8 warps
            bias = tl.where(inside[:, None], apply_map(z, Maps, Biases, 4 * HIDDEN + head, PRECISION), 0.0)
            store_channels(Pair, rows * padded, place[2] < padded, head, bias, HEADS)
    if QKV is not None:
        QKV += pair_number(place, rows, columns) * (3 * HIDDEN)
        for start in range(0, 3 * HIDDEN, BLOCK_UNITS):
            unit = start + tl.arange(0, BLOCK_UNITS)
            values = to_operand(apply_map(z, Maps, Biases, unit, PRECISION), dtype, PRECISION)
            store_channels(QKV, 1, inside, unit, values, 3 * HIDDEN)

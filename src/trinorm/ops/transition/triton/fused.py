"""The whole forward pass for narrow rows. The hidden layer is made a chunk at a time, and stays in registers."""

from dataclasses import dataclass

import triton
import triton.language as tl

from trinorm.blocks.rows.maps import activated
from trinorm.blocks.rows.operands import own_rows
from trinorm.blocks.triton.linear import add_linear, dot_precision, has_fast_sigmoid, start_sum, to_operand
from trinorm.blocks.triton.norm import normalize_whole
from trinorm.blocks.triton.tiles import load_channels, scaled, store_channels
from trinorm.ops.transition.matrices import Matrices
from trinorm.ops.transition.packing import Key, Packed
from trinorm.ops.transition.reference import Options
from trinorm.runtime.arithmetic import operand_dtype
from trinorm.runtime.device import DeviceFacts
from trinorm.runtime.plan.record import Plan
from trinorm.runtime.sizes import ceil_div
from trinorm.tuning.store import configure
from trinorm.tuning.tunable import Tunable


@dataclass(frozen=True)
class Config:
    rows: int
    chunk: int
    warps: int
    stages: int


def candidates(key: Key, facts: DeviceFacts) -> list[Config]:
    size = operand_dtype(key.arithmetic).itemsize
    # Three TF32 products keep both parts of each operand.
    copies = 2 if key.arithmetic == "ieee" else 1

    def fits(config: Config) -> bool:
        rows = copies * config.rows + (2 + key.gated) * config.chunk * (config.stages + copies - 1)
        return max(rows * size, 4 * config.rows) * key.width <= facts.shared_memory - 2048

    configs = [Config(128, 64, 8, 3), Config(128, 32, 8, 3), Config(128, 32, 8, 2), Config(128, 32, 8, 1)]
    configs += [Config(64, 64, 4, 2), Config(64, 32, 4, 2), Config(32, 16, 4, 2), Config(16, 16, 4, 1)]
    return list(filter(fits, configs))[:5] or configs[-1:]


TUNABLE = Tunable("transition.fused", Key, candidates)


def fused_forward(plan: Plan, rows: Matrices, packed: Packed, options: Options) -> None:
    config = configure(plan, TUNABLE, packed.key(options))
    x, mask, y, _ = rows
    plan.launch(
        fused_kernel,
        (ceil_div(len(x), config.rows),),
        *(x, x if options.add_input else None, mask, *packed, y),
        **rows.sizes(),
        eps=options.eps,
        C=x.shape[1],
        OUT=y.shape[1],
        PADDED_C=packed.maps.shape[2],
        PADDED_H=packed.maps.shape[1],
        PADDED_O=len(packed.down),
        GATED=len(packed.maps) == 2,
        ACTIVATION=options.activation,
        FAST=has_fast_sigmoid(options.arithmetic, plan.facts),
        PRECISION=dot_precision(options.arithmetic, plan.facts),
        BLOCK_ROWS=config.rows,
        CHUNK=config.chunk,
        num_warps=config.warps,
        num_stages=config.stages,
    )


@triton.jit(do_not_specialize=["rows"])
def fused_kernel(
    X, Residual, Mask, Norm, Maps, MapBiases, Down, DownBias, Y, rows, x_step, mask_step, y_step, eps,
    C: tl.constexpr, OUT: tl.constexpr, PADDED_C: tl.constexpr, PADDED_H: tl.constexpr, PADDED_O: tl.constexpr,
    GATED: tl.constexpr, ACTIVATION: tl.constexpr, FAST: tl.constexpr, PRECISION: tl.constexpr,
    BLOCK_ROWS: tl.constexpr, CHUNK: tl.constexpr,
):  # fmt: skip
    dtype: tl.constexpr = Maps.dtype.element_ty
    row, inside = own_rows(rows, BLOCK_ROWS)
    channel, out_channel = tl.arange(0, PADDED_C), tl.arange(0, PADDED_O)
    z = to_operand(normalize_whole(X + row[:, None] * x_step, 1, inside, Norm, eps, C, PADDED_C), dtype, PRECISION)
    total = start_sum(DownBias, out_channel, BLOCK_ROWS, DownBias is not None)
    for start in range(0, PADDED_H, CHUNK):
        unit = start + tl.arange(0, CHUNK)
        first = start_sum(MapBiases, unit, BLOCK_ROWS, MapBiases is not None)
        first = add_linear(first, z, Maps, unit, channel, PADDED_C, PRECISION)
        if GATED:
            second = start_sum(MapBiases, PADDED_H + unit, BLOCK_ROWS, MapBiases is not None)
            second = add_linear(second, z, Maps, PADDED_H + unit, channel, PADDED_C, PRECISION)
        hidden = activated(first, ACTIVATION, FAST)[0]
        if GATED:
            hidden *= second
        total = add_linear(total, to_operand(hidden, dtype, PRECISION), Down, out_channel, unit, PADDED_H, PRECISION)
    y = scaled(total, Mask, row * mask_step, inside, out_channel, 0, OUT)
    if Residual is not None:
        y += load_channels(Residual + row[:, None] * x_step, 1, inside, out_channel, OUT)
    store_channels(Y + row[:, None] * y_step, 1, inside, out_channel, y, OUT)

"""A norm's backward, for all the slots at once."""

from dataclasses import dataclass

import torch
import triton
import triton.language as tl
from torch import Tensor

from trinorm.blocks.triton.linear import to_operand
from trinorm.blocks.triton.norm import standardize, through_norm
from trinorm.ops.triangle_multiply.packing import Packed
from trinorm.ops.triangle_multiply.sums import add_up_norm, wants_norm
from trinorm.ops.triangle_multiply.triton.streamed.slots import (
    SLOTS_MULTIPLE,
    Block,
    NormKey,
    View,
    find_slots,
    norm_key,
    pairs,
    planes,
    read,
    write,
)
from trinorm.runtime.device import DeviceFacts
from trinorm.runtime.plan.record import Tensors
from trinorm.tuning.store import configure
from trinorm.tuning.tunable import Tunable


@dataclass(frozen=True)
class Config:
    slots: int
    warps: int
    stages: int
    programs: int  # on a multiprocessor


def candidates(key: NormKey, facts: DeviceFacts) -> list[Config]:
    """Sums across warps cost more than all else, so a tile has few."""
    if not facts.is_gpu:
        return [Config(SLOTS_MULTIPLE, 4, 1, 1)]
    tiles = [(4096, 4, 1, 8), (8192, 8, 1, 2)] if key.is_planes else [(1024, 1, 1, 16), (2048, 1, 1, 8)]
    if key.is_planes and facts.shared_memory >= 160_000:
        tiles.insert(0, (8192, 4, 3, 2))
    return [Config(values // key.span, *rest) for values, *rest in tiles]


TUNABLE = Tunable("triangle.norm_backward", NormKey, candidates)


def input_norm_backward(
    whole: Block, packed: Packed, dz: Tensor, residual: Tensor | None, dx: Tensor, totals: Tensors
) -> None:
    norm, addend = packed.split_vectors()[0], None if residual is None else pairs(residual)
    _launch(whole, pairs(whole.x), pairs(dz), norm, packed.options.eps, dx, "norm_in", totals, residual=addend)


def output_norm_backward(whole: Block, packed: Packed, t: Tensor, dt: Tensor, factor: float, totals: Tensors) -> None:
    """`dt` comes with the gradient of the norm's result."""
    norm, eps = packed.split_vectors()[1], packed.options.eps * factor**2
    _launch(whole, planes(t), planes(dt), norm, eps, dt, "norm_out", totals, factor=factor)


def _launch(
    whole: Block, source: View, gradient: View, norm: Tensor, eps: float, result: Tensor, name: str, totals: Tensors,
    *, factor: float = 1.0, residual: View | None = None,
) -> None:  # fmt: skip
    """`result` has `gradient`'s strides, and may be it."""
    plan, key = whole.plan, norm_key(source)
    config = configure(plan, TUNABLE, key)
    tiles = whole.length // config.slots
    programs = min(tiles, plan.facts.sm_count * config.programs)
    shares = plan.new((programs, 2, key.span), torch.float32) if wants_norm(name, totals) else None
    plan.launch(
        slots_norm_backward_kernel,
        (programs,),
        *(source.tensor, gradient.tensor, residual and residual.tensor, norm, result, shares),
        **whole.settings(),
        tiles=tiles,
        source_strides=source.strides,
        strides=gradient.strides,
        residual_strides=(residual or gradient).strides,
        eps=eps,
        factor=factor,
        WIDTH=source.width,
        SPAN=key.span,
        BLOCK=config.slots,
        STAGES=config.stages,
        num_warps=config.warps,
    )
    if shares is not None:
        add_up_norm(plan, name, shares, totals)


@triton.jit(do_not_specialize=["rows", "columns", "tiles"])
def slots_norm_backward_kernel(
    Source, Gradient, Residual, Norm, Result, Shares, first, end, rows, columns, padded_rows, padded_columns, tiles,
    source_strides, strides, residual_strides, eps, factor,
    WIDTH: tl.constexpr, SPAN: tl.constexpr, PRECISION: tl.constexpr, BLOCK: tl.constexpr, STAGES: tl.constexpr,
):  # fmt: skip
    channel = tl.arange(0, SPAN)
    weight_sum, bias_sum = tl.zeros([SPAN], tl.float32), tl.zeros([SPAN], tl.float32)
    for index in tl.range(tl.program_id(0), tiles, tl.num_programs(0), num_stages=STAGES):
        start = first + tl.cast(index, tl.int64) * BLOCK
        tile = find_slots(start, end, rows, columns, padded_rows, padded_columns, BLOCK)
        source, gradient = (
            read(Source, source_strides, tile, channel, WIDTH),
            read(Gradient, strides, tile, channel, WIDTH),
        )
        x_hat, rstd = standardize(source, tl.where(tile[4], eps, 1.0), WIDTH)
        if Shares is not None:
            weight_sum, bias_sum = weight_sum + tl.sum(gradient * x_hat, 0), bias_sum + tl.sum(gradient, 0)
        result = through_norm(gradient, x_hat, rstd * factor, Norm, WIDTH)
        if Residual is not None:
            result += read(Residual, residual_strides, tile, channel, WIDTH)
        if len(strides) == 1:
            result = to_operand(result, Result.dtype.element_ty, PRECISION)
        write(Result, strides, tile, channel, result, WIDTH)
    if Shares is not None:
        tl.store(Shares + tl.program_id(0) * 2 * SPAN + channel, weight_sum)
        tl.store(Shares + (tl.program_id(0) * 2 + 1) * SPAN + channel, bias_sum)

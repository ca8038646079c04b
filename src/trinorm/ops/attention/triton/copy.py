"""Copies that let the other kernels read faster, or read what their arithmetic asks for."""

import triton
import triton.language as tl
from torch import Tensor

from trinorm.blocks.triton.linear import dot_precision, to_operand
from trinorm.ops.attention.problem import has_aligned_rows
from trinorm.ops.attention.triton.tiles import stride_of, unspecialized
from trinorm.runtime.arithmetic import operand_dtype
from trinorm.runtime.plan.record import Plan
from trinorm.runtime.sizes import ceil_div, next_power_of_two, round_up


def as_operand(plan: Plan, tensor: Tensor, arithmetic: str) -> Tensor:
    """q, k or v, rounded for this arithmetic."""
    precision, dtype = dot_precision(arithmetic, plan.facts), operand_dtype(arithmetic)
    if tensor.dtype == dtype and precision != "tf32":
        return tensor
    return copy_into(plan, tensor, plan.new(tensor.shape, dtype), precision)


def with_aligned_rows(plan: Plan, bias: Tensor) -> Tensor:
    """The bias, or a copy that is padded with zeros, so that its rows are contiguous multiples of 16 entries."""
    if has_aligned_rows(bias):
        return bias
    target = plan.new((1, *bias.shape[:3], round_up(bias.shape[3], 16)), bias.dtype)
    return copy_into(plan, bias[None], target, "ieee")[0]


def copy_into(plan: Plan, source: Tensor, target: Tensor, precision: str) -> Tensor:
    """Both have five dimensions. The target's rows are evenly spaced, and get zeros past the end of the source's."""
    padded_columns = target.shape[4]
    width = min(64, next_power_of_two(padded_columns))
    tiles = ceil_div(source.shape[3], 4096 // width) * ceil_div(padded_columns, width)
    steps = [step if size > 1 else 0 for size, step in zip(source.shape, source.stride(), strict=True)]
    is_aligned = all(step % 16 == 0 for step in (*steps[:3], max(steps[3:])))
    plan.launch(
        copy_kernel,
        (source.shape[:3].numel() * tiles,),
        source,
        target,
        **dict(zip(("rows", "heads", "length", "columns"), source.shape[1:], strict=True)),
        padded_columns=padded_columns,
        pitch=target.stride(3),
        strides=(*unspecialized(source)[:3], *source.stride()[3:]),
        ALIGNMENT=16 if is_aligned else 1,
        PRECISION=precision,
        HEIGHT=4096 // width,
        WIDTH=width,
    )
    return target


@triton.jit(do_not_specialize=["rows", "heads", "length"])
def copy_kernel(
    Source, Target, rows, heads, length, columns, padded_columns, pitch, strides,
    ALIGNMENT: tl.constexpr, PRECISION: tl.constexpr, HEIGHT: tl.constexpr, WIDTH: tl.constexpr,
):  # fmt: skip
    strips, tiles = tl.cdiv(length, HEIGHT), tl.cdiv(padded_columns, WIDTH)
    strip = tl.program_id(0).to(tl.int64) // tiles
    line, position = strip // strips, strip % strips * HEIGHT + tl.arange(0, HEIGHT)[:, None]
    column = tl.program_id(0).to(tl.int64) % tiles * WIDTH + tl.arange(0, WIDTH)[None, :]
    Source += line // heads // rows * stride_of(strides, 0, ALIGNMENT)
    Source += line // heads % rows * stride_of(strides, 1, ALIGNMENT) + line % heads * stride_of(strides, 2, ALIGNMENT)
    values = tl.load(
        Source + position * strides[3] + column * strides[4], (position < length) & (column < columns), 0.0
    )
    Target += (line * length + position) * pitch + column
    values = to_operand(values, Target.dtype.element_ty, PRECISION)
    tl.store(Target, values, (position < length) & (column < padded_columns))

"""A linear map's gradients. They are sums over all rows, which programs split into shares in a fixed way."""

from dataclasses import dataclass

import torch
import triton
import triton.language as tl
from torch import Tensor

from trinorm.blocks.triton.linear import dot_precision, to_operand
from trinorm.runtime.arithmetic import operand_dtype
from trinorm.runtime.device import DeviceFacts
from trinorm.runtime.plan.record import Plan
from trinorm.runtime.sizes import ceil_div, next_power_of_two
from trinorm.tuning.store import configure
from trinorm.tuning.tunable import Tunable

# A share of this many rows is still small beside its operands.
_ENOUGH_ROWS = 2048


@dataclass(frozen=True)
class Key:
    arithmetic: str
    width: int  # the weight's shorter side, rounded up to a power of two


@dataclass(frozen=True)
class Config:
    side: int  # of a tile of the weight. In fp32, that has 64 columns at most
    pairs: int  # the rows in one step
    warps: int
    stages: int


def candidates(key: Key, facts: DeviceFacts) -> list[Config]:
    if key.arithmetic == "ieee" and facts.shared_memory >= 160_000:
        return [Config(128, 32, 4, 3), Config(64, 32, 4, 3)]
    if operand_dtype(key.arithmetic).itemsize > 2:
        return [Config(64, 32, 4, 3)]
    return [Config(128, 32, 8, 3), Config(128, 32, 8, 4), Config(64, 64, 4, 3)]


TUNABLE = Tunable("triangle_attention.weight_gradient", Key, candidates)


def weight_gradient(
    plan: Plan, gradient: Tensor, inputs: Tensor, arithmetic: str, has_bias: bool
) -> tuple[Tensor, Tensor | None]:
    """Shares of `gradient.T @ inputs` and of `gradient`'s sum. Only the gradient may lie channels first."""
    gradient, inputs = (each.view(-1, each.shape[-1]) for each in (gradient, inputs))
    (rows, outs), ins = gradient.shape, inputs.shape[1]
    config = configure(plan, TUNABLE, Key(arithmetic, max(32, next_power_of_two(min(outs, ins)))))
    across = config.side if inputs.itemsize == 2 else min(config.side, 64)
    tiles = ceil_div(outs, config.side) * ceil_div(ins, across)
    # A large weight fills the card by itself, but some shares even out its last wave.
    to_fill_the_card = min(plan.facts.sm_count * 16 // config.warps // tiles, rows // 256)
    count = max(1, to_fill_the_card, min(rows // _ENOUGH_ROWS, 8))
    weight, bias = (
        plan.new((count, outs, ins), torch.float32),
        plan.new((count, outs), torch.float32) if has_bias else None,
    )
    plan.launch(
        weight_gradient_kernel,
        (tiles, count),
        *(gradient, inputs, weight, bias),
        rows=rows,
        channel_step=gradient.stride(1),
        OUTS=outs,
        INS=ins,
        OUT_STEP=gradient.stride(0),
        IN_STEP=inputs.stride(0),
        PRECISION=dot_precision(arithmetic, plan.facts),
        BLOCK_OUTS=config.side,
        BLOCK_INS=across,
        BLOCK_ROWS=config.pairs,
        num_warps=config.warps,
        num_stages=config.stages,
    )
    return weight, bias


@triton.jit(do_not_specialize=["rows"])
def weight_gradient_kernel(
    Gradient, Inputs, Weight, Bias, rows, channel_step, OUTS: tl.constexpr, INS: tl.constexpr,
    OUT_STEP: tl.constexpr, IN_STEP: tl.constexpr,
    PRECISION: tl.constexpr, BLOCK_OUTS: tl.constexpr, BLOCK_INS: tl.constexpr, BLOCK_ROWS: tl.constexpr,
):  # fmt: skip
    dtype: tl.constexpr = Inputs.dtype.element_ty
    across, share = tl.cdiv(INS, BLOCK_INS), tl.program_id(1).to(tl.int64)
    outs = tl.program_id(0) // across * BLOCK_OUTS + tl.arange(0, BLOCK_OUTS)[:, None]
    ins = tl.program_id(0) % across * BLOCK_INS + tl.arange(0, BLOCK_INS)[None, :]
    weight, bias = tl.zeros([BLOCK_OUTS, BLOCK_INS], tl.float32), tl.zeros([BLOCK_OUTS, 16], tl.float32)
    Gradient += outs.to(tl.int64) * channel_step
    # If the loop might not run, Hopper's assembler would wait for each product in it singly.
    for turn in range(tl.maximum(tl.cdiv(rows, BLOCK_ROWS * tl.num_programs(1)), 1)):
        row = (tl.cast(turn, tl.int64) * tl.num_programs(1) + share) * BLOCK_ROWS + tl.arange(0, BLOCK_ROWS)
        gradient = tl.load(Gradient + row[None, :] * OUT_STEP, (row < rows)[None, :] & (outs < OUTS), 0.0)
        inputs = tl.load(Inputs + row[:, None] * IN_STEP + ins, (row < rows)[:, None] & (ins < INS), 0.0)
        left, right = to_operand(gradient, dtype, PRECISION), to_operand(inputs, dtype, PRECISION)
        weight = tl.dot(left, right, weight, input_precision=PRECISION)
        if Bias is not None:
            # Used outside a product, the gradient would get a buffer too few, and Triton would overwrite it too soon.
            bias = tl.dot(left, tl.full([BLOCK_ROWS, 16], 1, dtype), bias, input_precision=PRECISION)
    tl.store(Weight + (share * OUTS + outs) * INS + ins, weight, (outs < OUTS) & (ins < INS))
    if Bias is not None:
        is_first = tl.program_id(0) % across == 0
        tl.store(Bias + share * OUTS + outs, tl.sum(bias, 1)[:, None] / 16, (outs < OUTS) & is_first)

"""A linear map's gradients. They are sums over all pairs, which programs split into shares in a fixed way."""

from dataclasses import dataclass

import torch
import triton
import triton.language as tl
from torch import Tensor

from trinorm.blocks.triton.linear import dot_precision, to_operand
from trinorm.ops.attention.triton.tiles import at_least_one
from trinorm.ops.triangle_attention.packing import Packed
from trinorm.ops.triangle_attention.triton.tiles import Key
from trinorm.runtime.arithmetic import operand_dtype
from trinorm.runtime.device import DeviceFacts
from trinorm.runtime.plan.record import Plan
from trinorm.runtime.sizes import ceil_div
from trinorm.tuning.store import configure
from trinorm.tuning.tunable import Tunable


@dataclass(frozen=True)
class Config:
    side: int  # of a tile of the weight
    pairs: int
    warps: int
    stages: int


def candidates(key: Key, facts: DeviceFacts) -> list[Config]:
    if operand_dtype(key.arithmetic).itemsize > 2:
        return [Config(64, 32, 4, 3)]
    return [Config(128, 32, 8, 3), Config(128, 32, 8, 4), Config(64, 64, 4, 3)]


TUNABLE = Tunable("triangle_attention.weight_gradient", Key, candidates)


def weight_gradient(
    plan: Plan, gradient: Tensor, inputs: Tensor, packed: Packed, has_bias: bool
) -> tuple[Tensor, Tensor | None]:
    """Shares of `gradient.T @ inputs` and of `gradient`'s sum."""
    arithmetic = packed.options.arithmetic
    config = configure(plan, TUNABLE, Key(arithmetic, packed.maps.shape[1]))
    gradient, inputs = (each.view(-1, each.shape[-1]) for each in (gradient, inputs))
    (pairs, outs), ins = gradient.shape, inputs.shape[1]
    tiles = ceil_div(outs, config.side) * ceil_div(ins, config.side)
    count = max(1, min(plan.facts.sm_count * 16 // config.warps // tiles, pairs // 256))
    weight, bias = (
        plan.new((count, outs, ins), torch.float32),
        plan.new((count, outs), torch.float32) if has_bias else None,
    )
    plan.launch(
        attention_weight_gradient_kernel,
        (tiles, count),
        *(gradient, inputs, weight, bias),
        pairs=pairs,
        OUTS=outs,
        INS=ins,
        OUT_STEP=gradient.stride(0),
        IN_STEP=inputs.stride(0),
        PRECISION=dot_precision(arithmetic, plan.facts),
        SIDE=config.side,
        BLOCK_PAIRS=config.pairs,
        num_warps=config.warps,
        num_stages=config.stages,
    )
    return weight, bias


@triton.jit(do_not_specialize=["pairs"])
def attention_weight_gradient_kernel(
    Gradient, Inputs, Weight, Bias, pairs, OUTS: tl.constexpr, INS: tl.constexpr,
    OUT_STEP: tl.constexpr, IN_STEP: tl.constexpr,
    PRECISION: tl.constexpr, SIDE: tl.constexpr, BLOCK_PAIRS: tl.constexpr,
):  # fmt: skip
    dtype: tl.constexpr = Inputs.dtype.element_ty
    across, share = tl.cdiv(INS, SIDE), tl.program_id(1).to(tl.int64)
    outs, ins = (
        tl.program_id(0) // across * SIDE + tl.arange(0, SIDE),
        tl.program_id(0) % across * SIDE + tl.arange(0, SIDE),
    )
    weight, bias = tl.zeros([SIDE, SIDE], tl.float32), tl.zeros([SIDE, 16], tl.float32)
    for turn in range(at_least_one(tl.cdiv(pairs, BLOCK_PAIRS * tl.num_programs(1)))):
        pair = (tl.cast(turn, tl.int64) * tl.num_programs(1) + share) * BLOCK_PAIRS + tl.arange(0, BLOCK_PAIRS)[:, None]
        gradient = tl.load(Gradient + pair * OUT_STEP + outs[None, :], (pair < pairs) & (outs < OUTS)[None, :], 0.0)
        inputs = tl.load(Inputs + pair * IN_STEP + ins[None, :], (pair < pairs) & (ins < INS)[None, :], 0.0)
        left, right = to_operand(gradient, dtype, PRECISION), to_operand(inputs, dtype, PRECISION)
        weight = tl.dot(left.T, right, weight, input_precision=PRECISION)
        if Bias is not None:
            # Used outside a product, the gradient would get a buffer too few, and Triton would overwrite it too soon.
            bias = tl.dot(left.T, tl.full([BLOCK_PAIRS, 16], 1, dtype), bias, input_precision=PRECISION)
    inside = (outs < OUTS)[:, None] & (ins < INS)[None, :]
    tl.store(Weight + (share * OUTS + outs)[:, None] * INS + ins[None, :], weight, inside)
    if Bias is not None:
        tl.store(Bias + share * OUTS + outs, tl.sum(bias, 1) / 16, (outs < OUTS) & (tl.program_id(0) % across == 0))

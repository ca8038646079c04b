"""The products of a gate with what it lets through: a sigmoid after attention, and SwiGLU in the transition."""

import triton
import triton.language as tl
from torch import Tensor

from trinorm.blocks.rows.operands import Operand, by_rows, load_rows, new_operand, own_rows, store_operand
from trinorm.runtime.plan.record import Plan


def gated(
    plan: Plan, gate: Tensor, factor: Tensor, third: Tensor | None = None, *, silu: bool, arithmetic: str
) -> Operand:
    """Each is `[row, channel]`, with contiguous rows. `third` has the strides of `factor`."""
    operand = new_operand(plan, 1, *gate.shape, arithmetic)
    grid, settings = by_rows(plan, *gate.shape, arithmetic)
    steps = {"GATE_STEP": gate.stride(0), "FACTOR_STEP": factor.stride(0)}
    plan.launch(gate_kernel, grid, gate, factor, third, *operand, SILU=silu, **steps, **settings)
    return operand


@triton.jit(do_not_specialize=["rows"])
def gate_kernel(
    Gate, Factor, Third, Parts, Units, rows, SILU: tl.constexpr, GATE_STEP: tl.constexpr, FACTOR_STEP: tl.constexpr,
    WIDTH: tl.constexpr, DEPTH: tl.constexpr, BLOCK: tl.constexpr, HEIGHT: tl.constexpr, PRECISION: tl.constexpr,
):  # fmt: skip
    row, inside, channel = own_rows(rows, HEIGHT, BLOCK)
    gate = load_rows(Gate, row, inside, channel, GATE_STEP, WIDTH)
    values = tl.sigmoid(gate) * load_rows(Factor, row, inside, channel, FACTOR_STEP, WIDTH)
    if SILU:
        values *= gate
    if Third is not None:
        values *= load_rows(Third, row, inside, channel, FACTOR_STEP, WIDTH)
    store_operand(Parts, Units, row, inside, channel, values, DEPTH, PRECISION)

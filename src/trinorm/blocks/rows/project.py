"""The products of a layer. One launch serves all the maps that are ready, since narrow ones leave a card idle."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
import triton
import triton.language as tl
from torch import Tensor

from trinorm.blocks.rows.operands import Operand, as_operand
from trinorm.blocks.triton.linear import to_operand
from trinorm.runtime.arithmetic import operand_dtype
from trinorm.runtime.device import DeviceFacts
from trinorm.runtime.plan.record import Plan
from trinorm.runtime.sizes import ceil_div
from trinorm.tuning.store import configure
from trinorm.tuning.tunable import Tunable

_SHALLOW = 256
# Up to this many rows, large tiles cannot fill a card.
FEW_ROWS = 640


@dataclass(frozen=True)
class Key:
    arithmetic: str
    size: str  # "shallow" sums; else "few" or "many" rows
    is_joined: bool  # whether there are several maps


@dataclass(frozen=True)
class Config:
    rows: int
    columns: int
    depth: int
    warps: int
    stages: int


def candidates(key: Key, facts: DeviceFacts) -> list[Config]:
    entry = 2 if key.arithmetic in ("bfloat16", "float16") else 4
    step = 32 if key.arithmetic == "tf32" else 64
    large = [Config(128, 128, step, 8, 3), Config(64, 128, 32, 4, 3), Config(128, 128, 32, 8, 4)]
    small = [Config(64, 64, step, 4, 3), Config(64, 128, step, 4, 2), Config(64, 64, 32, 4, 3)]
    configs = large + small if key.size == "many" and key.is_joined else small + large
    # With tensor memory, Triton 3.6 gives the three products of fp32 up to a stage more than it is asked for.
    spare = key.arithmetic == "ieee" and facts.has_tensor_memory
    return [
        each
        for each in configs
        if (each.stages + spare) * (each.rows + each.columns) * each.depth * entry <= facts.shared_memory
    ]


TUNABLE = Tunable("single_layer.project", Key, candidates)


def project(plan: Plan, x: Operand, weights: Sequence[Tensor], arithmetic: str, bias: Tensor | None = None) -> Tensor:
    """`[row, map, channel]`, as operands of attention. The matrices of `x` serve equal groups of maps in turn.

    The bias is the first map's.
    """
    out = plan.new((1, x.parts.shape[1], len(weights), len(weights[0])), operand_dtype(arithmetic))
    _launch(plan, x, weights, plan.dense(bias), out, arithmetic, rounds=True)
    return out[0]


def project_into(plan: Plan, x: Operand, weight: Tensor, out: Tensor, arithmetic: str) -> None:
    _launch(plan, x, [weight], None, out.view(1, -1, 1, len(weight)), arithmetic, rounds=False)


def project_in_shares(plan: Plan, x: Operand, weight: Tensor, arithmetic: str) -> Tensor:
    """fp32 `[share, row, channel]`, which add up to the product. It has several where tiles are too few."""
    config, (_, rows, _, depth) = _config(plan, x, 1, arithmetic), x.parts.shape
    tiles = ceil_div(rows, config.rows) * ceil_div(len(weight), config.columns)
    shares = max(1, min(plan.facts.sm_count * 8 // config.warps // tiles, depth // _SHALLOW))
    out = plan.new((shares, rows, 1, len(weight)), torch.float32)
    _launch(plan, x, [weight], None, out, arithmetic, rounds=False)
    return out[:, :, 0]


def _config(plan: Plan, x: Operand, maps: int, arithmetic: str) -> Config:
    _, rows, _, depth = x.parts.shape
    size = "shallow" if depth <= _SHALLOW else "few" if rows <= FEW_ROWS else "many"
    return configure(plan, TUNABLE, Key(arithmetic, size, maps > 1))


def _launch(
    plan: Plan,
    x: Operand,
    weights: Sequence[Tensor],
    bias: Tensor | None,
    out: Tensor,
    arithmetic: str,
    *,
    rounds: bool,
) -> None:
    (shares, rows, maps, columns), config = out.shape, _config(plan, x, len(weights), arithmetic)
    plan.launch(
        project_kernel,
        (ceil_div(rows, config.rows) * maps * ceil_div(columns, config.columns), shares),
        *(*x, *as_operand(plan, weights, arithmetic), bias, out),
        rows=rows,
        MAPS=maps,
        GROUP=maps // len(x.parts),
        COLUMNS=columns,
        DEPTH=x.parts.shape[3],
        PRECISION="tf32" if arithmetic == "tf32" and plan.facts.capability else "ieee",
        ROUNDS=rounds,
        BLOCK_ROWS=config.rows,
        BLOCK_COLUMNS=config.columns,
        BLOCK_DEPTH=config.depth,
        num_warps=config.warps,
        num_stages=config.stages,
    )


@triton.jit(do_not_specialize=["rows"])
def project_kernel(
    X, XUnits, Weights, WeightUnits, Bias, Out, rows,
    MAPS: tl.constexpr, GROUP: tl.constexpr, COLUMNS: tl.constexpr, DEPTH: tl.constexpr, PRECISION: tl.constexpr,
    ROUNDS: tl.constexpr, BLOCK_ROWS: tl.constexpr, BLOCK_COLUMNS: tl.constexpr, BLOCK_DEPTH: tl.constexpr,
):  # fmt: skip
    ACROSS: tl.constexpr = (COLUMNS + BLOCK_COLUMNS - 1) // BLOCK_COLUMNS
    PITCH: tl.constexpr = DEPTH if XUnits is None else 2 * DEPTH
    STEPS: tl.constexpr = DEPTH // BLOCK_DEPTH
    tile, share, shares = tl.program_id(0), tl.program_id(1), tl.num_programs(1)
    which = tile // ACROSS % MAPS
    row = (tile // ACROSS // MAPS).to(tl.int64) * BLOCK_ROWS + tl.arange(0, BLOCK_ROWS)
    column = tile % ACROSS * BLOCK_COLUMNS + tl.arange(0, BLOCK_COLUMNS)
    # Past an edge the last row is read again, so that no load needs a mask.
    x_row = which // GROUP * rows + tl.minimum(row, rows - 1)
    weight_row = which * COLUMNS + tl.minimum(column, COLUMNS - 1)
    first = share * STEPS // shares
    k = first * BLOCK_DEPTH + tl.arange(0, BLOCK_DEPTH)
    X += x_row[:, None] * PITCH + k[None, :]
    Weights += weight_row[None, :] * PITCH + k[:, None]

    total = tl.zeros([BLOCK_ROWS, BLOCK_COLUMNS], tl.float32)
    for step in range(tl.maximum((share + 1) * STEPS // shares - first, 1)):
        at = step * BLOCK_DEPTH
        x, weights = tl.load(X + at), tl.load(Weights + at)
        if XUnits is None:
            total = tl.dot(x, weights, total, input_precision=PRECISION)
        else:
            # Tensor cores truncate their sums, so a long one in them would shrink by more than fp32's rounding.
            small = tl.dot(tl.load(X + DEPTH + at), weights, tl.dot(x, tl.load(Weights + DEPTH + at)))
            total += tl.dot(x, weights, small)
    if XUnits is not None:
        total *= tl.load(XUnits + x_row)[:, None] * tl.load(WeightUnits + weight_row)[None, :]
    if Bias is not None:
        total += tl.load(Bias + column, (column < COLUMNS) & (which == 0), 0.0).to(tl.float32)[None, :]
    if ROUNDS:
        total = to_operand(total, Out.dtype.element_ty, PRECISION)
    Out += ((share * rows + row) * MAPS + which)[:, None] * COLUMNS + column[None, :]
    tl.store(Out, total, (row < rows)[:, None] & (column < COLUMNS)[None, :])

"""What the two portable backward kernels for equal widths up to 128 have in common.

A program keeps two maps in shared memory and their gradients in registers, and sweeps over tiles. Products have
channels as rows, where the tensor cores need at least 64. A sum across warps would stall the whole multiprocessor, so
the norms and their backward are kernels of their own.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from trinorm.blocks.rows.norm import normalize
from trinorm.blocks.rows.views import pairs
from trinorm.ops.triangle_multiply.packing import Key, Packed
from trinorm.ops.triangle_multiply.rows import input_norm, rows_of
from trinorm.ops.triangle_multiply.sums import Parts, add_up, length_of, split
from trinorm.ops.triangle_multiply.triton.tiles import layout_settings
from trinorm.runtime.device import DeviceFacts
from trinorm.runtime.plan.record import Plan, Tensors
from trinorm.runtime.sizes import ceil_div


@dataclass(frozen=True)
class Config:
    pairs: int
    stages: int


def candidates(key: Key, facts: DeviceFacts) -> list[Config]:
    # Ampere's products stage more of their operands, which leaves no room for a second tile.
    return [Config(32, 1)] if facts.has_ampere_products else [Config(32, 3), Config(32, 2), Config(64, 2)]


def launch_resident(
    plan: Plan,
    packed: Packed,
    kernel: Any,
    config: Config,
    x: Tensor,
    planes: Tensor,
    pointers: Sequence[Any],
    parts: Parts,
    totals: Tensors,
    **settings: Any,
) -> None:
    """The tiles cover the planes' padded columns."""
    tiles, warps = x.shape[0] * x.shape[1] * ceil_div(planes.shape[3], config.pairs), packed.padded[0] // 16
    # A multiprocessor has registers for eight of these warps.
    programs = min(tiles, plan.facts.sm_count * 8 // warps)
    sums = plan.new((programs, length_of(parts)), torch.float32) if any(name in totals for name in parts) else None
    settings |= layout_settings(packed, plan.facts, x, planes) | {"tiles": tiles, "SUMS_LENGTH": length_of(parts)}
    settings |= {"BLOCK_PAIRS": config.pairs, "STAGES": config.stages, "num_warps": warps}
    # For Ampere, the assembler would otherwise spill about four times as much.
    settings |= {"maxnreg": 255} if plan.facts.has_ampere_products else {}
    z = _normalized_input(plan, packed, x, planes)
    plan.launch(kernel, (programs,), z, planes, packed.inputs, packed.split_vectors()[3], *pointers, sums, **settings)
    if sums is not None:
        add_up(plan, split(sums, parts), totals)


def _normalized_input(plan: Plan, packed: Packed, x: Tensor, planes: Tensor) -> Tensor:
    """A row for each position in the planes. It takes a pair tensor, and saves the kernels a fifth of their time."""
    if "z" not in plan.common:
        rows = rows_of(plan, packed, x, planes)
        plan.common["z"] = plan.new((rows.length, packed.padded[0]), planes.dtype)
        normalize(rows, pairs(x), input_norm(packed), plan.common["z"])
    return plan.common["z"]


@triton.jit
def find_tile(tile, tiles, rows, padded_columns, BLOCK_PAIRS: tl.constexpr):
    """Its batch, row and first column. The last comes first, since L2 holds where the kernel before ended."""
    tile, across = tl.cast(tiles - 1 - tile, tl.uint32), tl.cdiv(padded_columns, BLOCK_PAIRS).to(tl.uint32)
    line, rows = tile // across, tl.cast(rows, tl.uint32)
    return (line // rows).to(tl.int64), (line % rows).to(tl.int64), (tile % across).to(tl.int32) * BLOCK_PAIRS


@triton.jit
def pairs_of(place, batch_step, row_step, column_step, BLOCK_PAIRS: tl.constexpr):
    """Their offsets. The part that is a vector is the same for all tiles, so it is computed only once."""
    start = place[0] * batch_step + place[1] * row_step + place[2].to(tl.int64) * column_step
    return start + tl.arange(0, BLOCK_PAIRS).to(tl.int64) * column_step


@triton.jit
def apply_map(weights, Biases, row, operand, HAS_BIAS: tl.constexpr):
    """From `[pairs, inputs]` to `[outputs, pairs]`."""
    total = tl.dot(weights, operand.T)
    if HAS_BIAS:
        total += tl.load(Biases + row)[:, None]
    return total


@triton.jit
def store_sums(Sums, LENGTH: tl.constexpr, matrices, vectors):
    Sums += tl.program_id(0) * LENGTH
    for index in tl.static_range(len(matrices)):
        row, column = tl.arange(0, matrices[index].shape[0]), tl.arange(0, matrices[index].shape[1])
        tl.store(Sums + row[:, None] * matrices[index].shape[1] + column[None, :], matrices[index])
        Sums += matrices[index].shape[0] * matrices[index].shape[1]
    for index in tl.static_range(len(vectors)):
        tl.store(Sums + tl.arange(0, vectors[index].shape[0]), vectors[index])
        Sums += vectors[index].shape[0]

"""What the variants of each Hopper stage have in common on the host."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from trinorm.blocks.hopper.launching import TWO_WARPGROUPS
from trinorm.blocks.hopper.product import stays_in_l2
from trinorm.blocks.hopper.scale import scale_form
from trinorm.blocks.triton.tiles import named_strides
from trinorm.ops.triangle_multiply.packing import Key, Packed
from trinorm.ops.triangle_multiply.stages import Finish
from trinorm.ops.triangle_multiply.sums import Parts, add_up, length_of, split
from trinorm.runtime.arithmetic import operand_dtype
from trinorm.runtime.backend import triton_version
from trinorm.runtime.gluon import Blocks, Constants
from trinorm.runtime.plan.record import Plan, Tensors
from trinorm.runtime.sizes import ceil_div


@dataclass(frozen=True)
class FinishConfig:
    blocks: int  # thread blocks on a multiprocessor
    workers: int  # warpgroups in each
    staging: int  # for each worker: buffers for the blocks of y, or for the tiles of x whose place they take


@dataclass(frozen=True)
class BackwardConfig:
    blocks: int  # thread blocks on a multiprocessor


@dataclass(frozen=True)
class PackedShape(Constants):
    """Widths in blocks of 64, and the packed vectors' `Offsets`."""

    x_blocks: int
    t_blocks: int
    has_bias: bool
    norm_in: int
    norm_out: int
    out_bias: int
    biases: int
    gate_bias: int
    counter: int
    halves: int


@dataclass(frozen=True)
class FinishShape(PackedShape):
    gate_before: bool
    add_input: bool
    scale_form: int


@dataclass(frozen=True)
class BackwardShape(PackedShape):
    summing: bool
    sums_length: int


def plane_blocks(planes: Tensor, length: int = 64, depth: int = 64) -> Blocks:
    """Planes as `[B, I, channels, J]`, so that a block is `depth` channels of `length` pairs."""
    return Blocks(planes.permute(1, 2, 0, 3), (1, 1, depth, length))


def block_size(dtype: str) -> int:
    """In blocks of 16 bits."""
    return 2 if dtype == "float32" else 1


def operand_size(key: Key) -> int:
    return operand_dtype(key.arithmetic).itemsize // 2


def streams_weights(key: Key) -> bool:
    return max(key.width, key.hidden) * operand_size(key) > 128


def packed_constants(packed: Packed) -> dict[str, Any]:
    blocks = {"x_blocks": packed.width // 64, "t_blocks": packed.hidden // 64}
    return blocks | packed.offsets._asdict() | {"has_bias": packed.has_bias}


def finish_constants(stage: Finish) -> dict[str, Any]:
    options = stage.packed.options
    forms = {"gate_before": options.gate_before, "add_input": options.add_input, "scale_form": scale_form(stage.scale)}
    return packed_constants(stage.packed) | forms


def finish_settings(stage: Finish) -> dict[str, Any]:
    settings = tiling(stage.x.shape[:3]) | named_strides("scale", stage.scale)
    hints = ("loads", "stores") if stays_in_l2(stage.t) else ()
    options = {"evict_first": hints, "num_warps": 4, "maxnreg": TWO_WARPGROUPS}
    return settings | options | {"t_eps": stage.packed.options.eps * stage.factor**2}


def backward_candidates(warps: int) -> list[BackwardConfig]:
    """A multiprocessor has registers for eight of these warps."""
    return [BackwardConfig(blocks) for blocks in range(8 // warps, 0, -1)]


def backward_constants(packed: Packed, parts: Parts, totals: Tensors) -> dict[str, Any]:
    summing = any(name in totals for name in parts)
    return packed_constants(packed) | {"summing": summing, "sums_length": length_of(parts)}


def launch_backward(
    plan: Plan,
    kernel: Any,
    config: BackwardConfig,
    pairs: Sequence[int],
    pointers: Sequence[Any],
    parts: Parts,
    totals: Tensors,
    **settings: Any,
) -> None:
    """A tile is every channel of 64 of these pairs. The sum over the programs follows."""
    settings |= tiling(pairs)
    if not str(triton_version()).startswith("3.6."):
        # Later releases leave the assembler more values to hold, and by default it would spill them.
        settings["ptx_options"] = "--register-usage-level=0"
    programs = min(settings["tiles"], plan.facts.sm_count * config.blocks)
    sums = plan.new((programs, length_of(parts)), torch.float32) if settings["S"]["summing"] else None
    plan.launch(kernel, (programs,), *pointers, sums, **settings)
    if sums is not None:
        add_up(plan, split(sums, parts), totals)


def tiling(pairs: Sequence[int], length: int = 64) -> dict[str, Any]:
    batch, rows, columns = pairs
    tiles_per_row = ceil_div(columns, length)
    return {"tiles": batch * rows * tiles_per_row, "tiles_per_row": tiles_per_row, "launch_pdl": True}

"""What the variants of each Hopper stage have in common on the host."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from trinorm.blocks.hopper.launching import BLOCK_BYTES, TWO_WARPGROUPS
from trinorm.blocks.hopper.product import stays_in_l2
from trinorm.blocks.hopper.scale import scale_form
from trinorm.blocks.triton.tiles import named_strides
from trinorm.ops.triangle_multiply.packing import SIDES, Key, Packed
from trinorm.ops.triangle_multiply.stages import Finish, Project
from trinorm.ops.triangle_multiply.sums import Parts, add_up, length_of, split
from trinorm.runtime.arithmetic import operand_dtype
from trinorm.runtime.backend import triton_version
from trinorm.runtime.device import DeviceFacts
from trinorm.runtime.gluon import Blocks, Constants
from trinorm.runtime.plan.record import Plan, Tensors
from trinorm.runtime.sizes import ceil_div


@dataclass(frozen=True)
class ProjectConfig:
    runs: int  # of 64 pairs, in a tile
    parts: int  # a tile of x arrives in this many steps, through a buffer that much smaller
    staging: int  # output buffers for each worker


@dataclass(frozen=True)
class FinishConfig:
    blocks: int  # thread blocks on a multiprocessor
    workers: int  # warpgroups in each
    staging: int  # output buffers for each worker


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
class ProjectShape(PackedShape):
    first_group: int
    groups: int  # of values
    has_mask: bool
    staging: int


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


def weight_slots(key: Key, config: ProjectConfig, facts: DeviceFacts) -> int:
    """How many double blocks of weights fit beside the two workers' buffers."""
    x_blocks, size = key.width // 64 * block_size(key.dtype) // config.parts, operand_size(key)
    return (facts.shared_memory // BLOCK_BYTES - 2 * config.runs * (x_blocks + config.staging * size)) // (2 * size)


def finish_fits(key: Key, config: FinishConfig, weights: int, tile: int, facts: DeviceFacts) -> bool:
    """With this many blocks of weights, and of a tile's inputs."""
    worker = tile + config.staging * block_size(key.out_dtype)
    return config.blocks * (weights + config.workers * worker) <= facts.shared_memory // BLOCK_BYTES


def packed_constants(packed: Packed) -> dict[str, Any]:
    blocks = {"x_blocks": packed.width // 64, "t_blocks": packed.hidden // 64}
    return blocks | packed.offsets._asdict() | {"has_bias": packed.has_bias}


def project_constants(stage: Project) -> dict[str, Any]:
    groups = {"first_group": SIDES[stage.side][0] * stage.packed.hidden // 64, "groups": len(stage.planes) // 64}
    return packed_constants(stage.packed) | groups | {"has_mask": stage.mask is not None}


def project_settings(stage: Project, length: int) -> dict[str, Any]:
    settings = _tiling(stage.planes.shape[1:], length) | named_strides("mask", stage.mask)
    return settings | {"padded_rows": stage.planes.shape[2], "eps": stage.packed.options.eps, "num_warps": 4}


def finish_constants(stage: Finish) -> dict[str, Any]:
    options = stage.packed.options
    forms = {"gate_before": options.gate_before, "add_input": options.add_input, "scale_form": scale_form(stage.scale)}
    return packed_constants(stage.packed) | forms


def finish_settings(stage: Finish) -> dict[str, Any]:
    settings = _tiling(stage.x.shape[:3]) | named_strides("x", stage.x) | named_strides("scale", stage.scale)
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
    settings |= _tiling(pairs)
    if not str(triton_version()).startswith("3.6."):
        # Later releases leave the assembler more values to hold, and by default it would spill them.
        settings["ptx_options"] = "--register-usage-level=0"
    programs = min(settings["tiles"], plan.facts.sm_count * config.blocks)
    sums = plan.new((programs, length_of(parts)), torch.float32) if settings["S"]["summing"] else None
    plan.launch(kernel, (programs,), *pointers, sums, **settings)
    if sums is not None:
        add_up(plan, split(sums, parts), totals)


def _tiling(pairs: Sequence[int], length: int = 64) -> dict[str, Any]:
    batch, rows, columns = pairs
    tiles_per_row = ceil_div(columns, length)
    return {"tiles": batch * rows * tiles_per_row, "tiles_per_row": tiles_per_row, "launch_pdl": True}

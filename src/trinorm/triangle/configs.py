"""Launch configurations of the forward kernels: what fits a card, and what to try first."""

import itertools
from dataclasses import dataclass

import torch

from trinorm.runtime.device import DeviceFacts
from trinorm.runtime.sizes import ceil_div, round_up
from trinorm.triangle.spec import OPERAND_DTYPES, WIDEST_RECOMPUTED_GATE, WIDTH_MULTIPLE, Spec

# The Hopper kernels move data in blocks of 64 × 64, which take this many bytes in 16 bits.
BLOCK_BYTES = 8192
_BARRIER_BYTES = 1024
# Longer products are limited by arithmetic, where cuBLAS is faster than our Hopper kernel.
LONGEST_OWN_PRODUCT = 512


@dataclass(frozen=True)
class StageKey:
    width: int  # both widths are rounded up to a multiple of 64
    hidden: int
    gate_before: bool
    dtype: str  # of x
    out_dtype: str  # of what the stage writes
    arithmetic: str
    large: bool  # whether there are more than 512² pairs


@dataclass(frozen=True)
class MultiplyKey:
    arithmetic: str
    transposed: int  # 1 if the left matrix is column-major, plus 2 if the right one is


@dataclass(frozen=True)
class PanelKey(MultiplyKey):
    columns: int  # rounded up to a multiple of 128


@dataclass(frozen=True)
class TileConfig:
    pairs: int
    channels: int
    warps: int
    stages: int


@dataclass(frozen=True)
class MultiplyConfig:
    rows: int
    columns: int
    depth: int
    warps: int
    stages: int


@dataclass(frozen=True)
class PanelConfig:
    panels: int  # a tile of the product is 128 rows by this many panels
    panel_width: int


@dataclass(frozen=True)
class WorkerConfig:
    workers: int  # warpgroups in a block, each with a tile of its own
    staging: int  # output buffers for each
    parts: int = 1  # a tile of x arrives in this many steps, through a buffer that much smaller
    dynamic: int = 1
    warps: int = 4


def dtype_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def make_stage_key(spec: Spec, x_dtype: torch.dtype, out_dtype: torch.dtype, pairs: int) -> StageKey:
    width, hidden = round_up(spec.width, WIDTH_MULTIPLE), round_up(spec.hidden, WIDTH_MULTIPLE)
    names = dtype_name(x_dtype), dtype_name(out_dtype)
    return StageKey(width, hidden, spec.gate_before, *names, spec.arithmetic, pairs > 512**2)


def tile_candidates(key: StageKey, facts: DeviceFacts) -> list[TileConfig]:
    if OPERAND_DTYPES[key.arithmetic].itemsize == 4:
        if facts.shared_memory < 160_000:
            return [TileConfig(32, 32, 4, 1), TileConfig(32, 16, 2, 1)]
        return [TileConfig(64, 32, 4, 1), TileConfig(128, 32, 8, 1), TileConfig(64, 16, 4, 2)]
    small = [TileConfig(64, 32, 4, 2), TileConfig(64, 64, 4, 1)]
    if facts.shared_memory < 160_000:
        return small
    return [TileConfig(64, 64, 4, 2), TileConfig(128, 64, 8, 2), TileConfig(128, 32, 4, 2), *small]


def multiply_candidates(key: MultiplyKey, facts: DeviceFacts) -> list[MultiplyConfig]:
    small = [MultiplyConfig(64, 64, 32, 4, 2)]
    if facts.shared_memory < 160_000:
        return small
    return [MultiplyConfig(128, 128, 32, 8, 3), MultiplyConfig(128, 64, 32, 4, 3), *small]


def panel_candidates(key: PanelKey, facts: DeviceFacts) -> list[PanelConfig]:
    """Best first: the widest tile that wastes no columns."""
    configs = [PanelConfig(1, 256), PanelConfig(3, 128), PanelConfig(1, 128)]
    return sorted(configs, key=lambda config: round_up(key.columns, config.panels * config.panel_width))


def weight_slots(key: StageKey, config: WorkerConfig, facts: DeviceFacts) -> int:
    """How many double blocks of weights fit beside the first stage's other buffers."""
    x_blocks = key.width // 64 // config.parts * _blocks(key.dtype)
    free = (facts.shared_memory - _BARRIER_BYTES) // BLOCK_BYTES - config.workers * config.warps // 4 * (
        x_blocks + config.staging
    )
    return free // 2


def project_worker_candidates(key: StageKey, facts: DeviceFacts) -> list[WorkerConfig]:
    """Best first. Weights stay in shared memory where they can; otherwise they stream through at least four slots."""
    chunks = key.width // 64
    gate_groups = ceil_div(_gate_width(key), 128) if key.width > WIDEST_RECOMPUTED_GATE else 0
    needed = (key.hidden // 32 + gate_groups) * chunks
    # A tile is normalized in registers, and more workers leave fewer to each.
    counts = {1: (4, 3, 2), 2: (3, 4, 2), 3: (2,), 4: (2,), 5: (2,), 6: (2,)}.get(chunks, ())
    resident, streamed = [], []
    for workers, staging in itertools.product(counts, (2, 1)):
        for parts in (parts for parts in (1, 2, 3, 5) if chunks % parts == 0):
            config = WorkerConfig(workers, staging, parts)
            slots = weight_slots(key, config, facts)
            if slots >= needed:
                resident.append(config)
            elif slots >= 4 and workers == 2:
                streamed.append(config)
    return sorted(resident, key=lambda config: config.parts)[:6] or streamed[:6]


def finish_worker_candidates(key: StageKey, facts: DeviceFacts) -> list[WorkerConfig]:
    """Best first. The last stage's weights always stay in shared memory."""
    width, hidden, gate = key.width // 64, key.hidden // 64, _gate_width(key) // 64
    if hidden > 4:
        return []
    if key.width > WIDEST_RECOMPUTED_GATE:
        weights, tile = width * hidden, hidden + (gate if key.gate_before else 1)
    else:
        weights, tile = width * (hidden + gate), hidden + width * _blocks(key.dtype)
    free = (facts.shared_memory - _BARRIER_BYTES) // BLOCK_BYTES - weights
    counts = (4, 3, 2) if width + hidden == 2 else (2, 1) if hidden > 2 else (2, 3, 1)
    configs = itertools.starmap(WorkerConfig, itertools.product(counts, (2, 1)))
    return [config for config in configs if config.workers * (tile + config.staging * _blocks(key.out_dtype)) <= free]


def hopper_obstacle(spec: Spec, x_dtype: torch.dtype, facts: DeviceFacts) -> str | None:
    if spec.dtype.itemsize != 2:
        return "its kernels need bfloat16 or float16 arithmetic"
    if spec.width % 64 or spec.hidden % 64:
        return f"its kernels need widths that are multiples of 64, and C = {spec.width}, H = {spec.hidden}"
    # No result is wider than x, so this key stands for every dtype that the result can have.
    key = make_stage_key(spec, x_dtype, x_dtype, 0)
    if not project_worker_candidates(key, facts) or not finish_worker_candidates(key, facts):
        return f"C = {spec.width} with H = {spec.hidden} does not fit its kernels' registers and shared memory"
    return None


def _gate_width(key: StageKey) -> int:
    return key.hidden if key.gate_before else key.width


def _blocks(dtype: str) -> int:
    return 2 if dtype == "float32" else 1

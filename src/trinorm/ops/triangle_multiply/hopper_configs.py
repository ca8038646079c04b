"""Launch configurations of the Hopper forward kernels: what fits in shared memory, best first."""

from dataclasses import dataclass

import torch
from torch import Tensor

from trinorm.ops.triangle_multiply.configs import MultiplyKey, StageKey, make_stage_key
from trinorm.ops.triangle_multiply.spec import WIDEST_RECOMPUTED_GATE, Spec
from trinorm.runtime.device import DeviceFacts
from trinorm.runtime.sizes import round_up

# The kernels move data in blocks of 64 × 64, which take this many bytes in 16 bits.
BLOCK_BYTES = 8192
# One tile of our product can span this many columns.
WIDEST_TILE = 384
# The rounded column counts at which it serves.
OWN_PRODUCT_COLUMNS = (128, 256, 384, 512, 768, 1024)


@dataclass(frozen=True)
class PanelKey(MultiplyKey):
    columns: int  # rounded up to a multiple of 128


@dataclass(frozen=True)
class PanelConfig:
    panels: int  # a tile of the product is 128 rows by this many panels
    panel_width: int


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


def suits_own_product(left: Tensor, right: Tensor, out: Tensor) -> bool:
    """Ours costs less host time than cuBLAS, and keeps up with it on short lengths, or whole tiles in aligned rows."""
    longest = max(*out.shape[1:], left.shape[2])
    alignment = 8 if longest <= WIDEST_TILE else 64
    if longest > WIDEST_TILE and (out.shape[2] % 256 or longest > OWN_PRODUCT_COLUMNS[-1]):
        return False
    return out.stride(2) == 1 and all(
        matrices.numel() > 0
        and 1 in matrices.stride()[1:]
        and sorted(stride % alignment for stride in matrices.stride()) == [0, 0, 1]
        for matrices in (left, right, out)
    )


def panel_candidates(key: PanelKey, facts: DeviceFacts) -> list[PanelConfig]:
    """First the widest tile that wastes no columns."""
    configs = [PanelConfig(1, 256), PanelConfig(3, 128), PanelConfig(1, 128)]
    if key.columns <= WIDEST_TILE:
        # Only a tile that spans its rows leaves the product in L2, which the next stage gains from and no trial sees.
        configs = [config for config in configs if config.panels * config.panel_width >= key.columns]
    return sorted(configs, key=lambda config: round_up(key.columns, config.panels * config.panel_width))


def weight_slots(pair_bytes: int, config: ProjectConfig, facts: DeviceFacts) -> int:
    """How many double blocks of weights fit beside the two workers' buffers."""
    x_blocks = pair_bytes * 64 // BLOCK_BYTES // config.parts
    return (facts.shared_memory // BLOCK_BYTES - 2 * config.runs * (x_blocks + config.staging)) // 2


def project_candidates(key: StageKey, facts: DeviceFacts) -> list[ProjectConfig]:
    blocks, pair_bytes = key.width // 64, key.width * _bytes(key.dtype)
    if key.width <= WIDEST_RECOMPUTED_GATE:
        configs = [ProjectConfig(runs, 1, staging) for runs in (2, 1) for staging in (2, 1)]
        slots = key.hidden // 32 * blocks
    else:
        # Beyond six blocks, a normalized tile leaves too few registers for the product.
        parts = [count for count in (1, 2, 3, 5) if blocks % count == 0 and blocks <= 6]
        configs = [ProjectConfig(1, count, staging) for count in parts for staging in (1, 2)]
        # A ring of under six slots starves the workers.
        configs.sort(key=lambda config: weight_slots(pair_bytes, config, facts) < 6)
        slots = 4
    return [config for config in configs if weight_slots(pair_bytes, config, facts) >= slots]


def finish_candidates(key: StageKey, facts: DeviceFacts) -> list[FinishConfig]:
    width, hidden = key.width // 64, key.hidden // 64
    if key.width <= WIDEST_RECOMPUTED_GATE:
        # Two blocks run one copy of the code, which the instruction cache rewards. Two workers share the weights.
        configs = [FinishConfig(2, 1, width), FinishConfig(1, 2, width)] if hidden <= 2 else []
        weights = width * (hidden + (hidden if key.gate_before else width))
        tile = hidden + width * _bytes(key.dtype) // 2
    else:
        configs = [FinishConfig(1, workers, staging) for workers in (2, 1) for staging in (2, 1) if hidden <= 4]
        weights, tile = width * hidden, hidden + (hidden if key.gate_before else 1)

    def fits(config: FinishConfig) -> bool:
        worker = tile + config.staging * _bytes(key.out_dtype) // 2
        return config.blocks * (weights + config.workers * worker) <= facts.shared_memory // BLOCK_BYTES

    return list(filter(fits, configs))


def hopper_obstacle(spec: Spec, x_dtype: torch.dtype, facts: DeviceFacts) -> str | None:
    if spec.dtype.itemsize != 2:
        return "its kernels need bfloat16 or float16 arithmetic"
    if spec.width % 64 or spec.hidden % 64:
        return f"its kernels need widths that are multiples of 64, and C = {spec.width}, H = {spec.hidden}"
    # No result is wider than x, so this key stands for every dtype that the result can have.
    key = make_stage_key(spec, x_dtype, x_dtype, 0)
    if not project_candidates(key, facts) or not finish_candidates(key, facts):
        return f"C = {spec.width} with H = {spec.hidden} does not fit its kernels' registers and shared memory"
    return None


def _bytes(dtype: str) -> int:
    return 4 if dtype == "float32" else 2

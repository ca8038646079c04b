"""Launch configurations of the backward kernels."""

from trinorm.runtime.device import DeviceFacts
from trinorm.triangle.configs import StageKey, TileConfig
from trinorm.triangle.spec import OPERAND_DTYPES


def tile_candidates(key: StageKey, facts: DeviceFacts) -> list[TileConfig]:
    """For the portable kernels, best first."""
    if OPERAND_DTYPES[key.arithmetic].itemsize == 4:
        return [TileConfig(64, 32, 4, 2), TileConfig(64, 64, 4, 2), TileConfig(128, 64, 8, 2)]
    stages = 2 if facts.is_amd else 3
    return [TileConfig(64, 64, 4, stages), TileConfig(128, 64, 8, stages), TileConfig(64, 64, 4, 1)]

"""Launch configurations of the backward kernels."""

from trinorm.ops.triangle_multiply.configs import StageKey, TileConfig
from trinorm.ops.triangle_multiply.spec import OPERAND_DTYPES
from trinorm.runtime.device import DeviceFacts


def tile_candidates(key: StageKey, facts: DeviceFacts) -> list[TileConfig]:
    """For the portable kernels, best first."""
    if OPERAND_DTYPES[key.arithmetic].itemsize == 4:
        return [TileConfig(64, 32, 4, 1), TileConfig(64, 32, 4, 2), TileConfig(32, 32, 4, 2)]
    return [TileConfig(64, 64, 4, 1), TileConfig(64, 32, 4, 2), TileConfig(32, 64, 4, 2)]

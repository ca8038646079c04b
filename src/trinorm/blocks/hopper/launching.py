"""What the host tells the Hopper kernels."""

from torch import Tensor

from trinorm.runtime.gluon import Blocks

# The kernels move data in blocks of 64 × 64, which take this many bytes in 16 bits.
BLOCK_BYTES = 8192
# The registers that each thread starts with, when a multiprocessor holds this many warpgroups.
TWO_WARPGROUPS, THREE_WARPGROUPS = 248, 168


def registers(warpgroups: int) -> int:
    return min(512 // warpgroups // 8 * 8, TWO_WARPGROUPS)


def pair_blocks(pairs: Tensor, length: int = 64, depth: int = 64) -> Blocks:
    return Blocks(pairs, (1, 1, length, depth))

"""Checksums of many buffers in one launch, at the speed of one read."""

from collections.abc import Sequence
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

_PIECE = 1 << 17  # bytes
SETTINGS: dict[str, Any] = {"BLOCK": 4096, "num_warps": 8}


def pieces_of(storages: Sequence[torch.UntypedStorage], device: torch.device) -> Tensor:
    """`[piece, 2]`: addresses and sizes. They hold until a storage, aligned to 16 bytes, is freed or resized."""
    spans = [(each.data_ptr(), each.nbytes()) for each in storages]
    rows = [(first + start, min(_PIECE, size - start)) for first, size in spans for start in range(0, size, _PIECE)]
    return torch.tensor(rows, dtype=torch.int64, device=device)


def digest(pieces: Tensor) -> Tensor:
    """64 bits for each piece. A change of any one word changes them for certain."""
    sums = pieces.new_empty(len(pieces))
    with torch.cuda.device_of(pieces):
        digest_kernel[len(pieces),](pieces, sums, **SETTINGS)
    return sums


@triton.jit
def digest_kernel(Pieces, Sums, BLOCK: tl.constexpr):
    address, size = tl.load(Pieces + 2 * tl.program_id(0)), tl.load(Pieces + 2 * tl.program_id(0) + 1).to(tl.int32)
    Words, Bytes = tl.multiple_of(address.to(tl.pointer_type(tl.uint32)), 16), address.to(tl.pointer_type(tl.uint8))
    total, words = tl.zeros([BLOCK], tl.uint64), size // 16 * 4
    for start in range(0, words, BLOCK):
        place = start + tl.arange(0, BLOCK)
        total += weighted(tl.load(Words + place, place < words, 0), place)
    rest = words * 4 + tl.arange(0, 16)
    checksum = tl.sum(total) + tl.sum(weighted(tl.load(Bytes + rest, rest < size, 0), rest))
    tl.store(Sums + tl.program_id(0), checksum.to(tl.int64, bitcast=True))


@triton.jit
def weighted(values, place):
    """The factors are odd, and follow no pattern under which exchanged rows or flipped signs would cancel."""
    factor = (place + 1).to(tl.uint32) * 0x45D9F3B
    factor = (factor ^ (factor >> 15)) * 0x45D9F3B | 1
    return values.to(tl.uint64) * factor.to(tl.uint64)

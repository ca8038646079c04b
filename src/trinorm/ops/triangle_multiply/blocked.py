"""The low-memory forward pass: one projection is kept whole, and the rest works through blocks of rows or columns.

Outgoing, a block of the result's rows needs all of `b`, but only the same rows of `a` and `x`. Incoming, a block of its
columns needs all of `a`, but only the same columns of `b` and `x`. So each block may overwrite its part of `x`.
"""

import math

import torch
from torch import Tensor

from trinorm.ops.triangle_multiply.spec import LENGTH_MULTIPLE, Options
from trinorm.ops.triangle_multiply.stages import Stages
from trinorm.ops.triangle_multiply.weights import FlatWeights
from trinorm.runtime.backend import KernelUnavailable
from trinorm.runtime.sizes import round_up

# Each block reads the whole projection again. From about here on, the product's arithmetic hides that.
_LONGEST_BLOCK = 1024


def block_length(length: int) -> int:
    """Under a quarter of N, so that a block's two buffers stay under half a pair tensor."""
    most = min((length - 1) // 4, _LONGEST_BLOCK)
    multiple = 128 if most >= 256 else LENGTH_MULTIPLE
    return max(most // multiple * multiple, LENGTH_MULTIPLE)


def update(
    stages: Stages, x: Tensor, mask: Tensor | None, weights: FlatWeights, options: Options, y: Tensor | None
) -> Tensor:
    spec = stages.spec
    batch, length = x.shape[:2]
    block, scale = block_length(length), spec.product_scale(length)
    axis, whole_side, block_side = (2, "left", "right") if options.incoming else (1, "right", "left")

    # Everything is allocated before the first write to `y`, which may be `x`.
    whole = stages.new_planes(spec.hidden, batch, length, length)
    part_space, t_space = (stages.new_planes(spec.hidden, batch, block, length) for _ in range(2))
    gate_space = stages.new_gates(batch, block, length)
    if y is None:
        y = torch.empty(x.shape, dtype=options.out_dtype, device=x.device)
    packed = stages.pack(weights)
    stages.project(x, mask, packed, whole, None, whole_side)

    for start in range(0, length, block):
        size = min(block, length - start)
        x_block = x.narrow(axis, start, size)
        mask_block = None if mask is None else mask.narrow(axis, start, size)
        part, t = _fit(part_space, x_block), _fit(t_space, x_block)
        gates = None if gate_space is None else _fit(gate_space, x_block)
        try:
            stages.project(x_block, mask_block, packed, part, gates, block_side)
            a, b = (whole, part) if options.incoming else (part, whole)
            stages.contract(a, b, t, options.incoming, scale)
            stages.finish(x_block, t, gates, packed, y.narrow(axis, start, size), scale)
        except (KernelUnavailable, torch.OutOfMemoryError) as error:
            if y is x and start > 0:
                # Callers take these two errors to mean that they may try again.
                raise RuntimeError(f"triangle_multiply failed after it had overwritten part of x: {error}") from error
            raise
    return y


def _fit(space: Tensor, x_block: Tensor) -> Tensor:
    """Dense planes for this block, at the start of `space`."""
    batch, rows, columns, _ = x_block.shape
    shape = (len(space), batch, round_up(rows, LENGTH_MULTIPLE), round_up(columns, LENGTH_MULTIPLE))
    return space.view(-1)[: math.prod(shape)].view(shape)

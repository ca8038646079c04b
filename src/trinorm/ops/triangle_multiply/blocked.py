"""The low-memory forward pass: one projection is kept whole, and the rest works through blocks of rows or columns.

Outgoing, a block of the result's rows needs all of `b`, but only the same rows of `a` and `x`. Incoming, a block of its
columns needs all of `a`, but only the same columns of `b` and `x`. So each block may overwrite its part of `x`.
"""

import math
from typing import Any

from torch import Tensor

from trinorm.ops.triangle_multiply import steps
from trinorm.ops.triangle_multiply.packing import Packed
from trinorm.ops.triangle_multiply.planes import LENGTH_MULTIPLE, forward_factors, planes_shape
from trinorm.ops.triangle_multiply.stages import Finish, Project
from trinorm.runtime.plan.record import Plan

# Each block reads the whole projection again. From about here on, the product's arithmetic hides that.
_LONGEST_BLOCK = 1024


def block_length(length: int) -> int:
    """Under a quarter of N, so that a block's two buffers stay under half a pair tensor."""
    most = min((length - 1) // 4, _LONGEST_BLOCK)
    multiple = 128 if most >= 256 else LENGTH_MULTIPLE
    return max(most // multiple * multiple, LENGTH_MULTIPLE)


def update(plan: Plan, packed: Packed, x: Tensor, mask: Tensor | None, scale: Tensor | None, y: Tensor) -> None:
    options, length = packed.options, x.shape[1]
    block, factor = block_length(length), options.product_scale(length)
    axis, whole_side, block_side = (2, "left", "right") if options.incoming else (1, "right", "left")
    whole = steps.new_planes(plan, packed, packed.hidden, x)
    spaces = [steps.new_planes(plan, packed, packed.hidden, x[:, :block]) for _ in range(2)]
    gate_space = steps.new_gates(plan, packed, x[:, :block])

    steps.project(plan, Project(packed, x, mask, whole, None, whole_side))
    for start in range(0, length, block):
        x_block, mask_block, scale_block, y_block = (_narrow(each, axis, start, block) for each in (x, mask, scale, y))
        part, t, gates = (_fit(space, x_block) for space in (*spaces, gate_space))
        a, b = (whole, part) if options.incoming else (part, whole)
        steps.project(plan, Project(packed, x_block, mask_block, part, gates, block_side))
        steps.multiply(plan, options, *forward_factors(a, b, options.incoming), t, factor)
        steps.finish(plan, Finish(packed, x_block, t, gates, scale_block, y_block, factor))


def _narrow(tensor: Tensor | None, axis: int, start: int, most: int) -> Any:
    return tensor if tensor is None else tensor.narrow(axis, start, min(most, tensor.shape[axis] - start))


def _fit(space: Tensor | None, x_block: Tensor) -> Any:
    """Dense planes for this block, at the start of `space`."""
    if space is None:
        return None
    shape = planes_shape(len(space), x_block.shape)
    return space.view(-1)[: math.prod(shape)].view(shape)

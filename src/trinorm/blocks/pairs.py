"""Pair tensors as kernels take them: `[B, I, J, C]`, with any strides but dense channels."""

import math
from collections.abc import Sequence
from typing import Any

from torch import Tensor

from trinorm.runtime.plan.record import Plan


def batched(plan: Plan, pairs: Tensor) -> Tensor:
    """It is copied only where no view can do it."""
    pairs = plan.reshape(pairs, (math.prod(pairs.shape[:-3]), *pairs.shape[-3:]))
    return pairs if pairs.stride(-1) == 1 else plan.copy(pairs)


def batched_mask(plan: Plan, mask: Tensor | None, shape: Sequence[int]) -> Any:
    """`[B, I, J]`, for pairs of this shape."""
    return mask if mask is None else plan.reshape(mask.expand(*shape[:-1]), (math.prod(shape[:-3]), *shape[-3:-1]))


def batched_scale(plan: Plan, scale: Tensor | None, shape: Sequence[int]) -> Any:
    """`[B, I, J, C]`. Wherever it is the same, its stride is zero, and else that of its channels is one."""
    if scale is None:
        return None
    steps = (0, 0, 0, *scale.stride())[-3:]
    own = [size if step else 1 for size, step in zip((1, 1, 1, *scale.shape)[-3:], steps, strict=True)]
    whole = scale.expand(*shape)[..., : own[0], : own[1], : own[2]]
    scale = plan.reshape(whole, (math.prod(shape[:-3]), *own))
    scale = scale if own[2] == 1 or scale.stride(3) == 1 else plan.copy(scale)
    strides = [step if size > 1 else 0 for size, step in zip(scale.shape, scale.stride(), strict=True)]
    return scale.as_strided((len(scale), *shape[-3:]), strides)


def is_aligned(pairs: Tensor, multiple: int = 8) -> bool:
    """Whether the tensor memory accelerator can read and write it, given a width that it accepts."""
    *steps, last = pairs.stride()
    is_regular = pairs.is_contiguous() or (last == 1 and all(step and step % multiple == 0 for step in steps))
    return is_regular and pairs.data_ptr() % 16 == 0


def batched_gradient(plan: Plan, gradient: Tensor) -> Tensor:
    """An upstream gradient can have any strides. It is copied unless every kernel can read it as it is."""
    gradient = batched(plan, gradient)
    return gradient if is_aligned(gradient, 16) else plan.copy(gradient)

"""Refuses in-place calls whose writes could land on something that is still to be read."""

from collections.abc import Mapping

import torch
from torch import Tensor


def check_writable(name: str, tensor: Tensor, others: Mapping[str, Tensor | None]) -> None:
    """Raise unless every element of `tensor` has memory of its own, apart from each of `others`."""
    if tensor.is_inference() and not torch.is_inference_mode_enabled():
        raise RuntimeError(f"{name} was made under torch.inference_mode(), so it cannot be overwritten outside it")
    if tensor.numel() == 0 or tensor.is_meta:
        return
    if not tensor.is_contiguous() and _may_repeat_elements(tensor):
        raise ValueError(
            f"{name} has shape {tuple(tensor.shape)} and strides {tensor.stride()}, so its elements may share memory; "
            "an in-place call needs a clone"
        )
    start, end = _span(tensor)
    for other_name, other in others.items():
        if other is not None and other.numel() > 0:
            other_start, other_end = _span(other)
            if start < other_end and other_start < end:
                raise ValueError(f"{other_name} overlaps {name} in memory, which an in-place call overwrites")


def _span(tensor: Tensor) -> tuple[int, int]:
    start = tensor.data_ptr()
    if tensor.is_contiguous():
        return start, start + tensor.nbytes
    last = sum((size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True))
    return start, start + (last + 1) * tensor.itemsize


def _may_repeat_elements(tensor: Tensor) -> bool:
    reach = 0
    for stride, size in sorted(zip(tensor.stride(), tensor.shape, strict=True)):
        if size > 1 and stride <= reach:
            return True
        reach += (size - 1) * stride
    return False

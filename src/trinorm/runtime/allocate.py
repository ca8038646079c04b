"""New contiguous tensors, in half of `torch.empty`'s host time."""

import functools
from collections.abc import Callable

import torch
from torch import Tensor
from torch._C._dynamo.guards import _empty_strided_cuda  # type: ignore[attr-defined]


@functools.lru_cache(maxsize=4096)
def allocator(shape: tuple[int, ...], dtype: torch.dtype, device: torch.device) -> Callable[[], Tensor]:
    size, strides = tuple(shape), torch.empty(shape, device="meta").stride()
    index, on_cuda = device.index, device.type == "cuda"

    def new() -> Tensor:
        # The compiler's own allocator skips the dispatcher. It knows only the current device.
        if on_cuda and torch._C._cuda_getDevice() == index:
            return _empty_strided_cuda(size, strides, dtype)  # type: ignore[no-any-return]
        return torch.empty(size, dtype=dtype, device=device)

    return new


def empty(shape: tuple[int, ...], dtype: torch.dtype, device: torch.device) -> Tensor:
    return allocator(shape, dtype, device)()

"""Gluon's names, the same on every release from 3.6 on, and the two kinds of argument that only its kernels take."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import (
    fence_async_shared,
    mbarrier,
    tma,
    warpgroup_mma,
    warpgroup_mma_wait,
)
from triton.experimental.gluon.nvidia.hopper import TensorDescriptor

from trinorm.runtime.internals import aggregating, keeping_alive, mend_leak_through, reinterpreting
from trinorm.runtime.plan.launch import Described

__all__ = [
    "Blocks",
    "Constants",
    "aggregate",
    "barrier",
    "fence_async_shared",
    "gl",
    "gluon",
    "keep_alive",
    "mbarrier",
    "reinterpret",
    "tma",
    "tma_load",
    "tma_store",
    "tma_store_wait",
    "warpgroup_mma",
    "warpgroup_mma_wait",
]

barrier = getattr(gl, "barrier", None) or gl.thread_barrier
tma_load = getattr(tma, "async_load", None) or tma.async_copy_global_to_shared
tma_store = getattr(tma, "async_store", None) or tma.async_copy_shared_to_global
tma_store_wait = tma.store_wait
aggregate = aggregating(gluon)
reinterpret = reinterpreting(gl.shared_memory_descriptor)
keep_alive = keeping_alive(gl.shared_memory_descriptor)
mend_leak_through(gl.BlockedLayout)

_DTYPES = {torch.bfloat16: gl.bfloat16, torch.float16: gl.float16, torch.float32: gl.float32}


class Constants(dict[str, int]):
    """A base for frozen dataclasses of integers and booleans that reach a kernel as one compile-time argument.

    It is a dictionary because Triton writes a kernel's constants as JSON for its compilation hooks.
    """

    def __post_init__(self) -> None:
        dict.update(self, vars(self))
        for name, value in vars(self).items():
            object.__setattr__(self, name, gl.constexpr(value))

    def mangle(self) -> str:
        return "_".join(str(int(constant.value)) for constant in vars(self).values())


class Blocks(Described):
    """A view that the tensor memory accelerator cuts into such blocks. Its rows start at multiples of 16 bytes."""

    def __init__(self, tensor: Tensor, block: Sequence[int]) -> None:
        self.tensor, self.block = tensor, tuple(block)
        # Torch leaves the stride of a dimension of size one arbitrary, but the hardware checks its alignment.
        strides = [stride if size > 1 else 16 for size, stride in zip(tensor.shape, tensor.stride(), strict=True)]
        layout = gl.NVMMASharedLayout.get_default_for(list(block), _DTYPES[tensor.dtype])
        self._fields = vars(TensorDescriptor(tensor, list(tensor.shape), [*strides[:-1], 1], list(block), layout))

    def describe(self, base: Any) -> Any:
        # The constructor's checks, which ran once above, would take longer than the launch.
        descriptor = object.__new__(TensorDescriptor)
        descriptor.__dict__ = {**self._fields, "base": base}
        return descriptor

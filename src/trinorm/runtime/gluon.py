"""Gluon's names, the same on every release from 3.6 on, and launches that take tensor descriptors."""

import copy
import functools
import types
from collections.abc import Callable, Sequence
from typing import Any

import torch
import triton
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

from trinorm.runtime.device import DeviceFacts
from trinorm.runtime.eviction import evicting_first
from trinorm.runtime.launch import Launch, is_recording

__all__ = [
    "Blocks",
    "Constants",
    "DescriptorLaunch",
    "aggregate",
    "barrier",
    "fence_async_shared",
    "gl",
    "gluon",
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
reinterpret = getattr(gl.shared_memory_descriptor, "reinterpret", None) or gl.shared_memory_descriptor._reinterpret

_MOST_ENCODED = 256
_DTYPES = {torch.bfloat16: gl.bfloat16, torch.float16: gl.float16, torch.float32: gl.float32}


def aggregate(cls: Any) -> Any:
    """Makes a class of annotated fields and jit methods usable inside kernels. Its instances never change."""
    if hasattr(gluon, "aggregate"):
        return gluon.aggregate(cls)

    def initialize(self: Any, *values: Any) -> None:
        for name, value in zip(cls.__annotations__, values, strict=True):
            setattr(self, name, value)

    # Triton 3.6 has no public name for this, and writes no constructor.
    initialize.__triton_builtin__ = True  # type: ignore[attr-defined]
    cls.__init__ = initialize
    return triton.language.core._aggregate(cls)


class Constants:
    """A base for frozen dataclasses of integers and booleans that reach a kernel as one compile-time argument."""

    def __post_init__(self) -> None:
        for name, value in vars(self).items():
            object.__setattr__(self, name, gl.constexpr(value))

    def mangle(self) -> str:
        return "_".join(str(int(constant.value)) for constant in vars(self).values())


class Blocks:
    """How the tensor memory accelerator cuts tensors of one shape, strides and dtype into blocks."""

    def __init__(self, shape: Sequence[int], strides: Sequence[int], dtype: torch.dtype, block: Sequence[int]) -> None:
        # Torch leaves the stride of a dimension of size one arbitrary, but the hardware checks its alignment.
        strides = [stride if size > 1 else 16 for size, stride in zip(shape[:-1], strides, strict=False)] + [1]
        layout = gl.NVMMASharedLayout.get_default_for(list(block), _DTYPES[dtype])
        base = torch.empty(0, dtype=dtype, device="meta")
        self._fields = vars(TensorDescriptor(base, list(shape), strides, list(block), layout))

    def of(self, tensor: Tensor) -> Any:
        # The constructor's checks, which ran once above, would take longer than the launch.
        descriptor = object.__new__(TensorDescriptor)
        descriptor.__dict__ = {**self._fields, "base": tensor}
        return descriptor


class DescriptorLaunch(Launch):
    """A launch whose kernel takes a descriptor for each pointer that has `Blocks`. Those must be 16-byte aligned."""

    def __init__(
        self,
        kernel: Any,
        grid: Sequence[int],
        facts: DeviceFacts,
        blocks: Sequence[Blocks | None],
        evict_first: Sequence[str] = (),
        **settings: Any,
    ) -> None:
        super().__init__(kernel, grid, facts, **settings)
        self._blocks, self._evict_first = blocks, evict_first
        self._encoded: dict[tuple[int | None, ...], Callable[[], None]] = {}

    def __call__(self, *pointers: Any) -> None:
        if self._run is None or is_recording() or torch._C._cuda_getDevice() != self._device:
            super().__call__(*self._describe(pointers))
            return
        # Encoding the descriptors takes three times as long as the launch, and torch's allocator repeats addresses.
        stream = torch._C._cuda_getCurrentRawStream(self._device)
        key = (stream, *[None if pointer is None else pointer.data_ptr() for pointer in pointers])
        launch = self._encoded.get(key)
        if launch is None:
            if any(address % 16 for address in key[1:] if address):
                super().__call__(*self._describe(pointers))
                return
            if len(self._encoded) >= _MOST_ENCODED:
                self._encoded.clear()
            addressed = [
                address if blocks is None else blocks.of(pointer)
                for blocks, pointer, address in zip(self._blocks, pointers, key[1:], strict=True)
            ]
            launch = self._encoded[key] = _encode(self._run, *self.grid, stream, *self._head, *addressed, *self._tail)
        launch()

    def compile(self, *pointers: Any, **options: Any) -> Any:
        compiled = super().compile(*pointers, **options)
        if not self._evict_first:
            return compiled
        hinted = evicting_first(compiled.hash, compiled.asm["ptx"], self._evict_first)
        return super().compile(*pointers, **options, ir_override=hinted)

    def _describe(self, pointers: Sequence[Any]) -> list[Any]:
        pairs = zip(self._blocks, pointers, strict=True)
        return [pointer if blocks is None else blocks.of(pointer) for blocks, pointer in pairs]


def _encode(launcher: Any, *arguments: Any) -> Callable[[], None]:
    """The call of Triton's C launcher that `launcher(*arguments)` would end in. It holds addresses, but no tensor."""
    encoder = launcher.launch
    cells = dict(zip(encoder.__code__.co_freevars, encoder.__closure__, strict=True))
    c_launcher = cells["launcher"].cell_contents
    calls = []
    cells["launcher"] = types.CellType(lambda *encoded: calls.append(functools.partial(c_launcher, *encoded)))
    dry = copy.copy(launcher)
    dry.launch = types.FunctionType(encoder.__code__, encoder.__globals__, closure=tuple(cells.values()))
    dry(*arguments)
    return calls[0]

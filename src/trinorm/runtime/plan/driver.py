"""The few functions of NVIDIA's driver that torch does not offer."""

import contextlib
import ctypes
import functools
import sys
import threading
from typing import Any

import torch

_OUT_OF_MEMORY = 2
_RELAXED = 2
# The CUgraphEdgeData of a dependent launch: from the programmatic port, and of the programmatic type.
EARLY_START = bytes([1, 0, 1, 0, 0, 0, 0, 0])


class KernelNode(ctypes.Structure):
    """CUDA_KERNEL_NODE_PARAMS_v1."""

    _fields_ = (
        ("function", ctypes.c_void_p),
        ("grid", ctypes.c_uint * 3),
        ("block", ctypes.c_uint * 3),
        ("shared_memory", ctypes.c_uint),
        ("parameters", ctypes.c_void_p),
        ("extra", ctypes.c_void_p),
    )


@functools.cache
def library() -> Any:
    return ctypes.CDLL("nvcuda.dll" if sys.platform == "win32" else "libcuda.so.1")


def check(status: int) -> None:
    if status == _OUT_OF_MEMORY:
        raise torch.OutOfMemoryError("the CUDA driver is out of memory")
    if status:
        raise RuntimeError(f"the CUDA driver answered with error {status}")


@functools.cache
def parameter_sizes(function: int) -> list[int]:
    """Of a loaded kernel. None is ever unloaded, so its handle names it for good."""
    sizes: list[int] = []
    handle, offset, size = ctypes.c_void_p(function), ctypes.c_size_t(), ctypes.c_size_t()
    while not library().cuFuncGetParamInfo(handle, ctypes.c_size_t(len(sizes)), *map(ctypes.byref, (offset, size))):
        sizes.append(size.value)
    return sizes


class _Relaxed(threading.local):
    """Each exchange swaps the thread's mode with the one held here. It can be used again, but not within itself."""

    def __init__(self) -> None:
        self._mode = ctypes.c_int()
        self._exchange = functools.partial(library().cuThreadExchangeStreamCaptureMode, ctypes.byref(self._mode))

    def __enter__(self) -> None:
        self._mode.value = _RELAXED
        self._exchange()

    def __exit__(self, *error: object) -> None:
        self._exchange()


def beside_captures(device: torch.device) -> contextlib.AbstractContextManager[None]:
    """In here this thread may allocate, load kernels and build graphs while another one captures a graph.

    By default, any of those invalidates that capture.
    """
    return _Relaxed() if device.type == "cuda" and not torch.version.hip else contextlib.nullcontext()

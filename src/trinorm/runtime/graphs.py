"""CUDA graphs of a plan's launches, for calls whose addresses keep coming back, as a sampler's do.

A graph holds addresses and never values, so it cannot go stale. It is put together node by node, because a capture
would break what other threads do meanwhile. That takes `cuda-bindings`, which torch's later releases bring along.
"""

import ctypes
import importlib
import itertools
import threading
import weakref
from collections import Counter
from collections.abc import Hashable, Sequence
from typing import Any

from trinorm.runtime.launch import Launch

# Building a graph takes as long as several calls.
_CALLS_BEFORE_A_GRAPH = 3
_MOST_GRAPHS, _MOST_COUNTS = 512, 8192

_graphs: dict[Hashable, "Graph"] = {}
_counts: Counter[Hashable] = Counter()
_one_build = threading.Lock()

built_graph = _graphs.get


class Graph:
    """These launches in turn, each on its own addresses. The caller has the GPU's context."""

    def __init__(self, launches: Sequence[Launch], addresses: Sequence[list[Any]]) -> None:
        self._driver = driver = importlib.import_module("cuda.bindings.driver")
        [outline] = _checked(driver.cuGraphCreate(0))
        previous: list[Any] = []
        try:
            for launch, own in zip(launches, addresses, strict=True):
                node = self._node(launch, own)
                previous = _checked(driver.cuGraphAddKernelNode(outline, previous or None, len(previous), node))
            [self._executable] = _checked(driver.cuGraphInstantiate(outline, 0))
        finally:
            driver.cuGraphDestroy(outline)
        # The driver waits for any launch of it that is under way.
        weakref.finalize(self, driver.cuGraphExecDestroy, self._executable).atexit = False

    def launch(self, stream: int) -> None:
        _checked(self._driver.cuGraphLaunch(self._executable, stream))

    def _node(self, launch: Launch, addresses: list[Any]) -> Any:
        kernel, node = launch.for_the_driver(addresses), self._driver.CUDA_KERNEL_NODE_PARAMS()
        node.func = function = self._driver.CUfunction(kernel.function)
        answers = (self._driver.cuFuncGetParamInfo(function, index) for index in itertools.count())
        sizes = [size for _, _, size in itertools.takewhile(lambda answer: not int(answer[0]), answers)]
        if sizes != [ctypes.sizeof(each) for each in kernel.types]:
            raise RuntimeError(f"{launch.name} takes other parameters than its signature shows")
        node.kernelParams = (kernel.values, kernel.types)
        node.gridDimX, node.gridDimY, node.gridDimZ = launch.grid
        node.blockDimX, node.blockDimY, node.blockDimZ, node.sharedMemBytes = kernel.threads, 1, 1, kernel.shared_memory
        return node


def is_due(key: Hashable) -> bool:
    """Count a call that has no graph, and tell whether it should get one."""
    if len(_counts) >= _MOST_COUNTS:
        _counts.clear()
    _counts[key] += 1
    return _counts[key] > _CALLS_BEFORE_A_GRAPH


def build_graph(key: Hashable, launches: Sequence[Launch], addresses: Sequence[list[Any]]) -> bool:
    """Whether these launches can be a graph with this driver and this release of Triton."""
    try:
        graph = Graph(launches, addresses)
    except (ImportError, AttributeError, KeyError, TypeError, ValueError, RuntimeError):
        return False
    with _one_build:
        if len(_graphs) >= _MOST_GRAPHS:
            del _graphs[next(iter(_graphs))]
        _graphs[key] = graph
        del _counts[key]
    return True


def _checked(answer: Sequence[Any]) -> list[Any]:
    status, *results = answer
    if int(status):
        raise RuntimeError(f"the CUDA driver answered {status!r}")
    return results

"""CUDA graphs of a plan's launches, for layers that are called again and again, as a sampler's are.

A graph holds addresses and never values, and each call first points it at its own tensors, so it cannot go stale. It is
put together node by node, because a capture would break what other threads do meanwhile. That takes `cuda-bindings`,
which torch's later releases bring along.
"""

import ctypes
import importlib
import itertools
import threading
import weakref
from collections import Counter, defaultdict
from collections.abc import Hashable, Sequence
from typing import Any, NamedTuple

from trinorm.runtime.plan.launch import Launch

# Building a graph takes as long as several calls.
_CALLS_BEFORE_A_GRAPH = 2
_MOST_GRAPHS, _MOST_COUNTS = 512, 8192

_graphs: dict[Hashable, "Graph"] = {}
_counts: Counter[Hashable] = Counter()
_one_build = threading.Lock()

built_graph = _graphs.get
# By operation, why one of its plans in this process asked for a graph and has none.
without_graphs: dict[str, str] = {}


class Address(NamedTuple):
    base: int  # the index of one of a call's tensors
    offset: int


class Graph:
    """These launches in turn. `bases` are the addresses of a call's tensors. The caller has the GPU's context."""

    def __init__(self, launches: Sequence[Launch], addresses: Sequence[list[Any]], bases: list[Any]) -> None:
        self._driver = driver = importlib.import_module("cuda.bindings.driver")
        self._bases, self._lock = bases, threading.Lock()
        self._nodes: list[tuple[Any, Any]] = []
        self._memory: list[Any] = []  # of the nodes' parameters
        # By base: each node that reads it, with the parameter and its offset.
        self._readers: dict[int, list[tuple[int, Any, int]]] = defaultdict(list)
        [outline] = _checked(driver.cuGraphCreate(0))
        weakref.finalize(self, driver.cuGraphDestroy, outline).atexit = False
        for launch, own in zip(launches, addresses, strict=True):
            settings, previous = self._settings(launch, own), [node for node, _ in self._nodes[-1:]]
            [node] = _checked(driver.cuGraphAddKernelNode(outline, previous or None, len(previous), settings))
            self._nodes.append((node, settings))
        [self._executable] = _checked(driver.cuGraphInstantiate(outline, 0))
        # The driver waits for any launch of it that is under way.
        weakref.finalize(self, driver.cuGraphExecDestroy, self._executable).atexit = False

    def launch(self, stream: int, bases: list[Any]) -> None:
        with self._lock:
            # After an interruption in here, no address counts as known.
            known, self._bases, moved = self._bases, [None] * len(bases), set()
            for base in [base for base, address in enumerate(known) if address != bases[base]]:
                for index, parameter, offset in self._readers[base]:
                    parameter.value = bases[base] + offset
                    moved.add(index)
            # Launches that are already queued keep their parameters.
            for index in moved:
                _checked(self._driver.cuGraphExecKernelNodeSetParams(self._executable, *self._nodes[index]))
            self._bases = bases
            _checked(self._driver.cuGraphLaunch(self._executable, stream))

    def _settings(self, launch: Launch, addresses: list[Any]) -> Any:
        """Those of the next node."""
        kernel, settings = launch.for_the_driver(addresses), self._driver.CUDA_KERNEL_NODE_PARAMS()
        settings.func = function = self._driver.CUfunction(kernel.function)
        answers = (self._driver.cuFuncGetParamInfo(function, index) for index in itertools.count())
        sizes = [size for _, _, size in itertools.takewhile(lambda answer: not int(answer[0]), answers)]
        if sizes != [ctypes.sizeof(each) for each in kernel.types]:
            raise RuntimeError(f"{launch.name} takes other parameters than its signature shows")
        parameters = []
        for kind, value in zip(kernel.types, kernel.values, strict=True):
            parameters.append(kind(self._bases[value.base] + value.offset if isinstance(value, Address) else value))
            if isinstance(value, Address):
                self._readers[value.base].append((len(self._nodes), parameters[-1], value.offset))
        table = (ctypes.c_void_p * len(parameters))(*map(ctypes.addressof, parameters))
        self._memory += [parameters, table]
        settings.kernelParams, settings.sharedMemBytes = ctypes.addressof(table), kernel.shared_memory
        settings.gridDimX, settings.gridDimY, settings.gridDimZ = launch.grid
        settings.blockDimX, settings.blockDimY, settings.blockDimZ = kernel.threads, 1, 1
        return settings


def is_due(key: Hashable) -> bool:
    """Count a call that has no graph, and tell whether it should get one."""
    if len(_counts) >= _MOST_COUNTS:
        _counts.clear()
    _counts[key] += 1
    return _counts[key] >= _CALLS_BEFORE_A_GRAPH


def build_graph(
    key: Hashable, launches: Sequence[Launch], addresses: Sequence[list[Any]], bases: list[Any]
) -> str | None:
    """Or tell why these launches cannot be a graph with this driver and this release of Triton."""
    try:
        graph = Graph(launches, addresses, bases)
    except (ImportError, AttributeError, KeyError, TypeError, ValueError, RuntimeError) as error:
        return repr(error)
    with _one_build:
        if len(_graphs) >= _MOST_GRAPHS:
            del _graphs[next(iter(_graphs))]
        _graphs[key] = graph
        del _counts[key]
    return None


def _checked(answer: Sequence[Any]) -> Sequence[Any]:
    if int(answer[0]):
        raise RuntimeError(f"the CUDA driver answered {answer[0]!r}")
    return answer[1:]

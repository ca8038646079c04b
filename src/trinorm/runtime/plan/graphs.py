"""CUDA graphs that are put together node by node, which unlike a capture disturbs no other thread.

A graph holds addresses and never values, and each call first points it at its own tensors, so it cannot go stale.
"""

import ctypes
import functools
import itertools
import operator
import threading
import weakref
from collections import defaultdict
from collections.abc import Sequence
from typing import Any

import torch

from trinorm.runtime import internals
from trinorm.runtime.plan import driver
from trinorm.runtime.plan.cache import cached, keep
from trinorm.runtime.plan.launch import Launch, recordings
from trinorm.runtime.plan.replay import Runner, Script, is_ready
from trinorm.runtime.plan.workspace import Address, Workspace, addresses_of
from trinorm.runtime.signals import raise_if_interruption

# Kernels take longer to fill this much than the host takes to allocate its parts singly.
_LARGEST_WORKSPACE = 512 << 20
# Fewer kernels are launched as soon singly.
_FEWEST_NODES = 3
_KILOBYTES_A_NODE = 6

# By operation, why one of its plans in this process asked for one graph and has none, or several.
without_graphs: dict[str, str] = {}


class Graph:
    """These steps of a workspace, all plain kernels. The caller has the GPU's context, and is `beside_captures`."""

    def __init__(self, workspace: Workspace, indices: Sequence[int], bases: list[Any]) -> None:
        self._cuda = cuda = driver.library()
        self._bases, self._lock = bases, threading.Lock()
        self._nodes: list[tuple[Any, Any]] = []
        self._memory: list[Any] = []  # of the nodes' parameters
        # By base: each node that reads it, with the parameter and its offset.
        self._readers: dict[int, list[tuple[int, Any, int]]] = defaultdict(list)
        outline, self._executable = ctypes.c_void_p(), ctypes.c_void_p()
        weakref.finalize(self, _destroy, outline, self._executable, workspace.device).atexit = False
        driver.check(cuda.cuGraphCreate(ctypes.byref(outline), 0))
        for index in indices:
            node, settings = ctypes.c_void_p(), self._settings(workspace.steps[index], workspace.addresses[index])
            driver.check(cuda.cuGraphAddKernelNode(ctypes.byref(node), outline, None, ctypes.c_size_t(0), settings))
            if self._nodes:
                ends = map(ctypes.byref, (self._nodes[-1][0], node))
                kind = driver.EARLY_START if workspace.steps[index].settings.get("launch_pdl") else None
                driver.check(cuda.cuGraphAddDependencies_v2(outline, *ends, kind, ctypes.c_size_t(1)))
            self._nodes.append((node, settings))
        driver.check(cuda.cuGraphInstantiateWithFlags(ctypes.byref(self._executable), outline, ctypes.c_uint64(0)))
        update = cuda.cuGraphExecKernelNodeSetParams
        self._updates = [functools.partial(update, self._executable, *node) for node in self._nodes]

    def launch(self, stream: int, bases: list[Any]) -> None:
        with self._lock:
            if changed := [*itertools.compress(itertools.count(), map(operator.ne, bases, self._bases))]:
                self._point_at(bases, changed)
            driver.check(self._cuda.cuGraphLaunch(self._executable, ctypes.c_void_p(stream)))

    def _point_at(self, bases: list[Any], changed: list[int]) -> None:
        # After an interruption in here, no address counts as known.
        self._bases, moved = [None] * len(bases), set()
        for base in changed:
            for index, parameter, offset in self._readers[base]:
                parameter.value = bases[base] + offset
                moved.add(index)
        # Launches that are already queued keep their parameters.
        for index in moved:
            if status := self._updates[index]():
                driver.check(status)
        self._bases = bases

    def _settings(self, launch: Launch, addresses: list[Any]) -> Any:
        """Those of the next node."""
        kernel, parameters = launch.for_the_driver(addresses), []
        if driver.parameter_sizes(kernel.function) != list(map(ctypes.sizeof, kernel.types)):
            raise RuntimeError(f"{launch.name} takes other parameters than its signature shows")
        for kind, value in zip(kernel.types, kernel.values, strict=True):
            parameters.append(kind(self._bases[value.base] + value.offset if isinstance(value, Address) else value))
            if isinstance(value, Address):
                self._readers[value.base].append((len(self._nodes), parameters[-1], value.offset))
        table = (ctypes.c_void_p * len(parameters))(*map(ctypes.addressof, parameters))
        self._memory += [parameters, table]
        block = (kernel.threads, 1, 1)
        node = driver.KernelNode(kernel.function, launch.grid, block, kernel.shared_memory, ctypes.addressof(table))
        return ctypes.byref(node)


def _destroy(outline: ctypes.c_void_p, executable: ctypes.c_void_p, device: torch.device) -> None:
    """The driver lets any launch that is under way finish."""
    with driver.beside_captures(device):
        if executable:
            driver.library().cuGraphExecDestroy(executable)
        if outline:
            driver.library().cuGraphDestroy(outline)


class Chain:
    """All steps of a workspace: a graph for each stretch of plain kernels, and the other steps singly between them.

    Where the driver or this release of Triton allows no graph, every step runs singly.
    """

    def __init__(self, workspace: Workspace, bases: list[Any], name: str) -> None:
        self._workspace = workspace
        self._links: list[tuple[Graph | None, Sequence[int]]] = [(None, range(len(workspace.steps)))]
        stretches = _stretches(workspace.steps)
        try:
            self._links = [(Graph(workspace, part, bases) if fits else None, part) for fits, part in stretches]
        except torch.OutOfMemoryError:
            raise
        except (AttributeError, KeyError, TypeError, ValueError, RuntimeError) as error:
            raise_if_interruption(error)
            without_graphs.setdefault(name, repr(error))

    def launch(self, stream: int, held: list[Any], bases: list[Any]) -> None:
        for graph, indices in self._links:
            if graph is None:
                self._workspace.run(indices, stream, held, bases)
            else:
                graph.launch(stream, bases)


def _stretches(steps: Sequence[Any]) -> list[tuple[bool, list[int]]]:
    """The steps' indices in runs, each with whether it makes a graph."""
    runs = itertools.groupby(range(len(steps)), lambda index: steps[index].fits_a_node)
    return [(fits and len(part) >= _FEWEST_NODES, part) for fits, part in ((fits, list(run)) for fits, run in runs)]


def shortfall(steps: Sequence[Any]) -> str | None:
    """Why a chain of these steps is not one graph, with perhaps some steps before and after it."""
    count, others = sum(fits for fits, _ in _stretches(steps)), [step for step in steps if not step.fits_a_node]
    if count == 1 or not others:
        return None
    return f"{len(others)} of its {len(steps)} steps, such as {others[0].name}, are not plain CUDA kernels"


def runner_with_graphs(script: Script, plainly: Runner, owner: int, name: str) -> Runner:
    """All buffers but the results are one allocation. A tensor that comes back in the slot `owner` gets a chain."""
    results = [slot for slot in script.results if slot is not None]
    is_present = [buffer is not None for buffer in script.buffers[: script.given]]
    outer = [*itertools.compress(range(script.given), is_present), *results]
    workspace, device, index = Workspace(script, outer), script.device, script.device.index
    if workspace.size > _LARGEST_WORKSPACE:
        without_graphs.setdefault(name, f"its temporaries pass {_LARGEST_WORKSPACE >> 20} MiB")
        return plainly
    if reason := shortfall(script.steps):
        without_graphs.setdefault(name, reason)
    allocators = [*map(script.allocator, results), workspace.allocate]
    returned, owners_base = [slot and outer.index(slot) for slot in script.results], outer.index(owner)
    identity, steps, has_hooks = object(), range(len(script.steps)), internals.launch_hooks()
    is_capturing, relaxed = torch.cuda.is_current_stream_capturing, driver.beside_captures(device)

    def launch(held: list[Any], bases: list[Any]) -> None:
        stream = internals.current_stream(index)
        if is_capturing():
            return workspace.run(steps, stream, held, bases)
        key = (identity, stream, bases[owners_base])
        chain = cached(key)
        if chain:
            return chain.launch(stream, held, bases)  # type: ignore[no-any-return]
        workspace.run(steps, stream, held, bases)
        # Building a graph takes as long as several calls, so the first one only leaves a mark.
        if chain is None:
            keep(key, False, kilobytes=1)
        else:
            keep(key, Chain(workspace, bases, name), kilobytes=_KILOBYTES_A_NODE * len(steps))

    def run(given: list[Any]) -> list[Any]:
        if recordings or has_hooks() or not is_ready(index):
            return plainly(given)
        with relaxed:
            held = [*itertools.compress(given, is_present), *[allocate() for allocate in allocators]]
            launch(held, addresses_of(held))
        return [None if at is None else held[at] for at in returned]

    return run

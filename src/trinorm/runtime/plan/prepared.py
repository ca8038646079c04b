"""A plan in two parts: steps that a run takes once, and steps that it repeats on the same memory, as one graph."""

import threading
from collections.abc import Callable, Collection, Sequence
from typing import Any

import torch

from trinorm.runtime import internals
from trinorm.runtime.plan.capture import rival_thread, run_and_capture
from trinorm.runtime.plan.driver import beside_captures
from trinorm.runtime.plan.graphs import Chain, shortfall, without_graphs
from trinorm.runtime.plan.launch import recordings
from trinorm.runtime.plan.replay import Runner, Script, bind_context, is_ready
from trinorm.runtime.plan.workspace import Workspace, addresses_of
from trinorm.runtime.torch.tracing import is_capturing


def preparing(script: Script, once: Collection[int], changing: Collection[int], name: str) -> Runner:
    """A runner that takes the steps with the indices `once`, and whose one result is a `Repeat` of the others."""
    results = [slot for slot in script.results if slot is not None]
    anew = _depending_on(changing, script, once, results)
    repeated = script.part([index for index in range(len(script.steps)) if index not in once], results)
    is_stack = min(results) < script.given and repeated.lifetimes.keys().isdisjoint(changing)
    assert is_stack or not anew, f"{script.steps[anew[0]].name} runs once, on a buffer that changes"
    # The run holds only what its steps use, so the caller can free an input that has been prepared.
    read = [slot for slot in repeated.lifetimes if slot < script.given]
    made = [slot for slot in repeated.lifetimes if slot >= script.given and script.lifetimes[slot].first in once]
    remade = [slot for slot in made if script.lifetimes[slot].first in anew]
    fixed = [*read, *(slot for slot in made if slot not in remade)]
    prepare = script.part(sorted({*once} - {*anew}), fixed).runner(allocates_first=False)
    new = [*remade, *(slot for slot in results if slot >= script.given)]
    workspace, outer = Workspace(repeated, [*fixed, *new]), [*fixed, *new]
    moving = [slot for slot in changing if script.buffers[slot] is not None]
    leading = Workspace(script.part(anew, []), [*moving, *remade])
    allocators = [*map(script.allocator, new), workspace.allocate]

    def run(given: list[Any]) -> list[Any]:
        with torch.cuda.device(script.device if script.device.type == "cuda" else -1), beside_captures(script.device):
            held = prepare(given) + [allocate() for allocate in allocators]
            lead = _leading(leading, [*held[len(fixed) :][: len(remade)], leading.allocate()]) if anew else None
        returned = [None if slot is None else held[outer.index(slot)] for slot in script.results]
        return [Repeat(workspace, held, returned, name, lead)]

    return run


def _depending_on(changing: Collection[int], script: Script, once: Collection[int], results: list[int]) -> list[int]:
    """Those of the steps `once` that must be taken anew for other changing inputs."""
    indices, stale = [], set(changing)
    for index in sorted(once):
        slots = {place.slot for place in script.places[index] if place}
        is_own = all(slot < script.given or script.lifetimes[slot].first in once for slot in slots)
        assert is_own and slots.isdisjoint(results), f"{script.steps[index].name} runs once, on a buffer that changes"
        if slots & stale:
            indices.append(index)
            stale |= slots
    return indices


def _leading(workspace: Workspace, own: list[Any]) -> Callable[[int | None, Sequence[Any]], None]:
    steps, bases = range(len(workspace.steps)), addresses_of(own)
    return lambda stream, moving: workspace.run(steps, stream, [*moving, *own], addresses_of(moving) + bases)


class Repeat:
    """Owns a run's memory and its graph. Each call takes the repeated steps, and returns the same result tensors.

    In a stack it is called with a layer's weights, and `lead`s with the steps that pack them, outside the graph.
    """

    def __init__(self, workspace: Workspace, held: list[Any], results: Sequence[Any], name: str, lead: Any) -> None:
        self._lead = lead
        self._workspace, self._held, self._results, self._name = workspace, held, results, name
        self._bases, self._has_hooks = addresses_of(held), internals.launch_hooks()
        self._index = workspace.device.index if workspace.device.type == "cuda" else None
        self._captured: torch.cuda.CUDAGraph | None = None
        self._chain: Chain | None = None
        self._thread_count = 0

    def __call__(self, moving: Sequence[Any] = ()) -> Sequence[Any]:
        if not is_ready(self._index):
            with torch.cuda.device(self._index):
                bind_context()
                return self(moving)
        is_direct = not (self._index is None or recordings or self._has_hooks())
        stream = internals.current_stream(self._index) if is_direct else None
        if self._lead:
            self._lead(stream, moving)
        if stream is None or is_capturing():
            self._singly(stream)
        else:
            with beside_captures(self._workspace.device):
                self._as_a_graph(stream)
        return self._results

    def close(self) -> None:
        """Left to the garbage collector, its graph could end in the middle of a capture, and break that."""
        with beside_captures(self._workspace.device):
            self._captured = self._chain = self._lead = None
            self._held = self._results = []

    def _singly(self, stream: int | None) -> None:
        self._workspace.run(range(len(self._workspace.steps)), stream, self._held, self._bases)

    def _as_a_graph(self, stream: int) -> None:
        if self._chain:
            return self._chain.launch(stream, self._held, self._bases)
        # Torch cannot replay its graph while a thread that has started since then captures another.
        if self._captured and threading.active_count() == self._thread_count:
            return self._captured.replay()
        self._captured, self._thread_count = None, threading.active_count()
        if (rival := rival_thread()) is None:
            self._captured = run_and_capture(self._singly)
            return None
        if reason := shortfall(self._workspace.steps):
            without_graphs.setdefault(self._name, f"{reason}, and a capture could break a thread of {rival}")
        self._chain = Chain(self._workspace, self._bases, self._name)
        return self._chain.launch(stream, self._held, self._bases)

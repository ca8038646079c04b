"""A plan in two parts: steps that a run takes once, and steps that it repeats on the same memory, as one graph."""

import threading
from collections.abc import Collection, Sequence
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
    for index in once:
        for slot in (place.slot for place in script.places[index] if place):
            is_fixed = slot not in changing if slot < script.given else script.lifetimes[slot].first in once
            assert is_fixed and slot not in results, f"{script.steps[index].name} runs once, on a buffer that changes"
    repeated = script.part([index for index in range(len(script.steps)) if index not in once], results)
    # The run holds only what its steps use, so the caller can free an input that has been prepared.
    read = [slot for slot in repeated.lifetimes if slot < script.given]
    made = [slot for slot in repeated.lifetimes if slot >= script.given and script.lifetimes[slot].first in once]
    prepare = script.part(sorted(once), [*read, *made]).runner(allocates_first=False)
    outer = [*read, *made, *results]
    workspace, returned = Workspace(repeated, outer), [slot and outer.index(slot) for slot in script.results]
    allocators = [*map(script.allocator, results), workspace.allocate]

    def run(given: list[Any]) -> list[Any]:
        with torch.cuda.device(script.device if script.device.type == "cuda" else -1), beside_captures(script.device):
            held = prepare(given) + [allocate() for allocate in allocators]
        return [Repeat(workspace, held, [None if at is None else held[at] for at in returned], name)]

    return run


class Repeat:
    """Owns a run's memory and its graph. Each call takes the repeated steps, and returns the same result tensors."""

    def __init__(self, workspace: Workspace, held: list[Any], results: Sequence[Any], name: str) -> None:
        self._workspace, self._held, self._results, self._name = workspace, held, results, name
        self._bases, self._has_hooks = addresses_of(held), internals.launch_hooks()
        self._index = workspace.device.index if workspace.device.type == "cuda" else None
        self._captured: torch.cuda.CUDAGraph | None = None
        self._chain: Chain | None = None
        self._thread_count = 0

    def __call__(self) -> Sequence[Any]:
        if not is_ready(self._index):
            with torch.cuda.device(self._index):
                bind_context()
                return self()
        if self._index is None or recordings or self._has_hooks():
            self._singly(None)
        elif is_capturing():
            self._singly(internals.current_stream(self._index))
        else:
            with beside_captures(self._workspace.device):
                self._as_a_graph(internals.current_stream(self._index))
        return self._results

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

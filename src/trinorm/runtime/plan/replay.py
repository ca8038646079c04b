"""Runs a plan's steps on real tensors. This is the host's whole work in a call, so all else is settled beforehand."""

import itertools
import threading
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from trinorm.runtime import internals
from trinorm.runtime.plan.graphs import Address, build_graph, built_graph, is_due, without_graphs
from trinorm.runtime.plan.launch import Launch, recordings
from trinorm.runtime.sizes import round_up
from trinorm.runtime.torch.tracing import is_capturing

# From a call's tensors, in order, to its results. It takes over the list, to free each tensor after its last use.
Runner = Callable[[list[Any]], list[Any]]

# Kernels take longer to fill this much than the host takes to allocate its parts singly.
_LARGEST_WORKSPACE = 512 << 20

_threads = threading.local()


class Function(NamedTuple):
    """A step that is torch's."""

    function: Callable[..., object]
    tensors: Sequence[Tensor | None]
    direct: None = None

    def __call__(self, *tensors: Tensor | None) -> None:
        self.function(*tensors)


class _Place(NamedTuple):
    """Where a stand-in lies in a buffer."""

    slot: int
    bytes: int
    view: tuple[Sequence[int], Sequence[int], int] | None  # None for the whole buffer

    def tensor(self, held: Sequence[Any]) -> Tensor:
        buffer: Tensor = held[self.slot]
        if self.view is None:
            return buffer
        shape, strides, offset = self.view
        return buffer.as_strided(shape, strides, buffer.storage_offset() + offset)


def bind_context() -> None:
    # A new thread has no CUDA context until it calls the runtime, as this does. Triton calls only the driver.
    is_capturing()
    _threads.has_context = True


class Script:
    """Steps, and the places of their stand-ins. A buffer's *slot* is its index, and a call gives the first ones."""

    def __init__(
        self, steps: Sequence[Any], buffers: Sequence[Any], given: int, results: Sequence[Any], device: torch.device
    ) -> None:
        self._steps, self._buffers, self._given, self._device = steps, buffers, given, device
        self._slots = {id(buffer.untyped_storage()): slot for slot, buffer in enumerate(buffers) if buffer is not None}
        self._places = [[self._place(tensor) for tensor in step.tensors] for step in steps]
        self._results = [place and place.slot for place in map(self._place, results)]

    def runner(self, *, allocates_first: bool) -> Runner:
        """A buffer lives from its first use, or from the first step, to its last use."""
        first: dict[int, int] = {}
        last: dict[int, int] = {}
        for index, used in enumerate(self._places):
            for slot in (place.slot for place in used if place):
                first.setdefault(slot, 0 if allocates_first else index)
                last[slot] = index
        lines = [
            (
                [(slot, self._allocator(slot)) for slot, at in first.items() if at == index and slot >= self._given],
                step,
                [place[:2] if place else (None, 0) for place in used],
                used,
                [slot for slot, end in last.items() if end == index and slot not in self._results],
            )
            for index, (step, used) in enumerate(zip(self._steps, self._places, strict=True))
        ]
        return _replaying(lines, len(self._buffers) - self._given, self._results, self._device)

    def runner_with_graphs(self, plainly: Runner, owner: Tensor, name: str) -> Runner:
        """All buffers but the results are one allocation, and an `owner` that comes back gets a graph of the launches.

        A call may start again `plainly`, so no step may write to an input.
        """
        results = [slot for slot in self._results if slot is not None]
        inner = [slot for slot in range(self._given, len(self._buffers)) if slot not in results]
        *starts, size = itertools.accumulate((round_up(self._buffers[slot].nbytes, 512) for slot in inner), initial=0)
        if size > _LARGEST_WORKSPACE or not all(isinstance(step, Launch) and step.direct for step in self._steps):
            if self._device.type == "cuda":
                reason = "its buffers are too large" if size > _LARGEST_WORKSPACE else "a step is not a kernel"
                without_graphs.setdefault(name, reason)
            return plainly
        # A call holds its inputs, its results and the workspace, in that order.
        homes = {slot: Address(base, 0) for base, slot in enumerate([*range(self._given), *results])}
        homes |= {slot: Address(self._given + len(results), start) for slot, start in zip(inner, starts, strict=True)}
        addresses = [
            [place and Address(homes[place.slot].base, homes[place.slot].offset + place.bytes) for place in used]
            for used in self._places
        ]
        workspace = internals.allocator(torch.empty(size, dtype=torch.uint8, device="meta"), self._device)
        allocators = [*map(self._allocator, results), workspace]
        returned = [slot and homes[slot].base for slot in self._results]
        launches, index, has_hooks = self._steps, self._device.index, internals.launch_hooks()
        identity, owners_base, fits, has_graphs = object(), self._slots[id(owner.untyped_storage())], True, True

        def launch_all(bases: list[Any]) -> None:
            nonlocal has_graphs
            stream = internals.current_stream(index)
            key, uses_graphs = (identity, stream, bases[owners_base]), has_graphs and not is_capturing()
            if uses_graphs and (graph := built_graph(key)):
                return graph.launch(stream, bases)
            for launch, own in zip(launches, addresses, strict=True):
                launch.direct(stream, [each and bases[each[0]] + each[1] for each in own])
            if uses_graphs and is_due(key) and (failure := build_graph(key, launches, addresses, bases)):
                has_graphs = False
                without_graphs.setdefault(name, failure)

        def run(given: list[Any]) -> list[Any]:
            nonlocal fits
            if recordings or has_hooks() or not (fits and _is_ready(index)):
                return plainly(given)
            held = given + [allocate() for allocate in allocators]
            try:
                launch_all([None if tensor is None else tensor.data_ptr() for tensor in held])
            except Exception:
                # The plain way deals with a shortcut that does not fit this release.
                fits = False
                return plainly(given)
            return [None if at is None else held[at] for at in returned]

        return run

    def _allocator(self, slot: int) -> Callable[[], Tensor]:
        return internals.allocator(self._buffers[slot], self._device)

    def _place(self, tensor: Tensor | None) -> _Place | None:
        if tensor is None:
            return None
        slot = self._slots.get(id(tensor.untyped_storage()))
        assert slot is not None and tensor.dtype == self._buffers[slot].dtype, "a planner may only view its own buffers"
        offset = int(tensor.storage_offset() - self._buffers[slot].storage_offset())
        view = None if tensor is self._buffers[slot] else (tensor.shape, tensor.stride(), offset)
        return _Place(slot, offset * tensor.itemsize, view)


def _is_ready(index: int | None) -> bool:
    """Whether this thread can launch on that GPU. Without one there is nothing to prepare."""
    return index is None or (internals.current_device() == index and hasattr(_threads, "has_context"))


def _replaying(lines: Sequence[Any], new_count: int, results: Sequence[int | None], device: torch.device) -> Runner:
    room, index = [None] * new_count, device.index if device.type == "cuda" else None
    current_stream, has_hooks = internals.current_stream, internals.launch_hooks()

    def run(held: list[Any]) -> list[Any]:
        if not _is_ready(index):
            with torch.cuda.device(index):
                bind_context()
                return run(held)
        stream = None if index is None or recordings or has_hooks() else current_stream(index)
        held += room
        for fresh, step, offsets, places, spent in lines:
            for slot, allocate in fresh:
                held[slot] = allocate()
            if stream is None or step.direct is None:
                step(*[place and place.tensor(held) for place in places])
            else:
                try:
                    step.direct(stream, [None if slot is None else held[slot].data_ptr() + at for slot, at in offsets])
                except Exception:
                    # The shortcut does not fit this release, and has launched nothing. A fault of CUDA's comes again.
                    step.direct = None
                    step(*[place and place.tensor(held) for place in places])
            for slot in spent:
                held[slot] = None
        return [None if slot is None else held[slot] for slot in results]

    return run

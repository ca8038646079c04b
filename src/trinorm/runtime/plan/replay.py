"""Runs a plan's steps on real tensors. This is the host's whole work in a call, so all else is settled beforehand."""

import threading
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from trinorm.runtime import internals
from trinorm.runtime.plan.launch import recordings
from trinorm.runtime.torch.tracing import is_capturing

# From a call's tensors, in order, to its results. It takes over the list, to free each tensor after its last use.
Runner = Callable[[list[Any]], list[Any]]

_threads = threading.local()


class RanOutMidway(torch.OutOfMemoryError):
    """A step of torch's found no room for its own temporaries, when an in-place call may have begun to write."""


class Function(NamedTuple):
    """A step that is torch's."""

    function: Callable[..., object]
    tensors: Sequence[Tensor | None]
    direct: None = None
    fits_a_node: bool = False

    @property
    def name(self) -> str:
        return str(getattr(self.function, "__name__", self.function))

    def __call__(self, *tensors: Tensor | None) -> None:
        self.function(*tensors)

    def midway(self) -> "Function":
        """The same step in an in-place call, which must not be made again once it has begun."""

        def step(*tensors: Tensor | None) -> None:
            try:
                self.function(*tensors)
            except torch.OutOfMemoryError as error:
                raise RanOutMidway(*error.args) from error

        return self._replace(function=step)


class Place(NamedTuple):
    """Where a stand-in lies in a buffer."""

    slot: int
    bytes: int
    view: tuple[Sequence[int], Sequence[int], int] | None  # None for the whole buffer

    def within(self, buffer: Tensor) -> Tensor:
        if self.view is None:
            return buffer
        shape, strides, offset = self.view
        return buffer.as_strided(shape, strides, buffer.storage_offset() + offset)


class Lifetime(NamedTuple):
    """The indices of the first and the last step that use a buffer."""

    first: int
    last: int


def bind_context() -> None:
    # A new thread has no CUDA context until it calls the runtime, as this does. Triton calls only the driver.
    is_capturing()
    _threads.has_context = True


class Script:
    """Steps, and the places of their stand-ins. A buffer's *slot* is its index, and a call gives the first ones."""

    def __init__(
        self, steps: Sequence[Any], buffers: Sequence[Any], given: int, results: Sequence[Any], device: torch.device
    ) -> None:
        self.steps, self.buffers, self.given, self.device = steps, buffers, given, device
        self._slots = {id(buffer.untyped_storage()): slot for slot, buffer in enumerate(buffers) if buffer is not None}
        self.places = [[self._place(tensor) for tensor in step.tensors] for step in steps]
        self.results = [place and place.slot for place in map(self._place, results)]
        self.lifetimes: dict[int, Lifetime] = {}
        for index, used in enumerate(self.places):
            for slot in (place.slot for place in used if place):
                self.lifetimes[slot] = Lifetime(self.lifetimes.get(slot, (index,))[0], index)

    def part(self, indices: Sequence[int], results: Sequence[int]) -> "Script":
        """Some of the steps, with these slots as their results."""
        steps, buffers = [self.steps[index] for index in indices], self.buffers
        return Script(steps, buffers, self.given, [buffers[slot] for slot in results], self.device)

    def runner(self, *, allocates_first: bool) -> Runner:
        """A buffer lives from its first use, or from the first step, to its last use."""
        lines: list[Any] = [
            ([], step, [place[:2] if place else (None, 0) for place in used], used, [])
            for step, used in zip(self.steps, self.places, strict=True)
        ]
        for slot, (first, last) in self.lifetimes.items():
            if slot >= self.given:
                lines[0 if allocates_first else first][0].append((slot, self.allocator(slot)))
            if slot not in self.results:
                lines[last][-1].append(slot)
        return _replaying(lines, len(self.buffers) - self.given, self.results, self.device)

    def allocator(self, slot: int) -> Callable[[], Tensor]:
        return internals.allocator(self.buffers[slot], self.device)

    def slot(self, tensor: Tensor) -> int:
        slot = self._slots.get(id(tensor.untyped_storage()))
        assert slot is not None and tensor.dtype == self.buffers[slot].dtype, "a planner may only view its own buffers"
        return slot

    def _place(self, tensor: Tensor | None) -> Place | None:
        if tensor is None:
            return None
        slot = self.slot(tensor)
        offset = int(tensor.storage_offset() - self.buffers[slot].storage_offset())
        view = None if tensor is self.buffers[slot] else (tensor.shape, tensor.stride(), offset)
        return Place(slot, offset * tensor.itemsize, view)


def is_ready(index: int | None) -> bool:
    """Whether this thread can launch on that GPU. Without one there is nothing to prepare."""
    return index is None or (internals.current_device() == index and hasattr(_threads, "has_context"))


def _replaying(lines: Sequence[Any], new_count: int, results: Sequence[int | None], device: torch.device) -> Runner:
    room, index = [None] * new_count, device.index if device.type == "cuda" else None
    current_stream, has_hooks = internals.current_stream, internals.launch_hooks()

    def run(held: list[Any]) -> list[Any]:
        if not is_ready(index):
            with torch.cuda.device(index):
                bind_context()
                return run(held)
        stream = None if index is None or recordings or has_hooks() else current_stream(index)
        held += room
        for fresh, step, offsets, places, spent in lines:
            for slot, allocate in fresh:
                held[slot] = allocate()
            if stream is None or step.direct is None:
                step(*[place and place.within(held[place.slot]) for place in places])
            else:
                step.direct(stream, [None if slot is None else held[slot].data_ptr() + at for slot, at in offsets])
            for slot in spent:
                held[slot] = None
        return [None if slot is None else held[slot] for slot in results]

    return run

"""One allocation for a script's inner buffers. Those whose lifetimes do not meet share memory."""

import bisect
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from trinorm.runtime import internals
from trinorm.runtime.plan.replay import Lifetime, Place, Script
from trinorm.runtime.sizes import round_up

_ALIGNMENT = 512  # that of torch's allocator


class Address(NamedTuple):
    base: int  # an index into `held`
    offset: int


class Workspace:
    """The script's steps, on `held`: the tensors of the `outer` slots and then the allocation."""

    def __init__(self, script: Script, outer: Sequence[int]) -> None:
        self.steps, self.device, self._script = script.steps, script.device, script
        self._homes = {slot: Address(base, 0) for base, slot in enumerate(outer)}
        inner = {slot: lifetime for slot, lifetime in script.lifetimes.items() if slot not in self._homes}
        starts, self.size = lay_out({slot: script.buffers[slot].nbytes for slot in inner}, inner)
        self._homes |= {slot: Address(len(outer), start) for slot, start in starts.items()}
        self.addresses = [[place and self._address(place) for place in used] for used in script.places]
        self.allocate = internals.allocator(torch.empty(self.size, dtype=torch.uint8, device="meta"), self.device)

    def run(self, indices: Iterable[int], stream: int | None, held: Sequence[Any], bases: Sequence[Any]) -> None:
        """These steps, singly. `bases` are the addresses of `held`. Without a stream, kernels take Triton's way."""
        for index in indices:
            step = self.steps[index]
            if stream is None or step.direct is None:
                step(*[place and self._tensor(place, held) for place in self._script.places[index]])
            else:
                step.direct(stream, [each and bases[each[0]] + each[1] for each in self.addresses[index]])

    def _address(self, place: Place) -> Address:
        base, start = self._homes[place.slot]
        return Address(base, start + place.bytes)

    def _tensor(self, place: Place, held: Sequence[Any]) -> Tensor:
        (base, start), like = self._homes[place.slot], self._script.buffers[place.slot]
        if base < len(held) - 1:
            return place.within(held[base])
        return place.within(held[base].view(like.dtype).as_strided(like.shape, like.stride(), start // like.itemsize))


def lay_out(sizes: Mapping[int, int], lifetimes: Mapping[int, Lifetime]) -> tuple[dict[int, int], int]:
    """Each buffer's start, and the bytes for all. Each takes the first gap that those alive at its first use leave."""
    starts: dict[int, int] = {}
    alive: list[tuple[int, int, int]] = []  # start, end and last step, in order
    total = 0
    for slot in sorted(sizes, key=lambda slot: (lifetimes[slot].first, -sizes[slot])):
        (first, last), size, start = lifetimes[slot], round_up(sizes[slot], _ALIGNMENT), 0
        alive = [other for other in alive if other[2] >= first]
        for other_start, other_end, _ in alive:
            if start + size <= other_start:
                break
            start = other_end
        bisect.insort(alive, (start, start + size, last))
        starts[slot], total = start, max(total, start + size)
    return starts, total


def addresses_of(held: Iterable[Tensor]) -> list[int]:
    return [*map(Tensor.data_ptr, held)]

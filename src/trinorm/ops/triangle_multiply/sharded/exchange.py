"""Moves planes from row shards to channel shards and back, a group at a time, while the products run.

Each channel of each batch entry is one N × N *matrix*. A rank starts with its rows of every matrix, as planes
`[matrices, rows, columns]` whose rows are not padded, and multiplies a few whole matrices of each group.

What a rank sends is then already in the order of its receivers. If it takes one matrix of a group, what it receives is
that matrix, row after row. So large matrices travel without any copy. Small ones go several to a rank, to save
collectives, and are copied into order.
"""

from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from trinorm.ops.sharding.ranks import Ranks, shard_sizes
from trinorm.ops.triangle_multiply.planes import LENGTH_MULTIPLE
from trinorm.runtime.sizes import round_up

# Between H100s, about as much as travels in the time that the host needs to start a collective and wait for it.
MESSAGE_BYTES = 32 << 20
# With fewer groups, little would overlap, and their buffers would outgrow a rank's share of a pair tensor.
_FEWEST_GROUPS = 10
# One group travels while another is multiplied.
_SLOTS = 2


class _Group(NamedTuple):
    slot: int
    matrices: slice
    own: slice  # this rank's part of them, counted among all that it multiplies
    sizes_by_rows: list[int]  # for each rank, the elements in its matrices and our rows
    sizes_by_channels: list[int]  # and in our matrices and its rows


class Exchange:
    """The schedule. It depends on the whole problem alone, so all ranks start the same collectives in turn."""

    def __init__(self, ranks: Ranks, matrices: int, dtype: torch.dtype, device: torch.device) -> None:
        length, peers = sum(ranks.rows), len(ranks.rows)
        self.ranks, self.length, self.dtype, self.device = ranks, length, dtype, device
        self.columns = round_up(length, LENGTH_MULTIPLE)
        fitting = MESSAGE_BYTES // max(self.columns**2 * dtype.itemsize, 1)
        # How many matrices each rank takes of a full group.
        self.depth = max(min(fitting, matrices // (_FEWEST_GROUPS * peers)), 1)
        self.groups: list[_Group] = []
        self.own_count = 0
        step = self.depth * peers
        for index, start in enumerate(range(0, matrices if length else 0, step)):
            counts = shard_sizes(min(step, matrices - start), peers)
            own = counts[ranks.rank]
            by_rows = [count * ranks.rows[ranks.rank] * self.columns for count in counts]
            by_channels = [own * rows * self.columns for rows in ranks.rows]
            place = slice(self.own_count, self.own_count + own)
            self.groups.append(_Group(index % _SLOTS, slice(start, start + step), place, by_rows, by_channels))
            self.own_count += own

    def new_matrices(self, count: int) -> Tensor:
        """Planes of whole matrices. No rank sends the rows that pad them."""
        matrices = torch.empty((count, 1, self.columns, self.columns), dtype=self.dtype, device=self.device)
        if self.columns > self.length:
            matrices[:, :, self.length :].zero_()
        return matrices

    def run(
        self,
        multiply: Callable[..., None],
        sources: Sequence[Tensor],
        targets: Sequence[Tensor],
        kept: Sequence[Tensor] | None = None,
    ) -> None:
        """For each group: gather `sources`, call `multiply(own, *sources, *targets)` on matrices, spread `targets`.

        A target may be one of the sources. `kept` has `own_count` matrices for each source, to gather into; `own` is
        the group's slice of those.
        """
        inbound = [_Lane(self, source, kept[index] if kept else None) for index, source in enumerate(sources)]
        outbound = [_Lane(self, target, None) for target in targets]
        for group in self.groups[:_SLOTS]:
            for lane in inbound:
                lane.start_gathering(group)
        for index, group in enumerate(self.groups):
            matrices = [lane.gathered(group) for lane in inbound] + [lane.vacated(group) for lane in outbound]
            if group.own.stop > group.own.start:
                multiply(group.own, *matrices)
            for lane in outbound:
                lane.start_spreading(group)
            if index + _SLOTS < len(self.groups):
                for lane in inbound:
                    lane.start_gathering(self.groups[index + _SLOTS])
        for lane in outbound:
            for slot in range(_SLOTS):
                lane.wait(slot)


class _Lane:
    """The buffers and the collectives under way between one tensor's row shard and its whole matrices."""

    def __init__(self, exchange: Exchange, planes: Tensor, kept: Tensor | None) -> None:
        self._exchange, self._planes, self._kept = exchange, planes.flatten(0, 1), kept
        self._pending: dict[int, Any] = {}
        depth, slots = exchange.depth, min(_SLOTS, len(exchange.groups), exchange.own_count)
        self._slots = exchange.new_matrices(slots * depth if kept is None else 0)
        self._messages = planes.new_empty((slots, depth * exchange.length * exchange.columns if depth > 1 else 0))

    def start_gathering(self, group: _Group) -> None:
        self._pending[group.slot] = self._exchange.ranks.start_all_to_all(
            self._message(group), self._planes[group.matrices].view(-1), group.sizes_by_channels, group.sizes_by_rows
        )

    def gathered(self, group: _Group) -> Tensor:
        self.wait(group.slot)
        for ordered, received in self._pieces(group):
            ordered.copy_(received)
        return self._matrices(group)

    def vacated(self, group: _Group) -> Tensor:
        self.wait(group.slot)
        return self._matrices(group)

    def start_spreading(self, group: _Group) -> None:
        for ordered, sent in self._pieces(group):
            sent.copy_(ordered)
        self._pending[group.slot] = self._exchange.ranks.start_all_to_all(
            self._planes[group.matrices].view(-1), self._message(group), group.sizes_by_rows, group.sizes_by_channels
        )

    def wait(self, slot: int) -> None:
        if slot in self._pending:
            self._pending.pop(slot).wait()

    def _matrices(self, group: _Group) -> Tensor:
        if self._kept is not None:
            return self._kept[group.own]
        first = group.slot * self._exchange.depth
        return self._slots[first : first + group.own.stop - group.own.start]

    def _message(self, group: _Group) -> Tensor:
        """This rank's matrices as they travel: for each rank in turn, its rows of them all."""
        space = self._messages[group.slot] if group.own.stop - group.own.start > 1 else self._matrices(group).view(-1)
        return space[: sum(group.sizes_by_channels)]

    def _pieces(self, group: _Group) -> Iterator[tuple[Tensor, Tensor]]:
        """The same values in the matrices and in their message, where those differ: the full shards, then the rest."""
        count = group.own.stop - group.own.start
        if count <= 1:
            return
        # Torch copies strided tensors an element at a time, so the widest elements are the fastest.
        matrices, message = self._matrices(group)[:, 0].view(torch.int64), self._message(group).view(torch.int64)
        length, rows, columns = self._exchange.length, self._exchange.ranks.rows[0], matrices.shape[-1]
        shards, rest = divmod(length, rows)
        full, last = message.split([shards * count * rows * columns, count * rest * columns])
        ordered = matrices[:, : length - rest].unflatten(1, (shards, rows)).transpose(0, 1)
        yield ordered, full.view(ordered.shape)
        if rest:
            yield matrices[:, length - rest : length], last.view(count, rest, columns)

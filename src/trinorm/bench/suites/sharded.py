"""One rank's share of a sharded update, on one card, beside the whole update.

The inputs repeat in such a way that all ranks would hold the same rows, and multiply the same matrices. What a rank
receives is then just what it sends. So a copy can stand in for each all-to-all, and the result can still be checked.
"""

from collections.abc import Iterator, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from trinorm.bench.case import Call, Case, Contest, Draw, Scale, Suite, relative_error
from trinorm.bench.report import Row
from trinorm.bench.suites.update_case import Update
from trinorm.bench.suites.update_definition import exact_entries, sampled_lines
from trinorm.ops.sharding.ranks import Ranks, shard_sizes
from trinorm.ops.triangle_multiply.api import TRIANGLE_MULTIPLY
from trinorm.ops.triangle_multiply.options import Options
from trinorm.ops.triangle_multiply.sharded.exchange import Exchange
from trinorm.ops.triangle_multiply.sharded.share import Share

_RANKS = (2, 4, 8)


class _MirroredRanks(Ranks):
    """The first of `count` ranks that are all alike. Like NCCL, it moves data on a stream of its own."""

    def __init__(self, length: int, count: int, device: torch.device) -> None:
        self.rank, self.rows = 0, shard_sizes(length, count)
        self._stream = torch.cuda.Stream(device) if device.type == "cuda" else None

    def start_all_to_all(self, received: Tensor, sent: Tensor, received_sizes: list[int], sent_sizes: list[int]) -> Any:
        if self._stream is None:
            done: torch.futures.Future[Tensor] = torch.futures.Future()
            done.set_result(received.copy_(sent))
            return done
        self._stream.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(self._stream):
            received.copy_(sent)
        return self._stream.record_event()


def _contest(update: Update, count: int, device: torch.device) -> Contest:
    ranks, rows = _MirroredRanks(update.length, count, device), update.length // count
    tile, weights, mask_tile = Update(rows, update.channels, update.hidden)._inputs(Draw(device))
    groups = Exchange(ranks, update.hidden, tile.dtype, device).groups
    channels = torch.arange(update.hidden, device=device)
    first_ranks = torch.cat([channels[group.matrices].view(count, -1)[0].repeat(count) for group in groups])
    weights = {name: w[first_ranks] if name.startswith(("left", "right")) else w for name, w in weights.items()}
    x, mask = tile.repeat(1, 1, count, 1), mask_tile.repeat(1, 1, count)

    lines, columns = sampled_lines(rows, device, 1), sampled_lines(update.length, device, 2)
    whole, whole_mask = x.repeat(1, count, 1, 1), mask.repeat(1, count, 1)
    exact = exact_entries(whole, weights, whole_mask, update.direction, lines, columns)
    options = Options(update.direction == "incoming", False, 1e-5, False, "bfloat16", x.dtype, False)

    def set_up() -> Call:
        inputs = dict.fromkeys(TRIANGLE_MULTIPLY.inputs) | {"x": x, "mask": mask, **weights}
        return lambda: Share(TRIANGLE_MULTIPLY, ranks, inputs, options).forward()

    return Contest({"trinorm": set_up}, lambda y: {"y": relative_error(y[:, lines][:, :, columns], exact)}, 3e-2)


def _cases(scale: Scale) -> Iterator[Case]:
    if scale == "tiny":
        updates = [Update(16, 16, 104)]  # with two ranks, the last group is a short one
    elif scale == "quick":
        updates = [Update(2048)]
    else:
        updates = [Update(length, direction=way) for length in (2048, 4096) for way in ("outgoing", "incoming")]
    for update in updates:
        whole = update.inference(["trinorm"], point=(str(update), 1))
        yield whole
        for count in _RANKS:
            build, point = partial(_contest, update, count), (str(update), count)
            yield Case(f"{update}, 1 of {count} ranks", build, point=point, pair_tensor=whole.pair_tensor)


def _summary(rows: Sequence[Row]) -> Iterator[str]:
    times = {row.point: time for row in rows if row.point and (time := row.cell("trinorm").time)}
    for (name, count), time in times.items():
        if count > 1 and (name, 1) in times:
            yield f"{name}: one of {count} ranks takes {time * count / times[name, 1]:.2f}× the whole's time / {count}."
    yield "A copy on the same device stands in for each all-to-all. No link between cards is measured."


SUITE = Suite("Triangle update, one rank's share", _cases, _summary, axis="ranks")

"""Runs a case: each contender is checked, and timed only if it is right."""

import contextlib
import gc
import math
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch

from trinorm.bench.case import Call, Case, Contender, Contest, WithShortRun
from trinorm.bench.interleave import Entrant, time_on_gpu, time_on_wall
from trinorm.bench.limits import limit_time
from trinorm.bench.report import Cell, Row
from trinorm.runtime.verify.timing import capturable_stream, release_cached_memory, wall_time


def measure(case: Case, device: torch.device, announce: Callable[[str], None] = lambda contender: None) -> Row:
    """`announce` is told when each contender starts."""
    row = Row(case.name, [], None, sum(stage.bytes for stage in case.stages), case.point, case.pair_tensor)
    on_gpu = device.type == "cuda"
    preparation = Cell("trinorm")
    with capturable_stream() if on_gpu else contextlib.nullcontext(), preparation.noting_failure():
        if on_gpu and case.stages and case.clocks:
            row.limit_us = limit_time(case.stages, device)
        if on_gpu:
            # Otherwise a small input could settle in a large cached block, and crowd out the largest cases.
            release_cached_memory()
        contest = case.build(device)
        entrants: list[Entrant] = []
        for name, contender in contest.contenders.items():
            cell = Cell(name)
            if on_gpu or cell.is_ours or name == "eager":
                announce(name)
                row.cells.append(cell)
                with cell.noting_failure():
                    entrants += _qualified(cell, contender, contest, on_gpu)
        if entrants and "gpu" in case.clocks and on_gpu:
            time_on_gpu(entrants)
        if entrants and ("wall" in case.clocks or (case.clocks and not on_gpu)):
            time_on_wall(entrants)
    if preparation.status != "ok":
        preparation.note = f"while preparing the case: {preparation.note or preparation.status}"
        row.cells.append(preparation)
    return row


def _qualified(cell: Cell, contender: Contender, contest: Contest, on_gpu: bool) -> list[Entrant]:
    """The contender, ready to be timed, or nothing if its result is wrong."""
    offered, set_up_us = _timed(contender)
    judged, call = offered if isinstance(offered, WithShortRun) else (offered, offered)
    # What a short run leaves allocated, such as a CUDA graph's buffers, belongs to the long call's peak.
    before = _held_bytes() if on_gpu and isinstance(offered, WithShortRun) else None
    result, first_call_us = _timed(judged)
    errors, cell.first_us = contest.errors(result), set_up_us + first_call_us
    del result
    cell.errors = {name: error if math.isfinite(error) else None for name, error in errors.items()}
    if wrong := [f"{name} {error:.1e}" for name, error in errors.items() if not error <= contest.tolerance]:
        cell.status, cell.note = "wrong", f"error above {contest.tolerance:g} in {', '.join(wrong)}"
        return []
    # A second call, because the first also allocates workspaces and whatever a peer needs to tune itself.
    result, microseconds = _timed_with_memory(cell, call, before) if on_gpu else _timed(call)
    cell.parts_us = dict(contest.parts(result))
    return [Entrant(cell, call, microseconds)]


def _timed(call: Call) -> tuple[Any, float]:
    returned: list[Any] = []
    microseconds = wall_time(lambda: returned.append(call()))
    return returned[0], microseconds


def _timed_with_memory(cell: Cell, call: Call, before: int | None) -> tuple[Any, float]:
    held = _held_bytes()
    before = held if before is None else before
    torch.cuda.reset_peak_memory_stats()
    result, microseconds = _timed(call)
    tensors = list(_tensors_in(result))
    cell.peak_bytes = _requested_bytes("peak") - before
    if any(tensor.grad_fn for tensor in tensors):
        cell.kept_bytes = max(_requested_bytes("current") - before - sum(tensor.nbytes for tensor in tensors), 0)
    return result, microseconds


def _held_bytes() -> int:
    # Garbage from the last call must not be freed during the next. A full collection would take longer than the timing.
    gc.collect(1)
    return _requested_bytes("current")


def _requested_bytes(statistic: str) -> int:
    # Not "allocated", which counts the slack in whichever cached blocks happen to be reused.
    return int(torch.cuda.memory_stats()[f"requested_bytes.all.{statistic}"])


def _tensors_in(result: Any) -> Iterator[torch.Tensor]:
    if isinstance(result, torch.Tensor):
        yield result
    elif isinstance(result, Mapping | list | tuple):
        for member in result.values() if isinstance(result, Mapping) else result:
            yield from _tensors_in(member)

"""Runs a case: each contender is checked, and timed only if it is right."""

import contextlib
import gc
import math
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch

from trinorm.bench.case import Call, Case, Contender, Contest, Rehearsed
from trinorm.bench.limits import limit_time
from trinorm.bench.report import Cell, Row
from trinorm.bench.turns import Entrant, time_on_gpu, time_on_wall
from trinorm.runtime.timing import capturable_stream, wall_time


def measure(case: Case, device: torch.device, announce: Callable[[str], None] = lambda contender: None) -> Row:
    """`announce` is told when each contender starts."""
    row = Row(case.name, [], None, sum(stage.bytes for stage in case.stages), case.point, case.pair_tensor)
    on_gpu = device.type == "cuda"
    preparation = Cell("trinorm")
    with capturable_stream() if on_gpu else contextlib.nullcontext(), preparation.noting_failure():
        if on_gpu and case.stages and case.clocks:
            row.limit_us = limit_time(case.stages, device)
        # Otherwise a small input could settle in a large cached block, and crowd out the largest cases.
        torch.cuda.empty_cache()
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
    offered = contender()
    judged, call = offered if isinstance(offered, Rehearsed) else (offered, offered)
    errors = contest.errors(judged())
    cell.errors = {name: error if math.isfinite(error) else None for name, error in errors.items()}
    if wrong := [f"{name} {error:.1e}" for name, error in errors.items() if not error <= contest.tolerance]:
        cell.status, cell.note = "wrong", f"error above {contest.tolerance:g} in {', '.join(wrong)}"
        return []
    # A second call, because the first also allocates workspaces and whatever a peer needs to tune itself.
    return [Entrant(cell, call, _time_with_memory(cell, call) if on_gpu else wall_time(call))]


def _time_with_memory(cell: Cell, call: Call) -> float:
    def requested(statistic: str) -> int:
        # Not "allocated", which counts the slack in whichever cached blocks happen to be reused.
        return int(torch.cuda.memory_stats()[f"requested_bytes.all.{statistic}"])

    # Garbage that is collected during the call would be subtracted from its figures.
    gc.collect(1)
    torch.cuda.reset_peak_memory_stats()
    before = requested("current")
    returned: list[Any] = []
    microseconds = wall_time(lambda: returned.append(call()))
    results = list(_tensors_in(returned))
    cell.peak_bytes = requested("peak") - before
    if any(result.grad_fn for result in results):
        cell.kept_bytes = max(requested("current") - before - sum(result.nbytes for result in results), 0)
    return microseconds


def _tensors_in(result: Any) -> Iterator[torch.Tensor]:
    if isinstance(result, torch.Tensor):
        yield result
    elif isinstance(result, Mapping | list | tuple):
        for member in result.values() if isinstance(result, Mapping) else result:
            yield from _tensors_in(member)

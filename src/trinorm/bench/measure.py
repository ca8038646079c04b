"""Runs a case: each contender is checked, and timed only if it is right."""

import contextlib
import gc
import math
from collections.abc import Callable, Iterator, Sequence

import torch
from torch.utils._pytree import tree_leaves

from trinorm.bench.case import Call, Case, Clock, Contest
from trinorm.bench.limits import limit_time
from trinorm.bench.report import Cell, Row
from trinorm.runtime.timing import capturable_stream, gpu_time, wall_time


def measure(case: Case, device: torch.device, announce: Callable[[str], None] = lambda contender: None) -> Row:
    """`announce` is told when each contender starts."""
    row = Row(case.name, [], None, sum(stage.bytes for stage in case.stages), case.point, case.pair_tensor)
    on_gpu = device.type == "cuda"
    preparation = Cell("trinorm")
    with capturable_stream() if on_gpu else contextlib.nullcontext(), _noting_failure(preparation):
        if on_gpu and case.stages and case.clocks:
            row.limit_us = limit_time(case.stages, device)
        # Otherwise a small input could settle in a large cached block, and crowd out the largest cases.
        torch.cuda.empty_cache()
        contest = case.build(device)
        for name, contender in contest.contenders.items():
            cell = Cell(name)
            if on_gpu or cell.is_ours or name == "eager":
                announce(name)
                row.cells.append(cell)
                with _noting_failure(cell):
                    _check_and_time(cell, contender(), contest, case.clocks, on_gpu)
    if preparation.status != "ok":
        preparation.note = f"while preparing the case: {preparation.note or preparation.status}"
        row.cells.append(preparation)
    return row


def _check_and_time(cell: Cell, call: Call, contest: Contest, clocks: Sequence[Clock], on_gpu: bool) -> None:
    errors = contest.errors(call())
    cell.errors = {name: error if math.isfinite(error) else None for name, error in errors.items()}
    if wrong := [f"{name} {error:.1e}" for name, error in errors.items() if not error <= contest.tolerance]:
        cell.status, cell.note = "wrong", f"error above {contest.tolerance:g} in {', '.join(wrong)}"
        return
    if on_gpu:
        # A second call, because the first also allocates workspaces and whatever a peer needs to tune itself.
        cell.peak_bytes, cell.kept_bytes = _memory_of(call)
    if "wall" in clocks or (clocks and not on_gpu):
        cell.wall_us = wall_time(call, warm_up=False)
    if "gpu" in clocks and on_gpu:
        cell.gpu_us = gpu_time(call, warm_up=False)


def _memory_of(call: Call) -> tuple[int, int | None]:
    def requested(statistic: str) -> int:
        # Not "allocated", which counts the slack in whichever cached blocks happen to be reused.
        return int(torch.cuda.memory_stats()[f"requested_bytes.all.{statistic}"])

    # Garbage that is collected during the call would be subtracted from its figures.
    gc.collect(1)
    torch.cuda.reset_peak_memory_stats()
    before = requested("current")
    results = [leaf for leaf in tree_leaves(call()) if isinstance(leaf, torch.Tensor)]
    kept = requested("current") - before - sum(result.nbytes for result in results)
    return requested("peak") - before, max(kept, 0) if any(result.grad_fn for result in results) else None


@contextlib.contextmanager
def _noting_failure(cell: Cell) -> Iterator[None]:
    try:
        yield
    except torch.OutOfMemoryError:
        cell.status = "out of memory"
    except ModuleNotFoundError as error:
        cell.status, cell.note = "missing", str(error)
    except Exception as error:
        first_line = str(error).strip().partition("\n")[0]
        cell.status, cell.note = "failed", f"{type(error).__name__}: {first_line}"

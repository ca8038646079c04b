"""Tunes many buckets: their candidates compile in other processes while this one times those that are ready."""

import contextlib
import dataclasses
import functools
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future
from dataclasses import dataclass
from typing import Any

import torch

from trinorm.runtime.backend import KernelUnavailable, is_interpreting, triton_version
from trinorm.runtime.device import DeviceFacts
from trinorm.runtime.internals import on_fresh_thread
from trinorm.tuning.buckets import Bucket
from trinorm.tuning.compile_pool import KILLED, CompilePool
from trinorm.tuning.lookup import Choice
from trinorm.tuning.search import Ranking, Run, search
from trinorm.tuning.table import Entry, Gpu, Table, fields_of

Jobs = dict[Any, list["Future[str | None]"]]


@dataclass(frozen=True)
class Task:
    bucket: Bucket
    incumbent: Choice[Any]


@dataclass(frozen=True)
class Outcome:
    task: Task
    ranking: Ranking[Any] | None
    obstacle: str | None = None  # why there is no ranking

    @property
    def winner(self) -> Any:
        return self.ranking.winner if self.ranking else None

    @property
    def failure(self) -> str | None:
        if self.ranking is None:
            return self.obstacle
        if self.winner is None:
            cause = next(iter({**self.ranking.wrong, **self.ranking.skipped}.values()))
            return f"no configuration works: {cause}"
        return None

    def as_table(self, facts: DeviceFacts) -> Table:
        assert self.ranking is not None
        notes = {"us": round(self.ranking.microseconds[self.winner], 1)}
        bucket = self.task.bucket
        entry = Entry(bucket.tunable.name, fields_of(bucket.key), fields_of(self.winner), notes)
        return Table.of(Gpu.of(facts), str(triton_version()), [entry])


def tune(tasks: Sequence[Task], facts: DeviceFacts, finished: Callable[[Outcome], None]) -> None:
    """Call `finished` with each task's outcome as soon as it is known."""
    with contextlib.closing(CompilePool()) as pool:
        pending = on_fresh_thread(lambda: [_start_compiling(task, facts, pool) for task in tasks], facts.device)
        for task, jobs in zip(tasks, pending, strict=True):
            unbuildable = {config: cause for config, cause in _wait(jobs) if cause}
            finished(on_fresh_thread(functools.partial(_measure, task, facts, list(jobs), unbuildable), facts.device))
    torch.cuda.empty_cache()


def _start_compiling(task: Task, facts: DeviceFacts, pool: CompilePool) -> Jobs:
    """Every configuration to time, with the compilations that it waits for."""
    bucket = task.bucket
    jobs: Jobs = {config: [] for config in (task.incumbent.config, *bucket.tunable.candidates(bucket.key, facts))}
    for config in () if is_interpreting() else jobs:
        # Compiling ahead only saves time. Whatever goes wrong here is reported if it does so again on the GPU.
        with contextlib.suppress(Exception):
            jobs[config] = [pool.submit(launch) for launch in bucket.launches(config, facts)]
    return jobs


def _wait(jobs: Jobs) -> Iterator[tuple[Any, str | None]]:
    return ((config, job.result()) for config, its_jobs in jobs.items() for job in its_jobs)


def _measure(task: Task, facts: DeviceFacts, configs: Sequence[Any], unbuildable: dict[Any, str]) -> Outcome:
    if KILLED in unbuildable.values():
        return Outcome(task, None, KILLED)
    tried: list[Any] = [None]

    def prepare(config: Any) -> Run:
        tried.append(config)
        if config in unbuildable:
            raise KernelUnavailable(unbuildable[config])
        return trial.prepare(config)

    try:
        trial = task.bucket.trial(facts)
        return Outcome(task, search(dataclasses.replace(trial, prepare=prepare), configs, task.incumbent.config))
    except torch.OutOfMemoryError:
        return Outcome(task, None, "the GPU has too little free memory")
    except Exception as error:
        if not _still_works(facts.device):
            name, key = task.bucket.tunable.name, task.bucket.key
            raise RuntimeError(f"{name} faulted with {tried[-1]} while tuning {key}") from error
        return Outcome(task, None, f"{type(error).__name__}: {error}")


def _still_works(device: torch.device) -> bool:
    """After an illegal access, every CUDA call of the process fails."""
    try:
        torch.ones((), device=device).item()
    except RuntimeError:
        return False
    return True

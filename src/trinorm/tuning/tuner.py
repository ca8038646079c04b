"""Tunes many buckets: their candidates compile in other processes while this one times those that are ready."""

import contextlib
import dataclasses
import threading
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass
from typing import Any

import torch

from trinorm.runtime.backend import KernelUnavailable, is_interpreting, triton_version
from trinorm.runtime.device import DeviceFacts
from trinorm.runtime.launch import recording
from trinorm.tuning.compile_pool import CompilePool
from trinorm.tuning.lookup import Choice
from trinorm.tuning.search import Ranking, Run, search
from trinorm.tuning.table import Entry, Gpu, Table, fields_of
from trinorm.tuning.tunable import Tunable

Jobs = dict[Any, list["Future[str | None]"]]

_tuning_threads = threading.local()


@dataclass(frozen=True)
class Task:
    tunable: Tunable[Any, Any]
    key: Any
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
        entry = Entry(self.task.tunable.name, fields_of(self.task.key), fields_of(self.winner), notes)
        return Table.of(Gpu.of(facts), str(triton_version()), [entry])


def is_tuning_thread() -> bool:
    return hasattr(_tuning_threads, "marked")


def tune(tasks: Sequence[Task], facts: DeviceFacts, finished: Callable[[Outcome], None]) -> None:
    """Call `finished` with each task's outcome as soon as it is known."""
    # A thread of its own starts with none of the caller's state: no autocast, inference mode, default device,
    # checkpointing hooks, memory pool, or dispatch keys that a custom operation switched off.
    with (
        ThreadPoolExecutor(1, thread_name_prefix="trinorm-tune", initializer=_enter, initargs=(facts,)) as thread,
        contextlib.closing(CompilePool()) as pool,
    ):
        pending = [(task, thread.submit(_start_compiling, task, facts, pool).result()) for task in tasks]
        for task, jobs in pending:
            unbuildable = {config: cause for config, cause in _wait(jobs) if cause}
            finished(thread.submit(_measure, task, facts, list(jobs), unbuildable).result())
    torch.cuda.empty_cache()


def _enter(facts: DeviceFacts) -> None:
    _tuning_threads.marked = True
    # During a backward pass the caller is autograd's own thread for this GPU, which a trial must not wait for.
    torch.autograd.set_multithreading_enabled(False)
    if facts.device.type == "cuda":
        torch.cuda.set_device(facts.device)


def _start_compiling(task: Task, facts: DeviceFacts, pool: CompilePool) -> Jobs:
    """Every configuration to time, with the compilations that it waits for."""
    tunable, key = task.tunable, task.key
    configs = (task.incumbent.config, tunable.heuristic(key, facts), *tunable.candidates(key, facts))
    jobs: Jobs = {config: [] for config in configs}
    if is_interpreting():
        return jobs
    # Compiling ahead only saves time. Whatever goes wrong here is reported if it does so again on the GPU.
    with contextlib.suppress(Exception):
        trial = tunable.trial(key, dataclasses.replace(facts, device=torch.device("meta")))
        for config in jobs:
            with contextlib.suppress(KernelUnavailable), recording(run=False) as records:
                trial.prepare(config)()
                jobs[config] = [pool.submit(launch, pointers) for launch, pointers in records]
    return jobs


def _wait(jobs: Jobs) -> Iterator[tuple[Any, str | None]]:
    return ((config, job.result()) for config, its_jobs in jobs.items() for job in its_jobs)


def _measure(task: Task, facts: DeviceFacts, configs: Sequence[Any], unbuildable: dict[Any, str]) -> Outcome:
    tried: list[Any] = [None]

    def prepare(config: Any) -> Run:
        tried.append(config)
        if config in unbuildable:
            raise KernelUnavailable(unbuildable[config])
        return trial.prepare(config)

    try:
        trial = task.tunable.trial(task.key, facts)
        return Outcome(task, search(dataclasses.replace(trial, prepare=prepare), configs, task.incumbent.config))
    except torch.OutOfMemoryError:
        return Outcome(task, None, "the GPU has too little free memory")
    except Exception as error:
        if not _still_works(facts.device):
            raise RuntimeError(f"{task.tunable.name} faulted with {tried[-1]} while tuning {task.key}") from error
        return Outcome(task, None, f"{type(error).__name__}: {error}")


def _still_works(device: torch.device) -> bool:
    """After an illegal access, every CUDA call of the process fails."""
    try:
        torch.ones((), device=device).item()
    except RuntimeError:
        return False
    return True

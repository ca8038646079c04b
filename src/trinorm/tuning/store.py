"""What `Tunable.config` answers from: the tables as this process read them, and what it has tuned since."""

import functools
import threading
from collections.abc import Hashable
from typing import Any

import torch

from trinorm.runtime.backend import KernelUnavailable
from trinorm.runtime.device import DeviceFacts
from trinorm.runtime.plans import forget_plans, keep_no_plans_while
from trinorm.runtime.tracing import is_traced
from trinorm.tuning import storage
from trinorm.tuning.lookup import choose, read_sources
from trinorm.tuning.settings import Settings, read_settings, warn_if_results_are_ephemeral, warn_once
from trinorm.tuning.table import TableError
from trinorm.tuning.tunable import Config, Key, Tunable
from trinorm.tuning.tuner import Outcome, Task, is_tuning_thread, tune

# Two searches at once would disturb each other's timings.
_one_search = threading.Lock()


def look_up(tunable: Tunable[Key, Config], key: Key, facts: DeviceFacts) -> Config:
    settings = read_settings()
    if not facts.is_gpu:
        return tunable.heuristic(key, facts)
    return _store(settings, facts).config(tunable, key)


def forget_tables() -> None:
    """Make later calls read the tables again."""
    _store.cache_clear()
    forget_plans()


class _Store:
    """One GPU's configurations under one set of environment variables."""

    def __init__(self, settings: Settings, facts: DeviceFacts) -> None:
        self._settings, self._facts = settings, facts
        self._may_tune = settings.mode != "off" and facts.device.type != "meta"
        self._sources = read_sources(settings, facts)
        self._settled: dict[Hashable, Any] = {}
        self._broken: dict[Hashable, str] = {}

    def config(self, tunable: Tunable[Key, Config], key: Key) -> Config:
        bucket = (tunable.name, key)
        config = self._settled.get(bucket)
        if config is not None:
            return config
        choice = choose(tunable, key, self._facts, self._sources)
        if not self._may_tune or choice.origin == "user":
            self._settled[bucket] = choice.config
            return choice.config
        if bucket not in self._broken:
            if _must_not_tune():
                # A kept plan would never ask again, and the bucket would stay untuned for good.
                keep_no_plans_while(_must_not_tune)
                return choice.config
            with _one_search:
                self._tune(tunable, key)
        if bucket in self._broken:
            raise KernelUnavailable(self._broken[bucket])
        return self._settled[bucket]

    def _tune(self, tunable: Tunable[Key, Config], key: Key) -> None:
        # Another process may have tuned these buckets since the tables were read.
        self._sources = read_sources(self._settings, self._facts)
        tasks = []
        for each in dict.fromkeys([key, *tunable.buckets(key)] if self._settings.mode == "aot" else [key]):
            bucket = (tunable.name, each)
            if bucket in self._settled or bucket in self._broken:
                continue
            choice = choose(tunable, each, self._facts, self._sources)
            if choice.origin == "user" or not tunable.candidates(each, self._facts):
                self._settled[bucket] = choice.config
            else:
                tasks.append(Task(tunable, each, choice))
        if tasks:
            warn_if_results_are_ephemeral(self._settings)
            tune(tasks, self._facts, self._keep)

    def _keep(self, outcome: Outcome) -> None:
        task = outcome.task
        bucket = (task.tunable.name, task.key)
        if outcome.ranking is None:
            warn_once(f"trinorm left some sizes of {task.tunable.name} untuned: {outcome.failure}")
            self._settled[bucket] = task.incumbent.config
        elif outcome.winner is None:
            self._broken[bucket] = f"{task.tunable.name} for {task.key}: {outcome.failure}"
        else:
            self._settled[bucket] = outcome.winner
            self._save(outcome)

    def _save(self, outcome: Outcome) -> None:
        folder = self._settings.folder_if_any
        if folder is None:
            return
        try:
            storage.merge(folder, [outcome.as_table(self._facts)])
        except TableError as error:
            storage.warn_of_unusable(error)
        except OSError as error:
            cause = error.strerror or error
            warn_once(f"trinorm cannot save tuning results in {folder}, so they serve this process alone: {cause}")


_store = functools.cache(_Store)


def _must_not_tune() -> bool:
    is_capturing = torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing()
    return is_capturing or is_traced() or is_tuning_thread()

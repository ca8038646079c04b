"""Each kernel's configuration: from the tables as this process read them, and from what it has tuned since."""

import functools
import threading
from collections.abc import Hashable
from typing import Any

from trinorm.runtime.backend import KernelUnavailable
from trinorm.runtime.device import DeviceFacts
from trinorm.runtime.plan.cache import forget_plans
from trinorm.runtime.plan.record import Plan
from trinorm.runtime.signals import raise_if_interruption
from trinorm.runtime.torch.tracing import is_capturing, is_traced
from trinorm.tuning import storage
from trinorm.tuning.buckets import buckets_of
from trinorm.tuning.lookup import choose, read_sources
from trinorm.tuning.settings import Settings, read_settings, warn_if_results_are_ephemeral, warn_once
from trinorm.tuning.table import TableError
from trinorm.tuning.tunable import Config, Key, Tunable
from trinorm.tuning.tuner import Outcome, Task, tune

# Two searches at once would disturb each other's timings.
_one_search = threading.Lock()


def configure(plan: Plan, tunable: Tunable[Key, Config], key: Key) -> Config:
    """The configuration with which this plan launches the kernel."""
    if (tunable, key) not in plan.configs:
        settings, facts = read_settings(), plan.facts
        config = _store(settings, facts).config(plan, tunable, key) if facts.is_gpu else None
        plan.configs[tunable, key] = config or choose(tunable, key, facts, ()).config
    return plan.configs[tunable, key]  # type: ignore[no-any-return]


def forget_tables() -> None:
    """Make later calls read the tables again."""
    _store.cache_clear()
    forget_plans()


class _Store:
    """One GPU's configurations under one set of environment variables."""

    def __init__(self, settings: Settings, facts: DeviceFacts) -> None:
        self._settings, self._facts = settings, facts
        self._sources = read_sources(settings, facts)
        self._settled: dict[Hashable, Any] = {}
        self._broken: dict[Hashable, str] = {}

    def config(self, plan: Plan, tunable: Tunable[Key, Config], key: Key) -> Config:
        identity = (tunable.name, key)
        if identity in self._settled:
            return self._settled[identity]  # type: ignore[no-any-return]
        choice = choose(tunable, key, self._facts, self._sources)
        if self._settings.mode == "off" or choice.origin == "user":
            self._settled[identity] = choice.config
        # The plans of trials have nothing to tune on, so one search never starts another.
        elif plan.similar and identity not in self._broken:
            if is_capturing() or is_traced():
                # A kept plan would never ask again, and the bucket would stay untuned for good.
                plan.is_provisional = True
            else:
                with _one_search:
                    self._tune(plan, tunable, key)
        if plan.similar and identity in self._broken:
            raise KernelUnavailable(self._broken[identity])
        return self._settled.get(identity, choice.config)  # type: ignore[no-any-return]

    def _tune(self, plan: Plan, tunable: Tunable[Key, Config], key: Key) -> None:
        assert plan.similar is not None
        # Another process may have tuned these buckets since the tables were read.
        self._sources = read_sources(self._settings, self._facts)
        tasks = []
        for bucket in buckets_of(plan.similar(), self._facts, plan.backend):
            identity = (tunable.name, bucket.key)
            is_wanted = bucket.tunable is tunable and (bucket.key == key or self._settings.mode == "aot")
            if is_wanted and identity not in self._settled and identity not in self._broken:
                tasks.append(Task(bucket, choose(tunable, bucket.key, self._facts, self._sources)))
        if tasks:
            warn_if_results_are_ephemeral(self._settings)
            tune(tasks, self._facts, self._keep)

    def _keep(self, outcome: Outcome) -> None:
        task = outcome.task
        name, key = task.bucket.tunable.name, task.bucket.key
        if outcome.ranking is None:
            warn_once(f"trinorm left some sizes of {name} untuned: {outcome.failure}")
            self._settled[name, key] = task.incumbent.config
        elif outcome.winner is None:
            self._broken[name, key] = f"{name} for {key}: {outcome.failure}"
        else:
            self._settled[name, key] = outcome.winner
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
            raise_if_interruption(error)
            cause = error.strerror or error
            warn_once(f"trinorm cannot save tuning results in {folder}, so they serve this process alone: {cause}")


_store = functools.cache(_Store)

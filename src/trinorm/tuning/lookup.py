"""Which stored entry serves a kernel on a GPU."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Generic

from trinorm.runtime.backend import CannotServe
from trinorm.runtime.device import DeviceFacts
from trinorm.tuning import storage
from trinorm.tuning.settings import Settings
from trinorm.tuning.table import Entry, Gpu, Table, entry_id, fields_of
from trinorm.tuning.tunable import Config, Key, Tunable


@dataclass(frozen=True)
class Source:
    origin: str  # "user" or "shipped" for this very GPU's table, "nearest" for another GPU's
    path: Path
    table: Table


@dataclass(frozen=True)
class Choice(Generic[Config]):
    config: Config
    source: Source | None  # None for the heuristic's choice

    @property
    def origin(self) -> str:
        return self.source.origin if self.source else "heuristic"


def read_sources(settings: Settings, facts: DeviceFacts | None) -> list[Source]:
    """The tables that serve a GPU, in the order of look-up. Without a GPU, every table."""
    if settings.ignore_tables:
        return []
    sources = [
        Source(origin, path, table)
        for origin, folder in (("user", settings.folder_if_any), ("shipped", storage.SHIPPED_FOLDER))
        for path, table in storage.read_folder(folder, facts.arch if facts else None).items()
    ]
    if facts is None:
        return sources
    gpu = Gpu.of(facts)
    own = [source for source in sources if source.path.name == gpu.file_name]
    others = [Source("nearest", source.path, source.table) for source in sources if source.path.name != gpu.file_name]
    # One GPU's two tables may differ a little in their facts, and the user's must still come first.
    distances = {source.path.name: _distance(gpu, source.table.gpu) for source in others}
    return own + sorted(others, key=lambda source: distances[source.path.name])


def choose(tunable: Tunable[Key, Config], key: Key, facts: DeviceFacts, sources: Sequence[Source]) -> Choice[Config]:
    wanted = entry_id(tunable.name, fields_of(key))
    for source in sources:
        entry = source.table.entries.get(wanted)
        config = fitting_config(tunable, key, facts, entry) if entry else None
        if config is not None:
            return Choice(config, source)
    candidates = tunable.candidates(key, facts)
    if not candidates:
        raise CannotServe(f"no configuration of {tunable.name} fits the card's registers and shared memory for {key}")
    return Choice(candidates[0], None)


def fitting_config(tunable: Tunable[Key, Config], key: Key, facts: DeviceFacts, entry: Entry) -> Config | None:
    """A stored entry only selects among the kernel's own configurations, so no value from a file reaches a kernel."""
    return next((config for config in tunable.candidates(key, facts) if fields_of(config) == entry.config), None)


def _distance(gpu: Gpu, other: Gpu) -> float:
    pairs = ((gpu.sm_count, other.sm_count), (gpu.memory, other.memory), (gpu.bandwidth, other.bandwidth))
    return sum(abs(math.log(ours / theirs)) for ours, theirs in pairs if ours and theirs)

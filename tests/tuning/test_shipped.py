"""The tables in the package, and what the store needs from every real tunable."""

import dataclasses

import pytest
from support.targets import TARGETS

from trinorm.cli.common import all_tunables
from trinorm.runtime.backend import device_obstacle
from trinorm.runtime.device import device_facts
from trinorm.tuning import search
from trinorm.tuning.lookup import fitting_config
from trinorm.tuning.storage import SHIPPED_FOLDER
from trinorm.tuning.table import Entry, Gpu, Table, fields_of, format_table, read_table

TUNABLES = {tunable.name: tunable for tunable in all_tunables()}
SHIPPED = sorted(SHIPPED_FOLDER.glob("*.json"))
H100 = TARGETS["sm_90"]


def test_kernel_names_are_unique():
    assert len(TUNABLES) == len(all_tunables())


@pytest.mark.parametrize("name", TUNABLES)
def test_every_usual_key_survives_storage_and_is_among_its_buckets(name, tmp_path):
    tunable = TUNABLES[name]
    keys = [key for key in tunable.keys(None, None) if tunable.candidates(key, H100)]
    configs = [tunable.candidates(key, H100)[-1] for key in keys]
    entries = [Entry(name, fields_of(key), fields_of(config)) for key, config in zip(keys, configs, strict=True)]
    path = tmp_path / "table.json"
    path.write_text(format_table(Table.of(Gpu.of(H100), "3.6.0", entries)))
    stored = {tunable.key_type(**entry.key): entry for entry in read_table(path).entries.values()}
    assert [fitting_config(tunable, key, H100, stored[key]) for key in keys] == configs
    assert all(key in tunable.buckets(key) for key in keys)


@pytest.mark.parametrize("name", TUNABLES)
def test_each_kernels_trial_accepts_its_heuristic(name, device, monkeypatch):
    tunable, facts = TUNABLES[name], device_facts(device)
    if obstacle := device_obstacle(tunable.backend, facts):
        pytest.skip(obstacle)
    monkeypatch.setattr(search, "gpu_time", lambda run, **options: 1.0)
    key = (tunable.keys([64], None) or tunable.keys(None, None))[0]
    config = tunable.heuristic(key, facts)
    ranking = search.search(tunable.trial(key, facts), [config], config)
    assert (ranking.winner, ranking.wrong, ranking.skipped) == (config, {}, {})


@pytest.mark.parametrize("path", SHIPPED, ids=lambda path: path.stem)
def test_every_shipped_entry_fits_its_kernel(path):
    table = read_table(path)
    assert path.name == table.gpu.file_name
    facts = dataclasses.replace(TARGETS[table.gpu.arch], **fields_of(table.gpu))
    for entry in table.entries.values():
        tunable = TUNABLES[entry.kernel]
        assert fitting_config(tunable, tunable.key_type(**entry.key), facts, entry), f"tune again: {entry}"
    assert sum(each.stat().st_size for each in SHIPPED) < 300_000

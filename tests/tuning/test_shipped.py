"""The tables in the package, and what the store needs from every real kernel."""

import dataclasses
import functools
from pathlib import Path

import pytest
from support.targets import TARGETS

from trinorm.ops.registry import OPERATIONS
from trinorm.runtime.verify.random_pass import RandomPass
from trinorm.tuning.buckets import buckets_of, on_every_backend, usual_passes
from trinorm.tuning.lookup import fitting_config
from trinorm.tuning.storage import SHIPPED_FOLDER
from trinorm.tuning.table import Entry, Gpu, Table, entry_id, fields_of, format_table, read_table

SHIPPED = sorted(SHIPPED_FOLDER.glob("*.json"))
RELEASED = Path(__file__).parents[1] / "released" / "table.json"
H100 = TARGETS["sm_90"]
# The first release's configurations of these kernels are those of another design.
REDESIGNED = {"triangle.finish_backward", "triangle.project_backward"}


@pytest.fixture(autouse=True)
def compiling(monkeypatch):
    """The variable itself stays, or a kernel that is first imported here could never be interpreted."""
    monkeypatch.setattr("trinorm.runtime.backend.is_interpreting", lambda: False)


@functools.cache
def usual_buckets():
    return on_every_backend(usual_passes(OPERATIONS), H100)


def test_no_two_kernels_have_one_entry():
    assert len({(bucket.tunable.name, bucket.key) for bucket in usual_buckets()}) == len(usual_buckets())


def test_every_usual_key_survives_storage(tmp_path):
    configs = [bucket.tunable.candidates(bucket.key, H100)[-1] for bucket in usual_buckets()]
    pairs = list(zip(usual_buckets(), configs, strict=True))
    entries = [Entry(bucket.tunable.name, fields_of(bucket.key), fields_of(config)) for bucket, config in pairs]
    path = tmp_path / "table.json"
    path.write_text(format_table(Table.of(Gpu.of(H100), "3.6.0", entries)))
    stored = read_table(path).entries
    for bucket, config in pairs:
        entry = stored[entry_id(bucket.tunable.name, fields_of(bucket.key))]
        assert fitting_config(bucket.tunable, bucket.tunable.key_type(**entry.key), H100, entry) == config


def test_a_call_finds_its_own_bucket_among_those_like_it():
    for bucket in {bucket.tunable: bucket for bucket in usual_buckets()}.values():
        operation, call = bucket.random_pass.operation, bucket.random_pass.call(H100.device)
        like = operation.cases.like(call.given, call.options)
        passes = [RandomPass(operation, case, bucket.random_pass.is_backward) for case in like]
        assert bucket in buckets_of(passes, H100, bucket.backend)


@pytest.mark.parametrize("path", [*SHIPPED, RELEASED], ids=lambda path: path.stem)
def test_every_entry_of_the_shipped_tables_and_of_the_first_releases_fits_its_kernel(path):
    table = read_table(path)
    assert path == RELEASED or path.name == table.gpu.file_name
    facts = dataclasses.replace(TARGETS[table.gpu.arch], **fields_of(table.gpu))
    tunables = {bucket.tunable for bucket in usual_buckets()}
    for entry in table.entries.values():
        named = [tunable for tunable in tunables if tunable.name == entry.kernel]
        fits = any(fitting_config(each, each.key_type(**entry.key), facts, entry) for each in named)
        assert named and fits != (path == RELEASED and entry.kernel in REDESIGNED), entry
    assert sum(each.stat().st_size for each in SHIPPED) < 300_000

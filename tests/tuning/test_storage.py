"""Writing to a folder that other processes share."""

import json
import os
import signal
import subprocess
import sys
from pathlib import Path

import pytest
from support.toy_operation import Config, Key, card, stored_blocks, write_table

from trinorm.tuning import storage
from trinorm.tuning.table import Entry, Gpu, Table, TableError, fields_of

FACTS = card()
NOBODY = 65534

# One interpreter forks the eight writers, because each import of torch takes seconds.
WRITERS = """
import json, os, signal, sys
from pathlib import Path
from trinorm.tuning import storage
from trinorm.tuning.table import Entry, Gpu, Table

folder, gpu = Path(sys.argv[1]), Gpu(**json.loads(sys.argv[2]))

def die_with_half_written(descriptor):
    os.ftruncate(descriptor, os.fstat(descriptor).st_size // 2)
    os.kill(os.getpid(), signal.SIGKILL)

def write(writer):
    os.read(gate, 1)
    for index in range(12):
        if (writer, index) == (3, 5):
            os.fsync = die_with_half_written
        entry = Entry("toy.double", {"rows": 100 * writer + index}, {"block": writer})
        storage.merge(folder, [Table.of(gpu, "3.6.0", [entry])])

gate, opener = os.pipe()
children = []
for writer in range(8):
    children.append(os.fork())
    if not children[-1]:
        write(writer)
        os._exit(0)
os.write(opener, bytes(8))
statuses = {}
while len(statuses) < 8:
    if (folder / gpu.file_name).exists():
        json.loads((folder / gpu.file_name).read_bytes())
    child, status = os.waitpid(-1, os.WNOHANG)
    if child:
        statuses[child] = os.waitstatus_to_exitcode(status)
print(json.dumps([statuses[child] for child in children]))
"""


def table(facts, blocks):
    entries = [Entry("toy.double", fields_of(Key(rows)), fields_of(Config(block))) for rows, block in blocks.items()]
    return Table.of(Gpu.of(facts), "3.9.0", entries)


def test_eight_writers_lose_nothing_when_one_is_killed_mid_write(tmp_path):
    command = [sys.executable, "-c", WRITERS, tmp_path, json.dumps(fields_of(Gpu.of(FACTS)))]
    statuses = json.loads(subprocess.check_output(command, timeout=300))
    assert statuses == [0, 0, 0, -signal.SIGKILL, 0, 0, 0, 0]
    finished = {100 * writer + index: writer for writer in range(8) for index in range(5 if writer == 3 else 12)}
    assert stored_blocks(tmp_path, FACTS) == finished
    assert len(storage.read_folder(tmp_path)) == 1
    assert sorted(path.suffix for path in storage.clear(tmp_path)) == [".json", ".tmp"]


def test_a_merge_replaces_only_its_own_entries(tmp_path):
    path = write_table(tmp_path, FACTS, {1: 64, 2: 64})
    storage.merge(tmp_path, [table(FACTS, {2: 256}), table(FACTS, {3: 512})])
    assert stored_blocks(tmp_path, FACTS) == {1: 64, 2: 256, 3: 512}
    assert json.loads(path.read_text())["triton"] == "3.9.0"


@pytest.mark.parametrize("content", ['{"format": 1, "gpu": ', '{"format": 2}'], ids=["corrupt", "newer"])
def test_an_unusable_file_in_the_way_stops_the_whole_merge(tmp_path, content):
    path = write_table(tmp_path, FACTS, {})
    path.write_text(content)
    with pytest.raises(TableError, match=path.name):
        storage.merge(tmp_path, [table(card("other"), {1: 64}), table(FACTS, {1: 64})])
    assert list(tmp_path.glob("*.json*")) == [path]
    assert path.read_text() == content


def test_a_full_disk_leaves_the_old_table_and_nothing_else(tmp_path, monkeypatch):
    def full(descriptor):
        raise OSError(28, "No space left on device")

    path = write_table(tmp_path, FACTS, {1: 64})
    monkeypatch.setattr(os, "fsync", full)
    with pytest.raises(OSError, match="No space"):
        storage.merge(tmp_path, [table(FACTS, {1: 256})])
    assert stored_blocks(tmp_path, FACTS) == {1: 64}
    assert list(tmp_path.glob("*.json*")) == [path]


def test_a_read_only_folder_is_read(tmp_path, monkeypatch):
    name, user, here = write_table(tmp_path, FACTS, {1: 64}).name, os.geteuid(), Path(".")
    monkeypatch.chdir(tmp_path)
    tmp_path.chmod(0o555)
    os.seteuid(user or NOBODY)  # root may write anywhere
    try:
        assert list(storage.read_folder(here)) == [here / name]
        with pytest.raises(PermissionError):
            storage.check_writable(here, Gpu.of(FACTS))
    finally:
        os.seteuid(user)
        tmp_path.chmod(0o755)

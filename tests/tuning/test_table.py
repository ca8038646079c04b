"""The file format: what reads like a clean table, and what is refused with its cause."""

import json
import pathlib
import random

import pytest
from support.toy_operation import card, document

from trinorm.tuning.table import Gpu, TableError, format_export, format_table, read_export, read_table

# Every later release must read this.
FORMAT_1 = """{
 "format": 1,
 "gpu": {"name": "NVIDIA H100 80GB HBM3", "arch": "sm_90", "sm_count": 132, "memory": 85017624576, "bandwidth": 3352},
 "triton": "3.6.0",
 "kernels": {
  "toy.double": [
   {"key": {"rows": 4, "dtype": "bfloat16"}, "config": {"block": 64, "persistent": true}, "us": 12.5},
   {"key": {"rows": 16, "dtype": "bfloat16"}, "config": {"block": 256, "persistent": false}, "us": 20.1}
  ]
 }
}
"""


@pytest.fixture
def read(tmp_path):
    def read(content, reader=read_table):
        path = tmp_path / "table.json"
        path.write_bytes(content if isinstance(content, bytes) else content.encode())
        return reader(path)

    return read


def test_format_1_reads_and_is_written_back_unchanged(read):
    table = read(FORMAT_1)
    assert table.gpu == Gpu("NVIDIA H100 80GB HBM3", "sm_90", 132, 85017624576, 3352)
    assert table.gpu.file_name == "sm_90-nvidia-h100-80gb-hbm3-132sm.json"
    assert [(entry.key["rows"], entry.config["block"]) for entry in table.entries.values()] == [(4, 64), (16, 256)]
    assert format_table(table) == FORMAT_1


def test_an_export_and_a_single_table_both_import(read):
    table = read(FORMAT_1)
    assert read(format_export([table, table]), read_export) == [table, table]
    assert read(FORMAT_1, read_export) == [table]


@pytest.mark.parametrize(
    "content",
    [
        FORMAT_1.encode("utf-8-sig"),
        FORMAT_1.encode("utf-16"),
        FORMAT_1.replace("\n", "\r\n"),
        json.dumps(json.loads(FORMAT_1), sort_keys=True, indent="\t"),
        FORMAT_1.replace('"block": 64', '"block": 64.0').replace('"format": 1', '"format": 1.0'),
    ],
    ids=["byte-order mark", "UTF-16", "CRLF", "other key order", "whole floats"],
)
def test_an_edited_table_reads_like_a_clean_one(read, content):
    assert read(content) == read(FORMAT_1)


def test_a_users_own_notes_survive_a_rewrite(read):
    noted = FORMAT_1.replace('"us": 12.5', '"why": "größer"').replace('"format": 1,', '"format": 1, "owner": "lab",')
    rewritten = json.loads(format_table(read(noted).updated_by(read(json.dumps(document(card(), {1: 64}))))))
    assert rewritten["owner"] == "lab"
    assert [entry.get("why") for entry in rewritten["kernels"]["toy.double"]].count("größer") == 1


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        ("", "not valid JSON"),
        (FORMAT_1.replace("20.1}", "20.1},"), "not valid JSON: .* line"),
        (b"\xff\xfa\x80 binary", "not valid JSON"),
        ("[" * 200_000, "not valid JSON"),
        ("[]", "the table is \\[\\], expected an object"),
        ('{"format": 2, "layout": "new"}', "format 2, and this trinorm reads format 1"),
        ('{"name": "package"}', "format is missing"),
        (FORMAT_1.replace('"sm_90"', '"../../x"'), "gpu.arch is"),
        (FORMAT_1.replace("132", "-1"), "gpu.sm_count is -1"),
        (FORMAT_1.replace("H100", "\\u001b[2J"), "gpu.name is"),
        (FORMAT_1.replace('"block": 64', '"block": 6.4'), "block of the config in entry 1 of toy.double is 6.4"),
        (FORMAT_1.replace('"block": 256', '"block": [256]'), "block of the config in entry 2"),
        (FORMAT_1.replace('"block": 64', '"block": 64, "block": 32'), "'block' appears twice"),
        (FORMAT_1.replace('"rows": 16', '"rows": 4'), "entry 2 of toy.double repeats"),
    ],
    ids=lambda value: ascii(value[:24]),
)
def test_an_unusable_file_is_named_with_its_cause(read, content, cause):
    with pytest.raises(TableError, match=f"table.json .*{cause}"):
        read(content)


def test_a_file_over_16_mb_is_refused_unread(read, monkeypatch, tmp_path):
    assert read(FORMAT_1.ljust(16_000_000)) == read(FORMAT_1)
    path = tmp_path / "large.json"
    path.write_text(FORMAT_1.ljust(16_000_001))
    monkeypatch.setattr(pathlib.Path, "open", lambda *_: pytest.fail("the file was opened"))
    with pytest.raises(TableError, match="larger than 16 MB"):
        read_table(path)


def test_a_gpus_name_is_never_a_path():
    assert Gpu("../../etc/ü\\x", "sm_90", 1, 1, 1).file_name == "sm_90-etc-x-1sm.json"


def test_any_value_in_any_place_either_round_trips_or_is_refused(read):
    generator = random.Random(0)
    refused = 0
    for _ in range(300):
        table = node = json.loads(FORMAT_1)
        while True:
            place = generator.choice(list(node) if isinstance(node, dict) else range(len(node)))
            if not isinstance(node[place], dict | list) or generator.random() < 0.2:
                break
            node = node[place]
        node[place] = generator.choice([None, True, -1, 0, 7, 2.5, 10**30, "", "é", "\ud800", [], [1], {}, {"a": {}}])
        try:
            parsed = read(json.dumps(table))
        except TableError:
            refused += 1
        else:
            assert read(format_table(parsed)) == parsed
    assert 100 < refused < 290

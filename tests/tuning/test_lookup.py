"""Which configuration a kernel gets, with tuning off."""

import dataclasses
import json
import os

import pytest
import torch
from support.toy_operation import HEURISTIC_BLOCK, TUNABLE, Config, Key, card, configured, document, offer, write_table

from trinorm.runtime.device import device_facts

H100 = card("H100")
H200 = card("H200", memory=141 << 30, bandwidth=4814)


def blocks(facts, *rows):
    return [configured(Key(count), facts).block for count in rows]


def test_each_entry_comes_from_the_first_table_that_has_it(world):
    write_table(world.user, H100, {1: 64})
    write_table(world.shipped, H100, {1: 256, 2: 256})
    write_table(world.shipped, H200, {1: 512, 2: 512, 3: 512})
    assert blocks(H100, 1, 2, 3, 4) == [64, 256, 512, HEURISTIC_BLOCK]
    assert world.timed == []


@pytest.mark.parametrize(
    ("facts", "block"),
    [
        (card("H100 PCIe", sm_count=114, bandwidth=2039), 256),
        (card("GH200", memory=144 << 30, bandwidth=4900), 512),
        (card("clock unknown", memory=141 << 30, bandwidth=0), 512),
        (card("small slice", sm_count=16, memory=10 << 30, bandwidth=400), 64),
        (card("H100", arch="sm_100"), HEURISTIC_BLOCK),
    ],
)
def test_another_gpu_gets_the_nearest_table_of_its_architecture(world, facts, block):
    write_table(world.shipped, H100, {1: 256})
    write_table(world.shipped, H200, {1: 512})
    write_table(world.user, card("slice", sm_count=32, memory=20 << 30, bandwidth=800), {1: 64})
    assert blocks(facts, 1) == [block]


def test_the_users_entry_for_the_nearest_gpu_comes_before_the_shipped_one(world):
    write_table(world.shipped, H100, {1: 256})
    write_table(world.user, dataclasses.replace(H100, memory=79 << 30), {1: 64})
    assert blocks(card("H800"), 1) == [64]


def test_mixed_gpus_in_one_process_each_get_their_own(world):
    write_table(world.user, H100, {1: 256})
    write_table(world.user, H200, {1: 512})
    assert [blocks(facts, 1) for facts in (H100, H200, H100)] == [[256], [512], [256]]


def test_a_driver_that_reports_a_little_less_memory_finds_the_same_table(world):
    write_table(world.user, H100, {1: 64})
    write_table(world.shipped, card("twin", memory=79 << 30), {1: 512})
    assert blocks(dataclasses.replace(H100, memory=79 << 30), 1) == [64]


@pytest.mark.parametrize(
    "config",
    [
        {"block": 48, "fault": "none"},
        {"block": 512, "fault": "none"},
        {"block": "64", "fault": "none"},
        {"block": 64, "fault": "__import__('os')"},
        {"block": 64},
        {"block": 64, "fault": "none", "stages": 2},
    ],
    ids=["no candidate", "too large for the card", "text", "code", "field missing", "field unknown"],
)
def test_an_entry_that_does_not_fit_is_skipped(world, config):
    small = card(shared_memory=256)
    write_table(world.shipped, small, {1: 256})
    table = document(small, {1: 64})
    table["kernels"][TUNABLE.name][0]["config"] = config
    write_table(world.user, small, {}).write_text(json.dumps(table))
    assert configured(Key(1), small) == Config(256)


def test_a_second_look_up_asks_neither_the_disk_nor_the_operation(world, monkeypatch):
    path = write_table(world.user, H100, {1: 64})
    assert blocks(H100, 1) == [64]
    path.unlink()
    offer(monkeypatch)
    assert configured(Key(1), H100) == Config(64)


def test_ignoring_the_cache_leaves_the_heuristic(world, monkeypatch):
    write_table(world.user, H100, {1: 64})
    write_table(world.shipped, H100, {2: 256})
    monkeypatch.setenv("TRINORM_IGNORE_CACHE", "1")
    assert blocks(H100, 1, 2) == [HEURISTIC_BLOCK] * 2


@pytest.mark.parametrize(
    ("variable", "value", "choices"),
    [("TRINORM_TUNING", "on", "off, ondemand, aot"), ("TRINORM_IGNORE_CACHE", "y", "0, 1")],
)
def test_an_unknown_value_lists_the_choices(world, monkeypatch, variable, value, choices):
    monkeypatch.setenv(variable, value)
    with pytest.raises(ValueError, match=f"{variable} is '{value}', expected one of {choices}"):
        configured(Key(1), device_facts(torch.device("cpu")))


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("folder", ["missing/deeper", "file", "file/below", "x" * 5000], ids=lambda name: name[:20])
def test_an_impossible_folder_is_an_empty_one(world, monkeypatch, tmp_path, folder):
    (tmp_path / "file").write_text("mine")
    write_table(world.shipped, H100, {1: 256})
    monkeypatch.setenv("TRINORM_CACHE_DIR", f"{tmp_path}/{folder}")
    assert blocks(H100, 1) == [256]
    assert sorted(os.listdir(tmp_path)) == ["file", "shipped"]


def test_a_corrupt_table_gives_one_warning_and_the_next_table_serves(world):
    path = write_table(world.user, H100, {1: 64})
    path.write_text(path.read_text()[:-20])
    write_table(world.shipped, H100, {1: 256, 2: 512})
    with pytest.warns(RuntimeWarning, match="not valid JSON") as caught:
        assert blocks(H100, 1, 2) + blocks(H200, 1) == [256, 512, 256]
    assert [str(path) in str(warning.message) for warning in caught] == [True]

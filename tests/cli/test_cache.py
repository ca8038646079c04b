"""`trinorm cache`."""

import json

import pytest
from support.toy_operation import card, document, stored_blocks, write_table

from trinorm.tuning.table import Gpu

OTHER = card("Other [/bold] :smile:", arch="gfx942")


def listed(report):
    return [
        (row["key"]["rows"], row["config"]["block"], row["source"], bool(row["skipped"])) for row in report["entries"]
    ]


def test_show_says_where_each_entry_comes_from(trinorm, toy):
    write_table(toy.user, toy.facts, {4: 64, 16: 48})
    write_table(toy.shipped, toy.facts, {4: 256, 16: 256})
    write_table(toy.shipped, card("Sibling", arch=toy.facts.arch), {16: 512, 32: 512})
    write_table(toy.user, OTHER, {64: 64})
    report = trinorm("cache", "show", "--json")
    assert listed(report) == [
        (4, 64, "user", False),
        (16, 48, "user", True),
        (16, 256, "shipped", False),
        (32, 512, "nearest", False),
        (64, 128, "heuristic", False),
    ]
    assert len(report["tables"]) == 4
    summary, everything = trinorm("cache", "show"), trinorm("cache", "show", "--all")
    assert "toy.double: 1 entry (nearest: Sibling)" in summary
    assert (summary.count(" -> "), everything.count(" -> ")) == (0, 5)
    assert all("skipped: the config does not fit" in output for output in (summary, everything))


def test_show_explains_entries_of_other_releases(trinorm, toy):
    table = document(toy.facts, {4: 64})
    table["kernels"]["toy.gone"] = [{"key": {}, "config": {}}]
    table["kernels"]["toy.double"][0]["key"]["layout"] = "new"
    write_table(toy.user, toy.facts, {}).write_text(json.dumps(table))
    causes = [row["skipped"] for row in trinorm("cache", "show", "--json")["entries"] if row["source"] == "user"]
    assert causes == ["the kernel has no such key", "this release has no such kernel"]


def test_show_lists_every_table_without_a_gpu(trinorm, toy, no_gpu):
    no_gpu()
    write_table(toy.user, OTHER, {4: 64})
    write_table(toy.shipped, card(), {4: 256})
    assert listed(trinorm("cache", "show", "--json")) == [(4, 64, "user", False), (4, 256, "shipped", False)]
    assert trinorm("cache", "show").count(OTHER.name) == 2


def test_commands_that_only_read_survive_an_impossible_folder(trinorm, toy, monkeypatch, tmp_path):
    (tmp_path / "file").touch()
    folder = tmp_path / "file" / "below"
    monkeypatch.setenv("TRINORM_CACHE_DIR", str(folder))
    assert trinorm("cache", "path") == f"{folder}\n"
    assert trinorm("cache", "path", "--json") == {"folder": str(folder)}
    assert "You have no tables" in trinorm("cache", "show")
    assert trinorm("cache", "clear", "--json")["removed"] == []


def test_clear_removes_only_our_files(trinorm, toy):
    ours = [write_table(toy.user, facts, {4: 64}) for facts in (OTHER, card())]
    shipped = write_table(toy.shipped, card(), {4: 64})
    theirs = [toy.user / name for name in ("notes.json", "draft.tmp", f"{ours[0].name}.bak", f"old-{ours[0].name}")]
    for path in theirs:
        path.write_text(ours[0].read_text())
    nested = write_table(toy.user / "nested", card(), {4: 64})
    assert trinorm("cache", "clear", "--json")["removed"] == [str(path) for path in ours]
    assert not any(path.exists() for path in ours)
    assert all(path.exists() for path in (*theirs, nested, shipped))


def test_one_export_serves_another_machine(trinorm, toy, monkeypatch, tmp_path):
    write_table(toy.user, card(), {4: 64, 16: 64})
    write_table(toy.user, OTHER, {4: 512})
    file, elsewhere = tmp_path / "tables.json", tmp_path / "elsewhere"
    assert [table["entries"] for table in trinorm("cache", "export", file, "--json")["tables"]] == [1, 2]
    monkeypatch.setenv("TRINORM_CACHE_DIR", str(elsewhere))
    write_table(elsewhere, card(), {16: 256, 64: 256})
    assert "2 entries for Card" in trinorm("cache", "import", file)
    assert stored_blocks(elsewhere, card()) == {4: 64, 16: 64, 64: 256}
    assert stored_blocks(elsewhere, OTHER) == {4: 512}


def test_export_overwrites_nothing_and_writes_no_empty_file(trinorm, toy, tmp_path):
    file = tmp_path / "tables.json"
    assert "no tables to export" in trinorm("cache", "export", file, status=1)
    assert not file.exists()
    write_table(toy.user, card(), {4: 64})
    file.write_text("mine")
    assert "already exists" in trinorm("cache", "export", file, status=1)
    assert file.read_text() == "mine"


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (None, "cannot be read: No such file"),
        ("not json", "is not valid JSON"),
        (json.dumps({"format": 1, "tables": [document(card(), {4: 64}), {"format": 7}]}), "format 7"),
    ],
    ids=["missing", "corrupt", "partly newer"],
)
def test_a_bad_import_changes_nothing(trinorm, toy, tmp_path, content, cause):
    file = tmp_path / "tables.json"
    if content:
        file.write_text(content)
    assert cause in trinorm("cache", "import", file, status=1)
    assert not (toy.user / Gpu.of(card()).file_name).exists()


def test_import_writes_through_a_link(trinorm, toy, tmp_path):
    shared = write_table(tmp_path / "shared", card(), {4: 64})
    toy.user.mkdir()
    (toy.user / shared.name).symlink_to(shared)
    trinorm("cache", "import", write_table(tmp_path / "new", card(), {16: 256}))
    assert (toy.user / shared.name).is_symlink()
    assert stored_blocks(shared.parent, card()) == {4: 64, 16: 256}

"""A user with no home, and a folder with no `flock`: calls go on, and commands say what to set."""

import pwd

import filelock
import pytest
import torch
from support.toy_operation import card, double_in_place, write_table


@pytest.fixture
def no_home(toy, monkeypatch):
    for name in ("HOME", "XDG_CACHE_HOME", "TRINORM_CACHE_DIR"):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setattr(pwd, "getpwuid", {}.__getitem__)


@pytest.fixture
def no_flock(toy, monkeypatch):
    def refuse(*_, **__):
        raise NotImplementedError("as filelock 3.18 does where flock fails with ENOSYS")

    monkeypatch.setattr(filelock.FileLock, "acquire", refuse)


def served_block(toy):
    return double_in_place(torch.ones(4, 8, device=toy.facts.device), toy.facts)


def test_the_shipped_table_serves_without_a_home(trinorm, toy, no_home):
    write_table(toy.shipped, toy.facts, {4: 512})
    assert served_block(toy) == 512
    assert "no home folder" in trinorm("cache", "show")
    assert trinorm("cache", "show", "--json")["folder"] is None


@pytest.mark.parametrize(("lack", "cause"), [("no_home", "no home folder"), ("no_flock", "no flock")])
def test_tuning_serves_the_process_and_commands_name_the_cause(
    lack, cause, trinorm, toy, request, monkeypatch, tmp_path
):
    request.getfixturevalue(lack)
    (tmp_path / "here").mkdir()
    monkeypatch.chdir(tmp_path / "here")
    monkeypatch.setenv("TRINORM_TUNING", "ondemand")
    with pytest.warns(RuntimeWarning, match=cause):
        assert served_block(toy) == 256
    for command in (["tune"], ["cache", "import", write_table(tmp_path, card(), {4: 64})]):
        output = trinorm(*command, status=1)
        assert cause in output
        assert "Set TRINORM_CACHE_DIR" in output
    assert not list((tmp_path / "here").iterdir())

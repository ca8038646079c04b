"""`trinorm tune`."""

import pytest
from support.targets import TARGETS
from support.toy_operation import Config, Key, configured, offer, stored_blocks, write_table

from trinorm.cli import tune


def test_it_stores_each_winner_and_reports_the_speed_up(trinorm, toy):
    write_table(toy.shipped, toy.facts, {16: 64})
    report = trinorm("tune", "--json")
    gains = [(bucket["previous"]["source"], bucket["speedup"]) for bucket in report["buckets"]]
    assert gains == [("heuristic", 1.5), ("shipped", 2), ("heuristic", 1.5)]
    assert stored_blocks(toy.user, toy.facts) == {4: 256, 16: 256, 64: 256}
    assert configured(Key(16), toy.facts) == Config(256)


def test_it_shows_progress_and_a_summary(trinorm, toy):
    write_table(toy.user, toy.facts, {4: 256})
    output = trinorm("tune", "toy")
    assert (
        "[1/3] toy.double rows=16 width=8 dtype=float32: 20.0 µs, 1.50× over the previous choice (heuristic)" in output
    )
    assert "[3/3] toy.double rows=4 width=8 dtype=float32: 20.0 µs, unchanged (user)" in output
    assert "Tuned 3 of 3 buckets" in output


def test_widths_and_dtypes_choose_the_keys(trinorm, toy):
    report = trinorm("tune", "toy.double", "--width", 2, "--width", 3, "--width", 2, "--dtype", "float16", "--json")
    keys = [(bucket["key"]["width"], bucket["key"]["dtype"]) for bucket in report["buckets"]]
    assert keys == [(2, "float16")] * 3 + [(3, "float16")] * 3


def test_an_interrupted_run_keeps_what_it_finished(trinorm, toy):
    def interrupt_the_third_bucket():
        if toy.timed.count(64) == 3:
            raise KeyboardInterrupt
        return 40

    toy.microseconds[64] = interrupt_the_third_bucket
    assert "Tuned 2 of 3 buckets" in trinorm("tune", status=130)
    assert stored_blocks(toy.user, toy.facts) == {4: 256, 16: 256}


def test_wrong_results_are_reported_and_never_stored(trinorm, toy, monkeypatch):
    offer(monkeypatch, Config(64, "triples"))
    assert "Warning: toy.double gave a wrong result with block=64 fault=triples" in trinorm("tune", status=1)
    assert not list(toy.user.glob("*.json"))


@pytest.mark.parametrize(
    ("arguments", "status", "message"),
    [
        (["nrom"], 1, "'nrom', expected one of toy, toy.double"),
        (["--width", "0"], 2, "--width"),
        (["--dtype", "int8"], 2, "bfloat16"),
    ],
)
def test_bad_arguments_are_named(trinorm, toy, arguments, status, message):
    assert message in trinorm("tune", *arguments, status=status)
    assert not toy.user.exists()


def test_it_stops_before_tuning_if_it_could_not_save(trinorm, toy, monkeypatch):
    path = write_table(toy.user, toy.facts, {})
    path.write_text("{ oops")
    assert f"Error: {path} is not valid JSON" in trinorm("tune", status=1)
    monkeypatch.setenv("TRINORM_CACHE_DIR", str(path / "below a file"))
    assert "Not a directory" in trinorm("tune", status=1)
    assert (toy.timed, path.read_text()) == ([], "{ oops")


def test_it_needs_a_gpu(trinorm, toy, no_gpu):
    no_gpu()
    assert "tuning needs a GPU" in trinorm("tune", status=1)


@pytest.mark.parametrize(
    ("name", "kernels"),
    [
        ("norm", {"norm.forward", "norm.backward"}),
        ("triangle.project", {"triangle.project"}),
        ("triangle", {f"triangle.{stage}_hopper" for stage in ("project", "finish", "multiply", "finish_backward")}),
    ],
)
def test_the_first_releases_names_select_its_kernels(name, kernels, monkeypatch):
    monkeypatch.setattr("trinorm.runtime.backend.is_interpreting", lambda: False)
    selected = {bucket.tunable.name for bucket in tune._select(name, [128], (), TARGETS["sm_90"])}
    assert kernels <= selected
    assert all(kernel.startswith(name) for kernel in selected)

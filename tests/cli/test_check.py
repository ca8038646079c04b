"""`trinorm check`."""

import json
import math
import os
import subprocess
import sys

import pytest
import torch

import trinorm as package
from trinorm.cli import check, probes


@pytest.fixture
def only_rms_norm(monkeypatch):
    monkeypatch.setattr(check, "probes", lambda device: [p for p in probes.probes(device) if p.operation == "rms_norm"])


def test_it_works_with_no_gpu_and_says_why_torch_serves():
    env = {name: value for name, value in os.environ.items() if name != "TRITON_INTERPRET"}
    command = [sys.executable, "-m", "trinorm", "check", "--json"]
    report = json.loads(subprocess.check_output(command, env=env | {"CUDA_VISIBLE_DEVICES": ""}, timeout=300))
    assert (report["ok"], report["gpu"], report["versions"]["torch"]) == (True, None, torch.__version__)
    assert len(report["operations"]) == 14
    for result in report["operations"]:
        assert result["backends"] == ["torch"]
        assert "needs a GPU" in result["passed_over"]["triton"]
        assert 0 < result["error"] < 0.05


def test_the_kernels_pass(trinorm):
    for result in trinorm("check", "--json")["operations"]:
        assert {"triton", "hopper"} & set(result["backends"]), result


@pytest.mark.parametrize(
    ("spoil", "statuses"),
    [
        (lambda y: y * 1.03, ["wrong", "wrong"]),
        (lambda y: y * math.nan, ["wrong", "wrong"]),
        (lambda y: 2 * y - y.detach(), ["ok", "wrong"]),
        (lambda y: y.no_such_method(), ["failed", "failed"]),
    ],
    ids=["3% off", "NaN", "gradient alone", "raises"],
)
def test_a_wrong_result_fails_the_check(trinorm, only_rms_norm, monkeypatch, spoil, statuses):
    monkeypatch.setattr(package, "rms_norm", lambda *arguments: spoil(torch.nn.functional.rms_norm(*arguments)))
    assert [result["status"] for result in trinorm("check", "--json", status=1)["operations"]] == statuses
    assert "Some operations failed" in trinorm("check", status=1)


@pytest.mark.parametrize("variable", ["TRINORM_BACKEND", "TRINORM_TUNING"])
def test_an_unknown_setting_is_one_line(trinorm, monkeypatch, variable):
    monkeypatch.setenv(variable, "fast")
    assert trinorm("check", status=1).startswith(f"Error: {variable} is 'fast', expected one of")

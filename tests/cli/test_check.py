"""`trinorm check`."""

import dataclasses
import json
import math
import os
import subprocess
import sys

import pytest
import torch

from trinorm.cli import check
from trinorm.ops.norm.api import NORM
from trinorm.ops.transition import cases as transition_cases
from trinorm.ops.transition.api import TRANSITION


@pytest.fixture
def only_rms_norm(monkeypatch):
    def examples(on_gpu):
        return [case for case in NORM.cases.examples(on_gpu) if case.name == "rms_norm"]

    cases = dataclasses.replace(NORM.cases, examples=examples)
    monkeypatch.setattr(check, "OPERATIONS", [dataclasses.replace(NORM, cases=cases)])


def test_it_works_with_no_gpu_and_says_why_torch_serves():
    env = {name: value for name, value in os.environ.items() if name != "TRITON_INTERPRET"}
    command = [sys.executable, "-m", "trinorm", "check", "--json"]
    report = json.loads(subprocess.check_output(command, env=env | {"CUDA_VISIBLE_DEVICES": ""}, timeout=300))
    assert (report["ok"], report["gpu"], report["versions"]["torch"]) == (True, None, torch.__version__)
    assert len(report["operations"]) >= 14
    for result in report["operations"]:
        assert result["backends"] == ["torch"]
        assert "needs a GPU" in result["passed_over"]["triton"]
        assert 0 < result["error"] < 0.05


def test_the_interpreter_as_users_have_it_serves_rightly_or_is_refused_with_the_cause():
    env = os.environ | {"TRITON_INTERPRET": "1", "TRINORM_BACKEND": "triton", "CUDA_VISIBLE_DEVICES": ""}
    done = subprocess.run([sys.executable, "-m", "trinorm", "check", "--json"], env=env, capture_output=True)
    for result in json.loads(done.stdout)["operations"]:
        assert result["status"] == "ok" or "Triton's interpreter" in result["failure"], result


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
    def spoiled(tensors, options):
        return spoil(torch.nn.functional.rms_norm(tensors[0], tensors[2].shape, tensors[2], options.eps)), None

    monkeypatch.setattr(check, "tie", lambda operation: spoiled)
    assert [result["status"] for result in trinorm("check", "--json", status=1)["operations"]] == statuses
    assert "Some operations failed" in trinorm("check", status=1)


@pytest.mark.parametrize(
    ("precision", "error", "status"), [("tf32", 5e-4, 0), ("tf32", 5e-3, 1), ("ieee", 7e-7, 0), ("ieee", 5e-4, 1)]
)
def test_a_result_may_have_the_error_of_its_own_precision(trinorm, monkeypatch, precision, error, status):
    case = transition_cases.case(8, (16, 16, 16), torch.float32, name="transition", precision=precision)
    cases = dataclasses.replace(TRANSITION.cases, examples=lambda on_gpu: [case])
    monkeypatch.setattr(check, "OPERATIONS", [dataclasses.replace(TRANSITION, cases=cases)])

    def rounded(tensors, options):
        return [TRANSITION.reference(dict(zip(TRANSITION.inputs, tensors, strict=True)), options)["y"] * (1 + error)]

    monkeypatch.setattr(check, "tie", lambda operation: rounded)
    assert trinorm("check", "--json", status=status)["ok"] == (status == 0)


@pytest.mark.parametrize("variable", ["TRINORM_BACKEND", "TRINORM_TUNING"])
def test_an_unknown_setting_is_one_line(trinorm, monkeypatch, variable):
    monkeypatch.setenv(variable, "fast")
    assert trinorm("check", status=1).startswith(f"Error: {variable} is 'fast', expected one of")

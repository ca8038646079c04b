"""`trinorm check`."""

import dataclasses
import json
import math
import os
import subprocess
import sys

import numpy
import pytest
import torch
from packaging.version import Version

from trinorm.cli import check
from trinorm.ops.norm.api import NORM
from trinorm.ops.transition import cases as transition_cases
from trinorm.ops.transition.api import TRANSITION
from trinorm.runtime.backend import triton_version


def named_cases(on_gpu):
    return {case.name: case for each in check.OPERATIONS for case in each.cases.examples(on_gpu) if case.name}


@pytest.fixture
def only_rms_norm(monkeypatch):
    all_examples = NORM.cases.examples

    def examples(on_gpu):
        return [case for case in all_examples(on_gpu) if case.name == "rms_norm"]

    # A copy of the operation would register its operators again, under the feet of those who hold the first.
    monkeypatch.setitem(vars(NORM), "cases", dataclasses.replace(NORM.cases, examples=examples))
    monkeypatch.setattr(check, "OPERATIONS", [NORM])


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
    results = json.loads(done.stdout)["operations"]
    assert {result["operation"] for result in results} == set(named_cases(on_gpu=False))
    cannot_loop = Version(triton_version()) < Version("3.7") and Version(numpy.__version__) >= Version("2.4")
    for result in results:
        case = named_cases(on_gpu=False)[result["operation"]]
        dtypes = {case.autocast, *(tensor.dtype for tensor in case.inputs.values() if tensor is not None)}
        has_bfloat16 = torch.bfloat16 in dtypes or "bfloat16" in case.arguments
        if cannot_loop or (has_bfloat16 and result["failure"]):
            assert ("this NumPy" if cannot_loop else "bfloat16 wrongly") in result["failure"], result
        else:
            assert (result["status"], result["backends"]) == ("ok", ["triton"]), result
    assert cannot_loop or any(result["status"] == "ok" for result in results)


def test_the_kernels_pass(trinorm, device):
    results = trinorm("check", "--json")["operations"]
    assert {result["operation"] for result in results} == set(named_cases(device.type == "cuda"))
    for result in results:
        assert result["status"] == "ok" and {"triton", "hopper"} & set(result["backends"]), result


def test_it_says_when_no_kernel_ran_and_what_to_do_without_triton(trinorm, only_rms_norm, monkeypatch):
    assert trinorm("check").endswith("All results are right.\n")
    monkeypatch.setenv("TRINORM_BACKEND", "torch")
    monkeypatch.setattr(check, "triton_version", lambda: None)
    output = trinorm("check")
    assert "Triton is not installed. PyTorch's builds for GPUs on Linux bring it" in output
    assert output.endswith("All results are right, but no kernel ran: plain PyTorch served every operation.\n")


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

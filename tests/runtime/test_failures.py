"""Kernels that cannot be built, for a while or for good."""

import os
import subprocess
import sys
from collections import Counter
from unittest import mock

import pytest
import torch
from support.targets import TARGETS

import trinorm
from trinorm.runtime.attempt import attempt
from trinorm.runtime.backend import KernelUnavailable
from trinorm.runtime.plan import failures
from trinorm.runtime.plan.launch import Launch

STALE = OSError(116, "Stale file handle")


@pytest.fixture
def load(monkeypatch):
    """Stands for compiling and loading. A kernel that passes it runs by Triton's own way."""
    monkeypatch.setattr("trinorm.runtime.plan.launch.is_interpreting", lambda: False)
    monkeypatch.setattr("trinorm.runtime.plan.route._warnings", {})
    monkeypatch.setattr(Launch, "variant", "the variant")
    monkeypatch.setattr(Launch, "_shortcut", lambda *_: None)
    monkeypatch.setattr(Launch, "_load", mock.Mock())
    monkeypatch.setattr(failures, "_known", {})
    monkeypatch.setattr(failures, "_setbacks", Counter())
    return Launch._load


@pytest.fixture
def is_fused(device):
    return lambda: attempt(trinorm.rms_norm, torch.ones(2, 8, device=device), 8)[1] is None


def test_one_fault_of_the_file_system_costs_nothing(load, is_fused):
    load.side_effect = [STALE, None]
    assert is_fused()


@pytest.mark.parametrize("fault", [STALE, RuntimeError("`ptxas` failed with error code -9")], ids=["cache", "killed"])
def test_a_longer_one_is_tried_again_but_not_in_every_call(load, is_fused, monkeypatch, fault):
    clock, load.side_effect = mock.Mock(return_value=0.0), fault
    monkeypatch.setattr("time.monotonic", clock)
    with pytest.warns(RuntimeWarning) as caught:
        assert not is_fused() and not is_fused()
        load.reset_mock(side_effect=True)
        assert not is_fused() and not load.called
    assert len(caught) == 1
    clock.return_value = 5.0
    is_fused()
    assert is_fused()


@pytest.mark.parametrize(
    "fault, raised",
    [
        (RuntimeError("Triton Error [CUDA]: out of memory"), torch.OutOfMemoryError),
        (torch.OutOfMemoryError("no room"), torch.OutOfMemoryError),
        (MemoryError(), MemoryError),
    ],
)
def test_running_out_of_memory_is_not_remembered(load, is_fused, fault, raised):
    load.side_effect = [fault, None]
    with pytest.raises(raised, match=r"no room to (load|compile) norm_forward"):
        is_fused()
    assert is_fused()


def test_a_kernel_that_the_compiler_rejects_is_compiled_once(load, device):
    load.side_effect = RuntimeError("PassManager::run failed")
    with pytest.warns(RuntimeWarning, match="PassManager"):
        for rows in (2, 3):
            trinorm.rms_norm(torch.ones(rows, 8, device=device), 8)
    assert load.call_count == 1


def test_triton_3_3_0_is_not_asked_for_products_on_an_rtx_50_card(monkeypatch):
    monkeypatch.setattr(failures, "triton_version", lambda: "3.3.0")
    failures.require_products(TARGETS["sm_90"])
    with pytest.raises(KernelUnavailable, match=r"RTX 5090.*Install torch 2\.7\.1"):
        failures.require_products(TARGETS["sm_120"])


OLD_ASSEMBLER = """#!/bin/sh
[ "$1" = --version ] && echo "Cuda compilation tools, release 12.8, V12.8.93" && exit
echo "ptxas fatal   : Value 'sm_80' is not defined for option 'gpu-name'" >&2
exit 255
"""
ROUTE = """
import torch, triton
from support.targets import TARGETS
from trinorm.ops.registry import OPERATIONS
from trinorm.runtime.plan.route import route
from trinorm.runtime.verify.random_pass import RandomPass
from trinorm.tuning.compile_worker import CompileOnlyDriver

triton.runtime.driver.set_active(CompileOnlyDriver(TARGETS["sm_80"]))
for operation in OPERATIONS:
    call = RandomPass(operation, next(iter(operation.cases.examples(True))), False).call(torch.device("meta"))
    assert route(call, TARGETS["sm_80"]).backend == "torch"
"""


def test_an_assembler_that_does_not_know_the_card_gives_one_warning_and_no_output(tmp_path):
    (assembler := tmp_path / "ptxas").write_text(OLD_ASSEMBLER)
    assembler.chmod(0o755)
    environment = {name: value for name, value in os.environ.items() if name != "TRITON_INTERPRET"}
    environment |= {"PYTHONPATH": os.pathsep.join(sys.path), "TRITON_PTXAS_PATH": str(assembler)}
    environment |= {"TRITON_CACHE_DIR": str(tmp_path), "TMPDIR": str(tmp_path)}
    done = subprocess.run([sys.executable, "-c", ROUTE], env=environment, capture_output=True, text=True, timeout=120)
    assert (done.returncode, done.stdout) == (0, ""), done.stderr
    assert done.stderr.count("RuntimeWarning") == 1 and "TRITON_PTXAS_PATH" in done.stderr

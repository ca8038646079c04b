"""Programs that work unpatched go on working."""

import importlib
import os
import subprocess
import sys
import threading
import time
from unittest import mock

import pytest
import torch
from support import folding
from support.patching import Block, assert_same, ours, randomized, served, with_patched_copy
from torch import nn

import trinorm
from trinorm.runtime.backend import KernelUnavailable
from trinorm.runtime.internals import on_fresh_thread


def without_kernels(monkeypatch, kind):
    monkeypatch.delenv("TRINORM_BACKEND", raising=False)
    if kind == "an old card":
        for name in ("trinorm.patch.call", "trinorm.runtime.plan.route"):
            monkeypatch.setattr(importlib.import_module(name), "device_obstacle", lambda *_: "it needs Ampere")
    else:

        def fail(*_, **__):
            raise KernelUnavailable("the build failed")

        monkeypatch.setattr("trinorm.runtime.plan.route._by_kernels", fail)


@pytest.mark.filterwarnings("ignore:trinorm's .* back end failed", "ignore:Using a non-tuple sequence")
@pytest.mark.parametrize("kind", ["an old card", "a failed build"])
def test_without_kernels_the_own_forward_runs_in_its_chunks(kind, z, mask, device, monkeypatch):
    patched, report = with_patched_copy(block := randomized(folding.boltz_block()[0]).to(device).eval())
    without_kernels(monkeypatch, kind)
    with torch.no_grad():
        expected = block(z, mask, chunk_size_tri_attn=4)
        assert_same(patched(z, mask, chunk_size_tri_attn=4), expected, 1e-4)
        with ours(), torch.profiler.profile(record_shapes=True) as profile:
            assert_same(patched(z, mask, chunk_size_tri_attn=4), expected, 1e-4)
    assert {event.input_shapes[0][0] for event in profile.events() if event.name == "aten::softmax"} == {4}
    assert not report.fused and "tri_att_end" in report.fell_back


@pytest.mark.parametrize("where", ["trinorm.patch.proof.compare.call_own", "trinorm.patch.call.attempt"])
def test_lack_of_memory_in_a_first_call_is_torchs_error_and_is_forgotten(where, z, device, monkeypatch, tmp_path):
    monkeypatch.setenv("TRINORM_CACHE_DIR", str(tmp_path))
    patched, report = with_patched_copy(model := randomized(Block()).to(device))

    def exhaust(*_, **__):
        raise torch.OutOfMemoryError("CUDA out of memory.")

    with torch.no_grad():
        with monkeypatch.context() as scope, pytest.raises(torch.OutOfMemoryError):
            module, _, name = where.rpartition(".")
            scope.setattr(importlib.import_module(module), name, exhaust)
            patched(z)
        assert_same(patched(z), model(z), 1e-4)
    assert served(report) == {"update": 1, "norm": 1} and not report.fell_back


FORKING = """
import os, signal, sys, threading, torch, trinorm
from support.patching import Block

def refuse(*arguments, **keywords):
    raise SystemExit("a proof started autograd or CUDA")

def train_in_a_fork():
    if not (child := os.fork()):
        signal.alarm(60)
        torch.autograd.grad, torch.cuda._lazy_init = originals
        model(x).sum().backward()
        torch.ones(1 << 20, device="cuda" if torch.cuda.is_available() else "cpu").sum().item()
        os._exit(0)
    assert os.waitpid(child, 0)[1] == 0

originals = torch.autograd.grad, torch.cuda._lazy_init
torch.autograd.grad = torch.cuda._lazy_init = refuse
model, x = Block(), torch.randn(1, 5, 5, 16)
report = trinorm.patch(model)
train_in_a_fork()
# The model's own operations would start OpenMP's threads, which no fork survives.
torch.set_num_threads(1)
model(x)
train_in_a_fork()
assert len(report.switched) == len(report.fell_back) == 2
assert "torch._dynamo" not in sys.modules and threading.active_count() == 1
"""


@pytest.mark.filterwarnings("ignore:.*fork")
def test_a_fork_waits_until_a_proofs_thread_is_gone():
    task = f"/proc/self/task/{on_fresh_thread(threading.get_native_id, torch.device('cpu'))}"
    with mock.patch("time.sleep", wraps=time.sleep) as sleep:
        if not (child := os.fork()):
            os._exit(0)
    assert sleep.called and not os.path.exists(task)
    os.waitpid(child, 0)


def test_a_cpu_model_starts_neither_autograd_nor_cuda_nor_the_compiler():
    unset = ("TRITON_INTERPRET", "TRINORM_BACKEND")
    environment = {name: value for name, value in os.environ.items() if name not in unset}
    environment |= {"OMP_NUM_THREADS": "2", "PYTHONPATH": os.pathsep.join(sys.path)}
    done = subprocess.run([sys.executable, "-c", FORKING], env=environment, capture_output=True, text=True, timeout=120)
    assert done.returncode == 0, done.stderr


@pytest.mark.filterwarnings("ignore:`torch.jit")
@pytest.mark.parametrize("convert", ["script", "trace"])
def test_torchscript_gets_the_modules_own_code(convert, z, device):
    layers = [nn.LayerNorm(16), nn.Linear(16, 8), nn.ReLU(), nn.Linear(8, 16)]
    model = randomized(nn.Sequential(nn.Linear(16, 16), nn.LayerNorm(16), nn.Sequential(*layers))).to(device)
    patched, report = with_patched_copy(model)
    patched(z)
    converted = torch.jit.trace(patched, z) if convert == "trace" else torch.jit.script(patched)
    assert list(report.switched) == ["1", "2"]
    assert_same(converted(z[0]), model(z[0]))
    with ours("norm", "transition"):
        patched(z)


def test_a_switched_class_equals_its_own():
    trinorm.patch(norm := nn.LayerNorm(8))
    assert type(norm) is not nn.LayerNorm
    assert type(norm) in (nn.LayerNorm,) and type(norm) in {nn.LayerNorm} and nn.LayerNorm in {type(norm): 0}
    assert type(norm) not in (nn.RMSNorm, nn.Module) and type("Derived", (type(norm),), {}) not in (nn.LayerNorm,)


@pytest.mark.parametrize("hooked", [False, True])
def test_a_fallback_keeps_the_models_kernels_unless_a_child_is_touched(hooked, z, mask, device, monkeypatch):
    monkeypatch.setattr(importlib.import_module("trinorm.patch.layers.search"), "find_spec", lambda name: True)
    patched, _ = with_patched_copy(update := folding.boltz_update().to(device))
    monkeypatch.setattr(sys.modules[type(update).__module__], "kernel_triangular_mult", lambda x, **_: "its kernels")
    if hooked:
        patched.p_in.register_forward_hook(lambda *_: None)
    with ours():
        y = patched(z, mask[..., :1], use_kernels=True)
    assert isinstance(y, str) != hooked

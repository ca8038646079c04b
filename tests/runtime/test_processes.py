"""Threads, hooks and settings of the process, on a card. Each script starts with no kernel loaded."""

import os
import subprocess
import sys

import pytest

pytestmark = pytest.mark.gpu

START = """
import faulthandler, threading, warnings
faulthandler.dump_traceback_later(240, exit=True)
from concurrent.futures import ThreadPoolExecutor
import torch, triton, trinorm
from support.triangles import assert_right, make_case, run_kernels

warnings.filterwarnings("error", "trinorm")
F = torch.nn.functional

def on_hopper():
    x, weights, mask = make_case("cuda", 40, 64, 64, dtype=torch.bfloat16, bias=False)
    for _ in range(2):
        assert_right(run_kernels(x, weights, mask, backend="hopper"), x, weights, mask)
"""


def run(script, **variables):
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path), **variables}
    done = subprocess.run([sys.executable, "-c", START + script], env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr[-3000:]
    return done.stdout + done.stderr


def test_four_threads_make_their_first_call_together(tmp_path):
    script = """
import gc
together = threading.Barrier(4)

def check(rows, first=True):
    x = torch.randn(rows, 768, device="cuda")
    if first:
        together.wait()
    torch.testing.assert_close(trinorm.layer_norm(x, 768), F.layer_norm(x, (768,)))

with ThreadPoolExecutor(4) as threads:
    list(threads.map(check, (16, 32, 48, 64)))
gc.collect()
for rows in (16, 32, 48, 64):
    check(rows, False)
"""
    run(script, TRITON_CACHE_DIR=str(tmp_path), TRINORM_BACKEND="triton")


def test_backward_on_a_new_thread_without_autograds_own():
    run("""
x, weights, mask = make_case("cuda", 40, 64, 64, dtype=torch.bfloat16, bias=False)
dy, x = torch.randn_like(x), x.requires_grad_()
expected, y = torch.autograd.grad(run_kernels(x, weights, mask), x, dy)[0], run_kernels(x, weights, mask)

def backward():
    with torch.autograd.set_multithreading_enabled(False):
        return torch.autograd.grad(y, x, dy)[0]

assert torch.equal(ThreadPoolExecutor(1).submit(backward).result(), expected)
""")


def test_tuning_on_demand_leaves_other_threads_alone(tmp_path):
    script = """
done = threading.Event()

def disturb():
    while not done.is_set():
        torch.randn(8, device="cuda").sum().item()
        torch.cuda.synchronize()

other = ThreadPoolExecutor(1).submit(disturb)
try:
    trinorm.rms_norm(torch.randn(64, 640, device="cuda"), 640)
finally:
    done.set()
other.result()
assert torch.randn(1000, device="cuda").std() > 0.8
"""
    run(script, TRINORM_BACKEND="triton", TRINORM_TUNING="ondemand", TRINORM_CACHE_DIR=str(tmp_path))
    assert list(tmp_path.glob("*.json"))


@pytest.mark.hopper
def test_tritons_hooks_see_the_hopper_kernels_and_nothing_is_printed_at_exit():
    printed = run("""
compiled, launched = [], []
triton.knobs.runtime.jit_post_compile_hook = lambda **details: compiled.append(details["fn"].name)
on_hopper()
assert any("project_hopper_kernel" in name for name in compiled), compiled
triton.knobs.runtime.launch_enter_hook.add(lambda metadata: launched.append(metadata.get()["name"]))
x, weights, mask = make_case("cuda", 40, 64, 64, dtype=torch.bfloat16, bias=False)
trinorm.triangle_multiply(x, weights, mask)
assert {"pack_kernel", "project_hopper_kernel", "finish_hopper_kernel"} <= set(launched), launched
""")
    assert "leaked" not in printed


@pytest.mark.hopper
def test_a_cache_of_binaries_alone_keeps_the_hopper_kernels(tmp_path):
    run("on_hopper()", TRITON_STORE_BINARY_ONLY="1", TRITON_CACHE_DIR=str(tmp_path))

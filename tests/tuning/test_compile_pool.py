"""Compiling in other processes. The script runs without the interpreter, and has no main guard on purpose."""

import json
import os
import subprocess
import sys

import pytest

FRAGILE = """
import os
import triton
import triton.language as tl

if os.environ.get("CUDA_VISIBLE_DEVICES") == "":
    os._exit(134)

@triton.jit
def kernel(X):
    tl.store(X, 1.0)
"""

SCRIPT = """
import glob, json, os, sys
import torch, triton
import fragile, starved
from support.targets import TARGETS
from support.toy_operation import Config, double_kernel
from trinorm.runtime.plan.launch import Launch
from trinorm.tuning import compile_pool
from trinorm.tuning.compile_worker import CompileOnlyDriver

with open("runs", "a") as runs:
    runs.write("x")
facts, x = TARGETS["sm_90"], torch.empty(4096, device="meta")
binaries = lambda: len(glob.glob(os.environ["TRITON_CACHE_DIR"] + "/*/*.cubin"))
report = {}
plan = lambda count, config, facts: Launch(double_kernel, [1], facts, x, x, count=count, BLOCK=config.block, FACTOR=2)

pool = compile_pool.CompilePool()
launches = [plan(count, Config(block), facts) for block in (64, 256) for count in (1024, 2048, 4096, 1001)]
jobs = [pool.submit(launch) for launch in launches]
invalid = pool.submit(plan(1024, Config(48), facts))
crashing = pool.submit(Launch(fragile.kernel, [1], facts, x))
report |= {"jobs": len(set(jobs)), "causes": [job.result() for job in jobs], "invalid": invalid.result()}
report |= {"crashing": crashing.result(), "binaries": binaries()}
killed = pool.submit(starving := Launch(starved.kernel, [1], facts, x))
report["killed"] = killed.result()
pool.close()

triton.runtime.driver.set_active(CompileOnlyDriver(facts))
real = torch.empty(4096)
for launch in launches:
    Launch(double_kernel, [1], facts, real, real, **launch.settings).compile()
report["binaries after launching"] = binaries()

sys.executable = "/no/such/python"
pool = compile_pool.CompilePool()
report["known"] = pool.submit(launches[0]) is jobs[0]
report["killed is known"] = pool.submit(starving) is killed
report["without workers"] = pool.submit(plan(1024, Config(512), facts)).result()
pool.close()

try:
    os.waitpid(-1, os.WNOHANG)
except ChildProcessError:
    report["children"] = 0
print(json.dumps(report | {"runs": len(open("runs").read())}))
"""


@pytest.fixture(scope="module")
def report(tmp_path_factory):
    folder = tmp_path_factory.mktemp("script")
    (folder / "fragile.py").write_text(FRAGILE)
    (folder / "starved.py").write_text(
        FRAGILE.replace("os._exit(134)", "os.kill(os.getpid(), 9)").replace("1.0", "2.0")
    )
    (folder / "script.py").write_text(SCRIPT)
    env = {
        name: value for name, value in os.environ.items() if name not in ("TRITON_INTERPRET", "CUDA_VISIBLE_DEVICES")
    }
    env |= {"PYTHONPATH": os.pathsep.join(sys.path), "TRITON_CACHE_DIR": str(folder / "triton")}
    return json.loads(subprocess.check_output([sys.executable, "script.py"], cwd=folder, env=env, timeout=600))


def test_the_caller_finds_what_the_workers_compiled(report):
    assert report["causes"] == [None] * 8
    assert report["binaries"] == report["binaries after launching"] == 4


def test_launches_that_differ_only_in_size_share_a_job_even_across_pools(report):
    assert report["jobs"] == 4
    assert report["known"]


def test_only_a_crash_keeps_the_caller_from_trying_itself(report):
    assert report["crashing"] == "the compiler crashed"
    assert report["invalid"] is None
    assert report["without workers"] is None


def test_a_worker_that_was_killed_for_memory_is_not_remembered(report):
    assert "memory runs out" in report["killed"] and not report["killed is known"]


def test_the_users_script_runs_once_and_no_worker_is_left(report):
    assert (report["runs"], report["children"]) == (1, 0)

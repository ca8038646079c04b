"""A folding tool's kernels are compiled while its model loads."""

import fcntl
import json
import os
import subprocess
import sys
from pathlib import Path

import pytest
from support.folding import load
from support.unused_packages import NEEDED

MESSAGE = "trinorm: Compiling kernels in the background."

WITH_A_GPU = """
import sys, torch
from trinorm.launcher.precompile import start

torch.cuda.device_count = lambda: 1
start._COMPILER = "compiler.py"
import boltz.model.layers.initialize
for process in start._running:
    print(process.pid, flush=True)
    process.wait() if "wait" in sys.argv else input()
"""

COMPILER = """
import sys, time
from support.targets import TARGETS
from trinorm.launcher.precompile import compiler

every = compiler.calls_of
compiler.device_facts = lambda device: TARGETS["sm_80"]
compiler.calls_of = lambda *given: time.sleep({}) or [call for call in every(*given) if call.name == "norm"][:2]
compiler.main(*sys.argv[1:])
"""

COMPILING_AGAIN = """
import triton
from support.targets import TARGETS
from trinorm.launcher.precompile import compiler

wanted = [call for call in compiler.calls_of("boltz", dict(precision=None, memory=None)) if call.name == "norm"][:2]
triton.runtime.driver.set_active(compiler.CompileOnlyDriver(TARGETS["sm_80"]))
print(len([launch.compile() for launch in compiler.launches_of(wanted, TARGETS["sm_80"])]))
"""

ON_A_CARD = """
import glob, torch
import boltz.model.layers.initialize
from trinorm.launcher.precompile import compiler, start

[process] = start._running
assert process.wait() == 0
binaries, facts = set(glob.glob("kernels/*/*.cubin")), compiler.device_facts(torch.device("cuda"))
for launch in compiler.launches_of(compiler.calls_of("boltz", dict(precision=None, memory=None)), facts):
    launch.compile()
assert len(binaries) > 50 and set(glob.glob("kernels/*/*.cubin")) == binaries
"""

PLANNING = """
import json, sys
from launcher.record_calls import recorded
from support.targets import TARGETS
from trinorm.launcher.precompile import calls, compiler

def variants(wanted):
    return {launch.variant for launch in compiler.launches_of(wanted, TARGETS["sm_90"])}

tool = sys.argv[1]
todays = recorded(tool)
known = variants(compiler.calls_of(tool, dict(precision=None, memory=None)))
assert known != variants(compiler.calls_of(tool, dict(precision="bfloat16", memory="low"))) != set()
needed = [variants(calls.read(todays, calls.Sizes.of(n, 8 * n - 37, 1000), {})) for n in (203, 400, 768, 1001)]
print(json.dumps([[len(each & known), len(each)] for each in needed]))
"""


@pytest.fixture
def cold(launch):
    """The launcher with an empty cache, and a package that looks like Boltz."""
    (launch.folder / "boltz" / "model" / "layers").mkdir(parents=True)
    for name in ("boltz/__init__.py", "boltz/model/layers/initialize.py"):
        launch.write(name, "")
    launch.environment["TRITON_CACHE_DIR"] = str(launch.folder / "kernels")
    launch.environment["PYTHONPATH"] += os.pathsep + str(Path(__file__).parent.parent)
    launch.write("job.py", WITH_A_GPU)
    return launch


def python(launch, *arguments):
    return subprocess.check_output([sys.executable, *arguments], cwd=launch.folder, env=launch.environment, text=True)


def test_the_first_run_compiles_what_a_job_then_finds_and_the_second_nothing(cold):
    cold.write("compiler.py", COMPILER.format(0))
    assert cold("job.py", "wait")[1].count(MESSAGE) == 1
    binaries = set(cold.folder.glob("kernels/*/*.cubin"))
    assert int(python(cold, cold.write("again.py", COMPILING_AGAIN))) == len(binaries) > 0
    assert set(cold.folder.glob("kernels/*/*.cubin")) == binaries
    output, errors = cold("job.py", "wait")
    assert not output and MESSAGE not in errors


@pytest.mark.gpu
def test_the_cards_own_driver_finds_every_kernel(cold):
    assert MESSAGE in cold(cold.write("job.py", ON_A_CARD))[1]


def test_one_job_compiles_at_a_time_and_its_compiler_ends_with_it(cold):
    cold.write("compiler.py", COMPILER.format(300))
    with cold.start("job.py") as first:
        assert int(first.stdout.readline())
        with cold.start("job.py") as second:
            assert MESSAGE not in "".join(second.communicate(timeout=120))
        first.kill()
    [receipt] = cold.folder.glob("kernels/trinorm-boltz-*")
    # The lock is free once the compiler has gone. With an empty receipt, the next run takes over.
    with receipt.open() as file:
        fcntl.flock(file, fcntl.LOCK_EX)
        assert not file.read()


def test_a_cache_that_cannot_be_written_costs_only_the_head_start(cold):
    cold.write("kernels", "a file, and no folder")
    assert MESSAGE not in cold("job.py")[1]


@pytest.mark.parametrize("tool", ["boltz", "openfold3", "protenix"])
def test_the_recorded_calls_give_the_kernels_of_todays_at_other_lengths(tool, launch):
    for module in ["boltz.model.models.boltz2"] if tool == "boltz" else [tool, *NEEDED]:
        load(module)
    launch.environment["PYTHONPATH"] += os.pathsep + str(Path(__file__).parent.parent)
    launch.environment.pop("LAYERNORM_TYPE")
    for found, needed in json.loads(python(launch, launch.write("job.py", PLANNING), tool).splitlines()[-1]):
        assert found >= 0.9 * needed > 20, f"run python tests/launcher/record_calls.py {tool}"

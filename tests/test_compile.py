"""Every kernel compiles for every target: the interpreter accepts what the compiler rejects, and cannot run Gluon."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest
from support.targets import TARGETS

# `make test` puts Triton 3.6.0 and the newest release here. Without them, the installed one is tried.
TRITONS = {folder.name: [str(folder)] for folder in sorted(Path(sys.prefix).glob("tritons/*"))} or {"installed": []}


@pytest.mark.parametrize("arch", TARGETS)
@pytest.mark.parametrize("release", TRITONS)
def test_kernels_compile_and_fit(release, arch):
    environment = {name: value for name, value in os.environ.items() if name != "TRITON_INTERPRET"}
    environment["PYTHONPATH"] = os.pathsep.join([*TRITONS[release], *sys.path])
    command = [sys.executable, "-m", "support.compile_sample", arch, release]
    done = subprocess.run(command, env=environment, capture_output=True, text=True, timeout=900, check=False)
    assert done.returncode == 0, done.stderr[-4000:]
    header, *launches = (json.loads(line) for line in done.stdout.splitlines() if line.startswith('{"'))
    for folder in TRITONS[release]:
        assert Path(folder, f"triton-{header['triton']}.dist-info").exists(), "another Triton was imported"
    faults = [f"{launch['case']}: {fault}" for launch in launches if (fault := fault_of(launch, TARGETS[arch]))]
    if faults:
        pytest.fail("\n".join(faults), pytrace=False)
    assert launches
    assert not set(header["entry_points"]) - {launch["kernel"] for launch in launches}, "no trial launches these"


def fault_of(launch, facts):
    if "error" in launch:
        return launch["error"]
    if launch["shared"] > facts.shared_memory:
        return f"{launch['kernel']} needs {launch['shared']} bytes of shared memory, of {facts.shared_memory}"
    if launch["spilled"]:
        return f"{launch['kernel']} spills {launch['spilled']} bytes"
    return None

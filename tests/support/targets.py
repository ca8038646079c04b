"""Compiles kernels for any GPU on a machine that has none. Needs a process without TRITON_INTERPRET."""

import re
import subprocess
import tempfile

import torch
import triton

from trinorm.runtime.device import DeviceFacts
from trinorm.runtime.launch import recording
from trinorm.tuning.compile_worker import CompileOnlyDriver

META = torch.device("meta")
TARGETS = {
    facts.arch: facts
    for facts in (
        DeviceFacts(META, "A100", "sm_80", 108, 166912, 80 << 30, 2039),
        DeviceFacts(META, "H100", "sm_90", 132, 232448, 80 << 30, 3352),
        DeviceFacts(META, "B200", "sm_100", 148, 232448, 180 << 30, 8000),
        DeviceFacts(META, "RTX 5090", "sm_120", 170, 101376, 32 << 30, 1792),
        DeviceFacts(META, "MI300X", "gfx942", 304, 65536, 192 << 30, 5300),
    )
}


def compile_launches(run, facts):
    """The compiled kernel of each launch that `run()` makes."""
    triton.runtime.driver.set_active(CompileOnlyDriver(facts))
    with recording(run=False) as records:
        run()
    return [launch.compile(*pointers) for launch, pointers in records]


def cuobjdump(compiled, flag):
    """-res-usage gives registers and spills, -sass the machine code."""
    with tempfile.NamedTemporaryFile(suffix=".cubin") as cubin:
        cubin.write(compiled.asm["cubin"])
        cubin.flush()
        return subprocess.check_output([triton.knobs.nvidia.cuobjdump.path, flag, cubin.name], text=True)


def spilled_bytes(compiled):
    return int(re.search(r"STACK:(\d+)", cuobjdump(compiled, "-res-usage")).group(1))

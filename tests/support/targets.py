"""Compiles kernels for any GPU on a machine that has none. Needs a process without TRITON_INTERPRET."""

import re
import subprocess
import tempfile

import torch
import triton

from trinorm.runtime.device import DeviceFacts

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


def cuobjdump(compiled, flag):
    """-res-usage gives registers and spills, -sass the machine code."""
    with tempfile.NamedTemporaryFile(suffix=".cubin") as cubin:
        cubin.write(compiled.asm["cubin"])
        cubin.flush()
        return subprocess.check_output([triton.knobs.nvidia.cuobjdump.path, flag, cubin.name], text=True)


def spilled_bytes(compiled):
    return int(re.search(r"STACK:(\d+)", cuobjdump(compiled, "-res-usage")).group(1))

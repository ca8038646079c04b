"""Dependent launch: a kernel starts while the one ahead of it still runs, which hides the delay between short ones."""

from typing import Any

import triton
import triton.language as tl

from trinorm.runtime.backend import triton_version
from trinorm.runtime.device import DeviceFacts


def overlapping(facts: DeviceFacts) -> dict[str, Any]:
    """The settings of a kernel that calls `follow`."""
    if facts.capability < 90 or str(triton_version()).startswith("3.3."):
        return {"OVERLAPS": False}
    return {"OVERLAPS": True, "launch_pdl": True}


@triton.jit
def follow(OVERLAPS: tl.constexpr):
    """Wait for the kernel ahead, and let the next one start. Until then, store nothing, and load nothing of its."""
    if OVERLAPS:
        tl.inline_asm_elementwise(
            "griddepcontrol.wait; griddepcontrol.launch_dependents; // $0", "=r,~{memory}", [], tl.int32, False, 1
        )

"""A process that compiles launches into Triton's disk cache, without a GPU. `compile_pool` starts it."""

import os
from multiprocessing.connection import Connection
from typing import Any

import triton
from triton.backends.compiler import GPUTarget

from trinorm.runtime.device import DeviceFacts
from trinorm.runtime.internals import build_launcher


class CompileOnlyDriver:
    """As much of a Triton driver as compiling needs."""

    def __init__(self, facts: DeviceFacts) -> None:
        self.target = GPUTarget("hip" if facts.is_amd else "cuda", facts.capability or facts.arch, facts.warp_size)

    def get_current_target(self) -> Any:
        return self.target

    def get_current_device(self) -> str:
        return str(self.target)

    def get_current_stream(self, device: str) -> int:
        return 0


def serve(descriptor: int) -> None:
    connection = Connection(descriptor)
    connection.send_bytes(b"ready")
    while True:
        try:
            _compile(connection.recv())
        except EOFError:
            # The parent is gone. Python's own clean-up would take a second with torch loaded.
            os._exit(0)
        except Exception:
            # The parent meets the same error when it launches, and reports it there.
            pass
        connection.send_bytes(b"done")


def _compile(launch: Any) -> None:
    triton.runtime.driver.set_active(CompileOnlyDriver(launch.facts))
    compiled = launch.compile()
    if not launch.facts.is_amd:
        # Triton builds a C stub for each signature at its first launch, which would hold up the parent.
        build_launcher(compiled)

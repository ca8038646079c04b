"""The back ends, and which of them a device and the installed Triton allow."""

import functools
import importlib
import os

from trinorm.runtime.device import DeviceFacts
from trinorm.runtime.internals import variable_reader

BACKENDS = ("hopper", "triton", "torch")
TORCH_IS_REQUESTED = "TRINORM_BACKEND is torch"
NO_TRITON = "Triton is not installed. PyTorch's builds for Linux bring it: reinstall torch with its dependencies"

# Each changes with its variable, and is quick enough for the key of every call.
backend_setting = variable_reader("TRINORM_BACKEND")
invariance_setting = variable_reader("TRINORM_BATCH_INVARIANT")


class CannotServe(Exception):
    """Why a back end is not for this call. The next one serves, silently."""


class KernelUnavailable(RuntimeError):
    """A kernel could not be imported, compiled or loaded. Nothing has run."""


class PassingFailure(KernelUnavailable):
    """Its cause may pass, as a file system's fault does. `retry_at` is a time of `time.monotonic`."""

    def __init__(self, cause: str, retry_at: float = 0.0) -> None:
        super().__init__(cause)
        self.retry_at = retry_at


def requested_backend() -> str:
    name = os.environ.get("TRINORM_BACKEND") or "auto"
    if name != "auto" and name not in BACKENDS:
        raise ValueError(f"TRINORM_BACKEND is {name!r}, expected one of auto, {', '.join(BACKENDS)}")
    return name


def is_batch_invariant() -> bool:
    value = os.environ.get("TRINORM_BATCH_INVARIANT") or "0"
    if value not in ("0", "1"):
        raise ValueError(f"TRINORM_BATCH_INVARIANT is {value!r}, expected 0 or 1")
    return value == "1"


def is_interpreting() -> bool:
    return os.environ.get("TRITON_INTERPRET") == "1"


@functools.cache
def triton_version() -> str | None:
    """The installed Triton's version; None where there is none. A broken installation raises its own error."""
    try:
        return str(importlib.import_module("triton").__version__)
    except ModuleNotFoundError as error:
        if error.name != "triton":
            raise
        return None


def device_obstacle(backend: str, facts: DeviceFacts) -> str | None:
    """Why `backend` cannot run on this device at all, or None if it can."""
    if backend == "torch":
        return None
    if backend == "hopper" and facts.capability != 90:
        return f"it needs an H100 or H200, and the tensors are on {facts.name}"
    if backend == "hopper" and is_interpreting():
        return "Triton's interpreter cannot run Gluon"
    if not facts.is_gpu and not (facts.arch == "cpu" and is_interpreting()):
        return f"it needs a GPU, or TRITON_INTERPRET=1 for CPU tensors, and the tensors are on {facts.name}"
    if 0 < facts.capability < 80:
        return f"it needs Ampere or later, and {facts.name} is {facts.arch}"
    version = triton_version()
    if version is None:
        return NO_TRITON
    if backend == "hopper" and tuple(map(int, version.split(".")[:2])) < (3, 6):
        return f"it needs Triton 3.6 or later, and {version} is installed"
    return None

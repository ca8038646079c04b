"""Why a kernel could not be built, and for how long that holds."""

import re
import time
from collections import Counter
from collections.abc import Hashable
from typing import Any

import torch

from trinorm.runtime.backend import KernelUnavailable, PassingFailure, triton_version
from trinorm.runtime.device import DeviceFacts
from trinorm.runtime.signals import raise_if_interruption

_UNKNOWN_CARD = re.compile(r"not defined for option 'gpu-name'|Unsupported \.version|Unsupported \.target")
# The compiler's subprocesses, when the host's memory runs out.
_STARVED = re.compile(r"error code -9\b|SIGKILL|Memory allocation failure")
_LONGEST_WAIT = 1000

# By a launch's variant, or by an architecture for which nothing can be built: the cause, and when it lapses.
_known: dict[Hashable, tuple[str, float | None]] = {}
_setbacks: Counter[Hashable] = Counter()


def raise_if_known(launch: Any) -> None:
    if _known and (known := _known.get(launch.facts.arch) or _known.get(launch.variant)):
        cause, retry_at = known
        if retry_at is None:
            raise KernelUnavailable(cause)
        if time.monotonic() < retry_at:
            raise PassingFailure(cause, retry_at)


def remember(launch: Any, error: Exception) -> Exception:
    """Returns what to raise. Running out of memory says nothing about a kernel, so that is not remembered."""
    raise_if_interruption(error)
    name, variant, facts = launch.name, launch.variant, launch.facts
    if isinstance(error, MemoryError):
        return MemoryError(f"there is no room to compile {name}")
    if isinstance(error, torch.OutOfMemoryError) or "out of memory" in str(error):
        return torch.OutOfMemoryError(f"there is no room to load {name}: {error}")
    cause = f"{name} cannot be built for {facts.name}: {error!r}"
    if isinstance(error, OSError) or _STARVED.search(str(error)):
        # A cache that stays unusable must not cost every call a compilation.
        retry_at = time.monotonic() + min(4 ** _setbacks[variant] - 1, _LONGEST_WAIT)
        _setbacks[variant] += 1
        _known[variant] = cause, retry_at
        return PassingFailure(cause, retry_at)
    if _UNKNOWN_CARD.search(str(error)):
        variant = facts.arch
        cause = (
            f"The assembler of Triton {triton_version()} is too old for {facts.name} ({facts.arch}). Install a later "
            "torch, or point TRITON_PTXAS_PATH at a later ptxas."
        )
    _known[variant] = cause, None
    return KernelUnavailable(cause)


def require_products(facts: DeviceFacts) -> None:
    """This release fails in C++, which prints each kernel's whole code."""
    if facts.capability >= 120 and triton_version() == "3.3.0":
        raise KernelUnavailable(
            f"Triton 3.3.0 cannot compile products for {facts.name} ({facts.arch}). Install torch 2.7.1 or later."
        )

"""The choice of back end, and the step to the next one when a kernel cannot be built."""

import contextlib
import functools
import importlib
import os
import warnings
from collections.abc import Callable, Iterator, Mapping
from typing import Any

from trinorm.runtime.device import DeviceFacts

BACKENDS = ("hopper", "triton", "torch")

Runner = Callable[..., Any]
# Either a function that plans the call and returns its runner, or the reason why this back end cannot serve it.
Offer = Callable[[], Runner] | str

# Every call asks for the back end, and `os.environ` takes 0.7 µs to find that a name is missing from this dictionary.
_ENVIRONMENT = os.environ._data  # type: ignore[attr-defined]
_BACKEND_KEY = os.environ.encodekey("TRINORM_BACKEND")

_warned: set[tuple[str, str]] = set()
_collectors: list[list["Route"]] = []


class KernelUnavailable(RuntimeError):
    """A kernel could not be imported, compiled or loaded. It has written nothing."""


def requested_backend() -> str:
    """The value of TRINORM_BACKEND. It belongs in the key of every cached plan."""
    if _BACKEND_KEY not in _ENVIRONMENT:
        return "auto"
    name = os.environ.get("TRINORM_BACKEND") or "auto"
    if name != "auto" and name not in BACKENDS:
        raise ValueError(f"TRINORM_BACKEND is {name!r}, expected one of auto, {', '.join(BACKENDS)}")
    return name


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
        return "Triton is not installed"
    if backend == "hopper" and tuple(map(int, version.split(".")[:2])) < (3, 6):
        return f"it needs Triton 3.6 or later, and {version} is installed"
    return None


@contextlib.contextmanager
def collecting_routes() -> Iterator[list["Route"]]:
    """Collect the route of each call that is planned in here."""
    _collectors.append([])
    try:
        yield _collectors[-1]
    finally:
        _collectors.pop()


class Route:
    """Runs one kind of call on the best back end that can serve it.

    `backend` names that back end, and `passed_over` says why each better one does not serve.
    """

    backend: str
    run: Runner

    def __init__(self, operation: str, facts: DeviceFacts, offers: Mapping[str, Offer]) -> None:
        requested = requested_backend()
        self.passed_over: dict[str, str] = {}
        self._operation, self._facts, self._offers = operation, facts, offers
        self._forced = requested != "auto"
        self._remaining = [requested] if self._forced else list(BACKENDS)
        self._advance()
        for routes in _collectors:
            routes.append(self)

    def __call__(self, *arguments: Any) -> Any:
        while True:
            try:
                return self.run(*arguments)
            except KernelUnavailable as error:
                self._give_up(error)
                self._advance()

    def _advance(self) -> None:
        while True:
            self.backend = self._remaining[0]
            offer = self._offers.get(self.backend, "it has no kernel for this operation")
            try:
                offer = device_obstacle(self.backend, self._facts) or offer
                if not isinstance(offer, str):
                    self.run = offer()
                    return
            except (ImportError, KernelUnavailable) as error:
                self._give_up(error)
                continue
            if self._forced:
                raise RuntimeError(f"TRINORM_BACKEND={self.backend} cannot serve {self._operation}: {offer}")
            self.passed_over[self._remaining.pop(0)] = offer

    def _give_up(self, error: Exception) -> None:
        if len(self._remaining) == 1:
            raise error
        self.passed_over[self._remaining.pop(0)] = f"{type(error).__name__}: {error}"
        if (self._operation, self.backend) not in _warned:
            _warned.add((self._operation, self.backend))
            warnings.warn(
                f"trinorm's {self.backend} back end failed for {self._operation}, so the next one serves. "
                f"{self.passed_over[self.backend]}",
                RuntimeWarning,
                stacklevel=2,
            )

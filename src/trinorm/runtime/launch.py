"""A launcher that skips Triton's argument binding after the first call."""

import contextlib
import threading
import types
from collections.abc import Iterator, Sequence
from typing import Any

import torch

from trinorm.runtime.backend import KernelUnavailable, is_interpreting, triton_version
from trinorm.runtime.device import DeviceFacts

Record = tuple["Launch", tuple[Any, ...]]

# Each watcher: the records so far, and the thread whose launches it holds back, if any.
_watchers: list[tuple[list[Record], int | None]] = []


@contextlib.contextmanager
def recording(*, run: bool = True) -> Iterator[list[Record]]:
    """Collect each launch with its pointers. With `run=False`, this thread's launches are collected and not run."""
    watcher: tuple[list[Record], int | None] = ([], None if run else threading.get_ident())
    _watchers.append(watcher)
    try:
        yield watcher[0]
    finally:
        _watchers[:] = [other for other in _watchers if other is not watcher]


def is_recording() -> bool:
    return bool(_watchers)


class Launch:
    """A kernel with everything fixed but its pointers, which are its leading parameters.

    `settings` are the remaining parameters by name, and Triton's options such as `num_warps`. Triton specializes on
    them, on each pointer's dtype and on whether it is None, so the plan that owns a launch must be keyed by all of
    these. Alignment is checked here, at each call.
    """

    def __init__(self, kernel: Any, grid: Sequence[int], facts: DeviceFacts, **settings: Any) -> None:
        self.kernel, self.facts, self.settings = kernel, facts, settings
        self.grid = (*grid, 1, 1)[:3]
        self._device = facts.device.index
        self._run: Any = None
        self._head: tuple[Any, ...] = ()
        self._tail: tuple[Any, ...] = ()

    @property
    def name(self) -> str:
        return str(self.kernel.fn.__name__)

    def __call__(self, *pointers: Any) -> None:
        if self._run is not None and not _watchers and torch._C._cuda_getDevice() == self._device:
            arguments = [*self.grid, torch._C._cuda_getCurrentRawStream(self._device), *self._head]
            low_bits = 0
            for pointer in pointers:
                if pointer is not None and isinstance(pointer, torch.Tensor):
                    pointer = pointer.data_ptr()
                    low_bits |= pointer
                arguments.append(pointer)
            if not low_bits & 15:
                arguments += self._tail
                self._run(*arguments)
                return
        self._launch_through_triton(pointers)

    def compile(self, *pointers: Any, **options: Any) -> Any:
        """Compile for Triton's current target, exactly as a launch with these pointers would."""
        # Fusing multiplications with additions is the default only up to Triton 3.9.
        return self.kernel.warmup(*pointers, grid=self.grid, enable_fp_fusion=True, **self.settings, **options)

    def _launch_through_triton(self, pointers: tuple[Any, ...]) -> None:
        thread = threading.get_ident()
        for records, holder in _watchers:
            if holder in (None, thread):
                records.append((self, pointers))
        if any(holder == thread for _, holder in _watchers):
            return
        if is_interpreting():
            self.kernel[self.grid](*pointers, **self.settings)
            return
        with torch.cuda.device(self._device):
            try:
                compiled = self.compile(*pointers)
                # Loads the binary, and refuses one that needs more than the card has. `run` would do so only once.
                compiled._init_handles()
                run = compiled.run
            except Exception as error:
                raise KernelUnavailable(f"{self.name} cannot be built for {self.facts.name}: {error!r}") from error
            head = (compiled.function, compiled.packed_metadata, None, None, None)
            tail = tuple(self.settings[name] for name in self.kernel.arg_names[len(pointers) :])
            run(*self.grid, torch._C._cuda_getCurrentRawStream(self._device), *head, *pointers, *tail)
        aligned = all(pointer.data_ptr() % 16 == 0 for pointer in pointers if isinstance(pointer, torch.Tensor))
        # Triton's AMD back end also specializes on the size of each tensor's storage.
        if aligned and not self.facts.is_amd:
            run, head = _unwrapped(run, head)
            self._head, self._tail, self._run = head, tail, run


def _unwrapped(launcher: Any, head: tuple[Any, ...]) -> tuple[Any, tuple[Any, ...]]:
    """Triton 3.6's C launcher, where the Python around it has no scratch memory or descriptors to prepare."""
    is_bare = str(triton_version()).startswith("3.6.") and isinstance(launcher.launch, types.BuiltinFunctionType)
    if not is_bare or launcher.global_scratch_size or launcher.profile_scratch_size:
        return launcher, head
    return launcher.launch, (head[0], launcher.launch_cooperative_grid, launcher.launch_pdl, None, None, *head[1:])

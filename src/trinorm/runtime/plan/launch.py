"""One kernel launch, with everything fixed but the addresses of its tensors."""

import contextlib
import itertools
import os
import threading
from abc import ABC, abstractmethod
from collections.abc import Hashable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import torch
from torch import Tensor

from trinorm.runtime import internals
from trinorm.runtime.backend import is_interpreting
from trinorm.runtime.device import DeviceFacts
from trinorm.runtime.plan import failures
from trinorm.runtime.plan.cache import cached, keep
from trinorm.runtime.signals import raise_if_interruption

Record = tuple["Launch", Sequence[Any]]

recordings: list[list[Record]] = []

# Threads that compile one kernel together each get a binary, and Triton unloads those that it did not keep.
_one_build = threading.Lock()
# A CUDA graph may replay a kernel long after its plan is gone.
_loaded: dict[int, Any] = {}
_met: set[Hashable] = set()
# It is aligned, and lies in the first page, which nothing maps.
_NO_TENSORS_ADDRESS = 1024


@contextlib.contextmanager
def recording() -> Iterator[list[Record]]:
    """Collect each launch with its tensors, on any thread."""
    records: list[Record] = []
    recordings.append(records)
    try:
        yield records
    finally:
        recordings[:] = [other for other in recordings if other is not records]


class Described(ABC):
    """A tensor that reaches its kernel as a descriptor."""

    tensor: Tensor
    block: tuple[int, ...]

    @abstractmethod
    def describe(self, base: Any) -> Any: ...


class Launch:
    """`pointers` are the kernel's leading parameters: stand-ins, `Described` ones, tuples of stand-ins, or None.

    `settings` are the other parameters by name, and Triton's options such as `num_warps`. With `evict_first`, L2 evicts
    the "loads" or "stores" of the kernel's descriptors before other data.
    """

    def __init__(
        self,
        kernel: Any,
        grid: Sequence[int],
        facts: DeviceFacts,
        *pointers: Any,
        evict_first: Sequence[str] = (),
        **settings: Any,
    ) -> None:
        self.kernel, self.facts, self.pointers, self.settings = kernel, facts, pointers, settings
        self.grid, self.evict_first = (*grid, 1, 1)[:3], tuple(evict_first)
        self.direct: internals.DirectLaunch | None = None
        self._compiled: Any = None
        self._through_triton: Any = None
        self._tail = [settings[name] for name in kernel.arg_names[len(pointers) :]]

    @property
    def name(self) -> str:
        return str(self.kernel.fn.__name__)

    @property
    def tensors(self) -> list[Tensor | None]:
        """The stand-ins, in the order in which a launch takes tensors or addresses."""
        groups = (pointer if isinstance(pointer, tuple) else (pointer,) for pointer in self.pointers)
        return [each.tensor if isinstance(each, Described) else each for group in groups for each in group]

    @property
    def variant(self) -> Hashable:
        """What Triton specializes on, so that launches that differ only in their sizes are equal in it."""
        run_time = {param.name: not param.do_not_specialize for param in self.kernel.params if not param.is_constexpr}
        settings = frozenset(
            (name, _specialization(value, run_time[name]) if name in run_time else repr(value))
            for name, value in self.settings.items()
        )
        return self.kernel, self.facts.arch, _specialization(self.pointers, True), self.evict_first, settings

    def __call__(self, *tensors: Tensor | None) -> None:
        """Launch by Triton's public way, which its hooks see. `direct` is quicker, where there is one."""
        for records in recordings:
            records.append((self, tensors))
        if self._through_triton is None:
            self.kernel[self.grid](*self._arguments(tensors), **self.settings)
        else:
            self._through_triton(*self._arguments(tensors), *self._tail)

    def compile(self) -> Any:
        """Compile for Triton's current target."""
        arguments = self._arguments(self.tensors)
        # Fusing multiplications with additions is the default only up to Triton 3.9.
        settings = {"grid": self.grid, "enable_fp_fusion": True, **self.settings}
        with internals.without_printing_ptx():
            compiled = self.kernel.warmup(*arguments, **settings)
            hints = self.evict_first and internals.evicting_first(compiled, self.evict_first)
            return self.kernel.warmup(*arguments, **settings, **hints) if hints else compiled

    def build(self) -> None:
        """Compile and load the kernel on the current device, or raise `KernelUnavailable`."""
        if is_interpreting():
            return
        failures.raise_if_known(self)
        try:
            try:
                compiled = self._load()
            except OSError as error:
                # Triton's cache may be on a network's file system.
                raise_if_interruption(error)
                compiled = self._load()
        except Exception as error:
            raise failures.remember(self, error) from error
        _loaded[id(compiled)] = self._compiled = compiled
        try:
            # A shortcut that fails later could not be told from a launch that has run. An empty grid runs nothing.
            if trial := self._shortcut((0, 0, 0)):
                trial(0, [None if tensor is None else _NO_TENSORS_ADDRESS for tensor in self.tensors])
                self.direct = self._shortcut(self.grid)
        except Exception as error:
            raise_if_interruption(error)

    @property
    def fits_a_node(self) -> bool:
        """Whether, once built, it is no more than a function, a grid, addresses and numbers."""
        return self.direct is not None and not self._is_described and internals.is_plain_launch(self._compiled)

    @property
    def _is_described(self) -> bool:
        return any(isinstance(pointer, Described) for pointer in self.pointers)

    def _load(self) -> Any:
        with _one_build:
            compiled = self.compile()
            # Loads the binary, and refuses one that needs more than the card has.
            self._through_triton = compiled[self.grid]
        return compiled

    def for_the_driver(self, addresses: Sequence[Any]) -> internals.DriverKernel:
        return internals.driver_kernel(self._compiled, [*self._arguments(addresses), *self._tail])

    def _arguments(self, values: Sequence[Any]) -> list[Any]:
        """From one value for each of `tensors`, one for each of `pointers`."""
        remaining = iter(values)
        return [
            tuple([next(remaining) for _ in pointer])
            if type(pointer) is tuple
            else next(remaining)
            if pointer is None or type(pointer) is Tensor
            else pointer.describe(_Address(base) if type(base := next(remaining)) is int else base)
            for pointer in self.pointers
        ]

    def _shortcut(self, grid: Sequence[int]) -> internals.DirectLaunch | None:
        if self._is_described:
            encode = internals.launch_encoder(self._compiled, grid, self._tail)
            return encode and self._encoding_once(encode)
        direct = internals.direct_launch(self._compiled, grid, self._tail)
        if direct is None or not any(isinstance(pointer, tuple) for pointer in self.pointers):
            return direct
        ends = itertools.accumulate((len(each) if isinstance(each, tuple) else 1 for each in self.pointers), initial=0)
        places = [
            slice(*run) if isinstance(pointer, tuple) else run[0]
            for pointer, run in zip(self.pointers, itertools.pairwise(ends), strict=True)
        ]
        # A slice of a tuple is the tuple that the kernel takes.
        return lambda stream, addresses: direct(stream, list(map(tuple(addresses).__getitem__, places)))

    def _encoding_once(self, encode: Any) -> internals.DirectLaunch:
        """Encoding descriptors takes three times as long as the launch, and torch's allocator repeats addresses."""

        def direct(stream: int, addresses: list[Any]) -> None:
            key = (self, stream, *addresses)
            launch = cached(key)
            if launch is None:
                keep(key, launch := encode(stream, self._arguments(addresses)), kilobytes=3)
            launch()

        return direct


def compile_together(launches: Sequence[Launch]) -> None:
    """Give `build` a head start. Most of a compilation runs outside Python, so threads can share the work."""
    new = {variant: launch for launch in launches if (variant := launch.variant) not in _met}
    _met.update(new)
    if len(new) > 1:
        with _one_build, ThreadPoolExecutor(min(len(new), os.cpu_count() or 1), "trinorm") as threads:
            # Their errors are dropped, since `build` meets each again.
            for launch in new.values():
                threads.submit(_compile_on_its_device, launch)


def _compile_on_its_device(launch: Launch) -> None:
    if launch.facts.device.type == "cuda":
        torch.cuda.set_device(launch.facts.device)
    compiled = launch.compile()
    if launch.facts.capability:
        internals.build_launcher(compiled)


class _Address(int):
    """All that encoding a descriptor asks of a tensor."""

    def data_ptr(self) -> int:
        return int(self)


def _specialization(value: Any, is_specialized: bool) -> Hashable:
    if isinstance(value, Tensor):
        return value.dtype, value.data_ptr() % 16 == 0
    if isinstance(value, Described):
        return value.tensor.dtype, value.block
    if isinstance(value, tuple):
        return tuple(_specialization(member, True) for member in value)
    if type(value) is int:
        return is_specialized and (value == 1, value % 16 == 0), value >= 2**31
    return float if type(value) is float else repr(value)

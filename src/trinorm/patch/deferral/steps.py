"""Operations that have been put off, and how they are computed."""

import contextlib
import itertools
import math
import weakref
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from trinorm.patch.proof.shapes import mapped, tensors_in
from trinorm.runtime.internals import withhold_values
from trinorm.runtime.sizes import even_slices

BLOCK_BYTES = 256 << 20
# All that a deferred tensor tells without being computed.
QUERIES = frozenset({"shape", "size", "dim", "ndim", "numel", "__len__", "dtype", "device", "is_cuda", "requires_grad"})

BYPASSED = "TorchScript or an extension was given a result that trinorm had not computed yet"

_numbers = itertools.count()


def name_of(function: Any) -> str:
    name = getattr(function, "__name__", "")
    return str(function.__self__.__name__ if name == "__get__" else name)


class Deferred(Tensor):
    """Has a result's shape, dtype and device. Any use of its values turns this very object into a plain tensor."""

    step: "Step"

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if name_of(func) in QUERIES:
            return super().__torch_function__(func, types, args, kwargs)
        compute((args, kwargs))
        return func(*args, **(kwargs or {}))


def compute(values: Any) -> None:
    for tensor in tensors_in(values):
        if type(tensor) is Deferred:
            tensor.step.compute()


@dataclass(eq=False)
class Operand:
    source: "Tensor | Step"
    axis: int | None = None  # of its rows. Without one, every block takes all of it.

    def block(self, rows: slice, length: int, made: dict["Step", Tensor]) -> Tensor:
        if isinstance(self.source, Step):
            return made[self.source]
        return self.source if self.axis is None else _rows_of(self.source, self.axis, rows, length)


def _rows_of(tensor: Tensor, axis: int, rows: slice, length: int) -> Tensor:
    """Before a reshape, several rows stand for each of these `length`."""
    each = tensor.shape[axis] // length
    return tensor.narrow(axis, rows.start * each, (min(rows.stop, length) - rows.start) * each)


class Pending(weakref.WeakSet["Step"]):
    """The steps of one call of a model that are not computed yet."""

    large = 0  # in bytes. A smaller result waits only for its operands

    def shield(self, tensors: Iterable[Tensor]) -> None:
        """These tensors may be overwritten next, so the steps that read them get copies."""
        storages = {_storage(each) for each in tensors if type(each) in (Tensor, torch.nn.Parameter)}
        for operand in [each for step in self for each in step.operands]:
            if isinstance(operand.source, Tensor) and _storage(operand.source) in storages:
                operand.source = operand.source.clone()

    def finish(self) -> None:
        """Compute those whose results anyone still holds."""
        for step in sorted(self, key=lambda step: -step.number):
            if step.result() is not None:
                step.compute()


def _storage(tensor: Tensor) -> Any:
    return tensor.untyped_storage() if tensor.layout is torch.strided else None


class Step:
    """`function(*args, **kwargs)`, with an `Operand` for each tensor. Its result is contiguous."""

    def __init__(
        self,
        pending: Pending,
        name: str,
        call: tuple[Callable[..., Tensor], Any, Any],
        like: Tensor,
        shape: tuple[int, ...],
        axis: int,
    ) -> None:
        self.pending, self.call, self.like, self.shape, self.axis = pending, call, like, shape, axis
        self.name, self.is_view, self.number = name, name == "view", next(_numbers)
        self.operands: list[Operand] = []
        mapped(self.operands.append, call[1:], Operand)
        self.autocast = _autocast_on(like.device.type)
        self.result: Callable[[], Any] = lambda: None

    @property
    def nbytes(self) -> int:
        # Torch widens masks and 16-bit values on their way into a sum or a norm.
        return math.prod(self.shape) * max(self.like.itemsize, 4)

    def deferred(self) -> Tensor:
        """Its result. That is computed now if waiting would hold on to more memory than it saves."""
        tensor = self.like.new_empty(()).expand(self.shape).as_subclass(Deferred)
        withhold_values(tensor, BYPASSED)
        tensor.step, self.result = self, weakref.ref(tensor)
        self.pending.add(self)
        sources = [each.source for step in self._upstream() for each in step.operands if each.axis is not None]
        held = sum(each.nbytes() for each in {_storage(each) for each in sources if isinstance(each, Tensor)})
        # The margin is for the masks and features that a sum of pairs takes in on its way.
        if held > 1.25 * math.prod(self.shape) * self.like.itemsize:
            self.compute()
        return tensor

    def compute(self) -> None:
        if self.is_view:
            self._upstream()[-2].compute()
        else:
            self._settle(self.values())

    def values(self) -> Tensor:
        """In a new tensor. The step itself stays as it is."""
        steps, length = self._upstream(), self.shape[self.axis]
        if len(steps) == 1 and self.name != "linear":  # which may widen or join its input first
            return self._run(slice(0, length), length, {}).contiguous()
        results = {step: step.like.new_empty(step.shape) for step in steps if step is self or step._is_worth_keeping()}
        last_reader = {each.source: step for step in steps for each in step.operands if isinstance(each.source, Step)}
        for rows in even_slices(length, max(length * BLOCK_BYTES // max(step.nbytes for step in steps), 1), 1):
            made: dict[Step, Tensor] = {}
            for step in steps:
                out = _rows_of(results[step], step.axis, rows, length) if step in results else None
                made[step] = step._run(rows, length, made, out)
                made = {each: block for each, block in made.items() if last_reader.get(each, step) is not step}
        for step in list(results)[:-1]:
            step._settle(results[step])
        return results[self]

    def _upstream(self) -> list["Step"]:
        """Those that it needs, and then itself, in the model's order."""
        steps = [self]
        for step in steps:
            steps += {each.source for each in step.operands if isinstance(each.source, Step)}.difference(steps)
        return sorted(steps, key=lambda step: step.number)

    def _is_worth_keeping(self) -> bool:
        """On the way to another, to spare its products a second run."""
        is_held = self.result() is not None and not self.is_view
        return is_held and self.nbytes <= self.pending.large and any(it.name == "linear" for it in self._upstream())

    def _run(self, rows: slice, length: int, made: dict["Step", Tensor], out: Tensor | None = None) -> Tensor:
        args, kwargs = mapped(lambda each: each.block(rows, length, made), self.call[1:], Operand)
        device, dtype = self.like.device.type, self.autocast
        as_then = None if dtype == _autocast_on(device) else torch.autocast(device, dtype, enabled=dtype is not None)
        with torch.no_grad(), as_then or contextlib.nullcontext():
            if out is not None and self.name == "add":
                return torch.add(*args, **kwargs, out=out)
            result = self.call[0](*args, **kwargs)
            return result if out is None else out.copy_(result)

    def _settle(self, value: Tensor) -> None:
        self.pending.discard(self)
        if (tensor := self.result()) is not None:
            del tensor.step
            tensor.__class__, self.result = Tensor, lambda: None
            tensor.data = value
        for reader in list(self.pending):
            for operand in (each for each in reader.operands if each.source is self):
                operand.source = value
                if reader.is_view:
                    reader._settle(value.view(reader.shape))


def _autocast_on(device: str) -> torch.dtype | None:
    return torch.get_autocast_dtype(device) if torch.is_autocast_enabled(device) else None

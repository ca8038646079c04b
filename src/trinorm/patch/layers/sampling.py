"""What a sampler's call keeps from one step to the next: its prepared denoiser, and what that was prepared from."""

import contextlib
import threading
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from trinorm.patch.call import Call, Declined
from trinorm.runtime.sizes import ceil_div
from trinorm.runtime.torch.run import Run


class Prepared:
    """Serves any number of samples, in groups as large as the first call's, or smaller if memory is short."""

    def __init__(self, prepare: Callable[[Tensor], Run], x: Tensor) -> None:
        self.size = x.shape[1]
        while True:
            try:
                self._run = prepare(x[:, : self.size])
                return
            except torch.OutOfMemoryError:
                if self.size == 1:
                    raise
                self.size = ceil_div(self.size, 2)

    def __call__(self, x: Tensor, level: Tensor) -> Tensor:
        samples = x.shape[1]
        if samples % self.size:
            x = torch.cat([x, x[:, :1].expand(-1, -samples % self.size, -1, -1)], 1)
        updates: list[Tensor] = [self._run(group, level)[0] for group in x.split(self.size, 1)]
        return (updates[0] if len(updates) == 1 else torch.cat(updates, 1))[:, :samples]

    def close(self) -> None:
        self._run.close()


class Origin:
    """Tells whether a run's fixed inputs are the same tensors as before, with the same values."""

    def __init__(self, tensors: Sequence[Tensor], settings: Any) -> None:
        self._tensors, self._settings = tensors, settings
        self._versions = [(each.data_ptr(), each.is_inference() or each._version) for each in tensors]
        # A tensor that was made in inference mode does not count its changes.
        sums = [each.flatten() for tensor in tensors if tensor.is_inference() for each in _margins(tensor)]
        self._sums = torch.cat(sums).nan_to_num_() if sums else torch.zeros(())

    def matches(self, other: "Origin") -> bool:
        return (
            (self._settings, self._versions) == (other._settings, other._versions)
            and all(map(_is_alike, self._tensors, other._tensors))
            and torch.equal(self._sums, other._sums)
        )


def _margins(tensor: Tensor) -> list[Tensor]:
    """The sums of its rows and of its columns, since a copy of a bias would take gigabytes."""
    return [tensor.float()] if tensor.dim() < 2 else [tensor.sum(axis, dtype=torch.float32) for axis in (-1, -2)]


def _is_alike(a: Tensor, b: Tensor) -> bool:
    return a is b or (a.shape, a.stride(), a.dtype) == (b.shape, b.stride(), b.dtype)


class Sampling:
    """One call of a sampler. All that is prepared for it ends with it."""

    def __init__(self) -> None:
        self.module: nn.Module | None = None  # the denoiser that is prepared
        self.prepared: Prepared | None = None
        self.origin: Origin | None = None
        self.form: Any = None  # of the last call that it served
        self.ahead: Tensor | None = None  # the result of a step that was started before its call was checked
        self.outcome = Call.outcome
        self.declined: Declined | None = None  # for the rest of the call
        self.preparations = 0

    def forget(self) -> None:
        if self.prepared:
            self.prepared.close()
        self.module = self.prepared = self.origin = self.ahead = None


class _UnderWay(threading.local):
    sampling: Sampling | None = None


under_way = _UnderWay()


@contextlib.contextmanager
def sampling() -> Iterator[Sampling]:
    outer, own = under_way.sampling, Sampling()
    under_way.sampling = own
    try:
        yield own
    finally:
        under_way.sampling = outer
        own.forget()

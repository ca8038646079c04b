"""What a sampler's call keeps from one step to the next: its prepared denoiser, and what that was prepared from."""

import contextlib
import functools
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

    def __call__(self, x: Tensor, level: Tensor) -> list[Tensor]:
        samples = x.shape[1]
        if samples % self.size:
            x = torch.cat([x, x[:, :1].expand(-1, -samples % self.size, -1, -1)], 1)
        results = zip(*[self._run(group, level) for group in x.split(self.size, 1)], strict=True)
        present = [groups for groups in results if groups[0] is not None]
        return [(groups[0] if len(groups) == 1 else torch.cat(groups, 1))[:, :samples] for groups in present]

    def close(self) -> None:
        self._run.close()


class Origin:
    """What a run was prepared from.

    Values are read again in each step, since torch counts no write through `.data`, nor any in inference mode.
    """

    def __init__(self, tensors: Sequence[Tensor], settings: Any, device_with_kernels: torch.device | None) -> None:
        self._tensors, self._settings, self._addresses = tensors, settings, list(map(Tensor.data_ptr, tensors))
        by_address = {each.data_ptr(): each for each in map(Tensor.untyped_storage, tensors)}
        self._storages, self._starts = list(by_address.values()), list(by_address)
        summed = [
            by_address.pop(at) for at in self._starts if by_address[at].device == device_with_kernels and not at % 16
        ]
        self._readers = [functools.partial(_bytes_of, each) for each in by_address.values()]
        if summed:
            from trinorm.blocks.triton.digest import digest, pieces_of

            self._readers.append(functools.partial(digest, pieces_of(summed, summed[0].device)))
        self._values = [read().clone() for read in self._readers]

    def has_its_values(self) -> bool:
        # A storage that was resized has given its memory back.
        return list(map(torch.UntypedStorage.data_ptr, self._storages)) == self._starts and all(
            torch.equal(read(), before) for read, before in zip(self._readers, self._values, strict=True)
        )

    def is_that_of(self, tensors: Sequence[Tensor], settings: Any) -> bool:
        is_in_place = (self._settings, self._addresses) == (settings, list(map(Tensor.data_ptr, tensors)))
        return is_in_place and all(map(_is_alike, self._tensors, tensors))


def _bytes_of(storage: torch.UntypedStorage) -> Tensor:
    return torch.empty(0, dtype=torch.uint8, device=storage.device).set_(storage)


def _is_alike(a: Tensor, b: Tensor) -> bool:
    return a is b or (a.shape, a.stride(), a.dtype) == (b.shape, b.stride(), b.dtype)


class Sampling:
    """One call of a sampler. All that is prepared for it ends with it."""

    def __init__(self) -> None:
        self.module: nn.Module | None = None  # the denoiser that is prepared
        self.prepared: Prepared | None = None
        self.origin: Origin | None = None
        self.form: Any = None  # of the last call that it served
        self.ahead: list[Tensor] | None = None  # the results of a step that was started before its call was checked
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

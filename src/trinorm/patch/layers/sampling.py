"""What a sampler's call keeps from one step to the next: its prepared denoiser, and what that was prepared from."""

import contextlib
import threading
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor, nn

from trinorm.patch.call import Call, Declined
from trinorm.patch.draws import rewinder
from trinorm.patch.layers.origin import Origin
from trinorm.runtime.sizes import ceil_div
from trinorm.runtime.torch.run import Run

TOO_LARGE = Declined("a prepared run does not fit in memory")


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


class Sampling:
    """One call of a sampler. All that is prepared for it ends with it."""

    def __init__(self) -> None:
        self.module: nn.Module | None = None  # the denoiser that is prepared
        # One between whose steps none of the model's or the user's code runs, so that it needs no origin.
        self.sealed: nn.Module | None = None
        self.prepared: Prepared | None = None
        self.origin: Origin | None = None
        self.settings: Any = None  # the options and flags that it was prepared under
        self.parts: dict[str, Any] = {}  # for guards
        self.served: list[tuple[Any, Call]] = []  # the first call of each form
        self.outcome = Call.outcome
        self.declined: Declined | None = None  # for the rest of the call
        self.preparations = 0

    def forget(self) -> None:
        if self.prepared:
            self.prepared.close()
        self.module = self.prepared = self.origin = None
        self.served.clear()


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


def sampled(sample: Callable[[Sampling], Any]) -> Any:
    """If the prepared run leaves the loop too little memory, all is done again without one, on the same numbers."""
    rewind = rewinder()
    with sampling() as run:
        try:
            return sample(run)
        except torch.OutOfMemoryError:
            if run.prepared is None:
                raise
    rewind()
    with sampling() as run:
        run.declined = TOO_LARGE
        return sample(run)

"""A call without its tensors' values."""

import contextlib
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import torch

from trinorm.patch.signature import Signature


class Blank(NamedTuple):
    shape: tuple[int, ...]
    order: tuple[int, ...]  # of its dimensions in memory
    dtype: torch.dtype = torch.float32
    requires_grad: bool = False


def dense(*shape: int) -> Blank:
    return Blank(shape, tuple(range(len(shape))))


class Form(NamedTuple):
    arguments: dict[str, Any]  # by name: a `Blank`, a flag, or the class of anything else
    device: torch.device
    autocast: torch.dtype | None = None
    has_grad_mode: bool = False
    needs_gradient: bool = False
    # `patch` itself proves a sample, in evaluation and fp32, whatever the module's mode and weights are for now.
    is_sample: bool = False
    tags: tuple[str, ...] = ()  # the attributes that a program has set on the inputs

    @classmethod
    def sample(cls, signature: Signature, arguments: Mapping[str, Any]) -> "Form":
        return cls({**signature.defaults, **arguments}, torch.device("cpu"), is_sample=True)

    @property
    def blanks(self) -> dict[str, Blank]:
        return {name: value for name, value in self.arguments.items() if isinstance(value, Blank)}

    def resized(self, shapes: Mapping[str, Sequence[int]]) -> "Form":
        changed = {name: self.arguments[name]._replace(shape=tuple(shape)) for name, shape in shapes.items()}
        return self._replace(arguments={**self.arguments, **changed})

    def with_chunks(self, signature: Signature, size: int) -> "Form":
        chunks = {name: size for name in signature.chunks if type(self.arguments[name]) is int}
        return self._replace(arguments={**self.arguments, **chunks})

    @contextlib.contextmanager
    def modes(self) -> Iterator[None]:
        autocast = torch.autocast(self.device.type, self.autocast, cache_enabled=False) if self.autocast else None
        with torch.set_grad_enabled(self.has_grad_mode), autocast or contextlib.nullcontext():
            yield

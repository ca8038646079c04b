"""Lets one switched module overwrite an input that its caller has no further use for, instead of copying it first."""

import contextlib
from collections.abc import Iterator

from torch import Tensor, nn
from torch.compiler import is_compiling

from trinorm.nn.children import has_global_hooks, is_intercepted

_given: set[tuple[int, int]] = set()


@contextlib.contextmanager
def given_away(module: nn.Module, x: Tensor) -> Iterator[None]:
    """For a call of that module. Its own forward does not ask, and a hook would see what it was given change."""
    if not (x.requires_grad or has_global_hooks() or is_intercepted(module, x.device)):
        _given.add((id(module), id(x)))
    try:
        yield
    finally:
        _given.discard((id(module), id(x)))


def is_given_away(module: nn.Module, x: Tensor) -> bool:
    return not is_compiling() and (id(module), id(x)) in _given

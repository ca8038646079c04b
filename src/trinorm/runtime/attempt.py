"""Calls that are wanted from kernels only, by a caller who has something better to fall back on than the reference."""

import threading
from collections.abc import Callable
from typing import Any, TypeVar

from torch.compiler import is_compiling

from trinorm.runtime.backend import requested_backend

Result = TypeVar("Result")


class _Attempt(threading.local):
    may_decline = False
    why_not: str | None = None


class _Declined(Exception):
    pass


under_way = _Attempt()


def attempt(function: Callable[..., Result], /, *args: Any, **kwargs: Any) -> tuple[Result | None, str | None]:
    """Call an operation's function. Returns its result, and why no kernel of trinorm's made it.

    | Result | Reason | Means |
    |---|---|---|
    | yes | None | Kernels ran, or the compiler traced the call. |
    | None | yes | No kernel serves. Nothing has run, and the arguments are as they were. |
    | yes | yes | Torch ran it on purpose: `TRINORM_BACKEND=torch`, a small norm, or a rank of a sharded call. |
    """
    if is_compiling():
        return function(*args, **kwargs), None
    state = under_way.__dict__
    try:
        state["may_decline"], state["why_not"] = True, None
        return function(*args, **kwargs), state["why_not"]
    except _Declined:
        return None, state["why_not"]
    finally:
        state["may_decline"] = False


def before_reference(reason: str) -> None:
    """Ends an attempt, unless the reference is what was asked for."""
    if not is_compiling():
        under_way.why_not = reason
        if under_way.may_decline and requested_backend() != "torch":
            raise _Declined


def commit() -> None:
    """From here on the call must finish, on any back end."""
    if not is_compiling():
        under_way.may_decline = False

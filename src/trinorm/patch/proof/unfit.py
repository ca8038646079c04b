"""How a proof fails."""

import contextlib
import textwrap
from collections.abc import Iterator


class Unfit(Exception):
    """The reason why a module is left alone. Where the module's own code raised, that error is the cause."""


@contextlib.contextmanager
def own_code(what: str) -> Iterator[None]:
    """Code that was written for other inputs may raise anything. Lack of memory says nothing about it."""
    try:
        yield
    except (Unfit, MemoryError):
        raise
    except Exception as error:
        if any(words in str(error) for words in ("out of memory", "ALLOC_FAILED", "can't allocate memory")):
            raise
        message = textwrap.shorten(f"{type(error).__name__}: {error}", 100)
        raise Unfit(f"it fails on {what}: {message}") from error

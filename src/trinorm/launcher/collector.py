"""A folding tool's start makes millions of lasting objects, which Python spends a second searching for garbage."""

import gc
import os

# Collections of the young objects go on as usual, and this many of them make a full one due.
_RARELY = 1000
_usual: list[int] = []


def defer_full_collections() -> None:
    if not _usual:
        youngest, young, full = gc.get_threshold()
        _usual.append(full)
        gc.set_threshold(youngest, young, _RARELY)
        os.register_at_fork(after_in_child=resume_full_collections)


def leave_imports_alone() -> None:
    """Nor does Python then search the modules that a tool has imported as it exits, which takes over a second."""
    if _usual and gc.get_threshold()[2] == _RARELY:
        gc.freeze()


def resume_full_collections() -> None:
    """A threshold that the program has set since stays."""
    youngest, young, full = gc.get_threshold()
    if _usual and full == _RARELY:
        gc.set_threshold(youngest, young, _usual[0])

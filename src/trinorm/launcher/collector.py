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


def resume_full_collections() -> None:
    """A threshold that the program has set since stays."""
    youngest, young, full = gc.get_threshold()
    if _usual and full == _RARELY:
        gc.set_threshold(youngest, young, _usual[0])

"""Signals end a command as they do without the launcher. It is loaded before torch, so it imports none."""

import contextlib
import inspect
import itertools
import sys
import traceback


def is_from_a_handler(error: BaseException) -> bool:
    """Whether a signal's handler raised it, as a job's time limit does. It is then the program's, and no fault of ours.

    A handler is known by its arguments: a number, and the frame that it interrupted.
    """
    for interrupted, frame in itertools.pairwise(frame for frame, _ in traceback.walk_tb(error.__traceback__)):
        names, rest, _, values = inspect.getargvalues(frame)
        arguments = [*map(values.get, names), *(values.get(rest or "") or ())]
        if any(isinstance(number, int) and given is interrupted for number, given in itertools.pairwise(arguments)):
            return True
    cause = error.__cause__ or error.__context__
    return cause is not None and is_from_a_handler(cause)


def keep_status_of_ctrl_c() -> None:
    """Have a program that Ctrl-C ended die of that signal, whatever has run at its exit.

    CPython notes the interrupt in a flag that each `exec` of a string resets, and torch's compiler, which patching may
    load, runs one at exit where tabulate is installed. An `exec` that is interrupted itself sets the flag again.
    """
    if type(getattr(sys, "last_value", None)) is KeyboardInterrupt and not hasattr(sys, "ps1"):
        with contextlib.suppress(KeyboardInterrupt):
            exec("raise KeyboardInterrupt")

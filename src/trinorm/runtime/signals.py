"""A signal's handler can raise anything anywhere in the main thread, as one for a job's time limit does."""

import inspect
import itertools
import traceback
from types import FrameType


def raise_if_interruption(error: BaseException) -> None:
    """The first line of any `except` that could otherwise take a handler's exception for a fault of its own code."""
    frames = [frame for frame, _ in traceback.walk_tb(error.__traceback__)]
    if any(_is_handler(frame, caller) for caller, frame in itertools.pairwise(frames)):
        raise error
    # Triton's compiler wraps what it catches. An exception that our caller is handling was caught elsewhere.
    wrapped = error.__context__
    if wrapped is not None and wrapped.__traceback__ and wrapped.__traceback__.tb_frame in frames:
        raise_if_interruption(wrapped)


def _is_handler(frame: FrameType, caller: FrameType) -> bool:
    """Python passes a handler the frame that it interrupts. By now it may no longer be installed."""
    names, others, _, values = inspect.getargvalues(frame)
    arguments = [*map(values.get, names), *(values.get(others or "") or ())]
    return any(argument is caller for argument in arguments)

"""Torch's own graphs, which hold any kernel and library call, and are quick to make.

While one is captured, another thread's `torch.cuda.synchronize()` or random draw fails, whatever the capture's mode.
So they are only for a process in which no other thread can make such a call.
"""

import functools
import sys
import threading
import traceback
from collections.abc import Callable

import torch

from trinorm.runtime.internals import TORCHS_BACKGROUND_THREADS
from trinorm.runtime.torch.tracing import is_capturing

# The threads that these modules start run none of the user's code, and do neither.
_HARMLESS = ("multiprocessing.queues", "tqdm.", "rich.", "tensorboard.", "tensorboardX.", *TORCHS_BACKGROUND_THREADS)


def rival_thread() -> str | None:
    """The module that started a thread which a capture could break."""
    frames = sys._current_frames()
    # A frame that held itself would keep its callers' tensors until the next garbage collection.
    frames.pop(threading.get_ident(), None)
    for frame in frames.values():
        modules = [str(each.f_globals.get("__name__")) for each, _ in traceback.walk_stack(frame)]
        starter = next((name for name in reversed(modules) if name != "threading"), "threading")
        if not starter.startswith(_HARMLESS):
            return starter
    return None


def run_and_capture(work: Callable[[int], None]) -> torch.cuda.CUDAGraph:
    """Do the work, which takes a stream's handle, once. Returns a graph that does it again."""
    outer, graph = torch.cuda.current_stream(), torch.cuda.CUDAGraph()
    side = _side_stream(outer)
    side.wait_stream(outer)
    try:
        with torch.cuda.stream(side):
            # That also lets cuBLAS set itself up for this stream.
            work(side.cuda_stream)
            try:
                graph.capture_begin(capture_error_mode="relaxed")
                work(side.cuda_stream)
            finally:
                if is_capturing():
                    graph.capture_end()
    finally:
        outer.wait_stream(side)
    return graph


@functools.cache
def _side_stream(outer: torch.cuda.Stream) -> torch.cuda.Stream:
    """A graph keeps cuBLAS's workspace for the stream of its capture, so graphs that may run together need two."""
    return torch.cuda.Stream(outer.device)

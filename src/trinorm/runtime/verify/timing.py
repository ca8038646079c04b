"""How long a function takes, in microseconds: on the GPU alone, and as its caller sees it."""

import contextlib
import functools
import statistics
import time
import warnings
from collections.abc import Callable, Iterator

import torch

# Several times any card's L2 cache. Writing it also gives the host time to queue the replay that follows.
_FLUSH_BYTES = 256 << 20
# They take about 10 ms. A pause of the process must not be taken for the host's time, and repeated in every timing.
_MOST_FLUSHES = 100
# The driver goes on clearing memory after it has been freed. On an H100 that takes 1.9 ms a GiB, and meanwhile a copy
# runs 14% slower.
_SETTLED_BYTES_PER_SECOND = 350 << 30


@functools.cache
def _side_stream(device: int) -> torch.cuda.Stream:
    # One a device, because cuBLAS keeps a workspace for every stream that it has seen.
    return torch.cuda.Stream(device)


@contextlib.contextmanager
def capturable_stream() -> Iterator[None]:
    """Move to the stream that `gpu_time` captures on.

    Autograd runs a backward pass on the stream of its forward pass. So to time a backward pass alone, run the
    forward pass in here.
    """
    outer, stream = torch.cuda.current_stream(), _side_stream(torch.cuda.current_device())
    stream.wait_stream(outer)
    try:
        with torch.cuda.stream(stream):
            yield
    finally:
        outer.wait_stream(stream)


def gpu_time(fn: Callable[[], object], *, replays: int = 15, seconds: float = 0.03, warm_up: bool = True) -> float:
    """The median time of a CUDA-graph replay of `fn` on the current device, with the L2 cache flushed before each.

    A slow function gets only the replays that fit in `seconds`, but at least three. `warm_up=False` is for a function
    that has already run in `capturable_stream`. One that waits for the GPU cannot be captured, and raises.
    """
    with capturable_stream():
        if warm_up:
            fn()
        graph = _capture(fn)
        flush = torch.empty(_FLUSH_BYTES, dtype=torch.uint8, device="cuda")
        [first] = _replay(graph, flush, 1)
        return statistics.median(_replay(graph, flush, max(3, min(replays, int(seconds * 1e6 / first)))))


def queued_time(fn: Callable[[], object], *, repeats: int, seconds: float) -> float:
    """`gpu_time` for a function that has run before, without a graph: a capture would break other threads' calls.

    The cache is flushed for as long as the host needs to queue the function's work, so the GPU never waits for it.
    """
    flush = torch.empty(_FLUSH_BYTES, dtype=torch.uint8, device="cuda")

    def timed(work: Callable[[], object], flushes: int, count: int) -> list[float]:
        events = [(torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)) for _ in range(count)]
        for start, end in events:
            for _ in range(flushes):
                flush.zero_()
            start.record()
            work()
            end.record()
        events[-1][1].synchronize()
        return [start.elapsed_time(end) * 1e3 for start, end in events]

    [flush_time], start = timed(flush.zero_, 1, 1), time.perf_counter()
    fn()
    flushes = min(2 + int(2e6 * (time.perf_counter() - start) / flush_time), _MOST_FLUSHES)
    [first] = timed(fn, flushes, 1)
    return statistics.median(timed(fn, flushes, max(3, min(repeats, int(seconds * 1e6 / first)))))


def wall_time(fn: Callable[[], object], calls: int = 1) -> float:
    """The mean time of back-to-back calls, host work included, from an idle GPU to an idle GPU."""
    _finish_queued_work()
    start = time.perf_counter()
    for _ in range(calls):
        fn()
    _finish_queued_work()
    return (time.perf_counter() - start) / calls * 1e6


def release_cached_memory() -> None:
    """`torch.cuda.empty_cache`, and then a wait until the driver's use of the memory bus is over."""
    reserved = torch.cuda.memory_reserved()
    torch.cuda.empty_cache()
    time.sleep(max(reserved - torch.cuda.memory_reserved(), 0) / _SETTLED_BYTES_PER_SECOND)


def _capture(fn: Callable[[], object]) -> torch.cuda.CUDAGraph:
    # A graph allocates from a pool of its own, and cannot reclaim cached blocks while it is being captured.
    if 2 * torch.cuda.memory_reserved() > torch.cuda.mem_get_info()[0]:
        release_cached_memory()
    graph = torch.cuda.CUDAGraph()
    with _refusing_to_synchronize():
        graph.capture_begin(capture_error_mode="thread_local")
        try:
            fn()
        finally:
            graph.capture_end()
    return graph


@contextlib.contextmanager
def _refusing_to_synchronize() -> Iterator[None]:
    """Raise before a synchronization reaches CUDA, where it would leave torch in the middle of a broken capture."""
    before = torch.cuda.get_sync_debug_mode()
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Synchronization debug mode")
        torch.cuda.set_sync_debug_mode("error")
        try:
            yield
        finally:
            torch.cuda.set_sync_debug_mode(before)


def _replay(graph: torch.cuda.CUDAGraph, flush: torch.Tensor, count: int) -> list[float]:
    events = [(torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)) for _ in range(count)]
    for start, end in events:
        flush.zero_()
        start.record()
        graph.replay()
        end.record()
    torch.cuda.synchronize()
    return [start.elapsed_time(end) * 1e3 for start, end in events]


def _finish_queued_work() -> None:
    if torch.cuda.is_initialized():
        torch.cuda.synchronize()

"""The card's measured limits: how fast it copies, and how fast it multiplies matrices."""

import contextlib
import functools
import statistics
from collections.abc import Iterator, Sequence

import torch

from trinorm.bench.case import Call, Draw, Stage
from trinorm.bench.interleave import GPU_ROUNDS, REPLAYS
from trinorm.runtime.verify.timing import gpu_time

# Beyond this, a copy's time is in proportion to its size.
_LARGEST_COPY = 2 << 30
_MATRIX_SIZE = 4096


def limit_time(stages: Sequence[Stage], device: torch.device) -> float:
    """The least microseconds that these stages can take, one after the other."""
    # One copy for all the stages, since a small one for each would count its start-up several times.
    sample = min(sum(stage.bytes for stage in stages), _LARGEST_COPY)
    per_byte = _copy_time(sample, device) / sample
    return sum(
        max(stage.bytes * per_byte, stage.flops and stage.flops / _flops_per_microsecond(stage.dtype, device))
        for stage in stages
    )


@contextlib.contextmanager
def tf32(allowed: bool) -> Iterator[None]:
    before = torch.backends.cuda.matmul.allow_tf32
    torch.backends.cuda.matmul.allow_tf32 = allowed
    try:
        yield
    finally:
        torch.backends.cuda.matmul.allow_tf32 = before


@functools.cache
def _copy_time(moved_bytes: int, device: torch.device) -> float:
    source = Draw(device).normal(max(1, moved_bytes // 8))
    target = torch.empty_like(source)
    # The first is the driver's copy and the second a kernel. Either can be the faster.
    return _least_time(lambda: target.copy_(source), lambda: torch.neg(source, out=target))


@functools.cache
def _flops_per_microsecond(dtype: torch.dtype, device: torch.device) -> float:
    left, right = Draw(device).normal(2, _MATRIX_SIZE, _MATRIX_SIZE, dtype=dtype)
    with tf32(True):
        return 2 * _MATRIX_SIZE**3 / _least_time(lambda: left @ right.T)


def _least_time(*calls: Call) -> float:
    """The time of the fastest of these, taken as a contender's is."""
    rounds = [[gpu_time(call, replays=REPLAYS) for call in calls] for _ in range(GPU_ROUNDS)]
    return min(map(statistics.median, zip(*rounds, strict=True)))

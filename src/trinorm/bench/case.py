"""What a suite is made of.

A `Suite` lists `Case`s, which are descriptions and hold no tensors. When its turn comes, a case builds a `Contest`: the
inputs, a way to judge a result, and the contenders. A contender is a function that does its set-up, imports included,
and returns the call to be timed:

    def build(device):
        x = Draw(device).normal(4096, 4096, dtype=torch.bfloat16)
        exact = x[:8].double().softmax(-1)
        contenders = {
            "trinorm": lambda: partial(softmax, x),
            "eager": lambda: partial(torch.softmax, x, -1),
            "torch.compile": lambda: partial(compiled(torch.softmax), x, -1),
        }
        return Contest(contenders, lambda y: {"y": relative_error(y[:8], exact)}, tolerance=1e-2)

    SUITE = Suite("Softmax", lambda scale: [Case("4096 × 4096", build, stages=[Stage(bytes=4 << 24)])])

Speed-ups are those of the first contender. Names that start with "trinorm" are ours: if one of them is wrong or
raises, the run fails, whereas a peer only gets a note in its cell. Without a GPU, only ours and "eager" run.

A call may run a backward pass, through `torch.autograd.grad`. Set-up and calls share the stream that is captured, so
the forward pass may be in either. The first call's result is the one that is judged. All contenders are set up and
judged before any is timed.
"""

import os
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple
from unittest import mock

import torch

from trinorm.bench.report import Row
from trinorm.runtime.verify.random_pass import relative_error as relative_error

Call = Callable[[], Any]
Clock = Literal["gpu", "wall"]
# "quick" is a few cases for a GPU. "tiny" is for a CPU, where it must take a second or two.
Scale = Literal["full", "quick", "tiny"]
PORTABLE = "trinorm portable"


class WithShortRun(NamedTuple):
    """For a call too long to repeat: a shorter one through the same kernels warms it up, and is judged in its place."""

    short: Call
    call: Call


Contender = Callable[[], Call | WithShortRun]


@dataclass(frozen=True)
class Contest:
    contenders: Mapping[str, Contender]
    # The error of each tensor in a call's result, by name. A contender with one above the tolerance is not timed.
    errors: Callable[[Any], Mapping[str, float]]
    tolerance: float
    # For a call that times its own parts: their microseconds by name, from its result.
    parts: Callable[[Any], Mapping[str, float]] = lambda result: {}


@dataclass(frozen=True)
class Stage:
    """Work that can take no less than a copy that moves `bytes`, nor than a matrix product of `flops` in `dtype`."""

    bytes: int
    flops: int = 0
    dtype: torch.dtype = torch.bfloat16  # float32 stands for TF32


@dataclass(frozen=True)
class Case:
    name: str
    build: Callable[[torch.device], Contest]
    # The card's limit for this case is the sum of these stages' limits.
    stages: Sequence[Stage] = ()
    # With none, the case is only checked. Without a GPU, either means wall time.
    clocks: Sequence[Clock] = ("gpu",)
    # The title of the plot that this case is a point of, and its place on the horizontal axis.
    point: tuple[str, int] | None = None
    # Bytes of a pair tensor, if memory is to be shown in that unit.
    pair_tensor: int | None = None


@dataclass(frozen=True)
class Suite:
    title: str
    cases: Callable[[Scale], Iterable[Case]]
    # Sentences under the table, from the rows that were measured.
    summary: Callable[[Sequence[Row]], Iterable[str]] = lambda rows: ()
    # The plots' horizontal axis, and a vertical one for each line of plots.
    axis: str = "N"
    plots: Sequence[Literal["time", "memory", "bandwidth"]] = ("time",)
    # For a suite that spends its time compiling: the most GPU memory that a case needs. Its cases are then run once in
    # as many processes as fit, before any is timed.
    precompile_bytes: int | None = None


class Draw:
    """The same random tensors in every run, without touching the global random state."""

    def __init__(self, device: torch.device, seed: int = 0) -> None:
        self.device, self.generator = device, torch.Generator(device).manual_seed(seed)

    def normal(self, *shape: int, dtype: torch.dtype = torch.float32) -> torch.Tensor:
        return torch.randn(shape, dtype=dtype, device=self.device, generator=self.generator)

    def integers(self, limit: int, *shape: int, dtype: torch.dtype = torch.int64) -> torch.Tensor:
        return torch.randint(limit, shape, dtype=dtype, device=self.device, generator=self.generator)


def compiled(function: Callable[..., Any], *, fullgraph: bool = True, **options: Any) -> Callable[..., Any]:
    """`torch.compile`, specialized for each shape. The options are Inductor's."""
    from torch._dynamo import config

    # Past the default of eight shapes, the compiler gives up.
    config.recompile_limit = config.accumulated_recompile_limit = 1024
    return torch.compile(function, dynamic=False, fullgraph=fullgraph, options=options or None)


def on_portable_kernels(call: Call) -> Call:
    return mock.patch.dict(os.environ, TRINORM_BACKEND="triton")(call)  # type: ignore[no-any-return]

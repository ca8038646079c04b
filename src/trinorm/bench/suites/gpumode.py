"""GPU MODE's TriMul task through `compat.custom_kernel`: its 18 tests, and the seven shapes that it times."""

import statistics
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor

import trinorm.compat
from trinorm.bench.case import Case, Contest, Draw, Scale, Suite, compiled
from trinorm.bench.limits import tf32
from trinorm.bench.report import Row
from trinorm.bench.suites.update_case import forward_stages
from trinorm.bench.suites.update_definition import plain_update

_HIDDEN = 128
_TOLERANCE = 2e-2  # both relative and absolute
# Our name for each of the task's layers.
_LAYERS = {
    "norm": "norm_in",
    "left_proj": "left",
    "right_proj": "right",
    "left_gate": "left_gate",
    "right_gate": "right_gate",
    "out_gate": "out_gate",
    "to_out_norm": "norm_out",
    "to_out": "out",
}


@dataclass(frozen=True)
class Task:
    batch: int
    length: int
    channels: int
    masked: bool = False
    cauchy: bool = False

    def __str__(self) -> str:
        return f"{self.batch},{self.length},{self.channels}" + " masked" * self.masked + " Cauchy" * self.cauchy

    def data(self, device: torch.device) -> tuple[Tensor, Tensor, dict[str, Tensor], dict[str, int]]:
        """The argument of `custom_kernel`, drawn as the task draws it."""
        draw, pairs, c, h = Draw(device), (self.batch, self.length, self.length), self.channels, _HIDDEN
        if self.cauchy:
            x = torch.empty(*pairs, c, device=device).cauchy_(sigma=2, generator=draw.generator)
        else:
            x = draw.normal(*pairs, c)
        mask = draw.integers(2, *pairs) if self.masked else torch.ones(pairs, device=device)
        weights = {"to_out.weight": draw.normal(c, h) / c**0.5}
        for layer in ("left_proj", "right_proj", "left_gate", "right_gate", "out_gate"):
            weights[f"{layer}.weight"] = draw.normal(h, c) / h**0.5
        for layer, width in (("norm", c), ("to_out_norm", h)):
            weights |= {f"{layer}.weight": draw.normal(width), f"{layer}.bias": draw.normal(width)}
        return x, mask, weights, {"dim": c, "hidden_dim": h}


TESTS = (
    *(
        Task(*shape, masked, cauchy)
        for shape in ((1, 32, 128), (2, 64, 256), (1, 256, 128))
        for masked, cauchy in ((False, False), (True, False), (False, True))
    ),
    *(Task(*shape, cauchy=cauchy) for shape in ((1, 128, 768), (2, 768, 128)) for cauchy in (False, True)),
    *(Task(1, 1024, channels, masked=True, cauchy=cauchy) for channels in (384, 768) for cauchy in (False, True)),
    Task(1, 1024, 768),
)
TIMED = (
    Task(2, 256, 128),
    Task(1, 768, 128, cauchy=True),
    Task(2, 256, 384, masked=True),
    Task(1, 512, 128),
    Task(1, 1024, 128, cauchy=True),
    Task(1, 768, 384, masked=True),
    Task(1, 1024, 384),
)


def _plain(data: Any) -> Tensor:
    x, mask, weights, _ = data
    renamed = {f"{_LAYERS[key.split('.')[0]]}_{key.split('.')[1]}": weight for key, weight in weights.items()}
    return plain_update(x, renamed, mask, "outgoing", "before")


def _plain_in_fp16(data: Any) -> Tensor:
    """PyTorch with the same arithmetic as `custom_kernel`."""
    with torch.autocast(data[0].device.type, torch.float16):
        return _plain(data).float()


def _contest(task: Task, timed: bool, device: torch.device) -> Contest:
    data = task.data(device)
    with tf32(False):
        expected = _plain(data)

    def errors(y: Tensor) -> dict[str, float]:
        if (y.shape, y.dtype) != (expected.shape, expected.dtype):
            raise ValueError(f"the result is {y.dtype} {tuple(y.shape)}, expected float32 {tuple(expected.shape)}")
        return {"y": float((y - expected).abs_().div_(expected.abs().add_(1)).max()) / _TOLERANCE}

    contenders = {"trinorm": lambda: partial(trinorm.compat.custom_kernel, data)}
    if timed:
        contenders["eager"] = lambda: partial(_plain_in_fp16, data)
        contenders["torch.compile"] = lambda: partial(compiled(_plain_in_fp16), data)
    return Contest(contenders, errors, tolerance=1)


def _cases(scale: Scale) -> Iterator[Case]:
    tests = {"full": TESTS, "quick": TESTS[:9], "tiny": TESTS[:3]}[scale]
    for task in tests:
        yield Case(f"test {task}", partial(_contest, task, False), clocks=())
    for task in {"full": TIMED, "quick": TIMED[:2], "tiny": TESTS[:1]}[scale]:
        sizes = (task.batch, task.length, task.channels, _HIDDEN)
        stages = forward_stages(*sizes, torch.float32, torch.float16, torch.float32)
        yield Case(str(task), partial(_contest, task, True), stages)


def _summary(rows: Sequence[Row]) -> Iterator[str]:
    yield "A case is B,N,C. The error is the worst entry's share of the task's tolerance, so 1 or less passes."
    if tests := [row for row in rows if row.case.startswith("test")]:
        passed = sum(bool(row.cell("trinorm").errors) for row in tests)
        yield f"{passed} of {len(tests)} tests pass" + ("." if len(tests) == len(TESTS) else f", of its {len(TESTS)}.")
    timed = [row for row in rows if row.case in map(str, TIMED)]
    columns = {name: [row.cell(name).time for row in timed] for name in ("trinorm", "eager", "torch.compile")}
    for name, column in (columns | {"the card's limit": [row.limit_us for row in timed]}).items():
        if len(times := [time for time in column if time]) == len(TIMED):
            yield f"Geometric mean of the seven shapes, {name}: {statistics.geometric_mean(times):.0f} µs."


SUITE = Suite("GPU MODE's TriMul", _cases, _summary)

"""The triangle update's forward pass, at the lengths, widths and precisions of real models."""

from collections.abc import Iterator, Sequence

from trinorm.bench.case import Case, Clock, Scale, Suite
from trinorm.bench.report import Row
from trinorm.bench.suites.update_case import Update
from trinorm.bench.summaries import error_beside

_VARIANTS = (
    Update(1024, direction="incoming"),
    Update(1024, arithmetic="autocast"),
    Update(1024, 64, 128),
    Update(1024, 64, 64),
    Update(768, 256, 256),
    Update(768, arithmetic="tf32"),
    Update(768, arithmetic="fp32"),
)


def _cases(scale: Scale) -> Iterator[Case]:
    if scale == "tiny":
        yield Update(48, 32, 32, "fp32").inference()
        return
    for length in (256, 768) if scale == "quick" else (256, 384, 512, 768, 1001, 1024, 2048):
        clocks: list[Clock] = ["gpu", "wall"] if length <= 512 else ["gpu"]
        yield Update(length).inference(clocks=clocks, point=("bf16, C = H = 128", length))
    if scale == "full":
        yield from (update.inference() for update in _VARIANTS)


def _summary(rows: Sequence[Row]) -> Iterator[str]:
    return error_beside("cuEquivariance", [row for row in rows if row.point])


SUITE = Suite("Triangle update, forward", _cases, _summary)

"""The triangle update beside `torch.compile` of its definition, at widths from 32 to 512 and in every arithmetic."""

from collections.abc import Iterator, Sequence

from trinorm.bench.case import Case, Scale, Suite
from trinorm.bench.report import Row
from trinorm.bench.suites.update_case import Update

_CONTENDERS = ("trinorm", "torch.compile")
# The compiler is closest at short lengths.
_LENGTH = 256


def _cases(scale: Scale) -> Iterator[Case]:
    length, widths, arithmetics = {
        "full": (_LENGTH, (32, 64, 100, 128, 256, 384, 512), ("bf16", "fp16", "autocast", "tf32", "fp32")),
        "quick": (_LENGTH, (32, 512), ("bf16", "tf32")),
        "tiny": (16, (16,), ("fp32",)),
    }[scale]
    for arithmetic in arithmetics:
        for width in widths:
            update = Update(length, width, width, arithmetic)
            yield update.inference(_CONTENDERS, prefix="forward", point=(f"forward, {arithmetic}", width))
            yield update.training(_CONTENDERS, prefix="training", point=(f"training, {arithmetic}", width))


def _summary(rows: Sequence[Row]) -> Iterator[str]:
    times = [(row.cell("torch.compile").time, row.cell("trinorm").time, row.case) for row in rows]
    if gains := [(theirs / ours, case) for theirs, ours, case in times if theirs and ours]:
        yield "The least speed-up over torch.compile is {:.2f}× ({}).".format(*min(gains))


SUITE = Suite("Triangle update, at every width", _cases, _summary, axis="width", precompile_bytes=5 << 30)

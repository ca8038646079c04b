"""trinorm's norms alone, at every width up to 8192 that is a multiple of 128."""

from collections.abc import Iterator, Sequence

from trinorm.bench.case import Case, Scale, Suite
from trinorm.bench.report import Row
from trinorm.bench.suites.norm import NORMS, Norm


def _cases(scale: Scale) -> Iterator[Case]:
    elements, widths = {
        "full": (1 << 27, range(128, 8192 + 1, 128)),
        "quick": (1 << 27, (384, 2176, 6272)),
        "tiny": (256, (128,)),
    }[scale]
    for width in widths:
        for kind in NORMS:
            yield from Norm(kind, elements // width, width).passes(plotted=True, alone=True)


def _summary(rows: Sequence[Row]) -> Iterator[str]:
    shares: dict[str, list[tuple[float, int]]] = {}
    for row in rows:
        if row.point and row.limit_us and (time := row.cell("trinorm").gpu_us):
            shares.setdefault(row.point[0], []).append((row.limit_us / time, row.point[1]))
    for title, points in shares.items():
        (least, width), (most, _) = min(points), max(points)
        yield f"{title}: from {least:.1%} of a copy, at width {width}, to {most:.1%}."


SUITE = Suite(
    "The norms at every width, in bf16",
    _cases,
    _summary,
    axis="width",
    plots=("bandwidth",),
    precompile_bytes=4 << 30,
)

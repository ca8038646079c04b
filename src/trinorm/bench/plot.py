"""A report as a picture. Needs matplotlib."""

from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from matplotlib.figure import Figure
from matplotlib.ticker import LogLocator, NullFormatter, StrMethodFormatter

from trinorm.bench.case import Suite
from trinorm.bench.report import Cell, Report, Row

# Each quantity's label, its scale and its value.
_QUANTITIES: dict[str, tuple[str, str, Callable[[Row, Cell], float | None]]] = {
    "time": ("time (ms)", "log", lambda row, cell: cell.time and cell.time / 1e3),
    "memory": ("peak above the inputs (GB)", "log", lambda row, cell: cell.peak_bytes and cell.peak_bytes / 1e9),
    "bandwidth": ("GB/s", "linear", lambda row, cell: cell.time and row.moved_bytes / cell.time / 1e3),
}
# A contender looks the same in every picture.
_COLOURS = {"trinorm": "C3", "eager": "C7", "torch.compile": "C0", "cuEquivariance": "C2", "Liger": "C4"}
_SPARE_COLOURS = ("C1", "C5", "C6", "C8", "C9")


def plot(report: Report, suite: Suite, path: Path) -> None:
    """Curves through the cases that are points of a sweep. Where none is, a bar for each time, or for its parts."""
    names = dict.fromkeys(cell.contender for row in report.rows for cell in row.cells if cell.status == "ok")
    others = [name for name in names if name not in _COLOURS]
    spare = {name: _SPARE_COLOURS[index % len(_SPARE_COLOURS)] for index, name in enumerate(others)}
    colours = {name: (_COLOURS | spare)[name] for name in names}
    sweeps: dict[str, dict[int, Row]] = {}
    for row in report.rows:
        if row.point:
            sweeps.setdefault(row.point[0], {})[row.point[1]] = row
    if sweeps:
        figure = Figure(figsize=(1 + 5 * len(sweeps), 0.5 + 3.6 * len(suite.plots)), layout="constrained")
        for line, quantity in zip(
            figure.subplots(len(suite.plots), len(sweeps), squeeze=False), suite.plots, strict=True
        ):
            for axes, (title, sweep) in zip(line, sweeps.items(), strict=True):
                axes.set(title=title, xlabel=suite.axis)
                _draw_curves(axes, dict(sorted(sweep.items())), quantity, colours)
        # One legend below them all, since any place inside a plot can hide a curve.
        if curves := {line.get_label(): line for axes in figure.axes for line in axes.lines}:
            figure.legend(handles=list(curves.values()), loc="outside lower center", ncols=3 * len(sweeps))
    else:
        timed = [row for row in report.rows if any(cell.time for cell in row.cells)]
        figure = Figure(figsize=(9, 2 + 0.6 * len(timed)), layout="constrained")
        if any(cell.parts_us for row in timed for cell in row.cells):
            _draw_parts(figure.subplots(), timed)
        else:
            _draw_bars(figure.subplots(), timed, colours)
    figure.suptitle(f"{suite.title}\n{report.device}")
    figure.savefig(path, dpi=110)


def _draw_curves(axes: Any, sweep: dict[int, Row], quantity: str, colours: dict[str, str]) -> None:
    label, scale, value = _QUANTITIES[quantity]
    curves = {name: {x: value(row, row.cell(name)) for x, row in sweep.items()} for name in colours}
    if quantity != "memory":
        curves["the card's limit"] = {x: value(row, Cell("", gpu_us=row.limit_us)) for x, row in sweep.items()}
    for name, curve in curves.items():
        if points := [(x, y) for x, y in curve.items() if y]:
            look = {"color": colours[name], "marker": "."} if name in colours else {"color": "k", "linestyle": ":"}
            axes.plot(*zip(*points, strict=True), label=name, **look)
    axes.set_ylabel(label)
    if not axes.lines:
        return
    axes.set_xscale("log", base=2)
    if max(sweep) <= 8 * min(sweep):
        axes.xaxis.set_major_locator(LogLocator(base=2, subs=(1, 1.5)))
    axes.set_yscale(scale)
    if scale == "log":
        axes.yaxis.set_major_locator(LogLocator(subs=(1, 3)))
    else:
        axes.set_ylim(bottom=0)
    for axis in (axes.xaxis, axes.yaxis):
        axis.set_major_formatter(StrMethodFormatter("{x:g}"))
        axis.set_minor_formatter(NullFormatter())
    axes.grid(alpha=0.3)


def _draw_parts(axes: Any, rows: Sequence[Row]) -> None:
    bars = {f"{row.case}, {cell.contender}": cell.parts_us for row in rows for cell in row.cells[::-1] if cell.parts_us}
    ends = [0.0] * len(bars)
    for part in dict.fromkeys(part for parts in bars.values() for part in parts):
        seconds = [parts.get(part, 0) / 1e6 for parts in bars.values()]
        drawn = axes.barh(list(bars), seconds, left=ends, label=part)
        ends = [end + more for end, more in zip(ends, seconds, strict=True)]
    axes.bar_label(drawn, [f"{end:.1f} s" for end in ends], padding=3)
    axes.set(xlabel="wall time (s)", xlim=(0, 1.1 * max(ends)))
    axes.invert_yaxis()
    axes.figure.legend(loc="outside lower center", ncols=5, frameon=False)


def _draw_bars(axes: Any, rows: Sequence[Row], colours: dict[str, str]) -> None:
    for index, (name, colour) in enumerate(colours.items()):
        bars = [
            (place + 0.8 * ((index + 0.5) / len(colours) - 0.5), time / 1e3)
            for place, row in enumerate(rows)
            if (time := row.cell(name).time)
        ]
        if bars:
            drawn = axes.barh(*zip(*bars, strict=True), height=0.8 / len(colours), color=colour, label=name)
            axes.bar_label(drawn, fmt="%.3g", fontsize="x-small", padding=2)
            axes.legend(fontsize="small")
    axes.set_yticks(range(len(rows)), [row.case for row in rows])
    axes.invert_yaxis()
    axes.set_xlabel(_QUANTITIES["time"][0])

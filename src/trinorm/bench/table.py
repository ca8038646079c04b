"""A report as a table."""

from collections.abc import Callable

from rich import box
from rich.console import Group
from rich.table import Table
from rich.text import Text

from trinorm.bench.case import Suite
from trinorm.bench.report import Cell, Report, Row


def render(report: Report, suite: Suite) -> Group:
    """A line for each contender that ran, and under the table a note for each that did not."""
    ran = [(row, cell) for row in report.rows for cell in row.cells if cell.status != "missing"]
    columns = {title: show for title, show in _COLUMNS.items() if any(show(row, cell) for row, cell in ran)}
    table = Table("case", "contender", box=box.SIMPLE_HEAD, pad_edge=False, collapse_padding=True)
    table.columns[1].no_wrap = True
    for title in columns:
        table.add_column(title, justify="right", no_wrap=True)
    previous = None
    for row, cell in ran:
        name = cell.contender if cell.status == "ok" else f"{cell.contender} ({cell.status})"
        figures = (show(row, cell) for show in columns.values())
        table.add_row(Text("" if row is previous else row.case), Text(name), *figures)
        previous = row
    versions = ", ".join(f"{package} {version}" for package, version in report.versions.items())
    notes = {f"{cell.contender} {cell.status}: {cell.note}" for row in report.rows for cell in row.cells if cell.note}
    footer = [*suite.summary(report.rows), *sorted(notes)]
    return Group(Text(suite.title, style="bold"), Text(f"{report.device}; {versions}"), table, *map(Text, footer))


def _time(microseconds: float | None) -> str:
    if microseconds is None:
        return ""
    return f"{microseconds:.1f}" if microseconds < 100 else f"{microseconds:.0f}"


def _speed_up(row: Row, cell: Cell, clock: str) -> str:
    ours, theirs = getattr(row.cells[0], clock), getattr(cell, clock)
    return f"{theirs / ours:.2f}×" if ours and theirs and cell is not row.cells[0] else ""


def _share_of_limit(row: Row, cell: Cell) -> str:
    return f"{row.limit_us / cell.time:.0%}" if row.limit_us and cell.time else ""


def _pair_tensors(row: Row, size: int | None) -> str:
    return f"{size / row.pair_tensor:.2f}" if row.pair_tensor and size is not None else ""


def _megabytes(row: Row, size: int | None) -> str:
    return f"{size / 1e6:.0f}" if not row.pair_tensor and size is not None else ""


def _worst_error(row: Row, cell: Cell) -> str:
    finite = [error for error in cell.errors.values() if error is not None]
    if len(finite) < len(cell.errors):
        return "nan"
    return f"{max(finite):.2e}" if finite else ""


_COLUMNS: dict[str, Callable[[Row, Cell], str]] = {
    "GPU\nµs": lambda row, cell: _time(cell.gpu_us),
    "GPU\nspeed-up": lambda row, cell: _speed_up(row, cell, "gpu_us"),
    "wall\nµs": lambda row, cell: _time(cell.wall_us),
    "wall\nspeed-up": lambda row, cell: _speed_up(row, cell, "wall_us"),
    "of\nlimit": _share_of_limit,
    "peak\nMB": lambda row, cell: _megabytes(row, cell.peak_bytes),
    "kept\nMB": lambda row, cell: _megabytes(row, cell.kept_bytes),
    "peak\npairs": lambda row, cell: _pair_tensors(row, cell.peak_bytes),
    "kept\npairs": lambda row, cell: _pair_tensors(row, cell.kept_bytes),
    "error": _worst_error,
}

"""Comparisons across a suite's rows, as sentences for its summary."""

from collections.abc import Iterator, Sequence

from trinorm.bench.report import Row


def error_beside(peer: str, rows: Sequence[Row]) -> Iterator[str]:
    """The largest ratio of trinorm's error to the peer's, tensor by tensor."""
    ratios = [
        (ours / theirs, tensor, row.case)
        for row in rows
        for tensor, ours in row.cell("trinorm").errors.items()
        if ours is not None and (theirs := row.cell(peer).errors.get(tensor))
    ]
    if ratios:
        ratio, tensor, case = max(ratios)
        yield f"trinorm's error is at most {ratio:.2f}× {peer}'s ({tensor} at {case})."

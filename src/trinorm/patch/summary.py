"""The lines that tell what ran. `trinorm run` loads this file without torch, so it imports nothing of trinorm."""

from collections import Counter, defaultdict
from collections.abc import Sequence

# Counts by outcome, subject and reason. Those of several models or processes add up.
Tally = Counter[tuple[str, str, str]]

RAN_FUSED, RAN_ON_TORCH = "Ran fused", "Ran on torch"
WITHOUT_KERNELS, WITHOUT_GRAPH = "Without kernels", "Without a CUDA graph"
FELL_BACK, SKIPPED, UNPATCHED = "Fell back", "Skipped", "Ran unpatched"
# What `verify` found. The reason of a check is our error, the model's own and the place, between spaces.
CHECKED, BEYOND_LIMIT, NOT_CHECKED = FINDINGS = "Checked", "Beyond its limit", "Not checked"
_UNITS = {FELL_BACK: "call", SKIPPED: "module", UNPATCHED: "model", NOT_CHECKED: "call"}


def summary_lines(tally: Tally) -> list[str]:
    entries = defaultdict(list)
    for (outcome, subject, reason), count in tally.most_common():
        entries[outcome].append((subject, reason, count))
    fused = ", ".join(f"{subject} ({_counted(count, 'call')})" for subject, _, count in entries[RAN_FUSED])
    by_reason = defaultdict(list)
    for subject, reason, count in entries[RAN_ON_TORCH]:
        by_reason[RAN_ON_TORCH, reason].append(f"{subject} ({_counted(count, 'call')})")
    for outcome in (WITHOUT_KERNELS, WITHOUT_GRAPH):
        for subject, reason, _ in sorted(entries[outcome]):
            by_reason[outcome, reason].append(subject)
    return [
        f"{RAN_FUSED}: {fused or 'nothing'}",
        *(f"{outcome}: {', '.join(subjects)}: {reason}" for (outcome, reason), subjects in by_reason.items()),
        *(
            f"{outcome}: {subject} ({_counted(count, unit)}): {reason}"
            for outcome, unit in _UNITS.items()
            for subject, reason, count in entries[outcome]
        ),
        *_table_of_checks(entries[CHECKED]),
        *(f"{BEYOND_LIMIT}: {subject} at {reason}" for subject, reason, _ in entries[BEYOND_LIMIT]),
    ]


def aligned(rows: Sequence[Sequence[str]]) -> list[str]:
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return ["  ".join(map(str.ljust, row, widths)).rstrip() for row in rows]


def _table_of_checks(checks: list[tuple[str, str, int]]) -> list[str]:
    by_kind: dict[str, list[list[str]]] = defaultdict(list)
    for subject, reason, count in checks:
        by_kind[subject] += [reason.split(" ", 2)] * count
    rows = [(kind, str(len(each)), *max(each, key=lambda row: float(row[0]))) for kind, each in by_kind.items()]
    heading = ("Within its limit", "Checks", "Worst error", "Model's own", "Where")
    return aligned([heading, *sorted(rows)]) if rows else []


def _counted(count: int, noun: str) -> str:
    return f"{count} {noun}{'s' * (count != 1)}"

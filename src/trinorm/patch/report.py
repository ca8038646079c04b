"""What `patch` did, and what has run since."""

from collections import Counter, defaultdict
from dataclasses import dataclass, field

from trinorm.patch.state import FUSED


@dataclass(repr=False)
class Report:
    """By module name: what each switched module now runs, and why each skipped one does not. Prints as a table.

    `fused`, `fell_back` and `summary` follow the model's calls, except inside `torch.compile` or a graph's replay.
    """

    switched: dict[str, str] = field(default_factory=dict)
    skipped: dict[str, str] = field(default_factory=dict)
    _class_names: dict[str, str] = field(default_factory=dict)
    _calls: dict[str, Counter[str]] = field(default_factory=dict, compare=False)

    @property
    def fused(self) -> dict[str, int]:
        """How many calls of each module ran trinorm's operation."""
        return {name: calls[FUSED] for name, calls in self._calls.items() if calls[FUSED]}

    @property
    def fell_back(self) -> dict[str, dict[str, int]]:
        """How many calls of each module ran its own forward, by reason."""
        reasons = {name: {why: n for why, n in calls.items() if why != FUSED} for name, calls in self._calls.items()}
        return {name: counts for name, counts in reasons.items() if counts}

    def summary(self) -> str:
        """A few lines: what ran fused, and what fell back or was skipped, and why."""
        fused: Counter[str] = Counter()
        for name, count in self.fused.items():
            fused[self.switched[name].partition(",")[0]] += count
        fell_back: Counter[tuple[str, str]] = Counter()
        for name, reasons in self.fell_back.items():
            fell_back.update({(self._class_names[name], why): count for why, count in reasons.items()})
        skipped = Counter((self._class_names[name], why) for name, why in self.skipped.items())
        lines = [f"Ran fused: {', '.join(f'{what} ({_counted(n)})' for what, n in fused.most_common()) or 'nothing'}"]
        lines += [f"Fell back: {cls} ({_counted(n)}): {why}" for (cls, why), n in fell_back.most_common()]
        lines += [f"Skipped: {cls} ({_counted(n, 'module')}): {why}" for (cls, why), n in skipped.most_common()]
        return "\n".join(lines)

    def __repr__(self) -> str:
        groups = defaultdict(list)
        for outcome, details in (("switched", self.switched), ("skipped", self.skipped)):
            for name, detail in details.items():
                groups[outcome, self._class_names[name], detail].append(name or "(the model)")
        rows = [("Outcome", "Modules", "Class", "First", "Runs, or why not")]
        rows += [(outcome, str(len(names)), cls, names[0], detail) for (outcome, cls, detail), names in groups.items()]
        widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
        table = ["  ".join(map(str.ljust, row, widths)).rstrip() for row in rows] if groups else []
        return "\n".join([*table, f"{len(self.switched)} switched, {len(self.skipped)} skipped"])


def _counted(count: int, noun: str = "call") -> str:
    return f"{count} {noun}{'s' * (count != 1)}"

"""What `patch` did."""

from collections import defaultdict
from dataclasses import dataclass, field


@dataclass(repr=False)
class Report:
    """By module name: what each switched module now runs, and why each skipped one does not. Prints as a table."""

    switched: dict[str, str] = field(default_factory=dict)
    skipped: dict[str, str] = field(default_factory=dict)
    _class_names: dict[str, str] = field(default_factory=dict)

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

"""What `patch` did, and what has run since."""

from collections import Counter, defaultdict
from dataclasses import dataclass, field

from trinorm.patch.summary import FELL_BACK, RAN_FUSED, SKIPPED, WITHOUT_GRAPH, Tally, aligned, summary_lines
from trinorm.runtime.plan.graphs import without_graphs


@dataclass(repr=False)
class Report:
    """By module name: what each switched module now runs, and why each skipped one does not. Prints as a table.

    `fused`, `fell_back` and `summary` follow the model's calls, except inside `torch.compile` or a graph's replay.
    """

    switched: dict[str, str] = field(default_factory=dict)
    skipped: dict[str, str] = field(default_factory=dict)
    _class_names: dict[str, str] = field(default_factory=dict)
    _calls: dict[str, dict[tuple[str, str], int]] = field(default_factory=dict, compare=False)

    @property
    def fused(self) -> dict[str, int]:
        """How many calls of each module ran trinorm's kernels."""
        return {name: calls[RAN_FUSED, ""] for name, calls in self._calls.items() if (RAN_FUSED, "") in calls}

    @property
    def fell_back(self) -> dict[str, dict[str, int]]:
        """How many calls of each module ran its own forward, by reason."""
        reasons = {
            name: {why: n for (outcome, why), n in calls.items() if outcome == FELL_BACK}
            for name, calls in self._calls.items()
        }
        return {name: counts for name, counts in reasons.items() if counts}

    def summary(self) -> str:
        """A few lines: what ran fused, what fell back or was skipped, and why, and what `verify` found."""
        tally = tally_of_skipped(self) + tally_of_lost_graphs()
        for name, calls in self._calls.items():
            tally.update(tally_of_calls(self._class_names[name], self.switched[name], calls))
        return "\n".join(summary_lines(tally))

    def __repr__(self) -> str:
        groups = defaultdict(list)
        for outcome, details in (("switched", self.switched), ("skipped", self.skipped)):
            for name, detail in details.items():
                groups[outcome, self._class_names[name], detail].append(name or "(the model)")
        rows = [("Outcome", "Modules", "Class", "First", "Runs, or why not")]
        rows += [(outcome, str(len(names)), cls, names[0], detail) for (outcome, cls, detail), names in groups.items()]
        table = aligned(rows) if groups else []
        return "\n".join([*table, f"{len(self.switched)} switched, {len(self.skipped)} skipped"])


def tally_of_skipped(report: Report) -> Tally:
    return Counter((SKIPPED, report._class_names[name], why) for name, why in report.skipped.items())


def tally_of_lost_graphs() -> Tally:
    """Of the whole process, since models share their plans."""
    return Counter((WITHOUT_GRAPH, operation, why) for operation, why in without_graphs.items())


def tally_of_calls(class_name: str, description: str, calls: dict[tuple[str, str], int]) -> Tally:
    operation = description.partition(",")[0]
    return Counter(
        {(outcome, class_name if outcome == FELL_BACK else operation, why): n for (outcome, why), n in calls.items()}
    )

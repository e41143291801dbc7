"""A row's values, and how they stand against its targets."""

import statistics
from dataclasses import dataclass, field

from perf.benchmark import Row, Target


@dataclass(frozen=True)
class Comparison:
    """A target's figure. It is None if a side has no values."""

    target: Target
    against: str
    figure: float | None

    def meets(self, bound: float) -> bool:
        assert self.figure is not None
        return self.figure >= bound if self.target.kind == "speed" else self.figure <= bound


@dataclass
class Result:
    """By contender: its values, or why it could not run, or how it went wrong."""

    row: Row
    values: dict[str, list[float]] = field(default_factory=dict)
    not_run: dict[str, str] = field(default_factory=dict)
    failed: dict[str, str] = field(default_factory=dict)

    def median(self, contender: str) -> float:
        return statistics.median(self.values[contender])

    def spread(self, contender: str) -> float:
        """The median absolute deviation, as a share of the median."""
        median = self.median(contender)
        return statistics.median(abs(v - median) for v in self.values[contender]) / median

    def compare(self, target: Target) -> Comparison:
        if target.subject not in self.values:
            return Comparison(target, target.against, None)
        own = self.median(target.subject)
        if target.kind == "value":
            return Comparison(target, "", own)
        rivals = [n for n in self.values if n.startswith(target.against) and n != target.subject]
        if not rivals:
            return Comparison(target, target.against, None)
        best = min(rivals, key=self.median)
        other = self.median(best)
        figures = {"speed": other / own, "cost": own / other, "excess": own - other}
        return Comparison(target, best, figures[target.kind])


def show(value: float, unit: str) -> str:
    if unit == "rate":
        return f"{1 / value:,.0f}/s"
    if unit == "bytes":
        return f"{value / 1e9:.2f} GB"
    if unit == "core":
        return f"{value:.1%} of a core"
    if value < 0.1:
        return f"{value * 1e6:,.0f} µs" if value >= 1e-4 else f"{value * 1e6:.1f} µs"
    return f"{value:.2f} s"

"""One bar for each comparison: how fast Headrace is beside a limit or a peer."""

import textwrap
from pathlib import Path

from perf.benchmark import role
from perf.result import Result
from perf.suites import is_headline

COLOURS = {"limit": "#9aa0a6", "peer": "#e8a03c", "headrace": "#1967d2"}
LEGEND = {"limit": "a bare limit", "peer": "a peer's best", "headrace": "another call of its own"}


def draw(results: list[Result], machine: str, path: Path) -> None:
    """Of a run that has headline rows, only those."""
    from matplotlib.figure import Figure
    from matplotlib.patches import Patch

    shown = [result for result in results if is_headline(result.row.name)] or results
    groups = [(result.row.title, bars) for result in shown if (bars := _speeds(result))]
    height = sum(len(bars) + 0.7 for _, bars in groups)
    figure = Figure(figsize=(10, 1.3 + 0.19 * height), layout="constrained")
    axes, top, titles = figure.add_subplot(), 0.0, {}
    for title, bars in groups:
        titles[top + (len(bars) - 1) / 2] = textwrap.fill(title, 62)
        for place, (subject, against, speed) in enumerate(bars):
            axes.barh(top + place, speed - 1, left=1, color=COLOURS[role(against)])
            own = "" if subject == "headrace" else f"{subject.removeprefix('headrace-')}: "
            axes.text(
                max(speed, 1) * 1.04,
                top + place,
                f"{own}{speed:.2f}x {against}",
                size=8,
                va="center",
            )
        top += len(bars) + 0.7
    speeds = [speed for _, bars in groups for *_, speed in bars]
    axes.set_xscale("log", base=2)
    axes.xaxis.set_major_formatter("{x:g}x")
    axes.set(xlim=(min([*speeds, 1]) / 1.2, max([*speeds, 1]) * 8), ylim=(top, -1))
    axes.set_yticks(list(titles), list(titles.values()), size=8)
    axes.axvline(1, color="black", linewidth=0.8)
    axes.tick_params("y", length=0)
    axes.spines[["top", "right", "left"]].set_visible(False)
    figure.suptitle(f"Headrace's speed over each rival's. Right is faster.\n{machine}", size=10)
    keys = [Patch(color=COLOURS[kind], label=f"Beside {name}") for kind, name in LEGEND.items()]
    figure.legend(handles=keys, loc="outside lower center", ncols=3, frameon=False)
    figure.savefig(path, dpi=110)


def _speeds(result: Result) -> list[tuple[str, str, float]]:
    """Each timed comparison's subject, its rival, and how many times as fast the subject is."""
    compared = map(result.compare, result.row.targets)
    return [
        (c.target.subject, c.against, result.median(c.against) / result.median(c.target.subject))
        for c in compared
        if c.figure and c.target.kind in ("speed", "cost") and result.row.unit in ("time", "rate")
    ]

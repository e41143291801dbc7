"""The table of scores and times, and the learning curves."""

import math
import statistics
from pathlib import Path

from perf.scores.tasks import Outcome, Task

# For each task and library, its seeds' outcomes.
Results = dict[Task, dict[str, list[Outcome]]]

_COLOURS = {"Headrace": "#1967d2", "Stable-Baselines3": "#e8a03c"}


def table(results: Results) -> str:
    """Markdown. Steps and seconds are medians over the seeds."""
    lines = [
        "| Task | Published | Library | Each seed's score | Steps to 90% | Seconds to 90% |",
        "|---|---|---|---|---|---|",
    ]
    for task, libraries in results.items():
        first = [_title(task), f"{task.score:,g} in {task.steps:,}"]
        for library, outcomes in libraries.items():
            points = [outcome.first_within(task) for outcome in outcomes]
            steps = statistics.median(point.steps if point else math.inf for point in points)
            seconds = statistics.median(point.seconds if point else math.inf for point in points)
            scores = ", ".join(f"{outcome.score:,.1f}" for outcome in outcomes)
            cells = [*first, library, scores, _shown(steps, ",.0f"), _shown(seconds, ",.1f")]
            lines.append(f"| {' | '.join(cells)} |")
            first = ["", ""]
    return "\n".join(lines)


def draw(results: Results, path: Path) -> None:
    """For each task, every run's evaluations by steps, and below that by seconds."""
    from matplotlib.figure import Figure

    figure = Figure(figsize=(max(6, 2.8 * len(results)), 5.6), layout="constrained")
    columns = figure.subplots(2, len(results), sharey="col", squeeze=False).T
    keys = {}
    for (task, libraries), (by_steps, by_time) in zip(results.items(), columns, strict=True):
        for library, outcomes in libraries.items():
            for curve in (outcome.curve for outcome in outcomes):
                returns = [point.mean_return for point in curve]
                style = {"color": _COLOURS[library], "linewidth": 1}
                by_steps.plot([point.steps / 1_000 for point in curve], returns, **style)
                (keys[library],) = by_time.plot(
                    [point.seconds for point in curve], returns, **style
                )
        for axes, label in ((by_steps, "thousand steps"), (by_time, "seconds from launch")):
            keys["published"] = axes.axhline(task.score, color="grey", linestyle=":")
            axes.set(xlabel=label, xlim=(0, None))
            axes.spines[["top", "right"]].set_visible(False)
        by_steps.set_title(_title(task), loc="left", fontsize=10)
    figure.supylabel("greedy return", fontsize=10)
    figure.legend(keys.values(), keys.keys(), loc="outside lower center", ncols=3, frameon=False)
    figure.savefig(path, dpi=100)


def _title(task: Task) -> str:
    return f"{task.learner.upper()}, {task.env}"


def _shown(value: float, form: str) -> str:
    return format(value, form) if math.isfinite(value) else "not reached"

"""The tables of scores and times, and the learning curves."""

import math
import statistics
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from perf.scores.tasks import Outcome, Task
from perf.scores.training import HEADRACE, HEADRACE_TUNED, SB3, SB3_TUNED
from perf.scores.zoo import ZOO

# For each task and contender, its seeds' outcomes.
Results = dict[Task, dict[str, list[Outcome]]]

_COLOURS = {HEADRACE: "#1967d2", SB3: "#e8a03c", HEADRACE_TUNED: "#7fb2f5", SB3_TUNED: "#a8641c"}


def goal(task: Task, contenders: dict[str, list[Outcome]]) -> float | None:
    """The published score, or else Stable-Baselines3's if it has run."""
    if task.score is not None or SB3 not in contenders:
        return task.score
    return statistics.fmean(outcome.score for outcome in contenders[SB3])


def markdown(results: Results) -> str:
    """Both comparisons. Steps and seconds are medians over the seeds."""
    parts = ["## The same algorithm, network and settings", _table(results, HEADRACE, SB3)]
    if tuned := {task: each for task, each in results.items() if HEADRACE_TUNED in each}:
        parts += ["## Each side's tuned settings", _table(tuned, HEADRACE_TUNED, SB3_TUNED)]
        lines = ["| Task | Headrace changes its config by | The Zoo's settings |", "|---|---|---|"]
        for task in tuned:
            lines.append(f"| {_title(task)} | {_listed(task.tuned)} | {_listed(ZOO[task.name])} |")
        parts.append("\n".join(lines))
    return "\n\n".join(parts)


def _table(results: Results, *names: str) -> str:
    lines = [
        "| Task | Published | Library | Each seed's score | Steps to 90% | Seconds to 90% |",
        "|---|---|---|---|---|---|",
    ]
    for task, contenders in results.items():
        published = "none" if task.score is None else f"{task.score:,g}"
        first, score = [_title(task), f"{published} in {task.steps:,}"], goal(task, contenders)
        for name in (name for name in names if name in contenders):
            outcomes = contenders[name]
            points = [None if score is None else each.first_within(score) for each in outcomes]
            steps = statistics.median(point.steps if point else math.inf for point in points)
            seconds = statistics.median(point.seconds if point else math.inf for point in points)
            scores = ", ".join(f"{outcome.score:,.1f}" for outcome in outcomes)
            cells = [*first, name, scores, _shown(steps, ",.0f"), _shown(seconds, ",.1f")]
            lines.append(f"| {' | '.join(cells)} |")
            first = ["", ""]
    return "\n".join(lines)


def _listed(settings: Mapping[str, Any] | None) -> str:
    return ", ".join(f"`{name}` {value}" for name, value in (settings or {}).items()) or "nothing"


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
            if task.score is not None:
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

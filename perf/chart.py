"""A panel of bars for each row."""

import textwrap
from pathlib import Path

from perf.benchmark import role
from perf.result import Result, show

COLOURS = {"limit": "#9aa0a6", "headrace": "#1967d2", "peer": "#e8a03c"}


def draw(results: list[Result], machine: str, path: Path) -> None:
    from matplotlib.figure import Figure
    from matplotlib.patches import Patch

    columns = min(3, len(results))
    lines = -(-len(results) // columns)
    figure = Figure(figsize=(max(8, 5.2 * columns), 1 + 1.9 * lines), layout="constrained")
    for position, result in enumerate(results, 1):
        axes = figure.add_subplot(lines, columns, position)
        names, unit = list(result.values), result.row.unit
        medians = [result.median(name) for name in names]
        lengths = [1 / median for median in medians] if unit == "rate" else medians
        bars = axes.barh(names, lengths, color=[COLOURS[role(name)] for name in names])
        axes.bar_label(bars, [show(median, unit) for median in medians], padding=3, fontsize=8)
        better = "longer" if unit == "rate" else "shorter"
        title = textwrap.fill(f"{result.row.title} ({better} is better)", 52)
        axes.set_title(title, loc="left", fontsize=9)
        axes.set(xlim=(0, max(lengths) * 1.3), xticks=[])
        axes.tick_params(length=0, labelsize=8)
        axes.spines[["top", "right", "bottom"]].set_visible(False)
        axes.invert_yaxis()
    figure.suptitle(machine, fontsize=10)
    keys = [Patch(color=colour, label=name) for name, colour in COLOURS.items()]
    figure.legend(handles=keys, loc="outside lower center", ncols=3, frameon=False)
    figure.savefig(path, dpi=110)

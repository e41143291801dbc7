"""Follows a run's progress, and draws it: a live panel on a terminal, plain lines anywhere else.

Strings reach Rich only inside `Text`, which it never reads as markup.
"""

import contextlib
import dataclasses
import datetime
import math
import statistics
import sys
from collections import deque
from collections.abc import Callable, Iterator, Sequence

from rich.console import Console, ConsoleOptions, RenderableType, RenderResult
from rich.live import Live
from rich.panel import Panel
from rich.progress_bar import ProgressBar
from rich.table import Table
from rich.text import Text

from headrace.cli.terminal import note, rounded
from headrace.stats import PipelineStats

REFRESH_INTERVAL = 0.5
LINE_INTERVAL = 5.0

_WINDOW = 5.0  # Seconds that rates and shares are measured over.
_MOST_POINTS = 1_000
_WIDEST = 100
_CURVE_HEIGHT = 6
_MOST_SHARD_BARS = 4
_BLOCKS = " ▁▂▃▄▅▆▇█"
_WAITS = {
    "envs": "stepping envs",
    "inference": "on the policy",
    "shards": "waiting for shards",
    "learner": "waiting for the learner",
}


class History:
    """A run's recent past.

    Attributes:
        curve: The mean return of recent episodes, at even intervals over the whole run.
        eval_return: The latest evaluation, if there is a learner.
        target_return: The evaluation that ends the run, if one does.
    """

    def __init__(self, first: PipelineStats) -> None:
        self.curve: list[float] = []
        self.eval_return: float | None = None
        self.target_return: float | None = None
        self._recent = deque([first])
        self._seen = 0
        self._stride = 1

    def add(self, stats: PipelineStats) -> None:
        self._recent.append(stats)
        while len(self._recent) > 2 and stats.elapsed - self._recent[1].elapsed >= _WINDOW:
            self._recent.popleft()
        if (mean := self.mean_return) is None:
            return
        if self._seen % self._stride == 0:
            self.curve.append(mean)
        self._seen += 1
        if len(self.curve) >= _MOST_POINTS:
            self.curve, self._stride = self.curve[::2], 2 * self._stride

    @property
    def stats(self) -> PipelineStats:
        return self._recent[-1]

    @property
    def mean_return(self) -> float | None:
        returns = self.stats.recent_returns
        return statistics.fmean(returns) if returns else None

    @property
    def steps_per_second(self) -> float:
        return self._rate(self.stats.steps - self._recent[0].steps)

    @property
    def samples_per_second(self) -> float | None:
        """None for a run with no buffer."""
        then, now = self._recent[0].buffer, self.stats.buffer
        return self._rate(now.sampled - then.sampled) if now and then else None

    @property
    def shares(self) -> dict[str, float]:
        """The share of the collectors' time that went to each field of `Times`."""
        then, now = dataclasses.asdict(self._recent[0].times), dataclasses.asdict(self.stats.times)
        spent = {name: max(now[name] - then[name], 0.0) for name in now}
        total = sum(spent.values())
        return {name: seconds / total if total else 0.0 for name, seconds in spent.items()}

    @property
    def scalars(self) -> dict[str, float | None]:
        """The figures for TensorBoard, by tag."""
        return {
            "return/train": self.mean_return,
            "speed/steps_per_second": self.steps_per_second,
            "speed/samples_per_second": self.samples_per_second,
            "pipeline/rows": self.stats.buffer.size if self.stats.buffer else None,
            "pipeline/policy_lag": self.stats.policy_lag,
            "pipeline/restarts": self.stats.restarts,
            **{f"time/{name}": share for name, share in self.shares.items()},
        }

    def _rate(self, count: int) -> float:
        seconds = self.stats.elapsed - self._recent[0].elapsed
        # Prefetched batches that are never taken are counted back out.
        return max(count, 0) / seconds if seconds > 0 else 0.0


@contextlib.contextmanager
def display(title: str, progress: History) -> Iterator[Callable[[], None]]:
    """Show `progress` on standard error. Yields a function to call whenever it has changed."""
    # What envs print passes through this console while the panel is shown.
    console = Console(stderr=True, markup=False, emoji=False, highlight=False)
    if console.is_terminal and not console.is_dumb_terminal:
        live = Live(console=console, auto_refresh=False, redirect_stdout=sys.stdout.isatty())

        def redraw() -> None:
            # Room for the echo of Ctrl-C, which would otherwise wrap and shift the panel.
            live.update(panel(title, progress, console.width - len(" ^C")), refresh=True)

        with live:
            redraw()
            yield redraw
        return

    last = progress.stats

    def print_when_due() -> None:
        nonlocal last
        if progress.stats.elapsed - last.elapsed >= LINE_INTERVAL:
            last = progress.stats
            note(line(progress))

    note(title)
    yield print_when_due
    if last is not progress.stats:
        note(line(progress))


def line(progress: History) -> str:
    """The panel's main figures in one line."""
    stats, samples = progress.stats, progress.samples_per_second
    figures = {
        "steps": f"{stats.steps:,}",
        "steps/s": f"{progress.steps_per_second:,.0f}",
        "samples/s": "-" if samples is None else f"{samples:,.0f}",
        "return": rounded(progress.mean_return),
        "eval": rounded(progress.eval_return),
        "rows": f"{stats.buffer.size:,}" if stats.buffer else "-",
        "lag": stats.policy_lag,
        "restarts": stats.restarts,
        "bottleneck": stats.bottleneck or "-",
    }
    return "  ".join([_clock(stats.elapsed), *(f"{k} {v}" for k, v in figures.items())])


def panel(title: str, progress: History, width: int) -> Panel:
    """Everything at a glance."""
    stats = progress.stats
    grid = Table.grid(padding=(0, 2), expand=True)
    grid.add_column(style="bold", no_wrap=True)
    grid.add_column(ratio=1)

    def row(label: str, content: RenderableType) -> None:
        grid.add_row(Text(label), Text(content) if isinstance(content, str) else content)

    total = stats.total_steps
    row("Steps", _bar(stats.steps, total, "cyan") if total else f"{stats.steps:,}")
    rates = {"steps": progress.steps_per_second, "samples": progress.samples_per_second}
    row("Speed", "   ".join(f"{n:,.0f} {what}/s" for what, n in rates.items() if n is not None))
    row("Return", _returns(progress))
    if len(progress.curve) > 2:
        row("", Curve(progress.curve))
    if stats.buffer:
        sizes = stats.buffer.shard_sizes
        room = math.ceil(stats.buffer.capacity / len(sizes))
        if len(sizes) > _MOST_SHARD_BARS:
            row("Shards", " ".join(f"{size / room:.0%}" for size in sizes))
        else:
            for index, size in enumerate(sizes):
                row(f"Shard {index}", _bar(size, room, "blue"))
    row("Policy", f"version {stats.policy_version:,}   lag {stats.policy_lag:,}")
    row("Restarts", Text(str(stats.restarts), style="red" if stats.restarts else ""))
    row("Bottleneck", _bottleneck(progress))
    return Panel(
        grid,
        title=Text(title, style="bold"),
        title_align="left",
        subtitle=Text(_clock(stats.elapsed)),
        subtitle_align="right",
        width=min(width, _WIDEST),
    )


class Curve:
    """A filled curve of block characters, as wide as the room it is given."""

    def __init__(self, values: Sequence[float]) -> None:
        self._values = [value for value in values if math.isfinite(value)] or [0.0]

    def __rich_console__(self, console: Console, options: ConsoleOptions) -> RenderResult:
        values = self._values
        low, high = min(values), max(values)
        labels = {_CURVE_HEIGHT - 1: rounded(high), 0: rounded(low)}
        margin = max(map(len, labels.values()))
        columns = max(options.max_width - margin - 1, 1)
        eighths = []
        for column in range(columns):
            start, end = (len(values) * edge // columns for edge in (column, column + 1))
            mean = statistics.fmean(values[start : max(end, start + 1)])
            eighths.append(1 + round((mean - low) / (high - low or 1) * (8 * _CURVE_HEIGHT - 1)))
        for level in reversed(range(_CURVE_HEIGHT)):
            blocks = "".join(_BLOCKS[min(max(height - 8 * level, 0), 8)] for height in eighths)
            if options.ascii_only:
                blocks = "".join(" " if block == " " else "#" for block in blocks)
            yield Text.assemble((blocks, "green"), (f" {labels.get(level, ''):>{margin}}", "dim"))


def _returns(progress: History) -> str:
    episodes = len(progress.stats.recent_returns)
    text = f"{rounded(progress.mean_return)} over the last {episodes} episodes"
    figures = [text if episodes else "no episode has ended yet"]
    if progress.eval_return is not None:
        figures.append(f"greedy {rounded(progress.eval_return)}")
    if progress.target_return not in (None, math.inf):
        figures.append(f"target {progress.target_return:g}")
    return "   ".join(figures)


def _bottleneck(progress: History) -> Text:
    name, state = progress.stats.bottleneck, progress.stats.state
    if state != "running":
        return Text(f"none: collection is {state}", style="dim")
    if name is None:
        return Text("not measured yet", style="dim")
    share = progress.shares[name]
    detail = f": collectors spend {share:.0%} of their time {_WAITS[name]}" if share else ""
    return Text.assemble((name, "bold yellow"), detail)


def _bar(count: int, total: int, colour: str) -> Table:
    grid = Table.grid(padding=(0, 2), expand=True)
    grid.add_column(ratio=1)
    grid.add_column(justify="right", min_width=21, no_wrap=True)
    bar = ProgressBar(total, count, complete_style=colour, finished_style=colour)
    grid.add_row(bar, Text(f"{count:,} / {total:,}"))
    return grid


def _clock(seconds: float) -> str:
    return str(datetime.timedelta(seconds=int(seconds)))

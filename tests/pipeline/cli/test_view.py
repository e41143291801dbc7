import dataclasses
import io

import pytest
from rich.console import Console

from headrace.cli.terminal import print_result
from headrace.cli.view import Curve, History, display, panel
from headrace.stats import BufferStats, PipelineStats, Times


def stats_at(seconds):
    """A run of 100 steps and 800 samples a second, three quarters of it spent on the learner."""
    steps = 100 * seconds
    return PipelineStats(
        state="running",
        steps=steps,
        total_steps=5_000,
        episodes=seconds,
        recent_returns=(float(seconds),) if seconds else (),
        restarts=1,
        policy_version=12,
        policy_lag=3,
        elapsed=float(seconds),
        times=Times(envs=0.25 * seconds, learner=0.75 * seconds),
        bottleneck="learner" if seconds else None,
        actors=(),
        buffer=BufferStats(steps, 4_000, steps, 8 * steps, 0, (steps // 4, 3 * steps // 4)),
    )


def progress_at(seconds):
    progress = History(stats_at(0))
    for second in range(1, seconds + 1):
        progress.add(stats_at(second))
    return progress


def drawn(renderable, width=100):
    console = Console(file=io.StringIO(), width=width)
    console.print(renderable)
    return console.file.getvalue()


@pytest.mark.parametrize(
    "text",
    [
        "[bold]lab[/red] :smile:",
        "2,000 / 5,000",
        "100 steps/s   800 samples/s",
        "500 / 2,000",
        "1,500 / 2,000",
        "version 12   lag 3",
        "Restarts    1",
        "learner: collectors spend 75% of their time waiting for the learner",
    ],
)
def test_the_panel_shows(text):
    assert text in drawn(panel("[bold]lab[/red] :smile:", progress_at(20), 100))


@pytest.mark.parametrize("seconds", [0, 20])
@pytest.mark.parametrize("width", [20, 60, 200])
def test_the_panel_fits_any_terminal(width, seconds):
    lines = drawn(panel("run", progress_at(seconds), width), width).splitlines()
    assert {len(line) for line in lines} == {min(width, 100)}


def test_rates_are_those_of_the_last_seconds():
    progress = progress_at(20)
    for second in range(21, 30):
        progress.add(dataclasses.replace(stats_at(20), elapsed=second))
    assert (progress.steps_per_second, progress.samples_per_second) == (0, 0)


def test_a_long_runs_curve_stays_short_and_spans_the_run():
    curve = progress_at(5_000).curve
    assert len(curve) < 1_000
    assert (curve[0], curve[-1]) == (1, pytest.approx(5_000, abs=10))


def test_the_curve_rises_with_its_values_and_skips_nan():
    rows = drawn(Curve([10.0, float("nan"), 20.0]), width=7).splitlines()
    assert (rows[0], rows[-1]) == (" █ 20.0", "▁█ 10.0")


def test_json_holds_null_for_what_is_not_finite(capsys):
    print_result({"returns": (1.5, float("nan")), "best": {"of": float("-inf")}}, as_json=True)
    assert capsys.readouterr().out == '{"returns": [1.5, null], "best": {"of": null}}\n'


def test_without_a_terminal_progress_is_a_plain_line_every_five_seconds(capsys, monkeypatch):
    monkeypatch.setenv("TTY_COMPATIBLE", "0")
    progress = progress_at(0)
    with display("[bold]title", progress) as redraw:
        for second in range(1, 12):
            progress.add(stats_at(second))
            redraw()
    title, *lines = capsys.readouterr().err.splitlines()
    assert title == "[bold]title"
    assert [line[:7] for line in lines] == ["0:00:05", "0:00:10", "0:00:11"]
    assert lines[0].endswith("return 5.00  eval -  rows 500  lag 3  restarts 1  bottleneck learner")

"""The benchmarks run, refuse wrong work and judge targets rightly. No test asserts a speed."""

import subprocess
import sys
from contextlib import ExitStack
from pathlib import Path

import pyperf
import pytest
import torch

from perf import report
from perf.benchmark import Plan, Row, Target, Unavailable, WrongResult
from perf.cli import choose
from perf.data import check_batch, check_draws, transitions
from perf.runner import run_row
from perf.suites import SUITES, load

ROOT = Path(__file__).parent.parent


def constant(value):
    return lambda stack: lambda seconds: value


def smoke_run(output, *names):
    command = [sys.executable, "-m", "perf", *names, "--smoke", "--output", output]
    return subprocess.run(command, cwd=ROOT, capture_output=True, text=True)


def raising(error):
    def start(stack):
        raise error

    return start


@pytest.fixture
def plan(tmp_path):
    return Plan("full", rounds=3, seconds=0, output=tmp_path)


@pytest.fixture
def catalogue(plan):
    return {suite: load(suite, plan, ExitStack()) for suite in SUITES}


def test_the_smoke_run_writes_a_table_a_chart_and_pyperf_json(tmp_path):
    run = smoke_run(tmp_path)
    assert run.returncode == 0, run.stdout + run.stderr
    assert "FAILED" not in run.stdout
    assert "cost of headrace / bare" in run.stdout

    values = tmp_path / "results.json"
    names = set(pyperf.BenchmarkSuite.load(str(values)).get_benchmark_names())
    assert names >= {
        "sample-vector/bare",
        "sample-vector/headrace",
        "sample-vector/torchrl-local",
        "write-pixel/headrace",
        "collect-cartpole/bare",
        "collect-cartpole/headrace",
    }
    subprocess.run([sys.executable, "-m", "pyperf", "compare_to", values, values], check=True)
    assert f"torch {torch.__version__}" in (tmp_path / "results.md").read_text()
    assert (tmp_path / "results.png").read_bytes().startswith(b"\x89PNG")


@pytest.mark.slow
def test_the_stand_in_collectors_still_fit_the_real_supervision(tmp_path):
    run = smoke_run(tmp_path, "supervision")
    assert run.returncode == 0, run.stdout + run.stderr
    assert "cost of headrace-1000 / headrace-0100" in run.stdout


def test_contenders_take_turns_and_are_cleaned_up(plan):
    events = []

    def contender(name):
        def start(stack):
            stack.callback(events.append, name.upper())
            return lambda seconds: events.append(name) or 1.0

        return start

    run_row(Row("row", "", {name: contender(name) for name in "ab"}, [], rounds=3), plan)
    assert "".join(events) == "abbaabBA"


def test_a_peer_that_cannot_run_is_reported_and_the_others_go_on(plan):
    contenders = {
        "cpprb": raising(Unavailable("not installed [here]")),
        "torchrl": raising(WrongResult("torn rows")),
        "headrace": constant(1.0),
    }
    result = run_row(Row("row", "", contenders, [Target("speed", "cpprb", 1.5)]), plan)
    assert result.values == {"headrace": [1.0] * 3}
    report.write([result], plan, "command")
    table = (plan.output / "results.md").read_text()
    assert "| not run | ≥ 1.50x |" in table
    assert "cpprb not run: not installed [here]" in table
    assert "torchrl FAILED: WrongResult: torn rows" in table


@pytest.mark.parametrize(
    ("target", "cells"),
    [
        (
            Target("speed", "torchrl", 2, 4),
            "torchrl-fast | 3.00x | ≥ 2.00x: met | ≥ 4.00x: not met",
        ),
        (Target("speed", "torchrl-slow", 25), "torchrl-slow | 10.0x | ≥ 25.0x: MISSED"),
        (Target("cost", "bare", 1.4), "bare | 2.00x | ≤ 1.40x: MISSED"),
        (Target("excess", "bare", 1.5), "bare | 1.00 s | ≤ 1.50 s: met"),
        (Target("value", must=1.5), "headrace | 2.00 s | ≤ 1.50 s: MISSED"),
    ],
)
def test_a_target_is_judged_against_the_best_set_up(plan, target, cells):
    costs = {"bare": 1.0, "headrace": 2.0, "torchrl-slow": 20.0, "torchrl-fast": 6.0}
    row = Row("row", "", {name: constant(cost) for name, cost in costs.items()}, [target])
    report.write([run_row(row, plan)], plan, "command")
    assert cells in (plan.output / "results.md").read_text()


def test_the_checks_refuse_torn_rows_and_lazy_samplers():
    data = transitions("vector", 400)
    torn = data[:8].clone()
    assert check_batch(torn, data, 8).tolist() == list(range(8))
    torn["action"][3] = data["action"][4]
    with pytest.raises(WrongResult, match="action"):
        check_batch(torn, data, 8)
    with pytest.raises(WrongResult, match="the same"):
        check_draws(lambda: data[:8], data, 8)
    starts = iter(range(100))
    with pytest.raises(WrongResult, match="part of the rows"):
        check_draws(lambda: data[next(starts) :][:8], data, 8)


def test_every_target_names_contenders_of_its_row(catalogue):
    for row in (row for rows in catalogue.values() for row in rows):
        for target in row.targets:
            assert target.subject in row.contenders, row.name
            assert any(name.startswith(target.against) for name in row.contenders), row.name


def test_rows_are_picked_by_suite_name_or_pattern(catalogue, plan):
    assert set(SUITES) - set(choose([], catalogue, plan)) == {"endurance"}
    assert choose(["endurance", "*-pixel"], catalogue, plan) == {
        "sample": {"sample-pixel"},
        "write": {"write-pixel"},
        "endurance": {"endurance-memory"},
    }
    assert choose(["headline"], catalogue, plan)["learner"] == {"learner-dqn"}
    with pytest.raises(LookupError, match="'smaple'"):
        choose(["smaple"], catalogue, plan)

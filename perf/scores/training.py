"""One training run of each contender, in a process of its own, timed by the wall's clock."""

import json
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

from headrace.cli.config import gather
from headrace.cli.learner import build
from headrace.cli.options import RunOptions
from perf.scores.tasks import SCORING_EPISODES, Outcome, Point, Task

HEADRACE, SB3 = "Headrace", "Stable-Baselines3"
HEADRACE_TUNED, SB3_TUNED = f"{HEADRACE}, tuned", f"{SB3}, tuned"


def settings_of(task: Task, tuned: bool = False) -> dict[str, Any]:
    """Every option and setting that `headrace run` would have on the task."""
    return build(gather(RunOptions, task.flags(tuned)), Path.cwd()).record


def headrace(task: Task, seed: int, tuned: bool) -> Outcome:
    with tempfile.TemporaryDirectory() as folder:
        launched = time.time()
        flags = [*task.flags(tuned), "--seed", seed, "--address", "local", "--json"]
        _output("headrace", "run", *flags, "--run-dir", folder)
        lines = map(json.loads, Path(folder, "metrics.jsonl").read_text().splitlines())
        curve = [
            Point(line["time"] - launched, line["steps"], line["return/eval"])
            for line in lines
            if "return/eval" in line
        ]
        flags = ["--episodes", SCORING_EPISODES, "--seed", 1_000 + seed, "--json"]
        return Outcome(curve, _output("headrace", "eval", folder, *flags)["mean_return"])


def stable_baselines3(task: Task, seed: int, tuned: bool) -> Outcome:
    """It is given Headrace's settings, and with `tuned` uses the Zoo's where it has them."""
    job = {"task": task.name, "seed": seed, "tuned": tuned, "settings": settings_of(task)}
    return outcome_from(_output("perf.scores.baselines", json.dumps(job | {"at": time.time()})))


def outcome_from(saved: dict[str, Any]) -> Outcome:
    return Outcome([Point(**point) for point in saved["curve"]], saved["score"])


def _output(module: str, *arguments: object) -> Any:
    return json.loads(subprocess.check_output([sys.executable, "-m", module, *map(str, arguments)]))


CONTENDERS: dict[str, Callable[[Task, int], Outcome]] = {
    HEADRACE: partial(headrace, tuned=False),
    SB3: partial(stable_baselines3, tuned=False),
    HEADRACE_TUNED: partial(headrace, tuned=True),
    SB3_TUNED: partial(stable_baselines3, tuned=True),
}

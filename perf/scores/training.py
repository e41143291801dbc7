"""One training run of each library, in a process of its own."""

import json
import subprocess
import sys
import tempfile
import time
from typing import Any

from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from perf.scores.tasks import SCORING_EPISODES, Outcome, Point, Task


def headrace(task: Task, seed: int) -> Outcome:
    """`headrace run` on the task's config. Its clock is the wall's, evaluations included."""
    with tempfile.TemporaryDirectory() as folder:
        launched = time.time()
        flags = ["--config", task.config, "--seed", seed, "--address", "local", "--json"]
        _output("headrace", "run", *flags, "--run-dir", folder)
        events = EventAccumulator(folder).Reload().Scalars("return/eval")
        curve = [Point(event.wall_time - launched, event.step, event.value) for event in events]
        flags = ["--episodes", SCORING_EPISODES, "--seed", 1_000 + seed, "--json"]
        return Outcome(curve, _output("headrace", "eval", folder, *flags)["mean_return"])


def stable_baselines3(task: Task, seed: int) -> Outcome:
    return outcome_from(_output("perf.scores.baselines", task.name, seed))


def outcome_from(saved: dict[str, Any]) -> Outcome:
    return Outcome([Point(**point) for point in saved["curve"]], saved["score"])


def _output(module: str, *arguments: object) -> Any:
    return json.loads(subprocess.check_output([sys.executable, "-m", module, *map(str, arguments)]))


LIBRARIES = {"Headrace": headrace, "Stable-Baselines3": stable_baselines3}

"""`make scores`, on budgets of a few steps."""

import dataclasses
import json
import tomllib

import pytest
import torch

from headrace.cli import main as headrace
from perf.scores import training
from perf.scores.__main__ import main
from perf.scores.tasks import TASKS, Outcome, Point


@pytest.fixture(autouse=True)
def torch_as_it_was():
    threads = torch.get_num_threads()
    with torch.random.fork_rng():
        yield
    torch.set_num_threads(threads)


@pytest.mark.parametrize("task", TASKS.values(), ids=TASKS)
def test_a_tasks_config_runs_and_keeps_to_the_published_budget(task, tmp_path, capfd):
    config = tomllib.loads(task.config.read_text())
    assert (config["env"], config["learner"]) == (task.env, task.learner)
    assert config["total_steps"] <= task.steps * (2 if task.learner == "ppo" else 1)
    assert config["target_return"] >= round(task.target, 1)
    assert config.get("eval_episodes", 20) >= task.eval_episodes
    brief = "--runtime inline --total-steps 1 --rollout-length 2 --eval-episodes 1 --json"
    assert (
        headrace(["run", f"--config={task.config}", f"--run-dir={tmp_path}", *brief.split()]) == 0
    )
    assert json.loads(capfd.readouterr().out)["learner"] == task.learner.upper()


def test_stable_baselines3_is_evaluated_as_it_trains():
    from perf.scores import baselines

    task = dataclasses.replace(TASKS["dqn_cartpole"], steps=1, eval_episodes=2)
    outcome = baselines.train(task, seed=0)
    assert outcome.score >= 8
    assert [point.steps for point in outcome.curve[:2]] == [1, 2]


def test_a_stopped_invocation_goes_on_and_reports_a_miss(tmp_path, monkeypatch, capsys):
    trained = []

    def train(task, seed):
        trained.append(seed)
        if len(trained) == 2:
            raise KeyboardInterrupt
        return Outcome([Point(1, 10, 20), Point(2 + seed, 100, 460)], 500 - 40 * seed)

    monkeypatch.setitem(training.LIBRARIES, "Headrace", train)
    arguments = ["dqn_cartpole", "--only-headrace", f"--output={tmp_path}"]
    assert (main(arguments), main(arguments), trained) == (130, 1, [0, 1, 1, 2])
    assert "| 500.0, 460.0, 420.0 | 100 | 3.0 |" in capsys.readouterr().out
    assert (tmp_path / "scores.png").exists()

"""`make scores`, on budgets of a few steps."""

import time

import pytest
import torch

from perf.scores import training
from perf.scores.__main__ import main
from perf.scores.tasks import TASKS, Outcome, Point, within


@pytest.fixture(autouse=True)
def torch_as_it_was():
    threads = torch.get_num_threads()
    with torch.random.fork_rng():
        yield
    torch.set_num_threads(threads)


@pytest.mark.parametrize("task", TASKS.values(), ids=TASKS)
def test_a_task_has_the_papers_algorithm_and_keeps_to_the_published_budget(task):
    if "minatar" in task.name:
        pytest.importorskip("minatar")
    settings = training.settings_of(task)
    assert settings["total_steps"] <= task.steps
    assert settings["target_return"] >= round(within(task.score or 0, 0.05), 1)
    assert (settings.get("n_step", 1), settings.get("double", False)) == (1, False)
    if task.tuned:
        assert training.settings_of(task, tuned=True).items() >= task.tuned.items()


@pytest.mark.parametrize("name", ["dqn_cartpole", "sac_pendulum", "ppo_cartpole"])
def test_stable_baselines3_gets_the_same_network_and_as_many_updates(name, monkeypatch):
    from perf.scores import baselines

    task, made = TASKS[name], []
    brief = {"total_steps": 32, "random_steps": 0, "eval_episodes": 1, "eval_max_steps": 2}
    ours = training.settings_of(task) | brief | {"rollout_length": 2, "batch_size": 32}
    ours |= {"envs_per_collector": 8, "samples_per_insert": 8, "target_return": float("inf")}
    monkeypatch.setattr(baselines.Evaluations, "score", lambda self: made.append(self.model))
    outcome = baselines.train(task, 0, False, ours, time.time())
    assert [point.steps for point in outcome.curve] == [16, 32]
    assert made[0]._n_updates == (ours["epochs"] if task.learner == "ppo" else 32 * 8 / 32)
    widths = [m.out_features for m in made[0].policy.modules() if hasattr(m, "out_features")]
    assert widths[:2] == [ours["hidden_size"]] * 2


def test_a_stopped_invocation_goes_on_and_reports_a_miss(tmp_path, monkeypatch, capsys):
    trained = []

    def train(task, seed):
        trained.append(seed)
        if len(trained) == 2:
            raise KeyboardInterrupt
        return Outcome([Point(1, 10, 20), Point(2 + seed, 100, 460)], 500 - 40 * seed)

    monkeypatch.setitem(training.CONTENDERS, "Headrace", train)
    arguments = ["dqn_cartpole", "--only-headrace", "--only-same", f"--output={tmp_path}"]
    assert (main(arguments), main(arguments), trained) == (130, 1, [0, 1, 1, 2])
    assert "| 500.0, 460.0, 420.0 | 100 | 3.0 |" in capsys.readouterr().out
    assert (tmp_path / "scores.png").exists()

"""`headrace run --learner module:Class`."""

import json
import sys
import tomllib
from pathlib import Path

import pytest
import torch
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

import headrace as hr

BRIEF = "run --runtime inline --json --num-collectors 1 --eval-episodes 4 --env lab:Echo"

LEARNERS = """
from __future__ import annotations

from dataclasses import dataclass, field
from typing import Literal

import torch
from tensordict import TensorDict
from torch import nn

import headrace as hr
from headrace.learners import DQN

class Guess(nn.Module):
    def __init__(self, states, actions):
        super().__init__()
        self.values = nn.Parameter(torch.zeros(states, actions))
        self.register_buffer("noise", torch.tensor(100.0))

    def forward(self, observation):
        values = self.values[observation]
        return (values + self.noise * torch.rand_like(values)).argmax(dim=1)

class Bandit(hr.Learner):
    made = []

    @dataclass
    class Settings:
        learning_rate: float = 0.1
        batch_size: int = 16
        random_steps: int = 32
        sign: int = 1
        widths: tuple[int, ...] = (8,)
        shuffle: bool = True
        mode: Literal["a", "b"] = "a"
        label: str | None = None
        hook: ImportedOnlyForTypeCheckers | None = None
        entropy: None | str | int | float = None
        betas: tuple[float, float] = (0.9, 0.999)

    def __init__(self, observation_space, action_space, settings):
        super().__init__()
        self.settings, self.sizes = settings, set()
        self.policy = Guess(observation_space.n, action_space.n)
        self.optimizer = torch.optim.Adam(self.policy.parameters(), settings.learning_rate)
        self.schedule = torch.optim.lr_scheduler.ExponentialLR(self.optimizer, 0.999)
        self.made.append(self)

    def learn(self, batch):
        self.sizes.add(batch.shape)
        value = self.policy.values[batch["observation"], batch["action"]]
        error = value - self.settings.sign * batch["next", "reward"].squeeze(-1)
        self.optimizer.zero_grad()
        error.square().mean().backward()
        self.optimizer.step()
        self.schedule.step()
        return {"error": error.detach().abs().mean()}

    def greedy_weights(self):
        return {"noise": torch.tensor(0.0)}

class OnPolicy(Bandit):
    on_policy = True

    @dataclass
    class Settings:
        learning_rate: float = 0.1
        sign: int = 1

class Forgetful(hr.Learner):
    pass

class Idle(hr.Learner):
    def learn(self, batch):
        return 3

class Chatty(Idle):
    def __init__(self):
        super().__init__()
        self.policy = Guess(2, 2)

class Continuous(Idle):
    def __init__(self):
        super().__init__()
        self.policy = nn.Linear(4, 1)

class Clashing(Bandit):
    @dataclass
    class Settings:
        alpha: float = 0.2

class Misnamed(Bandit):
    def __init__(self, obs_space): ...

class Demanding(Bandit):
    @dataclass
    class Settings:
        step_size: float

class Misspelt(Bandit):
    def greedy_weights(self):
        return {"nosie": torch.tensor(0.0)}

class Unsavable(Bandit):
    def get_extra_state(self):
        return {"seen": set()}

class Passing(DQN):
    def __init__(self, *args, **kwargs):
        super().__init__(*args, **kwargs)

class Nested(Bandit):
    def __init__(self, **kwargs):
        super().__init__(**kwargs)
        self.part = nn.Module()
        self.part.optimizer = vars(self).pop("optimizer")
        del self.schedule

    def learn(self, batch):
        self.policy.values.sum().backward()
        self.part.optimizer.step()

class Reporting(Bandit):
    def learn(self, batch):
        first = not self.sizes
        self.sizes.add(batch.shape)
        if first:
            return {"rare": self.policy.values.sum() + 2, "phase": "warm-up"}
        return TensorDict({"many": torch.arange(3)})

class Sequences(Bandit):
    def sample_options(self):
        return {"sequence_length": 4}

    def learn(self, batch):
        batch["td_error"] = torch.tensor([0.0, -3.0, 1.0, 0.0]).expand(batch.shape)

class Ranked(hr.Prioritized):
    pass

class OwnPriorities(Sequences):
    buffer_options = {"sampler": Ranked()}

class Touchy(Guess):
    def forward(self, observation):
        if not self.noise:
            raise RuntimeError("it can't act greedily")
        return super().forward(observation)

class Unscorable(Bandit):
    def __init__(self, **kwargs):
        super().__init__(**kwargs)
        self.policy.__class__ = Touchy

class Diverging(Bandit):
    def learn(self, batch):
        self.policy.values.data.fill_(torch.nan)

class WithTorchRL(hr.Learner):
    def __init__(self):
        from torchrl.modules import QValueActor
        from torchrl.objectives import DQNLoss

        super().__init__()
        self.policy = QValueActor(nn.Embedding(2, 2), action_space="categorical")
        self.loss = DQNLoss(self.policy, action_space="categorical", delay_value=False)

    def learn(self, batch):
        return self.loss(batch)

def doubled(rollout):
    rollout["next", "reward"] *= 2
    return rollout

class Particular(Bandit):
    publish_interval = 2
    buffer_options = {"capacity": 64, "sampler": hr.Prioritized(alpha=1.0)}
    recording = hr.Recording(info_keys={"level": 3.0})
    postprocess = staticmethod(doubled)

    def sample_options(self):
        return {"sequence_length": 1 + len(self.sizes) % 3, "boundary": "pad"}

    def learn(self, batch):
        self.sizes.add(batch.shape)
        self.last = batch
        batch["td_error"] = torch.ones(batch.shape)

class Undecorated(Bandit):
    class Settings(Bandit.Settings):
        sign: int = -1

class Untyped(Bandit):
    @dataclass
    class Settings(Bandit.Settings):
        sign = -1

class Sized(Bandit):
    def sample_options(self):
        return {"batch_size": 3}

class Plain(Bandit):
    class Settings:
        sign: int = 1
"""


@pytest.fixture(autouse=True)
def learners(project):
    (project / "mine.py").write_text(LEARNERS)
    yield
    sys.modules.pop("mine", None)


def result_of(outcome):
    assert outcome.status == 0, outcome.err
    return json.loads(outcome.out)


def last_made():
    return sys.modules["mine"].Bandit.made[-1]


@pytest.mark.parametrize(("name", "size"), [("Bandit", (16,)), ("OnPolicy", (8, 32))])
def test_a_users_learner_is_fed_evaluated_logged_and_scored(headrace, name, size):
    result = result_of(headrace(f"{BRIEF} --learner mine:{name} --total-steps 2048 --run-dir a"))
    assert (result["learner"], result["eval_return"], result["best_return"]) == (name, 10, 10)
    assert last_made().sizes == {size}
    assert last_made().policy.noise == 100
    assert "learner/error" in EventAccumulator("a").Reload().Tags()["scalars"]

    scored = result_of(headrace("eval a --episodes 7 --json"))
    assert (scored["episodes"], scored["mean_return"], scored["policy"]) == (7, 10, "a/best.pt")


def test_a_resume_restores_the_optimizer_its_schedule_and_the_settings(headrace):
    flags = "--learner mine:Bandit --total-steps 256 --run-dir a --widths 3 4 --no-shuffle"
    first = result_of(headrace(f"{BRIEF} {flags}"))
    before = last_made()
    assert result_of(headrace("run --resume a --json"))["updates"] == first["updates"] > 0
    after = last_made()
    assert after is not before
    assert after.settings == before.settings
    assert after.schedule.last_epoch == first["updates"]
    assert after.optimizer.param_groups[0]["lr"] == before.optimizer.param_groups[0]["lr"] < 0.1
    states = [each.optimizer.state_dict()["state"] for each in (before, after)]
    torch.testing.assert_close(*states, atol=0, rtol=0)


@pytest.mark.parametrize("then", ["as it is", "in a new folder", "with no best policy"])
def test_a_resume_that_gets_worse_keeps_the_best_policy(headrace, project, then):
    result_of(headrace(f"{BRIEF} --learner mine:Bandit --total-steps 1024 --run-dir a"))
    if then == "with no best policy":
        (project / "a/best.pt").unlink()
    folder = "b" if then == "in a new folder" else "a"
    result = result_of(
        headrace(f"run --resume a --run-dir {folder} --sign -1 --total-steps 2048 --json")
    )
    assert (result["eval_return"], result["best_return"]) == (0, 10)
    assert result_of(headrace(f"eval {folder} --json"))["mean_return"] == 10
    assert result_of(headrace(f"eval {folder} --json --last"))["mean_return"] == 0


def test_a_resume_restores_the_optimizer_of_a_submodule(headrace):
    first = result_of(headrace(f"{BRIEF} --learner mine:Nested --total-steps 256 --run-dir a"))
    result_of(headrace("run --resume a --json"))
    assert last_made().part.optimizer.state_dict()["state"][0]["step"] == first["updates"] > 0


def test_a_learner_with_a_torchrl_loss_is_resumed(headrace):
    flags = "--learner mine:WithTorchRL --random-steps 32 --total-steps 256 --run-dir a"
    first = result_of(headrace(f"{BRIEF} {flags}"))
    again = result_of(headrace("run --resume a --total-steps 512 --json"))
    assert again["updates"] > first["updates"] > 0


def test_a_resume_goes_on_past_a_damaged_best_policy(headrace, project):
    result_of(headrace(f"{BRIEF} --learner mine:Bandit --total-steps 256 --run-dir a"))
    (project / "a/best.pt").write_bytes(b"")
    outcome = headrace("run --resume a --json")
    assert "best.pt is damaged" in outcome.err
    assert result_of(outcome)["best_return"] == result_of(headrace("eval a --json"))["mean_return"]


def test_training_outlasts_evaluations_that_fail_and_keeps_its_last_policy(headrace):
    outcome = headrace(f"{BRIEF} --learner mine:Unscorable --total-steps 1024 --run-dir a")
    result = result_of(outcome)
    assert (result["steps"], result["eval_return"], result["best_policy"]) == (1024, None, None)
    assert outcome.err.count("it can't act greedily") == 1
    assert torch.equal(torch.load("a/policy.pt")["values"], last_made().policy.values)


def test_a_best_policy_that_cannot_be_scored_on_a_resume_is_not_replaced(headrace, project):
    result_of(headrace(f"{BRIEF} --learner mine:Bandit --total-steps 256 --run-dir a"))
    (project / "a/best.json").unlink()
    before = {name: (project / "a" / name).read_bytes() for name in ("best.pt", "policy.pt")}
    assert headrace("run --resume a --learner mine:Unscorable --total-steps 512").status == 1
    assert before == {name: (project / "a" / name).read_bytes() for name in before}


def test_a_learner_that_has_diverged_replaces_no_checkpoint(headrace, project):
    result_of(headrace(f"{BRIEF} --learner mine:Bandit --total-steps 256 --run-dir a"))
    before = {name: (project / "a" / name).read_bytes() for name in ("checkpoint", "policy.pt")}
    outcome = headrace("run --resume a --learner mine:Diverging --total-steps 512")
    assert (outcome.status, "weights are NaN" in outcome.err) == (1, True)
    assert before == {name: (project / "a" / name).read_bytes() for name in before}


def test_figures_may_be_rare_or_arrays_and_text_gets_one_warning(headrace):
    outcome = headrace(f"{BRIEF} --learner mine:Reporting --total-steps 256 --run-dir a")
    assert (outcome.status, outcome.err.count("'phase' isn't logged")) == (0, 1)
    events = EventAccumulator("a").Reload()
    assert [each.value for each in events.Scalars("learner/rare")] == [2]
    assert {each.value for each in events.Scalars("learner/many")} == {1}


@pytest.mark.parametrize("learner", ["Sequences --prioritized", "OwnPriorities"])
def test_a_sequences_priority_is_its_largest_error(headrace, monkeypatch, learner):
    given, update = [], hr.Pipeline.update_priority

    async def spy(pipe, index, priority):
        given.extend(priority.tolist())
        await update(pipe, index, priority)

    monkeypatch.setattr(hr.Pipeline, "update_priority", spy)
    result_of(headrace(f"{BRIEF} --learner mine:{learner} --total-steps 256"))
    assert given
    assert given == pytest.approx([3] * len(given))


def test_a_subclass_gets_what_its_base_class_takes(headrace):
    flags = "--learner mine:Passing --policy lab:make_network --total-steps 1"
    assert result_of(headrace(f"{BRIEF} {flags}"))["learner"] == "Passing"


def test_a_runs_config_records_the_defaults_too(headrace, project):
    result_of(headrace(f"{BRIEF} --learner mine:Bandit --total-steps 1 --run-dir a"))
    saved = tomllib.loads((project / "a/config.toml").read_text())
    assert (saved["learning_rate"], saved["batch_size"], saved["rollout_length"]) == (0.1, 16, 32)
    assert result_of(headrace("run --config a/config.toml --json"))["learner"] == "Bandit"


def test_settings_come_from_the_config_and_flags_win(headrace, project):
    (project / "a.toml").write_text(
        'learner = "mine:Bandit"\nsign = 2\nwidths = [1, 2]\nshuffle = false\nbatch_size = 8'
    )
    flags = "--config a.toml --total-steps 1 --run-dir a --sign=-1e1 --shuffle --mode b --label 007"
    result_of(headrace(f"{BRIEF} {flags} --learning-rate 0.5 --entropy 0.5"))
    given = {"sign": -10, "widths": (1, 2), "shuffle": True, "mode": "b", "label": "007"}
    given |= {"learning_rate": 0.5, "batch_size": 8, "entropy": 0.5}
    assert last_made().settings == last_made().Settings(**given)
    saved = tomllib.loads((project / "a/config.toml").read_text())
    assert {name: saved[name] for name in given} == given | {"widths": [1, 2]}


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--learner a2c", "learner must be dqn, sac, td3, ppo or module:Class, not 'a2c'"),
        ("--learner absent:Mine", "No module named 'absent'"),
        ("--learner mine:Guess", "must be a subclass of hr.Learner"),
        ("--learner mine:Forgetful", "abstract method learn"),
        ("--learner mine:Idle", "must set self.policy"),
        ("--learner mine:Plain", "must be a dataclass"),
        ("--learner mine:Undecorated", "Put @dataclass above it"),
        ("--learner mine:Untyped", "Write sign: int = -1."),
        ("--learner mine:Bandit --env CartPole-v1", "no attribute 'n' (mine.py, line 44)"),
        ("--learner mine:Clashing", "setting alpha has the name of"),
        ("--learner mine:Bandit --env Pendulum-v1", "for actions of Box(-2.0, 2.0"),
        ("--learner mine:Misnamed", "argument: 'obs_space'"),
        ("--learner mine:Demanding", "argument: 'step_size'"),
        ("--learner mine:Unsavable", "state can't be saved"),
        ("--learner mine:Bandit --betas 0.9", "--betas"),
        ("--learner sac", "SAC needs a Box"),
        ("--learner dqn --env Pendulum-v1", "DQN needs Discrete actions"),
        ("--learner mine:Bandit --policy lab:make_network", "takes no argument `network`"),
        ("--learner mine:Bandit --gamma 0.5", "There is no flag --gamma"),
        ("--learner mine:Bandit --sing 1", "no flag --sing. Did you mean --sign?"),
        ("--learner mine:Bandit --sign 1.5", "--sign"),
        ("--learner mine:Bandit --sign", "--sign"),
        ("--learner mine:Bandit --widths 1 x", "--widths"),
        ("--learner mine:Bandit --mode c", "--mode"),
        ("--learner mine:Bandit --hook c", "There is no flag --hook"),
        ("--learner ppo --prioritized", "has no buffer"),
        ("--learner ppo --clip 0", "clip must be a finite number above 0"),
        ("--tau 2", "tau must be"),
        ("--num-colectors 2", "no flag --num-colectors. Did you mean --num-collectors?"),
        ("CartPole-v1", "follows no flag"),
    ],
)
def test_a_wrong_learner_is_refused_before_a_pipeline_is_made(
    headrace, project, monkeypatch, flags, message
):
    monkeypatch.setattr(hr, "Pipeline", None)
    status, _, err = headrace(f"{BRIEF} {flags}")
    assert status == 2
    assert message in err
    assert not (project / "runs").exists()


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("mine:Chatty", "must return a dict"),
        ("mine:Bandit --prioritized", 'batch["td_error"]'),
        ("mine:Sized", "can't give batch_size"),
    ],
)
def test_a_learner_that_gives_too_little_is_told_what_to_give(headrace, flags, message):
    status, _, err = headrace(f"{BRIEF} --learner {flags}")
    assert status == 2
    assert message in err


@pytest.mark.parametrize(
    ("flags", "message"),
    [("mine:Continuous --env CartPole-v1 --random-steps 0", "action"), ("mine:Misspelt", "nosie")],
)
def test_a_policy_that_cannot_act_ends_the_run_at_its_start(headrace, flags, message):
    status, _, err = headrace(f"{BRIEF} --learner {flags}")
    assert status == 1
    assert message in err.partition("Error: ")[2]


def test_the_novelty_example_counts_each_step_once(headrace):
    flags = "--learner examples.novelty_dqn:NoveltyDQN --env MountainCar-v0 --novelty 2 --run-dir a"
    result = result_of(headrace(f"{BRIEF} {flags} --random-steps 256 --total-steps 512"))
    state = hr.sync.read_checkpoint("a/checkpoint").extra["module"]
    saved = tomllib.loads(Path("a/config.toml").read_text())
    steps = result["updates"] * saved["batch_size"] / saved["samples_per_insert"]
    assert (state["counts.counts"] - 1).sum() == steps > 0


def test_a_learner_sets_its_pipeline_and_changes_its_samples(headrace, project):
    result = result_of(headrace(f"{BRIEF} --learner mine:Particular --total-steps 512 --run-dir a"))
    batch, saved = last_made().last, hr.sync.read_checkpoint("a/checkpoint")
    assert last_made().sizes == {(16, 1), (16, 2), (16, 3)}
    assert (batch["next", "reward"].max(), batch["next", "info", "level"].max()) == (2, 3)
    assert (saved.size, saved.policy_version) == (64, result["updates"] // 2)
    config = tomllib.loads((project / "a/config.toml").read_text())
    assert (config["prioritized"], config["alpha"], config["capacity"]) == (True, 1, 64)


def test_the_rainbow_example_explores_by_noise_and_raises_its_beta(headrace, project):
    flags = "--learner examples.rainbow:Rainbow --env CartPole-v1 --hidden-size 8 --run-dir a"
    result_of(headrace(f"{BRIEF} {flags} --random-steps 256 --total-steps 1024"))
    lines = map(json.loads, (project / "a/metrics.jsonl").read_text().splitlines())
    assert [line["learner/beta"] for line in lines if "learner/beta" in line][-1] > 0.9

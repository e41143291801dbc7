"""`headrace run`, with the actors in this process."""

import asyncio
import json
import math
import signal
import subprocess
import sys

import pytest
import torch
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

import headrace as hr

BRIEF = (
    "run --runtime inline --json --num-collectors 1 --envs-per-collector 2 --rollout-length 16 "
    "--random-steps 64 --batch-size 16 --samples-per-insert 2 --eval-episodes 2 --capacity 1000"
)


def result_of(outcome):
    assert outcome.status == 0, outcome.err
    return json.loads(outcome.out)


def test_a_users_env_and_network_train_to_the_target(headrace, project):
    (project / "echo.toml").write_text(
        'env = "lab:make_env"\npolicy = "lab:make_network"\ntarget_return = 10\n'
        "learning_rate = 0.05\nn_step = 1\ngamma = 0\neval_episodes = 99"
    )
    outcome = headrace(BRIEF, "--config", "echo.toml", "--run-dir", "[b]run")
    result = result_of(outcome)
    assert (result["stopped_by"], result["eval_return"]) == ("target", 10)
    assert "made an env" in outcome.err
    assert "[b]run" in outcome.err

    saved = torch.load(result["policy"], weights_only=True)
    assert saved["weight"].argmax(dim=1).tolist() == [0, 1]
    events = EventAccumulator(result["run_dir"]).Reload()
    assert events.Scalars("return/eval")[-1].value == 10
    assert {"return/train", "learner/loss", "time/envs"} <= set(events.Tags()["scalars"])


@pytest.mark.parametrize(
    ("flags", "learner"),
    [
        ("--env Pendulum-v1 --prioritized --shards 2", "SAC"),
        ("--env Blackjack-v1 --inference central", "DQN"),
        ("--env CartPole-v1 --compact --buffer-directory .", "DQN"),
    ],
)
def test_a_run_ends_at_its_budget(headrace, flags, learner):
    result = result_of(headrace(f"{BRIEF} --total-steps 256 {flags}"))
    assert (result["learner"], result["stopped_by"], result["steps"]) == (learner, "budget", 256)
    assert result["updates"] > 0
    assert result["steps_per_second"] > 0
    assert math.isfinite(result["eval_return"])


@pytest.mark.parametrize(
    "flags",
    [
        "--learner ppo --env Pendulum-v1",
        "--learner ppo --env Blackjack-v1 --inference central",
        "--env lab:Pairs",  # Only PPO has MultiDiscrete actions.
    ],
)
def test_ppo_learns_from_each_rollout_once_also_after_a_resume(headrace, flags):
    brief = "run --runtime inline --json --envs-per-collector 2 --rollout-length 16 --epochs 1"
    first = result_of(headrace(f"{brief} --eval-episodes 1 --total-steps 128 --run-dir a {flags}"))
    assert (first["learner"], first["steps"], first["updates"]) == ("PPO", 128, 2)
    second = result_of(headrace("run --resume a --total-steps 256 --json"))
    assert (second["steps"], second["updates"]) == (256, 4)
    assert second["best_return"] >= first["best_return"]


@pytest.mark.parametrize("env", ["Pendulum-v1", "gymnasium:make"])
def test_an_env_gets_its_arguments_from_a_flag_and_again_on_a_resume(headrace, env):
    arguments = {"max_episode_steps": 1} | ({"id": "Pendulum-v1"} if ":" in env else {})
    flags = ["--env", env, "--env-kwargs", json.dumps(arguments), "--target-return", "inf"]
    assert result_of(headrace(f"{BRIEF} --total-steps 1 --run-dir a", *flags))["eval_return"] > -17
    assert result_of(headrace("run --resume a --total-steps 64 --json"))["eval_return"] > -17


def test_a_budget_too_small_to_learn_from_is_still_evaluated(headrace):
    status, out, _ = headrace(f"{BRIEF} --total-steps 1 --no-json")
    printed = dict(line.split(maxsplit=1) for line in out.splitlines())
    assert (status, printed["steps"], printed["updates"]) == (0, "32", "0")
    assert float(printed["eval_return"]) >= 8


def test_a_run_goes_on_only_when_asked_to(headrace):
    first = result_of(headrace(f"{BRIEF} --env lab:Echo --total-steps 256 --run-dir a"))

    refused = headrace(f"{BRIEF} --run-dir a")
    assert refused.status == 2
    assert "--resume" in refused.err

    second = result_of(headrace("run --resume a --total-steps 320 --json"))
    assert (second["env"], second["steps"], second["run_dir"]) == ("lab:Echo", 320, "a")
    assert second["updates"] > first["updates"]


def test_a_tilde_is_the_home_folder(headrace, project, monkeypatch):
    monkeypatch.setenv("HOME", str(project / "home"))
    (project / "home").mkdir()
    (project / "home/a.toml").write_text("total_steps = 32")
    result_of(headrace(f"{BRIEF} --config ~/a.toml --run-dir ~/a --buffer-directory ~"))
    assert result_of(headrace("run --resume ~/a --total-steps 64 --json"))["steps"] == 64
    assert (project / "home/a/policy.pt").exists()
    assert not (project / "~").exists()


def test_files_go_where_they_were_named_though_the_env_changes_folder(headrace, project):
    (project / "assets").mkdir()
    result_of(headrace(f"{BRIEF} --env lab:moves_away --total-steps 32 --run-dir a"))
    assert (project / "a/checkpoint").exists()
    assert not list((project / "assets").iterdir())


def test_saving_the_policy_keeps_its_link_and_its_mode(headrace, project):
    (project / "kept.pt").touch(mode=0o600)
    (project / "a").mkdir()
    (project / "a/policy.pt").symlink_to("../kept.pt")
    result_of(headrace(f"{BRIEF} --total-steps 32 --run-dir a"))
    assert (project / "a/policy.pt").is_symlink()
    assert (project / "kept.pt").stat().st_mode & 0o777 == 0o600
    assert torch.load(project / "kept.pt")


def test_a_damaged_checkpoint_gets_a_message(headrace, project):
    (project / "config.toml").write_text('runtime = "inline"')
    (project / "checkpoint").write_bytes(b"cut short")
    status, _, err = headrace("run --resume .")
    assert status == 1
    assert err.splitlines()[-1].startswith("Error: ")
    assert "checkpoint" in err


def test_a_run_keeps_its_folder_locked_and_is_refused_one_that_is(headrace, project, monkeypatch):
    lock = "import fcntl; fcntl.lockf(f := open('a/.lock', 'a'), fcntl.LOCK_EX | fcntl.LOCK_NB)"
    save, statuses = hr.Pipeline.save, []

    async def try_the_lock(pipe, *arguments, **options):
        statuses.append(subprocess.run([sys.executable, "-c", lock], check=False).returncode)
        await save(pipe, *arguments, **options)

    monkeypatch.setattr(hr.Pipeline, "save", try_the_lock)
    result_of(headrace(f"{BRIEF} --total-steps 128 --run-dir a"))
    assert statuses == [1]

    holding = [sys.executable, "-uc", f"{lock}; print(); input()"]
    with subprocess.Popen(holding, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as other:
        other.stdout.readline()
        status, _, err = headrace("run --resume a")
        other.communicate(b"\n")
    assert status == 2
    assert "Another run is still writing to a." in err


@pytest.mark.parametrize(("signals", "message"), [(1, "Saved."), (2, "The save was cut short.")])
def test_only_a_second_signal_cuts_the_last_save_short(
    headrace, project, monkeypatch, signals, message
):
    save = hr.Pipeline.save

    async def interrupted(pipe, *arguments, **options):
        for _ in range(signals):
            signal.raise_signal(signal.SIGINT)
        await asyncio.sleep(0)
        await save(pipe, *arguments, **options)

    monkeypatch.setattr(hr.Pipeline, "save", interrupted)
    status, _, err = headrace(f"{BRIEF} --total-steps 128 --run-dir a")
    assert (status, (project / "a/checkpoint").exists()) == (130, signals == 1)
    assert message in err


def test_a_resume_with_no_steps_left_says_so(headrace):
    assert "Nothing was learned" not in headrace(f"{BRIEF} --total-steps 1.28e2 --run-dir a").err
    assert "Raise --total-steps" in headrace("run --resume a").err

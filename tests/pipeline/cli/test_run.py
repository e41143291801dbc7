"""`headrace run`, with the actors in this process."""

import asyncio
import json
import math
import resource
import shutil
import signal
import subprocess
import sys
import tomllib
from pathlib import Path

import gymnasium as gym
import numpy as np
import pytest
import torch
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

import headrace as hr
from headrace.cli.config import gather
from headrace.cli.folder import append_to, replace_file
from headrace.cli.learner import build
from headrace.cli.options import RunOptions
from headrace.learners import presets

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
        ("--env Pendulum-v1 --learner td3 --hidden-size 8", "TD3"),
        ("--env lab:Masked", "DQN"),
        ("--env lab:AsyncMasked --max-restarts 0", "DQN"),
        ("--env lab:masked_in_turns --max-restarts 0", "DQN"),
        ("--env lab:pool", "DQN"),
        ("--env lab:torchrl_env", "DQN"),
        ("--env lab:tictactoe", "DQN"),
        ("--env lab:Walkers --autoreset same_step --final-fallback previous", "SAC"),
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
        "--learner ppo --env lab:Masked",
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

    refused = headrace("run --resume a --preset mujoco")
    assert (refused.status, "Leave --preset out" in refused.err) == (2, True)


def test_an_old_run_whose_resume_was_killed_before_its_first_save_still_resumes(headrace, project):
    released = Path(__file__).parents[2] / "release/format-1/dqn"
    shutil.copytree(released, project / "a")
    first = result_of(headrace("run --resume a --total-steps 48 --json"))
    shutil.copy(released / "checkpoint", project / "a")
    assert result_of(headrace("run --resume a --json"))["updates"] == first["updates"]


def test_a_best_score_of_episodes_that_were_cut_elsewhere_is_measured_again(headrace):
    flags = "--env lab:Long --total-steps 1 --hidden-size 1 --run-dir a --eval-max-steps 9"
    assert result_of(headrace(f"{BRIEF} {flags}"))["best_return"] == 9
    assert result_of(headrace("run --resume a --eval-max-steps 4 --json"))["best_return"] == 4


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
    result_of(headrace(f"{BRIEF} --total-steps 32 --run-dir a"))
    (project / "kept.pt").touch(mode=0o600)
    (project / "a/policy.pt").unlink()
    (project / "a/policy.pt").symlink_to("../kept.pt")
    result_of(headrace("run --resume a --json"))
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


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--env mpe2.simple_spread_v4:parallel_env", "several agents act in it at once"),
        ("--env lab:tictactoe --learner ppo", "take turns"),
        ('--env lab:torchrl_env --env-kwargs {"categorical":false}', "one-hot"),
    ],
)
def test_an_env_that_no_built_in_learner_trains_is_refused_before_any_actor(
    headrace, monkeypatch, flags, message
):
    monkeypatch.setattr(hr, "Pipeline", None)
    status, _, err = headrace(f"run --runtime inline {flags}")
    assert (status, message in err) == (2, True), err


@pytest.mark.parametrize("name", ["config.toml", "best.pt", "policy.pt", "metrics.jsonl"])
def test_a_new_run_replaces_no_file_in_its_folder(headrace, project, name):
    (project / name).write_text("mine")
    status, _, err = headrace(f"{BRIEF} --run-dir .")
    assert (status, f"holds {name}" in err, (project / name).read_text()) == (2, True, "mine")


def test_a_file_that_cannot_be_written_gets_one_line_and_leaves_nothing(headrace, project):
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (2_000_000, limits[1]))
    try:
        with pytest.raises(hr.DiskError, match="File too large"):
            replace_file(project / "best.pt", bytes(3_000_000))
        append_to(project / "log", b"whole")
        with pytest.raises(hr.DiskError, match="Can't write"):
            append_to(project / "log", bytes(3_000_000))
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert (not list(project.glob("*best*")), (project / "log").read_bytes()) == (True, b"whole")


@pytest.mark.parametrize("learner", ["sac --random-steps 0 --samples-per-insert 1", "ppo"])
def test_a_resumed_run_acts_in_the_space_that_its_env_has_now(headrace, project, learner):
    run = "run --runtime inline --json --envs-per-collector 2 --rollout-length 16 --batch-size 16"
    first = f"{run} --eval-episodes 1 --env lab:Motor --learner {learner} --hidden-size 8"
    result_of(headrace(f"{first} --total-steps 64 --run-dir a", '--env-kwargs={"low":-1,"high":1}'))
    (project / "actions").unlink()
    again = "run --resume a --total-steps 256 --json"
    result_of(headrace(again, '--env-kwargs={"low":100,"high":200}'))
    actions = np.loadtxt(project / "actions")
    assert 100 <= actions.min() < 125 < 175 < actions.max() <= 200


@pytest.mark.parametrize(("flags", "score"), [("", 10_050), ("--eval-max-steps 7", 7)])
def test_a_score_is_that_of_whole_episodes_unless_it_is_cut_on_purpose(headrace, flags, score):
    flags += " --env lab:Long --eval-episodes 1 --total-steps 1 --hidden-size 1"
    assert result_of(headrace(f"{BRIEF} {flags}"))["eval_return"] == score


@pytest.mark.parametrize(
    ("flags", "expected"),
    [
        ("--env Hopper-v5", {"preset": "mujoco", "learning_rate": 3e-4, "capacity": 1_000_000}),
        ("--env Hopper-v5 --preset control", {"learning_rate": 1e-3, "capacity": 100_000}),
        ("--env ALE/Pong-v5", {"preset": "atari", "hidden_size": 512, "compress": True}),
        ('--env ALE/Pong-v5 --env-kwargs {"obs_type":"ram"}', {"frame_stack": 1, "compact": False}),
        ("--env ALE/Pong-v5 --learner ppo --clip 0.3", {"clip": 0.3, "epochs": 4}),
        ("", {"preset": "control", "n_step": 1, "double": False, "dueling": False}),
    ],
)
def test_the_defaults_follow_the_envs_family(project, flags, expected):
    with torch.random.fork_rng():
        record = build(gather(RunOptions, flags.split()), project).record
    assert {name: record[name] for name in expected} == expected


@pytest.mark.slow
@pytest.mark.parametrize("learner", ["dqn --capacity 512 --random-steps 32", "ppo --epochs 1"])
def test_an_atari_game_is_trained_and_filmed(headrace, learner):
    flags = "--envs-per-collector 2 --rollout-length 16 --total-steps 64 --eval-episodes 1"
    flags += f" --num-collectors 1 --eval-max-steps 8 --run-dir a --learner {learner}"
    result = result_of(headrace(f"run --runtime inline --json --env PongNoFrameskip-v4 {flags}"))
    assert (result["preset"], result["updates"] > 0) == ("atari", True)
    assert result_of(headrace("eval a --episodes 1 --video a.mp4 --json"))["mean_length"] == 8


def test_a_vector_env_has_the_family_of_its_envs():
    assert presets.family_of(gym.make_vec("Hopper-v5", 1)) == "mujoco"


def test_a_runs_folder_records_its_settings_packages_and_metrics(headrace, project, monkeypatch):
    monkeypatch.setenv("WANDB_MODE", "offline")
    monkeypatch.setenv("WANDB_ERROR_REPORTING", "false")
    result = result_of(headrace(f"{BRIEF} --total-steps 128 --run-dir a --wandb lab"))
    pytest.importorskip("wandb").teardown()
    assert tomllib.loads((project / "a/config.toml").read_text())["learning_rate"] == 2e-3
    launch = json.loads((project / "a/launches.jsonl").read_text())
    assert launch["packages"]["torch"] == torch.__version__
    lines = list(map(json.loads, (project / "a/metrics.jsonl").read_text().splitlines()))
    last = [line for line in lines if "return/eval" in line][-1]
    assert (last["steps"], last["return/eval"]) == (128, result["eval_return"])
    (log,) = project.glob("a/wandb/offline-run-*/*.wandb")
    assert b"return/eval" in log.read_bytes()


@pytest.mark.parametrize("learner", ["dqn --random-steps 64 --samples-per-insert 8", "ppo"])
def test_a_repeatable_run_gives_the_same_scores_and_weights_twice(headrace, project, learner):
    flags = "--envs-per-collector 2 --rollout-length 16 --batch-size 32 --hidden-size 8"
    flags += f" --total-steps 512 --eval-episodes 2 --eval-interval 200 --learner {learner}"
    runs = []
    for name in "ab":
        result_of(headrace(f"run --runtime inline --json --repeatable {flags} --run-dir {name}"))
        lines = map(json.loads, (project / name / "metrics.jsonl").read_text().splitlines())
        scores = [(line["steps"], line["return/eval"]) for line in lines if "return/eval" in line]
        runs.append((scores, torch.load(f"{name}/policy.pt"), torch.load(f"{name}/best.pt")))
    assert len(runs[0][0]) == 4
    torch.testing.assert_close(*runs, atol=0, rtol=0)

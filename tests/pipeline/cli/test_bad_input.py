import sys

import gymnasium as gym
import pytest
from rich.text import Text


@pytest.mark.parametrize(
    ("command", "message"),
    [
        ("run --config absent.toml", "absent.toml: No such file"),
        ("run --config .", "Is a directory"),
        ("run --config [red]x[/blue].toml", "[red]x[/blue].toml"),
        ("run --num-collectors 0", "num_collectors can't be 0. Expected `int` >= 1"),
        ("run --num-collectors 100000", "num_collectors can't be 100000. Expected `int` <= 4096"),
        ("serve --name a --envs-per-collector 1000000000", "<= 1000000"),
        ("run --rollout-length 1000000000", "rollout_length can't be"),
        ("run --batch-size 1000000000000", "batch_size can't be"),
        ("run --n-step 1000000000", "past Headrace's limit"),
        ("run --eval-episodes 1000000000", "eval_episodes can't be"),
        ("run --hidden-size 1000000000", "past Headrace's limit"),
        ("run --threads 1000000", "threads can't be"),
        ("run --learning-rate inf", "learning_rate must be a finite"),
        ("run --config ~no-such-user/a.toml", "No such file"),
        ("run --resume ~no-such-user", "Can't resume"),
        ("run --env CartPol-v1", "Did you mean: `CartPole`?"),
        ("run --env [bold]Env[/]", "[bold]Env[/]"),
        ("run --env absent:make", "No module named 'absent'"),
        ("run --env lab:absent", "has no attribute 'absent'"),
        ("run --env lab:raises", "no licence [bold]for[/bold] the simulator"),
        ("run --env lab:gives_a_number", "but an env is a Gymnasium env"),
        ("run --policy lab", "expected module:function"),
        ("run --policy lab:gives_a_number", "not a module"),
        ("run --policy lab:make_env", "not a module"),
        ("run --device abacus", "'abacus' can't be used"),
        ("run --total-steps 0e6", "total_steps can't be 0."),
        ("run --resume absent", "Can't resume absent"),
        ("run --run-dir lab.py/run", "Can't make the folder lab.py/run"),
        ("run --runtime inline --address auto", "runtime 'inline'"),
        ("run --target-return nan", "target_return can't be nan"),
        ("serve --name a --gamma 1", "There is no flag --gamma"),
        ("run --lr 0.1", "Did you mean --learning-rate?"),
        ("eval a --episodes 0", "episodes can't be 0"),
        ("serve --name a --env none --num-collectors 3", "leave out num_collectors"),
        ("serve", "serve needs --name"),
        ("serve --name a --policy absent:make", "No module named 'absent'"),
    ],
)
def test_bad_input_gets_one_message_and_no_traceback(headrace, project, command, message):
    status, out, err = headrace(command, "--json")
    assert status == (1 if "--run-dir" in command else 2)  # The disk refuses that one.
    assert out == ""
    (error,) = [line for line in err.splitlines() if line != "made an env"]
    assert error.startswith("Error: ")
    assert message in error
    assert not (project / "runs").exists()


@pytest.mark.parametrize(
    ("command", "named"),
    [("run --seed one", "--seed"), ("run --seed 1.5", "'1.5'"), ("run --[bold]one", "--[bold]one")],
)
def test_a_wrong_flag_is_named_as_typed(headrace, command, named):
    status, _, err = headrace(command)
    assert status == 2
    assert named in Text.from_ansi(err).plain


def test_atari_without_its_extra_names_the_extra(headrace, monkeypatch):
    monkeypatch.setitem(sys.modules, "ale_py", None)
    status, _, err = headrace("run --env ALE/Pong-v5")
    assert status == 2
    assert "pip install '.[atari]'" in err


def test_mujoco_without_its_extra_names_the_extra(headrace, monkeypatch):
    for module in [name for name in sys.modules if name.startswith(f"{gym.__name__}.envs.mujoco")]:
        monkeypatch.delitem(sys.modules, module)
    monkeypatch.setitem(sys.modules, "mujoco", None)
    status, _, err = headrace("run --env HalfCheetah-v5")
    assert status == 2
    assert "pip install '.[mujoco]'" in err


def test_a_restart_is_logged_with_its_cause_and_no_traceback(headrace):
    _, _, err = headrace("run --env lab:BreaksOnClose --runtime inline --max-restarts 1")
    restart = next(line for line in err.splitlines() if line.startswith("Restarting"))
    assert "the motor burned out" in restart
    assert "Traceback" not in err
    assert err.endswith("--verbose shows the traceback.\n")


def test_an_env_that_fails_in_a_collector_gives_its_cause_and_is_saved(headrace, project):
    status, out, err = headrace("run --env lab:Breaks --runtime inline --max-restarts 0 --json")
    assert (status, out) == (1, "")
    assert "the motor burned out" in err
    assert "Traceback" not in err
    assert list(project.glob("runs/*/checkpoint"))

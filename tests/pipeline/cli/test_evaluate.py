"""`headrace eval`, `headrace export` and `hr.load_policy`."""

import json
import shutil
import tomllib
from pathlib import Path

import imageio_ffmpeg
import numpy as np
import pytest
import torch

import headrace as hr

RELEASE = Path(__file__).parents[2] / "release"


@pytest.fixture
def folder(project):
    return shutil.copytree(RELEASE / "format-1/sac", project / "[b]run")


def test_a_released_runs_policy_scores_the_same_with_a_seed_and_no_file_changes(headrace, folder):
    files = {path: path.read_bytes() for path in folder.iterdir()}
    first, again, other = (
        json.loads(headrace(f"eval [b]run --episodes 2 --json --seed {seed}").out)
        for seed in (1, 1, 2)
    )
    assert first == again != other
    assert (first["policy"], first["mean_length"]) == ("[b]run/policy.pt", 200)
    assert first["min_return"] < first["mean_return"] < first["max_return"] < 0
    assert files == {path: path.read_bytes() for path in folder.iterdir()}


def test_an_env_id_is_filmed_with_its_arguments(headrace, folder, monkeypatch):
    monkeypatch.setenv("SDL_VIDEODRIVER", "dummy")
    with (folder / "config.toml").open("a") as config:
        config.write("[env_kwargs]\nmax_episode_steps = 5")
    status, out, err = headrace("eval [b]run --episodes 1 --video a.mp4 --json")
    assert status == 0, err
    assert json.loads(out)["mean_length"] == 5
    assert imageio_ffmpeg.count_frames_and_secs("a.mp4")[0] in (5, 6)


@pytest.mark.parametrize(
    ("harm", "message"),
    [
        (lambda folder: (folder / "config.toml").unlink(), "isn't a folder with a config.toml"),
        (lambda folder: (folder / "policy.pt").unlink(), "holds no policy"),
        (lambda folder: (folder / "policy.pt").write_bytes(b"cut"), "policy.pt is damaged"),
        (lambda folder: shutil.copy(RELEASE / "format-1/dqn/policy.pt", folder), "another network"),
    ],
)
def test_a_folder_that_cannot_be_scored_gets_its_cause(headrace, folder, harm, message):
    harm(folder)
    status, out, err = headrace("eval [b]run")
    assert (bool(status), out) == (True, "")
    assert message in err


def test_a_runs_file_in_place_of_its_folder_gets_the_folders_name(headrace, folder):
    assert "Name the run's folder, [b]run." in headrace("eval [b]run/policy.pt").err


def test_a_released_dqn_keeps_its_settings_and_says_once_that_its_bonus_is_gone(headrace, project):
    folder = shutil.copytree(RELEASE / "format-2/dqn", project / "old")
    assert "novelty bonus, which is gone" in headrace("run --resume old").err
    saved = tomllib.loads((folder / "config.toml").read_text())
    assert (saved["tau"], saved["n_step"], saved["double"]) == (0.03, 3, True)
    status, _, err = headrace("run --resume old --total-steps 64")
    assert (status, "bonus" in err) == (0, False)


def test_a_loaded_policy_is_greedy_and_normalises_as_it_did_in_training():
    state = torch.get_rng_state()
    policy = hr.load_policy(RELEASE / "format-2/ppo-box")
    assert torch.equal(state, torch.get_rng_state())
    played = hr.sync.evaluate("Pendulum-v1", policy, 2, seed=0, exploration="random")
    assert played.mean_return == pytest.approx(-866.1, abs=0.02)  # As `headrace eval` gives.
    assert policy(np.zeros((5, 3))).shape == (5, 1)


@pytest.mark.parametrize("suffix", ["pt2", pytest.param("onnx", marks=pytest.mark.slow)])
@pytest.mark.parametrize("name", ["dqn", "ppo-box"])
def test_an_export_acts_as_the_policy_on_a_batch_of_any_size(headrace, project, name, suffix):
    folder = RELEASE / "format-2" / name
    status, _, err = headrace(f"export {folder} a.{suffix}")
    assert status == 0, err
    for size in (1, 3, 50):
        observations = torch.randn(size, 4 if name == "dqn" else 3)
        if suffix == "pt2":
            actions = torch.export.load("a.pt2").module()(observations)
        else:
            session = pytest.importorskip("onnxruntime").InferenceSession("a.onnx")
            actions = torch.tensor(session.run(None, {"observations": observations.numpy()})[0])
        torch.testing.assert_close(actions, hr.load_policy(folder)(observations))
    assert "--overwrite" in headrace(f"export {folder} a.{suffix}").err


@pytest.mark.parametrize("env", ["lab:Masked", "Blackjack-v1"])
def test_an_export_takes_a_mask_or_a_tuple(headrace, env):
    assert not headrace(f"run --runtime inline --env {env} --total-steps 1 --run-dir a").status
    status, _, err = headrace("export a a.pt2")
    assert status == 0, err
    exported, zeros = torch.export.load("a.pt2").module(), torch.zeros(2, dtype=torch.int64)
    if env == "lab:Masked":
        assert exported(zeros, torch.eye(3, dtype=torch.int8)[1:]).tolist() == [1, 2]
    else:
        assert torch.equal(exported((zeros,) * 3), hr.load_policy("a")((zeros,) * 3))

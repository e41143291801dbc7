"""`headrace eval`."""

import json
import shutil
import tomllib
from pathlib import Path

import imageio_ffmpeg
import pytest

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


def test_a_released_dqn_keeps_its_settings_and_says_once_that_its_bonus_is_gone(headrace, project):
    folder = shutil.copytree(RELEASE / "format-2/dqn", project / "old")
    assert "novelty bonus, which is gone" in headrace("run --resume old").err
    saved = tomllib.loads((folder / "config.toml").read_text())
    assert (saved["tau"], saved["n_step"], "novelty" in saved) == (0.03, 3, False)
    status, _, err = headrace("run --resume old --total-steps 64")
    assert (status, "bonus" in err) == (0, False)

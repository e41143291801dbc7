"""LeRobot's and robomimic's datasets. LeRobot itself wrote and sampled the one in `written`."""

import json
import shutil
from pathlib import Path

import h5py
import numpy as np
import pyarrow.parquet as pq
import pytest
import torch

import headrace as hr
from tests.buffers import assert_same, buffer
from tests.datasets import IDS, LENGTHS, LIMIT, as_collected, assert_rows, episodes, loaded, stored

LEROBOT = Path(__file__).with_name("written") / "lerobot"
VIDEO = "videos/observation.images.top/chunk-000/file-001.mp4"
TOP, STATE = ("observation", "images", "top"), ("observation", "state")


@pytest.fixture(scope="module")
def theirs():
    """What `LeRobotDataset` gives for each frame, with `delta_timestamps`."""
    with np.load(LEROBOT.with_name("lerobot-samples.npz")) as samples:
        return dict(samples)


@pytest.fixture
def copy(tmp_path):
    return shutil.copytree(LEROBOT, tmp_path / "arm")


def assert_same_images(ours, theirs):
    """LeRobot puts channels first. Builds of FFmpeg round colours differently."""
    assert ours.dtype == torch.uint8
    np.testing.assert_allclose(ours.movedim(-1, -3).int(), theirs, atol=2)


@pytest.mark.parametrize("rows", [3, 1000])
async def test_lerobots_frames_become_rows(rows, theirs, monkeypatch):
    monkeypatch.setattr("headrace.datasets.steps._CHUNK_ROWS", rows)
    monkeypatch.setattr("headrace.datasets.load._KEPT_BYTES", 0)
    ours = await loaded(LEROBOT, keys={"timestamp": "time"})
    assert_same_images(ours[TOP], theirs["observation.images.top"][:, -1])
    wrist = ours["observation", "images", "wrist"].movedim(-1, 1)
    assert np.array_equal(wrist, theirs["observation.images.wrist"])
    assert np.array_equal(ours[STATE], theirs["observation.state"][:, -1])
    assert np.array_equal(ours["observation", "touch"], theirs["observation.touch"])
    assert np.array_equal(ours["action"], theirs["action"][:, 0])
    assert np.array_equal(ours["next", "reward"][:, 0], theirs["next.reward"])
    assert np.array_equal(ours["time"], theirs["timestamp"])
    assert np.array_equal(ours["is_init"][:, 0], theirs["frame_index"] == 0)
    assert torch.equal(ours["next", "done"], ours["is_init"].roll(-1))
    assert ("next", "observation") not in ours
    assert list(ours["task"]) == theirs["task"].tolist()


@pytest.mark.parametrize("options", [{}, {"shards": 2, "compress": True}], ids=["plain", "packed"])
async def test_offsets_give_the_batches_of_lerobots_delta_timestamps(options, theirs):
    offsets = {TOP: [-1, 0], STATE: [-2, 0], "action": range(4)}
    async with buffer(64, **options) as replay:
        await replay.load(LEROBOT)
        ours = await replay.get((await stored(replay))["index"], offsets=offsets)
    assert_same_images(ours[TOP], theirs["observation.images.top"])
    assert np.array_equal(ours[STATE], theirs["observation.state"])
    assert np.array_equal(ours["action"], theirs["action"])
    for key in (TOP, STATE, ("action",)):
        assert np.array_equal(ours["is_pad", *key], theirs[".".join(key) + "_is_pad"])
    assert list(ours["task"]) == theirs["task"].tolist()


async def test_next_observations_come_from_the_following_frames_when_wanted():
    options = {"keys": {"observation.images": None}}
    with pytest.raises(hr.DatasetError, match=r"'next.done' shows.*max_episode_steps="):
        await loaded(LEROBOT, next_observations=True, **options)
    rows = await loaded(LEROBOT, next_observations=True, max_episode_steps=9, **options)
    ended = rows["next", "terminated"][:, 0]
    assert rows[STATE][ended].tolist() == [[0, 6], [1, 3], [3, 1]]
    assert rows[STATE][rows["next", "truncated"][:, 0]].tolist() == [[2, 7]]  # It had 9 frames.
    assert torch.equal(rows["next", *STATE][~ended], rows[STATE][~ended] + torch.tensor([0, 1]))
    compact = await loaded(LEROBOT, {"compact": True}, max_episode_steps=9, **options)
    assert_same(compact, rows, but=IDS)


async def test_a_split_of_lerobots_episodes_loads_alone(copy, theirs):
    info = json.loads((copy / "meta/info.json").read_text())
    (copy / "meta/info.json").write_text(json.dumps(info | {"splits": {"test": "1:3"}}))
    rows = await loaded(copy, split="test")
    assert_same_images(rows[TOP], theirs["observation.images.top"][7:20, -1])
    with pytest.raises(hr.DatasetError, match=r"no split 'train'.*'test'"):
        await loaded(copy, split="train")


def cut_off(path):
    path.write_bytes(path.read_bytes()[:-150])


def overwritten(path):
    data = path.read_bytes()
    start = data.index(b"mdat") + 4
    path.write_bytes(data[:start] + b"\xff" * (len(data) - start))


def less_one_row(path):
    table = pq.read_table(path)
    pq.write_table(table.take([row for row in range(len(table)) if row != 1]), path)


STEPS = "data/chunk-000/file-001.parquet"
HARM = {
    "no video": (VIDEO, Path.unlink, f"{VIDEO} is missing"),
    "short video": (VIDEO, cut_off, f"{VIDEO}' has no whole frame"),
    "noise in a video": (VIDEO, overwritten, f"{VIDEO}' has no whole frame"),
    "text for a video": (VIDEO, lambda path: path.write_text("version 1"), VIDEO),
    "no steps": (STEPS, Path.unlink, f"{STEPS} is missing"),
    "short steps": (STEPS, cut_off, f"{STEPS} can't be read"),
    "a lost step": (STEPS, less_one_row, "9 frames of episode 2"),
    "lost episodes": ("meta/episodes/chunk-000/file-001.parquet", Path.unlink, "4 episodes.*2"),
    "v2.1": (
        "meta/info.json",
        lambda path: path.write_text('{"codebase_version": "v2.1"}'),
        "v2.1.*convert_dataset_v21_to_v30",
    ),
}


@pytest.mark.parametrize("harm", HARM)
async def test_a_damaged_file_is_named_and_leaves_the_buffer_as_it_was(harm, copy):
    name, spoil, message = HARM[harm]
    async with buffer(100) as replay:
        await replay.load(copy)
        before = await stored(replay)
        spoil(copy / name)
        with pytest.raises(hr.DatasetError, match=message):
            await replay.load(copy)
        assert torch.equal((await stored(replay))["index"], before["index"])


async def test_a_camera_that_is_left_out_needs_no_video(copy):
    shutil.rmtree(copy / "videos")
    assert len(await loaded(copy, keys={"observation.images.top": None})) == 22


def save_robomimic(path, arrays, *absent):
    """As robomimic does, it sets `dones` at every step at which the task is solved."""
    with h5py.File(path, "w") as file:
        for number in range(len(LENGTHS)):
            steps = {
                name: array[arrays["observations"][:, 0] == number]
                for name, array in arrays.items()
            }
            demo = {
                "obs/state": steps["observations"],
                "next_obs/state": steps["next_observations"],
                "actions": steps["actions"],
                "rewards": np.float64(steps["rewards"]),
                "dones": np.int64(steps["terminals"] | np.roll(steps["terminals"], -1)),
                "states": steps["observations"] * 2,
            }
            for name in demo.keys() - absent:
                file[f"data/demo_{3 * number}/{name}"] = demo[name]
        file["mask/valid"] = np.array(["demo_12", "demo_3"], "S")
    return path


def unnested(rows):
    for key in (("observation",), ("next", "observation")):
        if key in rows.keys(include_nested=True):
            rows[key] = rows.pop(key)["state"]
    return rows


async def test_robomimics_demonstrations_load_in_order(tmp_path):
    path = save_robomimic(tmp_path / "demos.hdf5", arrays := episodes())
    assert_rows(unnested(await loaded(path)), arrays)
    assert_rows(unnested(await loaded(path, max_episode_steps=LIMIT)), arrays)
    valid = await loaded(path, split="valid")
    assert valid[STATE][:, 0].tolist() == [1] * 8 + [4] * 3
    assert ("next", "observation") not in await loaded(path, next_observations=False)
    with pytest.raises(hr.DatasetError, match=r"no split 'test'.*'valid'"):
        await loaded(path, split="test")


async def test_demonstrations_keep_every_action_without_rewards_or_next_observations(tmp_path):
    path = save_robomimic(tmp_path / "demos", arrays := episodes(), "next_obs/state", "rewards")
    expected = as_collected(arrays).exclude(("next", "observation"), ("next", "reward"))
    assert_same(unnested(await loaded(path)), expected, but=IDS)


async def test_other_formats_refuse_a_split():
    with pytest.raises(hr.DatasetError, match="Leave split= out"):
        await loaded(LEROBOT.with_name("imitation"), split="train")

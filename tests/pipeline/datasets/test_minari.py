"""Datasets that Minari's own collector writes load, and Minari opens what is exported."""

import asyncio
import fcntl
import json
import os
import resource
import signal
import tempfile

import gymnasium as gym
import h5py
import minari
import numpy as np
import pytest
import torch
from gymnasium import spaces
from hypothesis import given, settings
from hypothesis import strategies as st

import headrace as hr
from headrace.actors.replay.client import Client
from headrace.datasets.minari import leaves
from headrace.datasets.minari_writer import MinariWriter
from tests.buffers import assert_same, buffer, steps
from tests.datasets import IDS, assert_rows, episodes, loaded, save_npz, stored
from tests.envs import Counter, assert_transitions

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")  # Minari asks for an author.

COUNT = Counter.observation_space
SHOWN = {
    "box": (COUNT, lambda seen: seen),
    "dict": (
        spaces.Dict(a=spaces.Box(0, 99, (3,), np.float64), b=spaces.Dict(c=spaces.Discrete(9))),
        lambda seen: {"a": seen / 3, "b": {"c": int(seen[2])}},
    ),
    "tuple": (
        spaces.Tuple([spaces.Discrete(9), spaces.MultiBinary(3), spaces.MultiDiscrete([9, 9])]),
        lambda seen: (int(seen[2]), np.int8(seen % 2), seen[1:]),
    ),
    "image": (  # JPEG keeps a plain grey exactly.
        spaces.Box(0, 255, (32, 40, 3), np.uint8),
        lambda seen: np.full((32, 40, 3), 20 * seen[2] + seen[1], np.uint8),
    ),
}


class Shown(gym.ObservationWrapper):
    def __init__(self, space, show):
        super().__init__(Counter(5))
        self.observation_space, self.observation = space, show

    def reset(self, **options):
        return super().reset(seed=0)[0], {"time": 0}


@pytest.fixture(autouse=True)
def root(tmp_path, monkeypatch):
    monkeypatch.setenv("MINARI_DATASETS_PATH", str(tmp_path / "datasets"))


def record(env, tmp_path, count=12, **options):
    """Two episodes, and two steps of a third."""
    collector = minari.DataCollector(env, **options)
    collector.reset()
    for _ in range(count):
        if collector.step(1)[2]:
            collector.reset()
    collector.create_dataset("recorded-v0")
    collector.close()
    return tmp_path / "datasets/recorded-v0"


def collecting(env, total_steps, envs=1, **options):
    return hr.Pipeline(
        env,
        policy=lambda seen: torch.ones(envs, dtype=torch.long),
        buffer=buffer(1000, **options),
        num_collectors=1,
        envs_per_collector=envs,
        rollout_length=4,
        total_steps=total_steps,
    )


@pytest.mark.parametrize("data_format", ["hdf5", "arrow", "parquet"])
@pytest.mark.parametrize("kind", SHOWN)
async def test_minaris_collector_gives_the_rows_that_ours_does(kind, data_format, tmp_path):
    rows = await loaded(record(Shown(*SHOWN[kind]), tmp_path, data_format=data_format))
    async with collecting(lambda: Shown(*SHOWN[kind]), 12) as pipe:
        await pipe.join(30)
        collected = await stored(pipe)
    collected["next", "truncated"][-1] = collected["next", "done"][-1] = True
    assert_same(rows, collected, but=(*IDS, "policy_version"))


async def test_a_dataset_loads_by_any_of_its_paths_and_in_any_chunks(tmp_path, monkeypatch):
    path = record(Shown(*SHOWN["image"]), tmp_path, jpeg_encoding=False)
    rows = await loaded(path)
    monkeypatch.setattr("headrace.datasets.steps._CHUNK_ROWS", 2)
    for other in (path / "data", path / "data/main_data.hdf5"):
        assert_same(await loaded(other), rows)


async def test_text_is_loaded_and_infos_are_when_named(tmp_path):
    space = spaces.Dict(count=COUNT, mission=spaces.Text(9))
    env = Shown(space, lambda seen: {"count": seen, "mission": "go"})
    path = record(env, tmp_path, record_infos=True)
    rows = await loaded(path, keys={"infos/time": ("next", "info", "time")})
    assert (
        list(rows["observation", "mission"])
        == list(rows["next", "observation", "mission"])
        == ["go"] * 12
    )
    assert torch.equal(rows["next", "info", "time"], rows["next", "observation", "count"][:, 2])


async def test_infos_without_a_row_for_the_reset_follow_their_steps(tmp_path):
    path = record(Shown(*SHOWN["box"]), tmp_path)
    with h5py.File(path / "data/main_data.hdf5", "a") as file:
        for episode in file.values():
            episode["infos/time"] = episode["observations"][1:, 2]
    rows = await loaded(path, keys={"infos/time": ("next", "time")})
    assert torch.equal(rows["next", "time"], rows["next", "observation"][:, 2])
    with pytest.raises(hr.DatasetError, match=r"'infos/time' has no row for the reset"):
        await loaded(path, keys={"infos/time": "time"})
    with h5py.File(path / "data/main_data.hdf5", "a") as file:
        del file["episode_1/infos/time"]
    with pytest.raises(hr.DatasetError, match=r"it has no 'episode_1/infos/time'"):
        await loaded(path, keys={"infos/time": ("next", "time")})
    with pytest.raises(hr.DatasetError, match="longer than max_episode_steps=4"):
        await loaded(path, max_episode_steps=4)


async def test_a_bad_episode_is_named_and_nothing_is_written(tmp_path):
    path = record(Shown(*SHOWN["box"]), tmp_path)
    async with buffer(12) as replay:
        for rewards, fault in (
            ([1, np.nan], "'episode_2/rewards' has nan in row 1"),
            ([1.0], "'episode_2/.*' has . rows, but needs"),
            ([[1.0, 2.0]] * 2, "'episode_2/rewards' differ in shape"),
        ):
            with h5py.File(path / "data/main_data.hdf5", "a") as file:
                del file["episode_2/rewards"]
                file["episode_2/rewards"] = rewards
            with pytest.raises(hr.DatasetError, match=fault):
                await replay.load(path)
        alone = (path / "data/main_data.hdf5").rename(tmp_path / "alone")
        with pytest.raises(hr.DatasetError, match=r"metadata\.json must lie beside"):
            await replay.load(alone)
        with pytest.raises(hr.DatasetError, match=r"main_data\.hdf5 is missing"):
            await replay.load(path)
        assert (await replay.stats()).inserted == 0


@pytest.mark.parametrize("declared", [False, True])
@pytest.mark.parametrize("kind", SHOWN)
async def test_minari_opens_an_export_as_it_does_its_own(kind, declared, tmp_path):
    env = Shown(*SHOWN[kind])
    record(Shown(*SHOWN[kind]), tmp_path)
    async with collecting(lambda: Shown(*SHOWN[kind]), 12) as pipe:
        await pipe.join(30)
        assert await pipe.export(tmp_path / "datasets/ours-v3", env=env if declared else None) == 12
    ours, theirs = minari.load_dataset("ours-v3"), minari.load_dataset("recorded-v0")
    assert (ours.spec.dataset_id, ours.total_episodes, ours.total_steps) == ("ours-v3", 3, 12)
    assert (ours.observation_space == env.observation_space) >= declared
    assert type(ours.observation_space) is type(env.observation_space)
    for one, other in zip(ours, theirs, strict=True):
        assert f"total_steps={len(one)}" in repr(one)
        assert one.terminations.dtype == one.truncations.dtype == bool
        for name in ("observations", "actions", "rewards", "terminations", "truncations"):
            wanted = dict(leaves(getattr(other, name)))
            for key, array in leaves(getattr(one, name)):
                np.testing.assert_allclose(array, wanted.pop(key), rtol=1e-6)
            assert not wanted


async def test_an_export_with_an_env_id_can_make_the_env_again(tmp_path):
    async with collecting("CartPole-v1", 8) as pipe:
        await pipe.join(30)
        with pytest.raises(hr.SchemaError, match=r"'observation' is float32 \[4\].*\[3\]"):
            await pipe.export(tmp_path / "my run", env="Pendulum-v1")
        with pytest.raises(hr.OptionError, match="Minari would list none"):
            await pipe.export(tmp_path / "datasets/my run", env="CartPole-v1")
        await pipe.export(tmp_path / "my run", env="CartPole-v1")
    exported = minari.MinariDataset(tmp_path / "my run/data")
    assert exported.recover_environment().spec.id == "CartPole-v1"
    assert exported.spec.dataset_id == "my_run-v0"


@pytest.mark.parametrize("maker", [Counter, lambda: Counter()], ids=["class", "lambda"])
async def test_an_env_that_is_registered_as_code_gives_its_spaces(maker, tmp_path, monkeypatch):
    monkeypatch.setitem(gym.registry, "Own-v0", gym.envs.registration.EnvSpec("Own-v0", maker))
    async with collecting("Own-v0", 8) as pipe:
        await pipe.join(30)
        await pipe.export(tmp_path / "out", env="Own-v0")
    exported = minari.MinariDataset(tmp_path / "out/data")
    assert exported.action_space == Counter.action_space
    if maker is Counter:
        assert isinstance(exported.recover_environment().unwrapped, Counter)


@settings(max_examples=25)
@given(
    lengths=st.lists(st.integers(1, 6), min_size=1, max_size=3),
    count=st.integers(1, 14),
    capacity=st.integers(6, 40),
    shards=st.integers(1, 2),
    rows=st.integers(1, 9),
)
def test_an_export_loads_as_the_rows_that_it_was_made_of(lengths, count, capacity, shards, rows):
    """Episodes that lack their first steps, or their last, come back as such."""

    async def in_order(replay):
        held = torch.cat([batch async for batch in replay.rows()])
        return held[(held["observation"].long() @ torch.tensor([10_000, 100, 1])).argsort()]

    async def round_trip(path):
        async with buffer(capacity, shards=shards) as replay, buffer(99) as again:
            for start in range(count):
                envs = [steps(start, start + 1, env=e, length=n) for e, n in enumerate(lengths)]
                await replay.extend(torch.stack(envs))
            assert await replay.export(path) == await again.load(path)
            assert_same(await in_order(again), await in_order(replay), but=IDS)

    with tempfile.TemporaryDirectory() as folder, pytest.MonkeyPatch.context() as patch:
        patch.setattr("headrace.datasets.steps._CHUNK_ROWS", rows)
        asyncio.run(round_trip(f"{folder}/out"))


async def test_an_export_removes_what_a_killed_one_left_but_not_a_living_ones(tmp_path):
    killed, living = (tmp_path / f".headrace-{digit * 16}.partial" for digit in "01")
    for folder in (killed, living):
        (folder / "data").mkdir(parents=True)
    fcntl.flock(descriptor := os.open(living, os.O_RDONLY), fcntl.LOCK_EX)
    async with buffer(8) as replay:
        await replay.extend(steps(0, 4))
        await replay.export(tmp_path / "out")
    os.close(descriptor)
    assert sorted(tmp_path.iterdir()) == [living, tmp_path / "out"]


@pytest.mark.parametrize("rows", [2, 7, 1000])
async def test_interleaved_episodes_are_exported_whole(rows, tmp_path, monkeypatch):
    monkeypatch.setattr("headrace.datasets.steps._CHUNK_ROWS", rows)
    async with collecting(lambda: Counter(5), 48, envs=4, shards=2) as pipe:
        await pipe.join(30)
        await pipe.export(tmp_path / "out")
    exported = minari.MinariDataset(tmp_path / "out/data")
    assert sorted(map(len, exported)) == [2] * 4 + [5] * 8
    for episode in exported:
        assert episode.observations[:, 2].tolist() == list(range(len(episode) + 1))
        assert len(np.unique(episode.observations[:, :2], axis=0)) == 1
        ends = [False] * (len(episode) - 1) + [True]
        assert (episode.terminations if len(episode) == 5 else episode.truncations).tolist() == ends
        assert (episode.terminations ^ episode.truncations).tolist() == ends
    counted = [each["total_steps"] for each in exported.storage.get_episode_metadata(range(12))]
    assert counted == list(map(len, exported))


@pytest.mark.parametrize("rows", [3, 1000])
async def test_an_episode_is_cut_where_a_step_is_missing(rows, tmp_path, monkeypatch):
    monkeypatch.setattr("headrace.datasets.steps._CHUNK_ROWS", rows)
    async with buffer(100) as replay:
        await replay.extend(steps(0, 9, length=9)[[0, 1, 2, 4, 5, 7, 8]])
        await replay.export(tmp_path / "out")
    times = [e.observations[:, 2].tolist() for e in minari.MinariDataset(tmp_path / "out/data")]
    assert times == [[0, 1, 2, 3], [4, 5, 6], [7, 8, 9]]


async def test_rows_evicted_during_an_export_are_left_out(tmp_path, monkeypatch):
    monkeypatch.setattr("headrace.datasets.steps._CHUNK_ROWS", 4)
    read, reads = Client.get, []

    async def overtaken(*arguments):
        if len(reads) == 1:
            await replay.extend(steps(20, 26, length=10))
        reads.append(arguments)
        return await read(*arguments)

    monkeypatch.setattr(Client, "get", overtaken)
    async with buffer(20) as replay:
        await replay.extend(steps(0, 20, length=10))
        assert await replay.export(tmp_path / "out") == 18
    assert list(map(len, minari.MinariDataset(tmp_path / "out/data"))) == [4, 4, 10]


async def test_an_export_of_a_queue_has_its_unread_rows_and_takes_none(tmp_path):
    async with buffer(100, sampler=hr.Fifo()) as queue:
        await queue.extend(torch.stack([steps(0, 6, env=env, length=6) for env in (0, 1)], 1))
        await queue.sample(1, sequence_length=4, boundary="pad")
        assert await queue.export(tmp_path / "out") == (await queue.stats()).size == 8
    rows = await loaded(tmp_path / "out")
    assert rows["observation"][:, 2].tolist() == [0, 1, 2, 3, 4, 5, 4, 5]


async def test_an_export_replaces_nothing_but_an_empty_folder(tmp_path):
    arrays = episodes()
    async with buffer(100) as replay:
        with pytest.raises(hr.DatasetError, match="no rows"):
            await replay.export(tmp_path / "out")
        await replay.load(path := save_npz(tmp_path / "data", arrays))
        (tmp_path / "out").mkdir()
        await replay.export(tmp_path / "out")
        for taken in (tmp_path / "out", path):
            with pytest.raises(FileExistsError, match="replaces nothing"):
                await replay.export(taken)
        with pytest.raises(hr.DiskError, match="inside"):
            await replay.export(path / "inside")
    assert sorted(each.name for each in tmp_path.iterdir()) == ["data", "out"]
    assert json.loads((tmp_path / "out/data/metadata.json").read_text())["total_steps"] == 33
    assert_rows(await loaded(tmp_path / "out"), arrays)


async def test_an_export_that_is_cancelled_leaves_nothing(tmp_path, monkeypatch):
    monkeypatch.setattr("headrace.datasets.steps._CHUNK_ROWS", 4)
    loop, add = asyncio.get_running_loop(), MinariWriter.add

    def cancelling(self, arrays, **options):
        add(self, arrays, **options)
        loop.call_soon_threadsafe(task.cancel)

    monkeypatch.setattr(MinariWriter, "add", cancelling)
    async with buffer(100) as replay:
        await replay.extend(steps(0, 100, length=50))
        with pytest.raises(asyncio.CancelledError):
            await (task := asyncio.create_task(replay.export(tmp_path / "out")))
    assert not list(tmp_path.iterdir())


async def test_an_export_that_the_disk_refuses_leaves_nothing(tmp_path):
    async with buffer(100_000) as replay:
        await replay.extend(steps(0, 100_000, length=1000))
        limits = resource.getrlimit(resource.RLIMIT_FSIZE)
        handler = signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
        resource.setrlimit(resource.RLIMIT_FSIZE, (8_000_000, limits[1]))
        try:
            with pytest.raises(hr.DiskError, match="File too large"):
                await replay.export(tmp_path / "out")
        finally:
            resource.setrlimit(resource.RLIMIT_FSIZE, limits)
            signal.signal(signal.SIGXFSZ, handler)
        assert not list(tmp_path.iterdir())
        await replay.export(tmp_path / "out")
    async with buffer(100_000) as replay:
        await replay.load(tmp_path / "out")
        assert_transitions(await stored(replay), 1000)


@pytest.mark.parametrize(
    ("rows", "fault"),
    [
        (steps(0, 4).exclude("action"), "needs the key 'action'"),
        (steps(0, 4).exclude(("next", "observation")), r"\('next', 'observation'\)"),
        (steps(0, 4).set("action", torch.ones(4).bfloat16()), "bfloat16"),
    ],
)
async def test_rows_that_minari_cannot_hold_are_refused(rows, fault, tmp_path):
    async with buffer(8) as replay:
        await replay.extend(rows)
        with pytest.raises(hr.SchemaError, match=fault):
            await replay.export(tmp_path / "out")

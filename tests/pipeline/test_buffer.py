"""Writing rows and getting them back."""

import asyncio
import concurrent.futures
import sys
import threading
from pathlib import Path

import numpy as np
import pytest
import torch
from tensordict import TensorDict, lazy_stack

import headrace as hr
from tests.buffers import (
    assert_same,
    assert_whole,
    buffer,
    each_sampler,
    held,
    numbered,
    numbers_in,
    rollout,
    steps,
)
from tests.buffers import each_ring as each_ring
from tests.envs import Counter, assert_consecutive, assert_transitions


@pytest.mark.parametrize("shards", [1, 2])
@pytest.mark.parametrize("per_write", [1, 3, 10])
async def test_the_oldest_rows_are_evicted(shards, per_write):
    async with buffer(4, shards=shards) as replay:
        for rows in numbered(0, 10).split(per_write):
            await replay.extend(rows)
        stats = await replay.stats()
        assert (stats.size, stats.capacity, stats.inserted, stats.sampled) == (4, 4, 10, 0)
        assert await numbers_in(replay) == [6, 7, 8, 9]


async def test_a_capacity_that_does_not_divide_is_filled():
    async with buffer(11, shards=3) as replay:
        for row in numbered(0, 11):
            await replay.add(row)
        assert (await replay.stats()).shard_sizes == (4, 4, 3)
        assert await numbers_in(replay) == list(range(11))


async def test_shards_fill_evenly_after_a_clear_however_uneven_before():
    async with buffer(40, shards=2) as replay:
        await replay.extend(steps(0, 500))
        await replay.clear()
        for episode in steps(0, 40, length=2, env=1).split(2):
            await replay.extend(episode)
        assert (await replay.stats()).shard_sizes == (20, 20)


async def test_a_shard_that_had_one_long_episode_still_gets_new_rows():
    async with buffer(40, shards=2) as replay:
        await replay.extend(steps(0, 2, length=2, env=2))
        await replay.extend(steps(0, 900))
        for episode in steps(0, 80, length=2, env=1).split(2):
            await replay.extend(episode)
        assert set((await held(replay))["observation"][:, 0].tolist()) == {1}


@each_sampler
async def test_no_row_is_torn_while_a_small_ring_is_written_flat_out(sampler):
    stop = threading.Event()

    async def write(replay):
        first = 0
        while not stop.is_set():
            await replay.extend(numbered(first, first := first + 48))

    async with buffer(64, shards=2, sampler=sampler) as replay:
        writer = asyncio.ensure_future(asyncio.to_thread(asyncio.run, write(replay)))
        try:
            newest = set()
            while len(newest) < 15 and not writer.done():
                batch = await replay.sample(64, timeout=60)
                assert_whole(batch)
                newest.add(int(batch["n"].max()) // 48)
        finally:
            stop.set()
            await writer


async def test_writers_in_several_threads_lose_no_row():
    async def write(replay, first):
        for rows in numbered(first, first + 50).split(5):
            await replay.extend(rows)

    async with buffer(200, shards=2) as replay:
        with concurrent.futures.ThreadPoolExecutor(4) as pool:
            list(pool.map(asyncio.run, [write(replay, first) for first in range(0, 150, 50)]))
        assert await numbers_in(replay) == list(range(150))


async def test_a_sample_is_the_callers_to_keep():
    async with buffer(8) as replay:
        await replay.extend(numbered(0, 8))
        first, second = await replay.sample(8), await replay.sample(8)
        copy = first.clone()
        second.zero_()
        assert await numbers_in(replay) == list(range(8))
        await replay.extend(numbered(8, 16))
    assert_same(first, copy)


def ragged():
    members = list(numbered(4, 6).unbind(0))
    members[1]["deep", "wide"] = torch.zeros(3)
    return lazy_stack(members)


def one_member_lacks_a_key():
    return lazy_stack([numbered(4, 5)[0], numbered(5, 6)[0].exclude("n")])


REFUSED = {
    "missing key": (lambda: numbered(4, 6).exclude("n"), hr.MissingKeyError, "'n'"),
    "extra key": (lambda: numbered(4, 6, more=torch.ones(2)), hr.SchemaError, "'more'"),
    "other shape": (lambda: numbered(4, 6, n=torch.ones(2, 1).long()), hr.SchemaError, "'n'"),
    "lossy type": (lambda: numbered(4, 6, n=torch.ones(2) / 2), hr.SchemaError, "'n'"),
    "ragged members": (ragged, hr.SchemaError, "wide"),
    "member lacks a key": (one_member_lacks_a_key, hr.MissingKeyError, "'n'"),
    "string": (lambda: numbered(4, 6, n="text"), hr.SchemaError, "'n'"),
    "string array": (lambda: {"n": np.array(["a", "b"])}, hr.SchemaError, "'n'"),
    "unequal lengths": (lambda: {"n": np.ones(2), "m": np.ones(3)}, hr.SchemaError, "'m'"),
    "sparse": (lambda: {"n": torch.eye(2).to_sparse()}, hr.SchemaError, "'n'"),
    "reserved key": (lambda: numbered(4, 6, index=torch.ones(2)), hr.SchemaError, "'index'"),
    "three batch axes": (lambda: numbered(0, 8).reshape(2, 2, 2), hr.SchemaError, "batch_size"),
    "no mapping": (lambda: torch.ones(3), hr.SchemaError, "Tensor"),
}


@pytest.mark.parametrize("case", REFUSED)
async def test_a_refused_write_names_the_key_and_changes_nothing(case):
    make, error, name = REFUSED[case]
    async with buffer(4, shards=2) as replay:
        await replay.extend(numbered(0, 4))
        before = await replay.stats()
        with pytest.raises(error, match=name):
            await replay.extend(make())
        assert await replay.stats() == before
        assert await numbers_in(replay) == [0, 1, 2, 3]


async def test_zero_rows_are_accepted_and_fix_no_schema():
    async with buffer(4) as replay:
        await replay.extend(TensorDict({"other": torch.ones(0, 3)}, [0]))
        await replay.extend({"other": np.ones((0, 3))})
        await replay.extend(numbered(0, 2))
        assert await numbers_in(replay) == [0, 1]


def awkward():
    values = torch.arange(24.0).reshape(4, 6)
    return {
        "grad": values.clone().requires_grad_() * 2,
        "transposed": values.reshape(6, 4).T,
        "every other": values[:, ::2],
        "expanded": values[:1].expand(4, 6),
        "odd bytes": values[:, :3].byte(),
        "empty": values[:, :0],
        "flag": values[:, 0] > 7,
        **{
            str(dtype): values.to(dtype)
            for dtype in (torch.bfloat16, torch.half, torch.uint16, torch.cfloat, torch.double)
        },
    }


@pytest.mark.parametrize("lazy", [False, True])
async def test_awkward_tensors_come_back_to_the_bit_and_stay_untouched(lazy, tmp_path):
    rows = TensorDict(awkward(), [4])
    async with buffer(4, shards=2, sampler=hr.WithoutReplacement()) as replay:
        await replay.extend(lazy_stack(list(rows.unbind(0))) if lazy else rows)
        assert_same(await held(replay), rows, but=["index"])
        await replay.save(tmp_path / "saved")
        await replay.restore(tmp_path / "saved")
        assert_same(await held(replay), rows, but=["index"])
    assert_same(rows, TensorDict(awkward(), [4]))
    assert rows["grad"].requires_grad


async def test_numpy_arrays_in_a_dict_are_accepted_and_narrow_types_widen():
    frozen = np.arange(3)
    frozen.flags.writeable = False
    async with buffer(8) as replay:
        await replay.extend({"a": frozen, "b": {"c": np.arange(3.0)[::-1]}})
        await replay.extend({"a": np.int32([3]), ("b", "c"): np.array([7], ">f4")})
        await replay.add({"a": 4, "b": {"c": 0.5}})
        rows = await held(replay)
    assert rows["a"].tolist() == [0, 1, 2, 3, 4]
    assert rows["b", "c"].tolist() == [2, 1, 0, 7, 0.5]


def stacked(data, dim):
    return lazy_stack([member.clone() for member in data.unbind(dim)], dim)


LAZY = {
    "along envs": lambda data: stacked(data, 0),
    "along time": lambda data: stacked(data, 1),
    "of views": lambda data: lazy_stack(list(data.unbind(1)), 1),
    "envs of time": lambda data: lazy_stack([stacked(env, 0) for env in data.unbind(0)], 0),
    "time of envs": lambda data: lazy_stack([stacked(step, 0) for step in data.unbind(1)], 1),
    "some lazy": lambda data: lazy_stack([stacked(data[0], 0), *data[1:].unbind(0)], 0),
    "lazy branch": lambda data: data.exclude("next").set("next", stacked(data["next"], 1)),
    "rows": lambda data: stacked(data.reshape(-1), 0),
}


@pytest.mark.parametrize("form", LAZY)
async def test_a_lazy_stack_is_stored_as_its_dense_twin_across_the_rings_end(form):
    async with buffer(38, shards=2) as lazy, buffer(38, shards=2) as dense:
        for first in range(0, 20, 5):
            data = rollout(3, first, first + 5, length=7)
            await lazy.extend(LAZY[form](data))
            await dense.extend(data.reshape(-1) if form == "rows" else data)
        assert_same(await held(lazy), await held(dense))
        windows = await held(lazy, sequence_length=3)
    assert_transitions(windows, 7)
    assert_consecutive(windows)


async def test_store_keys_narrows_the_schema_but_episodes_still_link():
    async with buffer(32, store_keys=["observation", ("next", "observation")]) as replay:
        await replay.extend(steps(0, 8, length=4))
        await replay.extend(steps(8, 12, length=4).set("more", torch.ones(4)))
        windows = await held(replay, sequence_length=4)
        with pytest.raises(hr.MissingKeyError, match=r"store_keys.*'observation'"):
            await replay.extend(numbered(0, 2))
    assert set(windows.keys(True, True)) == {"observation", ("next", "observation"), "index"}
    assert len(windows) == 3
    assert_consecutive(windows)


@each_sampler
async def test_clear_drops_every_row_and_reuses_no_index(sampler):
    async with buffer(8, shards=2, sampler=sampler) as replay:
        await replay.clear()
        await replay.extend(numbered(0, 6))
        before = await held(replay)
        await replay.clear()
        assert (await replay.stats()).size == 0
        with pytest.raises(hr.StallError, match="holds 0"):
            await replay.sample(1, timeout=0)
        await replay.extend(numbered(6, 9))
        after = await held(replay)
    assert sorted(after["n"].tolist()) == [6, 7, 8]
    assert not set(before["index"].tolist()) & set(after["index"].tolist())


async def test_a_transform_runs_on_each_batch_and_a_factory_runs_once():
    made = []

    def factory():
        made.append(1)
        return lambda batch: batch["n"] + 100

    async with buffer(4, transform_factory=factory) as replay:
        await replay.extend(numbered(1, 2))
        assert (await replay.sample(2)).tolist() == [101, 101]
        assert (await anext(replay.batches(1))).tolist() == [101]
    assert made == [1]
    async with buffer(4, transform=lambda batch: None) as replay:
        await replay.extend(numbered(1, 2))
        with pytest.raises(hr.OptionError, match="returned None"):
            await replay.sample(1)


async def test_offline_rows_mix_with_collected_ones():
    lacking = "collector", "is_init", ("next", "done"), ("next", "truncated")
    async with buffer(400, shards=2) as replay:
        await replay.extend(rollout(2, 0, 6, length=3).exclude(*lacking))
        options = {"num_collectors": 1, "envs_per_collector": 2, "rollout_length": 6}
        async with hr.Pipeline(Counter, buffer=replay, total_steps=24, **options) as pipe:
            await pipe.join()
        await replay.extend(rollout(1, 0, 3, length=3).exclude(*lacking))
        episodes = await held(replay, sequence_length=3)
    assert_transitions(episodes, 3)
    assert_consecutive(episodes)
    ids = episodes["collector", "traj_ids"]
    assert len(episodes) == len(ids.unique()) == 4 + 8 + 1
    assert (ids[:, 0] < 0).sum() == 5


async def test_a_seed_fixes_the_samples_and_the_global_random_state_is_left_alone():
    async def draw(seed):
        async with buffer(100, shards=2, seed=seed) as replay:
            await replay.extend(numbered(0, 100))
            return (await replay.sample(32))["n"].tolist()

    before = torch.get_rng_state(), np.random.get_state()[1].copy()
    assert await draw(1) == await draw(1) != await draw(2)
    assert torch.equal(before[0], torch.get_rng_state())
    assert (before[1] == np.random.get_state()[1]).all()


async def test_a_warm_sample_runs_code_in_at_most_ten_files():
    async def files_of_a_sample():
        files = set()
        sys.setprofile(lambda frame, *_: files.add(frame.f_code.co_filename))
        try:
            await replay.sample(4)
        finally:
            sys.setprofile(None)
        return {file for file in files if file.startswith(source) and file != __file__}

    source = str(Path(hr.__file__).parents[1])
    async with hr.ReplayBuffer(8, runtime=hr.Inline()) as replay:
        await replay.extend(numbered(0, 8))
        counts = [len(await files_of_a_sample()) for _ in range(200)]
        assert replay._service.client.config.spec.devices or 0 < min(counts) <= 10

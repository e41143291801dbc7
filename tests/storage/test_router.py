"""Every shard fills, and no link is made up on the way."""

import itertools

import gymnasium as gym
import pytest
import torch

import headrace as hr
from tests.buffers import all_rows, buffer, held, rollout, steps
from tests.collecting import small
from tests.envs import Counter, assert_consecutive

ENDLESS = 10**9


async def _assert_full_of_true_windows(replay, shards):
    stats = await replay.stats()
    assert stats.shard_sizes == (stats.capacity // shards,) * shards
    rows = await held(replay, n_step=5, gamma=1.0)
    spans = rows["next", "observation"] - rows["observation"]
    assert not spans[:, :2].any()
    assert spans[:, 2].tolist() == rows["steps_to_next_obs"][:, 0].tolist()
    assert len(rows["observation"].unique(dim=0)) == stats.capacity
    assert (spans[:, 2] == 5).float().mean() > 0.5, "Most rows still have a whole window."
    assert_consecutive(await replay.sample(500, sequence_length=5, boundary="cross", timeout=0))


@pytest.mark.parametrize(("collectors", "envs", "shards"), [(1, 1, 4), (1, 3, 4), (2, 1, 5)])
async def test_envs_whose_episodes_never_end_fill_every_shard(collectors, envs, shards):
    replay = buffer(100 * shards, shards=shards, min_size=100 * shards)
    options = {"num_collectors": collectors, "envs_per_collector": envs, "buffer": replay}
    async with small(lambda: Counter(ENDLESS), total_steps=1440, **options) as pipe:
        await pipe.join()
        await _assert_full_of_true_windows(replay, shards)


@pytest.mark.parametrize("size", [1, 30, 250, 1500])
@pytest.mark.parametrize("layout", ["flat", "timed", "timed without ids"])
async def test_one_endless_episode_of_a_users_fills_every_shard(layout, size):
    rows = steps(0, 1500, length=ENDLESS)
    rows = rows if layout == "flat" else rows.unsqueeze(0)
    if "without" in layout:
        rows, size = rows.exclude("collector"), max(size, 30)
    async with buffer(400, shards=4) as replay:
        for some in rows.split(size, -1):
            await replay.extend(some)
        await _assert_full_of_true_windows(replay, 4)


@pytest.mark.parametrize(("envs", "shards"), [(2, 1), (2, 2), (1, 3)])
@pytest.mark.parametrize("gap", ["dropped", "flattened", "cut"])
async def test_no_window_spans_a_rollout_that_went_another_way(gap, envs, shards):
    numbers = itertools.count()

    def postprocess(rollout):
        if next(numbers) % 3 < 2:
            return rollout
        return {"dropped": rollout[:0], "flattened": rollout.flatten(), "cut": rollout[:, 1:]}[gap]

    options = {"num_collectors": 1, "envs_per_collector": envs, "postprocess": postprocess}
    replay = buffer(3000, shards=shards)
    async with small(lambda: Counter(ENDLESS), buffer=replay, total_steps=192, **options) as pipe:
        await pipe.join()
        for boundary in ("strict", "cross"):
            assert_consecutive(await pipe.sample(500, sequence_length=9, boundary=boundary))
        with pytest.raises(hr.FinishedError):
            await pipe.sample(1, sequence_length=17)


async def _crossings(replay):
    """The pairs of envs that a window joins at an episode's end."""
    pairs = await held(replay, sequence_length=2, boundary="cross")
    return set(map(tuple, pairs["observation"][pairs["next", "done"][:, 0, 0], :, 0].tolist()))


@pytest.mark.parametrize("same_envs", [False, True])
@pytest.mark.parametrize("flat", [False, True])
async def test_a_later_write_goes_on_from_a_finished_episode_only_if_told(flat, same_envs):
    async with buffer(100) as replay:
        for turn in range(4):
            rows = steps(4 * turn, 4 * turn + 4, env=0 if same_envs else turn % 2, length=4)
            if flat:
                rows["collector", "traj_ids"].zero_()
            await replay.extend(rows if flat else rows[None], same_envs=same_envs)
        assert await _crossings(replay) == ({(0, 0)} if same_envs else set())


@pytest.mark.parametrize("swapped", [False, True])
async def test_ids_that_go_on_in_their_rows_show_that_the_envs_are_the_same(swapped):
    rows = torch.stack([steps(0, 8, env=0, length=4), steps(0, 8, env=1)])
    async with buffer(100) as replay:
        await replay.extend(rows[:, :4])
        await replay.extend(rows[[1, 0] if swapped else [0, 1], 4:])
        assert await _crossings(replay) == (set() if swapped else {(0, 0)})


@pytest.mark.parametrize("ids", [False, True])
@pytest.mark.parametrize("size", [4, 8])
async def test_no_window_spans_a_reset_that_only_is_init_shows(ids, size):
    rows = rollout(1, 0, 8, length=4).exclude(*[("next", k) for k in ("terminated", "truncated")])
    rows["next", "done"].zero_(), rows["collector", "traj_ids"].zero_()
    async with buffer(100) as replay:
        for some in (rows if ids else rows.exclude("collector")).split(size, 1):
            await replay.extend(some)
        seen = (await held(replay, sequence_length=2))["observation"]
    assert sorted(seen[:, 0, 2].tolist()) == [0, 0, 1, 1, 2, 2]


@pytest.mark.parametrize("size", [20, 25])
async def test_an_episode_counts_as_whole_only_where_its_start_is_known(size):
    rows = rollout(1, 0, 100, length=10).exclude("collector", "is_init")
    async with buffer(100) as replay:
        for some in rows.split(size, 1):
            await replay.extend(some)
        stored = await all_rows(replay)
        assert not stored["observation"][stored["is_init"][:, 0], 2].any()
        if size % 10:
            with pytest.raises(hr.OptionError, match=r"traj_ids.*is_init"):
                await replay.sample(1, sequence_length=10, boundary="episode")
        else:
            assert len(await held(replay, sequence_length=10, boundary="episode")) == 10


async def test_a_priority_that_the_buffer_has_no_use_for_is_refused_and_not_dropped():
    async with buffer(8) as replay:
        await replay.extend({"x": torch.ones(2)})
        with pytest.raises(hr.SchemaError, match="'priority' is not in the buffer's schema"):
            await replay.extend({"x": torch.ones(2), "priority": torch.ones(2)})


async def test_a_rollout_of_nothing_but_resets_leaves_the_rows_linked():
    def make():
        return gym.vector.SyncVectorEnv([lambda: Counter(3)])  # It resets in a step of its own.

    options = {"num_collectors": 1, "envs_per_collector": 1, "rollout_length": 1}
    async with small(make, buffer=buffer(100), total_steps=12, **options) as pipe:
        await pipe.join()
        batch = await pipe.sample(200, n_step=3, gamma=1.0)
    assert batch["steps_to_next_obs"].unique().tolist() == [1, 2, 3]

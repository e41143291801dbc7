"""Every shard fills, and no link is made up on the way."""

import itertools

import pytest

import headrace as hr
from tests.buffers import buffer, held, steps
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

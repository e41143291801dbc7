"""Whole episodes, later rows and hindsight."""

import numpy as np
import pytest
import torch

import headrace as hr
from tests.buffers import (
    all_rows,
    assert_distributed,
    assert_same,
    buffer,
    each_ring,  # noqa: F401
    each_sampler,
    frames,
    rollout,
    steps,
)

MASK = ("collector", "mask")


def episodes_in(batch):
    return [tuple(first[:2]) for first in batch["observation"][:, 0].tolist()]


@each_sampler
async def test_each_whole_episode_is_as_likely_however_long(sampler):
    async with buffer(200, shards=2, sampler=sampler) as replay:
        for env, length in enumerate([1, 3, 10, 40]):
            await replay.extend(steps(0, 3 * length - 1, env=env, length=length))
        batch = await replay.sample(2000, sequence_length=12, boundary="episode")
        held = (await all_rows(replay))["observation"].tolist()
        whole = [(env, episode) for env, episode, time in held if time == 0 and episode < 2]
        assert_distributed(episodes_in(batch), dict.fromkeys(whole, 1))
        lengths = torch.tensor([1, 3, 10, 12])[batch["observation"][:, 0, 0]]
        assert torch.equal(batch[MASK], torch.arange(12) < lengths[:, None])
        assert torch.equal(batch["observation"][..., 2], torch.arange(12) * batch[MASK])


async def test_episodes_come_and_go_as_the_ring_turns():
    async with buffer(20) as replay:
        for first in range(0, 90, 3):
            await replay.extend(steps(first, first + 3, length=7))
            whole = [e for e in range(13) if first + 3 - 20 <= 7 * e <= first + 3 - 7]
            if whole:
                batch = await replay.sample(64, sequence_length=7, boundary="episode")
                assert set(episodes_in(batch)) == {(0, episode) for episode in whole}


async def test_one_episode_is_found_among_many_rows():
    async with buffer(200_000) as replay:
        await replay.extend(steps(0, 3, length=3))
        await replay.extend(steps(0, 199_000, env=1, length=10**6))
        batch = await replay.sample(16, sequence_length=4, boundary="episode", timeout=60)
        assert set(episodes_in(batch)) == {(0, 0)}


async def test_a_wait_for_an_episode_says_so():
    async with buffer(8) as replay, buffer(8, store_keys=["observation"]) as unmarked:
        await replay.extend(steps(0, 5))
        with pytest.raises(hr.StallError, match="finish an episode"):
            await replay.sample(1, sequence_length=2, boundary="episode", timeout=0)
        await unmarked.extend(steps(0, 5, length=2))
        with pytest.raises(hr.SchemaError, match="is_init"):
            await unmarked.sample(1, sequence_length=2, boundary="episode")


@pytest.mark.parametrize("discount", [None, 0.0, 0.8, 1.0])
async def test_the_later_row_is_uniform_or_geometric_within_the_episode(discount):
    async with buffer(80, shards=2) as replay:
        for first in range(0, 10, 2):
            await replay.extend(rollout(4, first, first + 2, length=6))
        batch = await replay.sample(8000, future=hr.Future(["observation"], discount))
        seen, distance = batch["observation"], batch["future", "steps"]
        assert torch.equal(
            batch["future", "observation"], seen + distance * torch.tensor([0, 0, 1])
        )
        expected, factor = {}, 1 if discount is None else discount
        for episode, rows in enumerate([6, 4]):  # The second is unfinished.
            for time in range(rows):
                weights = [factor**k for k in range(rows - time)]
                for k in np.flatnonzero(weights):
                    expected[episode, time, k] = weights[k] / sum(weights)
        assert_distributed(
            list(map(tuple, torch.cat([seen[:, 1:], distance], 1).tolist())), expected
        )


async def test_far_rows_of_a_long_episode_are_as_likely_as_near_ones():
    async with buffer(3000) as replay:
        for first in range(0, 1500, 7):
            await replay.extend(rollout(2, first, first + 7, length=1000))
        index = (await all_rows(replay))["index"][[20]].repeat(5000)
        batch = await replay.get(index, future=hr.Future(["observation"]))
        time, later = int(batch["observation"][0, 2]), batch["future", "observation"]
        assert (later[:, :2] == batch["observation"][:, :2]).all()
        assert_distributed(later[:, 2].tolist(), dict.fromkeys(range(time, 1000), 1))


@each_sampler
async def test_a_future_goes_with_sequences_n_steps_keys_and_compact_frames(sampler):
    async with buffer(64, compact=True, sampler=sampler) as replay:
        await replay.extend(written := frames(30, length=10).set("n", torch.arange(30)))
        future, window = hr.Future(["next"]), {"sequence_length": 4, "boundary": "pad"}
        batch = await replay.sample(50, future=future, n_step=2, gamma=1.0, keys=["n"], **window)
        real, padding = batch[batch[MASK]], batch[~batch[MASK]]
        later = real["n"] + real["future", "steps"][:, 0]
        assert torch.equal(later // 10, real["n"] // 10)
        assert_same(real["future", "next"], written["next"][later])
        assert not any(leaf.any() for leaf in padding["future"].values(True, True))


def reaching(envs, length, truncate=True):
    """Episodes in which step `t` of env `e` achieves the goal `[e, t + 1]`."""
    rows = rollout(envs, 0, length, length=length, truncate=truncate)
    for part in (rows, rows["next"]):
        achieved = part.pop("observation")[..., ::2].float()
        part["observation"] = {"achieved_goal": achieved, "desired_goal": achieved * 0 - 1}
    return rows.set(("next", "info", "bonus"), torch.full((envs, length), 10.0))


def closeness(achieved, goal, info):
    return info.get("bonus", 0) - np.abs(achieved - goal).sum(-1)


@each_sampler
@pytest.mark.parametrize("share", [0, 0.75, 1])
async def test_hindsight_relabels_its_share_with_goals_that_were_reached(sampler, share):
    async with buffer(64, shards=2, sampler=sampler) as replay:
        await replay.extend(reaching(4, 8))
        before = await all_rows(replay)
        batch = await replay.sample(4000, future=hr.Hindsight(closeness, share))
        changed = batch["observation", "desired_goal"][:, 0] >= 0
        assert changed.sum() == share * 4000
        stored = await replay.get(batch["index"])
        assert_same(batch[~changed], stored[~changed], but=["future", "priority_weight"])
        assert_same(await all_rows(replay), before)
        if share:
            rows = batch[changed]
            goal, achieved = rows["observation", "desired_goal"], rows["next", "observation"]
            assert torch.equal(achieved["desired_goal"], goal)
            ahead = goal - achieved["achieved_goal"]
            assert not ahead[:, 0].any()
            assert torch.equal(rows["next", "reward"], 10 - ahead[:, 1:])
            assert torch.equal(rows["next", "done"], stored[changed]["next", "done"])
            pairs = zip(achieved["achieved_goal"][:, 1].tolist(), goal[:, 1].tolist(), strict=True)
            expected = {(t, g): 1 / (9 - t) for t in range(1, 9) for g in range(t, 9)}
            assert_distributed(list(pairs), expected)


@pytest.mark.parametrize("truncate", [False, True])
async def test_a_relabelled_row_ends_where_its_new_goal_is_reached(truncate):
    def reached(achieved, goal, info):
        return (achieved == goal).all(-1)

    async with buffer(64) as replay:
        await replay.extend(reaching(2, 8, truncate))
        batch = await replay.sample(400, future=hr.Hindsight(closeness, reached, 1), gamma=0.5)
        stored, success = await replay.get(batch["index"]), batch["future", "steps"] == 0
    assert 0 < success.sum() < 400
    assert torch.equal(batch["next", "terminated"], success)
    assert torch.equal(batch["next", "truncated"], stored["next", "truncated"])
    assert torch.equal(batch["next", "done"], success | stored["next", "truncated"])
    assert torch.equal(batch["discount"], 0.5 * ~success)


async def test_episodes_that_terminate_need_compute_terminated():
    async with buffer(64) as replay:
        await replay.extend(reaching(2, 8, truncate=False))
        with pytest.raises(hr.OptionError, match="compute_terminated"):
            await replay.sample(1, future=hr.Hindsight(closeness), keys=["action"])
        assert (await replay.stats()).sampled == 0


async def test_goals_that_are_dicts_are_refused_with_the_remedy():
    rows = reaching(2, 8)
    for part in (rows["observation"], rows["next", "observation"]):
        for name in ("achieved_goal", "desired_goal"):
            env, time = part.pop(name).unbind(-1)
            part[name] = {"env": env, "time": time}
    async with buffer(64) as replay:
        await replay.extend(rows)
        with pytest.raises(hr.SchemaError, match=r"achieved_goal.*group of keys.*flat goals"):
            await replay.sample(100, future=hr.Hindsight(closeness))


async def test_hindsight_needs_none_of_its_keys_in_the_batch():
    async with buffer(64) as replay:
        await replay.extend(reaching(2, 8).exclude(("next", "info")))
        future = hr.Hindsight(closeness, 1)
        batch = await replay.sample(100, future=future, keys=[("next", "reward")])
        assert torch.equal(batch["next", "reward"], -batch["future", "steps"].float())


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"future": hr.Hindsight(closeness), "n_step": 2, "gamma": 1.0}, "n_step"),
        ({"future": hr.Hindsight(closeness), "sequence_length": 2}, "sequence"),
        ({"future": hr.Hindsight(lambda a, b, info: 0.0)}, "a reward for each"),
        ({"future": hr.Hindsight(lambda a, b, info: a[:, 0] * np.nan)}, "NaN"),
        ({"future": hr.Hindsight(closeness, closeness, 1)}, "compute_terminated gave"),
        ({"future": hr.Future(["nothing"])}, "'nothing'"),
        ({"future": ["observation"]}, "future must"),
        ({"keys": ("next", "observation")}, "For the one nested key"),
        ({"boundary": "episode"}, "sequence_length"),
    ],
)
async def test_what_makes_no_sense_is_refused_with_the_reason(options, message):
    async with buffer(64) as replay:
        await replay.extend(reaching(2, 8))
        with pytest.raises(hr.HeadraceError, match=message):
            await replay.sample(8, **options)
        assert (await replay.stats()).sampled == 0


async def test_hindsight_names_the_goal_that_is_not_stored():
    async with buffer(64) as replay:
        await replay.extend(steps(0, 8))
        with pytest.raises(hr.SchemaError, match="achieved_goal"):
            await replay.sample(8, future=hr.Hindsight(closeness))

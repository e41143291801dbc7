"""Sequences and n-step returns."""

import random

import pytest
import torch

import headrace as hr
from tests.buffers import buffer, each_sampler, held, numbered, rollout, steps
from tests.buffers import each_ring as each_ring
from tests.envs import assert_consecutive, assert_transitions


def times(batch):
    return batch["observation"][..., 2].tolist()


@pytest.mark.parametrize("boundary", ["strict", "cross"])
@pytest.mark.parametrize("per_write", [1, 5, 12])
async def test_a_window_never_joins_the_newest_row_to_the_oldest(boundary, per_write):
    async with buffer(8) as replay:
        for rows in steps(0, 12).split(per_write):
            await replay.extend(rows)
        windows = await held(replay, sequence_length=3, boundary=boundary)
    assert times(windows) == [[t, t + 1, t + 2] for t in range(4, 10)]


@pytest.mark.parametrize("shards", [1, 2])
@pytest.mark.parametrize("timed", [False, True])
async def test_envs_written_one_step_at_a_time_give_windows_of_one_env(shards, timed):
    async with buffer(64, shards=shards) as replay:
        for step in rollout(2, 0, 10).split(1, 1):
            await replay.extend(step if timed else step[:, 0])
        windows = await held(replay, sequence_length=4)
    assert len(windows) == 2 * 7
    assert_consecutive(windows)


async def test_without_ids_an_episode_ends_with_its_call_and_flat_rows_stand_alone():
    async with buffer(64) as replay:
        await replay.extend(rollout(1, 0, 3).exclude("collector"))
        await replay.extend(rollout(1, 3, 6).exclude("collector"))
        await replay.extend(steps(6, 12).exclude("collector"))
        windows = await held(replay, sequence_length=2, boundary="cross")
    assert times(windows) == [[0, 1], [1, 2], [3, 4], [4, 5]]


@pytest.mark.parametrize("truncate", [False, True])
async def test_an_n_step_return_stops_at_the_episodes_end(truncate):
    rows = steps(0, 4, length=2, truncate=truncate)
    rows["next", "reward"] = torch.tensor([[1.0], [1.0], [100.0], [100.0]])
    async with buffer(8) as replay:
        await replay.extend(rows[:3])
        batch = await held(replay, n_step=3, gamma=0.5)
    assert batch["next", "reward"].tolist() == [[1.5], [1.0], [100.0]]
    assert batch["steps_to_next_obs"].tolist() == [[2], [1], [1]]
    assert batch["discount"].tolist() == [[0.25 * truncate], [0.5 * truncate], [0.5]]
    assert batch["next", "observation"].tolist() == [[0, 0, 2], [0, 0, 2], [0, 1, 1]]
    assert batch["next", "truncated"].tolist() == [[truncate], [truncate], [False]]


@each_sampler
@pytest.mark.parametrize("compact", [False, True])
async def test_sequences_and_n_step_work_together_with_every_sampler(sampler, compact):
    async with buffer(96, shards=2, sampler=sampler, compact=compact) as replay:
        for first in range(0, 40, 8):
            await replay.extend(rollout(4, first, first + 8, length=5))
        for boundary in ("strict", "pad", "cross"):
            form = {"sequence_length": 4, "boundary": boundary}
            plain, batch = await held(replay, **form), await held(replay, n_step=3, gamma=1, **form)
            real = plain.get(("collector", "mask"), torch.ones(plain.shape, dtype=torch.bool))
            assert len(plain) == {"strict": 36, "pad": 96, "cross": 84}[boundary]
            assert torch.equal(plain["index"] >= 0, real)
            own = await replay.get(plain["index"][real])
            assert torch.equal(own["observation"], plain["observation"][real])
            assert_transitions(plain[real], 5)
            assert not any(leaf.any() for leaf in batch[~real].select("next").values(True, True))
            env, episode, time = plain["observation"].unbind(-1)
            count = episode * 5 + time
            assert ((count - count[:, :1] == torch.arange(4)) & (env == env[:, :1]))[real].all()
            last = (time + 3).clamp(max=5)
            total = (last * (last + 1) - time * (time + 1)) / 2
            assert torch.equal(batch["next", "observation"][real][:, 2], last[real])
            assert torch.equal(batch["next", "reward"][..., 0], total * real)
            assert torch.equal(batch["discount"][..., 0], ((last < 5) & real).float())


@each_sampler
async def test_sequences_longer_than_every_episode_wait_and_name_boundary(sampler):
    async with buffer(64, sampler=sampler) as replay:
        await replay.extend(steps(0, 30, length=3))
        with pytest.raises(hr.StallError, match=r"4 consecutive steps.*boundary='pad'"):
            await replay.sample(2, sequence_length=4, timeout=0.01)
        assert (await replay.stats()).sampled == 0
        await replay.extend(steps(0, 4, env=1))
        assert times(await replay.sample(3, sequence_length=4, timeout=60)) == [[0, 1, 2, 3]] * 3


@each_sampler
async def test_the_only_valid_start_among_many_rows_is_found(sampler):
    async with buffer(6000, shards=2, sampler=sampler) as replay:
        await replay.extend(steps(0, 5000, length=2))
        await replay.extend(steps(0, 3, env=1))
        assert times(await replay.sample(1, sequence_length=3, timeout=60)) == [[0, 1, 2]]


@pytest.mark.parametrize("form", [{}, {"sequence_length": 3, "boundary": "pad"}], ids=str)
async def test_an_agent_that_leaves_early_has_its_own_n_step_window(form):
    """Agent 0 is truncated after 2 steps, agent 1 terminates after 3, and agent 2 stays."""
    time, last = torch.arange(6)[:, None, None], torch.tensor([1, 2, 5])[:, None]
    cut, present = torch.tensor([True, False, True])[:, None], time <= last
    rows = steps(0, 6, length=6, truncate=True)
    rows["team"] = {"action": torch.zeros(6, 3), "mask": present[..., 0]}
    rows["team"].batch_size = [6, 3]
    rows["next", "team"] = {
        "observation": (time + 1.0) * present,
        "reward": torch.ones(6, 3, 1),  # Those that have left are still paid.
        "terminated": (time >= last) & ~cut,
        "truncated": (time >= last) & cut,
        "done": time >= last,
    }
    async with buffer(8) as replay:
        await replay.extend(rows)
        batch = await held(replay, n_step=3, gamma=0.5, **form)
    if form:
        padding = batch[~batch["collector", "mask"]]
        assert not any(leaf.any() for leaf in padding.exclude("index").values(True, True))
        batch = batch[:, 0]
    count = (last - time + 1).clamp(1, 3)
    ended = time + count > last
    assert batch["team"].shape == batch["next", "team"].shape == (6, 3)
    assert torch.equal(batch["team", "steps_to_next_obs"], count)
    assert torch.equal(batch["team", "discount"], 0.5**count * (cut | ~ended))
    assert torch.equal(batch["next", "team", "observation"], (time + count) * present * 1.0)
    assert torch.equal(batch["next", "team", "reward"], 2 - 2 * 0.5**count)
    assert torch.equal(batch["next", "team", "done"], ended)
    assert batch["steps_to_next_obs"][:, 0].tolist() == [3, 3, 3, 3, 2, 1]


async def test_the_discount_has_the_shape_of_rewards_with_no_last_axis():
    rows = steps(0, 3, length=3)
    async with buffer(8) as replay:
        await replay.extend(rows.set(("next", "reward"), rows["next", "reward"][:, 0]))
        batch = await held(replay, n_step=1, gamma=0.5)
    assert (batch["next", "reward"] + batch["discount"]).tolist() == [1.5, 2.5, 3.0]


async def test_n_step_names_the_reward_that_it_lacks():
    async with buffer(8) as replay:
        await replay.extend(numbered(0, 4))
        with pytest.raises(hr.MissingKeyError, match=r"n-step.*'reward'.*Keys present: 'n'"):
            await replay.sample(1, n_step=2, gamma=0.9)


@pytest.mark.parametrize("timed", [False, True])
@pytest.mark.parametrize("shards", [1, 2, 5])
async def test_however_envs_are_interleaved_every_window_is_found_and_is_real(shards, timed):
    choices = random.Random(shards)
    data = torch.stack([steps(0, 36, env=env, length=2 + env) for env in range(3)])
    turns, clocks = choices.sample([0, 1, 2] * 36, 108), [iter(range(36)) for _ in range(3)]
    data = data if timed else data[turns, [next(clocks[env]) for env in turns]]
    cuts = sorted(choices.sample(range(1, data.shape[-1]), 12))
    async with buffer(1000, shards=shards) as replay:
        for first, end in zip([0, *cuts], [*cuts, None], strict=True):
            await replay.extend(data[..., first:end])
        assert min((await replay.stats()).shard_sizes) > 0
        strict = await held(replay, sequence_length=2)
        crossing = await held(replay, sequence_length=2, boundary="cross")
    assert len(strict) == 18 + 24 + 27
    assert_consecutive(strict)
    env, episode, time = crossing["observation"].unbind(-1)
    assert (env.diff() == 0).all()
    assert ((episode * (2 + env) + time).diff() == 1).all()
    assert (len(crossing) > len(strict)) == timed

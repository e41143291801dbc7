"""No link spans the rows of a write that raised, and a checkpoint keeps what isn't known."""

import asyncio

import pytest
import torch

import headrace as hr
from tests.buffers import all_rows, buffer, group, groups_in, held, rollout, steps

EPISODES = {"sequence_length": 12, "boundary": "episode"}


def limited():
    """A buffer in which every counted write after this one has to wait."""
    return buffer(100, samples_per_insert=1000)


async def refuse(replay, rows, how="stall", **options):
    if how == "stall":
        with pytest.raises(hr.StallError):
            await replay.extend(rows, timeout=0, **options)
    elif how == "cancel":
        with pytest.raises(TimeoutError):
            await asyncio.wait_for(replay.extend(rows, **options), 0.2)
    else:
        wrong = {"type": {"action": rows["action"].double()}, "key": {"more": rows["action"]}}
        with pytest.raises(hr.SchemaError):
            await replay.extend(rows.clone().update(wrong[how]), count=False, **options)


async def pairs_in(replay, **options):
    """The steps, counted from the env's first, that lead to a later one, with that one."""
    index = (await all_rows(replay))["index"]
    seen = (await replay.get(index, sequence_length=2, missing="skip", **options))["observation"]
    return sorted(map(tuple, (4 * seen[..., 1] + seen[..., 2]).tolist()))


@pytest.mark.parametrize("how", ["stall", "cancel", "type", "key"])
@pytest.mark.parametrize("timed", [False, True])
@pytest.mark.parametrize("again", [False, True])
async def test_an_episode_goes_on_only_from_the_rows_that_were_refused(how, timed, again):
    rows = steps(0, 9, length=9).exclude("is_init")
    first, second, third = (rows[None] if timed else rows).split(3, -1)
    async with limited() as replay:
        await replay.extend(first)
        await refuse(replay, second, how)
        for some in (second, third) if again else (third,):
            await replay.extend(some, count=False)
        linked = range(8) if again else [0, 1, 6, 7]
        assert await pairs_in(replay) == [(step, step + 1) for step in linked]
        assert (await all_rows(replay))["is_init"].sum() == 1


async def test_sending_only_the_later_of_two_refused_writes_leaves_a_gap():
    async with limited() as replay:
        await replay.extend(steps(0, 2))
        await refuse(replay, steps(2, 4))
        await refuse(replay, steps(4, 6))
        await replay.extend(steps(4, 6), count=False)
        await replay.extend(steps(6, 8), count=False)
        assert await pairs_in(replay) == [(0, 1), (4, 5), (5, 6), (6, 7)]


@pytest.mark.parametrize("timed", [False, True])
@pytest.mark.parametrize("again", [False, True])
async def test_no_window_crosses_an_episode_that_was_refused(timed, again):
    rows = steps(0, 12, length=4).exclude("is_init")
    if not timed:
        rows["collector", "traj_ids"].zero_()
    first, second, third = (rows[None] if timed else rows).split(4, -1)
    async with limited() as replay:
        await replay.extend(first, same_envs=True)
        await refuse(replay, second, same_envs=True)
        for some in (second, third) if again else (third,):
            await replay.extend(some, count=False, same_envs=True)
        linked = range(11) if again else [0, 1, 2, 8, 9, 10]
        assert await pairs_in(replay, boundary="cross") == [(step, step + 1) for step in linked]
        assert (await all_rows(replay))["is_init"].sum() == 2 + again


@pytest.mark.parametrize("ids", [False, True])
async def test_an_episode_whose_first_steps_were_refused_has_no_start(ids):
    rows = rollout(1, 0, 8, length=4).exclude("is_init", *([] if ids else ["collector"]))
    async with limited() as replay:
        await replay.extend(rows[:, :4])
        await refuse(replay, rows[:, 4:6])
        await replay.extend(rows[:, 6:], count=False)
        assert (await all_rows(replay))["is_init"].sum() == 1


async def _queue_with_a_gap(queue):
    await queue.extend(group(1, 0, 2).set("text", ["a", "b"]))
    with pytest.raises(hr.SchemaError):
        await queue.extend(group(1, 2, 4).set("text", ["c", "d"]).set("more", torch.ones(2)))
    await queue.extend(group(1, 4, 6, done=True).set("text", ["e", "f"]))
    await queue.extend(group(2, 0, 2, done=True).set("text", ["g", "h"]))


async def test_a_queue_drops_both_parts_of_an_episode_with_a_gap():
    async with buffer(32, sampler=hr.Fifo()) as queue:
        await _queue_with_a_gap(queue)
        assert groups_in(await queue.sample(1, **EPISODES)) == [(2, 2)]
        stats = await queue.stats()
        assert (stats.size, stats.dropped) == (0, 4)


async def test_a_restored_queue_takes_no_part_of_an_episode_for_a_whole_one(tmp_path):
    async with buffer(32, sampler=hr.Fifo()) as queue:
        await _queue_with_a_gap(queue)
        await queue.save(tmp_path / "saved")
        await queue.restore(tmp_path / "saved")
        assert groups_in(await queue.sample(1, **EPISODES)) == [(2, 2)]


async def test_a_restored_queue_keeps_its_independent_rows(tmp_path):
    async with buffer(32, sampler=hr.Fifo()) as queue:
        await queue.extend(group(1, 0, 4, done=True).exclude("collector"))
        await queue.save(tmp_path / "saved")
        await queue.restore(tmp_path / "saved")
        with pytest.raises(hr.OptionError, match="traj_ids"):
            await queue.sample(1, timeout=0, **EPISODES)
        assert len(await queue.sample(4, timeout=0)) == 4


@pytest.mark.parametrize("flat", [False, True])
async def test_what_a_buffer_refuses_to_sample_it_refuses_after_a_restore(flat, tmp_path):
    rows = rollout(1, 0, 12, length=4).exclude("collector", "is_init")
    options = {"n_step": 2, "gamma": 1.0} if flat else EPISODES
    async with buffer(32) as replay, buffer(32) as other:
        for some in (rows[0] if flat else rows).split(6, -1):
            await replay.extend(some)
        await replay.save(tmp_path / "unknown")
        await other.extend(rows)
        await other.save(tmp_path / "known")
        await other.restore(tmp_path / "unknown")
        with pytest.raises(hr.OptionError, match="traj_ids"):
            await other.sample(1, timeout=0, **options)
        await other.restore(tmp_path / "known")
        assert len(await held(other, **options))

"""`scale` adds and retires collectors, and no step is lost, repeated or miscounted."""

import asyncio
import functools
import json
import random
import threading

import gymnasium as gym
import psutil
import pytest
import torch

import headrace as hr
from headrace.cli import main
from tests.collecting import both_inferences, small
from tests.envs import Counter, assert_consecutive
from tests.faults import (
    EPISODE,
    Constant,
    assert_nothing_lost_or_repeated,
    counter,
    ended,
    every_row,
    until,
)

ROLLOUT = 16  # Steps, of `small`.


class Watched(Counter):
    """Is listed in `made`, with the steps that it has taken."""

    steps, closed, colour = 0, False, "none"

    def __init__(self, made):
        super().__init__(EPISODE)
        made.append(self)

    def step(self, action):
        self.steps += 1
        return super().step(action)

    def close(self):
        self.closed = True


def watched():
    made = []
    return made, functools.partial(Watched, made)


def limited(**options):
    """A buffer that holds the collectors back until it is sampled."""
    return hr.ReplayBuffer(50_000, samples_per_insert=1, **options)


async def collectors(pipe):
    return [actor for actor in (await pipe.stats()).actors if actor.role == "collector"]


async def learn(pipe, rows):
    for _ in range(rows // 32):
        await pipe.sample(32)


async def learn_to_the_end(pipe):
    async def keep_sampling():
        async for _ in pipe.batches(64):
            await asyncio.sleep(0)

    sampling = asyncio.ensure_future(keep_sampling())
    try:
        await pipe.join(timeout=120)
    finally:
        sampling.cancel()


async def assert_exact(pipe, steps, folder):
    await learn_to_the_end(pipe)
    stats, rows = await pipe.stats(), await every_row(pipe.buffer, folder)
    assert stats.steps == stats.buffer.inserted == len(rows) == steps
    assert_nothing_lost_or_repeated(rows)
    assert stats.episodes == rows["next", "done"].sum()
    return rows


@both_inferences
async def test_no_step_is_lost_and_no_id_shared_as_collectors_come_and_go(inference, tmp_path):
    made, env = watched()
    options = {"policy": Constant(), "inference": inference, "total_steps": 2048}
    async with small(env, buffer=limited(shards=2), **options) as pipe:
        for count in (5, 1, 3, 3, 2):
            await learn(pipe, 128)
            await pipe.scale(count)
            await until(lambda: all(each.steps >= EPISODE for each in made))
            assert [actor.index for actor in await collectors(pipe)] == list(range(count))
            assert sum(not each.closed for each in made) == 2 * count
        assert_consecutive(await pipe.sample(128, sequence_length=4))
        rows = await assert_exact(pipe, 2048, tmp_path)
        episodes, stats = [episode async for episode in pipe.episodes()], await pipe.stats()
    assert sum(each.steps for each in made) == 2048  # The retired finished their rollouts.
    assert len({each.name for each in made}) == len(made) == 14
    pairs = torch.cat([rows["observation"][:, :2], rows["collector", "traj_ids"][:, None]], 1)
    assert len(pairs.unique(dim=0)) == len(pairs[:, 2].unique()) == len(pairs[:, :2].unique(dim=0))
    assert len(episodes) == stats.episodes == rows["next", "done"].sum()
    assert {episode.env_index for episode in episodes} == set(range(10))
    assert stats.restarts == 0


async def test_retired_collectors_do_not_pile_up_behind_the_rate_limit(tmp_path):
    async with small(counter, buffer=limited(), total_steps=4096) as pipe:
        workers = pipe._service.workers
        await until(pipe._service.client.why_writers_wait)
        for _ in range(6):
            await pipe.scale(3)
            await until(lambda: workers.collectors[2].status.in_flight)
            await pipe.scale(2)
        await until(lambda: len(workers.retired) <= 3)
        await assert_exact(pipe, 4096, tmp_path)


async def test_a_learner_scales_between_its_rollouts_and_gets_every_step():
    made, env = watched()
    taken, plan = [], {3: 4, 12: 1, 20: 3}
    async with small(env, total_steps=40 * ROLLOUT) as pipe:
        async for rollout in pipe.rollouts():
            taken.append(rollout.reshape(-1))
            if count := plan.get(len(taken)):
                await pipe.scale(count)
        await pipe.join()
        assert (await pipe.stats()).steps == sum(each.steps for each in made) == 40 * ROLLOUT
    assert len(taken) == 40
    assert_nothing_lost_or_repeated(torch.cat(taken))
    assert all(each.steps for each in made)


async def test_a_new_collector_takes_turns_with_the_others():
    async with small(num_collectors=1) as pipe:
        stream = pipe.rollouts()
        for _ in range(50):
            first = (await anext(stream))["observation"][0, 0, 0]
        await pipe.scale(2)
        names = []
        for _ in range(10):
            await until(
                lambda: all(each.items for each in pipe._service.learner._receivers.values())
            )
            names.append((await anext(stream))["observation"][0, 0, 0])
    assert 4 <= names.count(first) <= 6


async def test_scaling_a_paused_pipeline_takes_no_step(tmp_path):
    made, env = watched()
    async with small(env, buffer=limited(), total_steps=1024) as pipe:
        await learn(pipe, 64)
        await pipe.pause()
        steps = sum(each.steps for each in made)
        for count in (4, 1):
            await pipe.scale(count)
            assert len(await collectors(pipe)) == count
            await pipe.pause()
        assert [each.closed for each in made].count(False) == 2
        assert sum(each.steps for each in made) == steps
        await pipe.resume()
        await assert_exact(pipe, 1024, tmp_path)


async def test_a_pause_in_the_middle_of_a_rollout_does_not_hold_up_retiring():
    reached = threading.Event()

    class Slow(Counter):
        def step(self, action):
            reached.set()
            threading.Event().wait(0.002)
            return super().step(action)

    async with small(Slow, buffer=limited(), rollout_length=100_000) as pipe:
        await until(reached.is_set)
        await pipe.pause()
        await pipe.scale(1)
        assert (len(await collectors(pipe)), (await pipe.stats()).steps) == (1, 0)


async def test_later_collectors_get_the_attributes_and_the_weights():
    made, env = watched()
    async with small(env, policy=Constant()) as pipe:
        await pipe.update_policy({"action": torch.tensor(1)})
        await pipe.set_attr("colour", "red")
        await asyncio.gather(pipe.scale(3), pipe.set_attr("colour", "blue"))
        assert await pipe.call("colour") == ["blue"] * 6
        names = await pipe.call("name")
        assert names[4:] == [each.name for each in made[4:]]
        async for rollout in pipe.rollouts():
            if rollout["observation"][0, 0, 0] == names[4]:
                assert rollout["action"].all()
                break
        shrinking = asyncio.ensure_future(pipe.scale(1))
        assert (await pipe.call("name"))[:2] == names[:2]
        await shrinking
        assert await pipe.call("name") == names[:2]


async def test_calls_take_effect_in_their_order_even_if_cancelled(tmp_path):
    async with small(counter, buffer=limited(), total_steps=1024) as pipe:
        await asyncio.gather(pipe.scale(4), pipe.scale(1), pipe.scale(3))
        assert len(await collectors(pipe)) == 3
        cancelled = asyncio.ensure_future(pipe.scale(5))
        await asyncio.sleep(0)
        cancelled.cancel()

        async def five():
            return len(await collectors(pipe)) == 5

        await until(five)
        await assert_exact(pipe, 1024, tmp_path)


async def test_the_envs_that_remain_fill_every_shard():
    buffer = hr.ReplayBuffer(256, shards=2, samples_per_insert=1)
    async with small(counter, buffer=buffer) as pipe:
        await learn(pipe, 256)
        await pipe.scale(1)
        names = set(await pipe.call("name"))

        async def only_theirs():
            return set((await pipe.sample(256))["observation"][:, 0].tolist()) == names

        await until(only_theirs)


async def test_steps_that_are_left_go_to_a_collector_that_had_finished(tmp_path):
    go_on = threading.Event()

    class Held(Counter):
        def step(self, action):
            go_on.wait()
            return super().step(action)

    def env(context):
        return (Held if context.index else Counter)(EPISODE)

    async with small(env, buffer=hr.ReplayBuffer(4096), total_steps=200 * ROLLOUT) as pipe:

        async def half():
            return (await pipe.stats()).steps == 100 * ROLLOUT

        try:
            await until(half)
            shrinking = asyncio.ensure_future(pipe.scale(1))
            await until(lambda: pipe._service.workers.retired)
        finally:
            go_on.set()
        await shrinking
        await assert_exact(pipe, 200 * ROLLOUT, tmp_path)
        assert (await pipe.stats()).restarts == 0
        await pipe.scale(2)
        assert (len(await collectors(pipe)), (await pipe.stats()).state) == (2, "finished")


async def test_the_total_is_exact_with_an_env_that_spends_steps_on_resets(tmp_path):
    def env():
        return gym.vector.SyncVectorEnv([counter] * 2)

    async with small(env, buffer=limited(), total_steps=1024) as pipe:
        for count in (4, 1, 2):
            await learn(pipe, 192)
            await pipe.scale(count)
        assert_consecutive(await pipe.sample(64, sequence_length=4))
        await assert_exact(pipe, 1024, tmp_path)


@pytest.mark.parametrize("count", [1, 4])
async def test_the_first_steps_stay_random_however_many_take_them(count, tmp_path):
    options = {"policy": Constant(), "random_steps": 512, "total_steps": 1536}
    async with small(counter, buffer=limited(), **options) as pipe:
        await pipe.scale(count)
        rows = await assert_exact(pipe, 1536, tmp_path)
    assert 512 <= (rows["policy_version"] < 0).sum() < 1024


async def test_a_scaled_pipeline_is_saved_and_goes_on_with_any_number(tmp_path):
    async with small(counter, buffer=limited(), total_steps=1024) as pipe:
        await pipe.scale(4)
        await learn(pipe, 256)
        await pipe.scale(1)
        await pipe.pause()
        await pipe.save(tmp_path / "saved")
    options = {"total_steps": 1024, "restore_from": tmp_path / "saved"}
    async with small(counter, buffer=limited(), **options) as pipe:
        await pipe.scale(3)
        await assert_exact(pipe, 1024, tmp_path)


async def test_a_collector_that_fails_to_start_changes_nothing(tmp_path):
    made, env = watched()

    def some(context):
        if context.index == 3:
            raise RuntimeError("no licence left")
        return env()

    async with small(some, buffer=limited(), total_steps=256) as pipe:
        with pytest.raises(hr.WorkerError, match=r"Collector 3 failed to start.*no licence left"):
            await pipe.scale(5)
        assert len(await collectors(pipe)) == 2
        await until(lambda: [each.closed for each in made].count(False) == 4)
        await pipe.scale(3)
        await assert_exact(pipe, 256, tmp_path)


@pytest.mark.parametrize(
    ("options", "count", "message"),
    [
        ({"env": [counter]}, 2, "env is a list"),
        ({"max_policy_lag": 1}, 3, "max_policy_lag"),
        ({}, 0, "num_collectors"),
        ({}, 2.5, "num_collectors"),
        ({}, True, "num_collectors"),
        ({}, 10**5, "4,096"),
    ],
)
async def test_what_cannot_be_scaled_is_refused(options, count, message):
    async with small(**options) as pipe:
        before = await collectors(pipe)
        with pytest.raises(hr.OptionError, match=message):
            await pipe.scale(count)
        assert await collectors(pipe) == before
    with pytest.raises(hr.ClosedError):
        await pipe.scale(1)


async def test_closing_ends_a_change_and_closes_the_new_envs():
    made, env = watched()
    async with small(env) as pipe:
        growing = asyncio.ensure_future(pipe.scale(40))
        await until(lambda: len(made) > 4)
    await asyncio.gather(growing, return_exceptions=True)
    assert growing.exception() is None or isinstance(growing.exception(), hr.ClosedError)
    assert all(each.closed for each in made)


def test_another_program_and_the_command_scale_it(capsys):
    options = {"envs_per_collector": 1, "name": "to scale", "runtime": hr.Inline()}
    with hr.sync.Pipeline(counter, **options) as pipe, hr.sync.connect("to scale") as attached:
        for face, count in ((pipe, 1), (attached, 3)):
            face.scale(count)
            assert len(face.stats().actors) == len(pipe.stats().actors) == count
        assert main(["scale", "to scale", "2", "--json"]) == 0
        result = json.loads(capsys.readouterr().out)
        assert result == {"name": "to scale", "collectors": 2, "pending": 0}
        assert main(["scale", "to scale", "0"]) != 0
        assert len(pipe.stats().actors) == 2


@pytest.mark.parametrize("seed", range(3))
async def test_actors_that_die_during_changes_cost_no_stored_step(seed, tmp_path):
    chance = random.Random(seed)
    options = {"policy": Constant(), "inference": "central", "max_restarts": 100}
    async with small(counter, buffer=limited(), total_steps=2048, **options) as pipe:
        workers = pipe._service.workers
        for count in (4, 1, 3, 2):
            await learn(pipe, 128)
            change = asyncio.ensure_future(pipe.scale(count))
            await asyncio.sleep(chance.random() / 100)
            chance.choice([each.actor for each in workers.everyone if each.actor]).kill()
            await change
            assert len(await collectors(pipe)) == count
        await assert_exact(pipe, 2048, tmp_path)


@pytest.mark.slow
async def test_on_ray_retired_processes_end(ray_runtime, tmp_path):
    options = {"runtime": ray_runtime, "total_steps": 2048}
    async with small(counter, buffer=limited(shards=2), **options) as pipe:
        await pipe.scale(3)
        await learn(pipe, 256)
        processes = [psutil.Process(actor.pid) for actor in await collectors(pipe)]
        await pipe.pause()
        await pipe.resume()
        await pipe.scale(2)
        await learn(pipe, 256)
        await until(lambda: ended(processes[2]))
        assert (await pipe.stats()).restarts == 0
        processes[1].kill()
        await assert_exact(pipe, 2048, tmp_path)
        assert [actor.restarts for actor in await collectors(pipe)] == [0, 1]
        assert {episode.env_index async for episode in pipe.episodes()} == set(range(6))

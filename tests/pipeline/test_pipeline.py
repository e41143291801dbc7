"""A pipeline's life: its budget, counters, pauses, neighbours, checkpoints and options."""

import asyncio
import dataclasses
import logging
import pickle
import random
import threading

import numpy as np
import pytest
import torch
from tensordict.nn import InteractionType, interaction_type, set_interaction_type

import headrace as hr
from tests.collecting import (
    both_inferences,
    collect,
    listing_buffer,
    parity,
    small,
    stamping,
    stamps,
    stored,
)
from tests.envs import Counter, assert_consecutive, assert_transitions
from tests.faults import until


@pytest.mark.parametrize(("budget", "steps"), [(1, 16), (32, 32), (33, 48), (1e2, 112)])
async def test_the_budget_is_rounded_up_to_whole_rollouts(budget, steps):
    async with small(buffer=listing_buffer(), total_steps=budget) as pipe:
        rows = await stored(pipe)
        stats = await pipe.stats()
    assert (stats.state, stats.steps, stats.buffer.inserted) == ("finished", steps, steps)
    assert len(rows["observation"].unique(dim=0)) == steps
    assert_transitions(rows, 3)


async def test_a_batch_that_can_never_come_raises_at_once():
    async with small(buffer=hr.ReplayBuffer(999, min_size=500), total_steps=32) as pipe:
        with pytest.raises(hr.FinishedError):
            await pipe.sample(4)
        assert [batch async for batch in pipe.batches(4)] == []


async def test_collection_goes_on_while_the_caller_never_awaits():
    reached = threading.Event()

    class Telling(Counter):
        def step(self, action):
            if self.episode > 100:
                reached.set()
            return super().step(action)

    async with small(Telling, buffer=hr.ReplayBuffer(999)):
        assert reached.wait(60)


@both_inferences
async def test_stats_count_steps_episodes_and_actors(inference):
    buffer = hr.ReplayBuffer(999, shards=2)
    pipe = small(policy=parity, inference=inference, buffer=buffer, total_steps=96)
    with pytest.raises(hr.ClosedError):
        await pipe.stats()
    async with pipe:
        await pipe.join()
        await pipe.update_policy({})
        stats = await pipe.stats()
    assert (stats.steps, stats.total_steps, stats.episodes, stats.restarts) == (96, 96, 32, 0)
    assert stats.recent_returns == (6,) * 32
    assert (stats.policy_version, stats.policy_lag) == (1, 1)
    assert stats.buffer.shard_sizes == (48, 48)
    assert min(stats.times.envs, stats.times.inference) > 0
    roles = ["collector"] * 2 + ["inference"] * (inference != "local") + ["shard"] * 2
    assert [actor.role for actor in stats.actors] == roles
    with pytest.raises(dataclasses.FrozenInstanceError):
        stats.steps = 0
    closed = await pipe.stats()
    assert (closed.state, closed.steps) == ("closed", 96)


async def test_episodes_yields_each_finished_episode_once():
    envs = [lambda: Counter(3), lambda: Counter(20, truncate=True)]
    options = {"policy": parity, "random_steps": 12, "total_steps": 160}
    async with small(envs, buffer=hr.ReplayBuffer(999), **options) as pipe:
        episodes = [episode async for episode in pipe.episodes()]
        assert episodes == [episode async for episode in pipe.episodes()]
    expected = [hr.Episode(6, 3, version, env) for env in (0, 1) for version in [-1] + [0] * 12]
    expected += [hr.Episode(210, 20, 0, env) for env in (2, 2, 3, 3)]
    assert sorted(episodes, key=lambda episode: episode.env_index) == expected


@both_inferences
@pytest.mark.parametrize("buffered", [True, False])
async def test_no_env_steps_between_pause_and_resume(buffered, inference):
    steps = []

    class Telling(Counter):
        def step(self, action):
            steps.append(1)
            return super().step(action)

    async def stepped():
        return len(steps) > paused_at

    buffer = hr.ReplayBuffer(999) if buffered else None
    options = {"policy": parity, "inference": inference, "rollout_length": 8 if buffered else 9999}
    async with small(Telling, buffer=buffer, **options) as pipe:
        for _ in range(3):
            await pipe.pause()
            paused_at, before = len(steps), await pipe.stats()
            with pytest.raises(hr.StallError, match=r"resume\(\)"):
                await pipe.join(timeout=0.03)
            after = await pipe.stats()
            assert (len(steps), after.steps, after.state) == (paused_at, before.steps, "paused")
            await pipe.resume()
            await until(stepped)


async def test_pause_waits_for_a_slow_step_to_end():
    stepping, released = threading.Event(), threading.Event()
    armed = threading.Event()

    class Slow(Counter):
        def step(self, action):
            if armed.is_set():
                stepping.set()
                released.wait()
            return super().step(action)

    async with small(Slow, num_collectors=1, buffer=hr.ReplayBuffer(999)) as pipe:
        try:
            await pipe.pause()
            armed.set()
            await pipe.resume()
            assert stepping.wait(60)
            pausing = asyncio.ensure_future(pipe.pause())
            await asyncio.wait([pausing], timeout=0.8)
            assert not pausing.done()
        finally:
            released.set()
        await pausing


async def test_close_wakes_every_wait_and_closes_every_env():
    closed = []

    class Closing(Counter):
        def close(self):
            closed.append(self)

    async with small(lambda: Closing(10**9), max_policy_lag=0) as pipe:
        await anext(pipe.rollouts())
        waits = [pipe.join(), anext(pipe.rollouts()), anext(pipe.episodes())]
        waiting = asyncio.gather(*waits, return_exceptions=True)
        await pipe.stats()
    assert [type(error) for error in await waiting] == [hr.ClosedError] * 3
    assert len(closed) == 4
    await pipe.close()
    with pytest.raises(hr.ClosedError):
        await pipe.update_policy({})


async def test_a_shared_buffer_is_finished_only_when_its_last_pipeline_is():
    buffer = hr.ReplayBuffer(4096, min_size=4096)
    async with small(Counter, buffer=buffer, total_steps=1) as owner:
        await owner.join()
        async with small(Counter, buffer=buffer, max_policy_lag=0, total_steps=96) as second:
            with pytest.raises(hr.StallError) as caught:
                await buffer.sample(1, timeout=0.05)
            assert not isinstance(caught.value, hr.FinishedError)
            for _ in range(8):
                await second.update_policy({})
            await second.join()
            with pytest.raises(hr.FinishedError):
                await buffer.sample(1)


async def test_pipelines_share_a_buffer_that_outlives_them():
    async with hr.ReplayBuffer(999, shards=2, runtime=hr.Inline()) as buffer:
        first, second = (small(buffer=buffer, total_steps=96, seed=seed) for seed in (1, 2))
        async with first, second:
            await asyncio.gather(first.join(), second.join())
        assert (await buffer.stats()).size == 192
        windows = await buffer.sample(2000, sequence_length=3)
    assert_consecutive(windows)
    starts = windows["observation"][:, 0].unique(dim=0)
    assert len(starts) == len(windows["collector", "traj_ids"].unique()) == 64


async def test_a_pipeline_that_does_not_fit_its_buffer_fails_to_start():
    async with hr.ReplayBuffer(999, runtime=hr.Inline()) as buffer:
        async with small(buffer=buffer, total_steps=32) as pipe:
            await pipe.join()
        with pytest.raises(hr.SchemaError, match="'observation'"):
            await small("CartPole-v1", buffer=buffer).start()
        assert_transitions(await buffer.sample(32), 3)


async def test_every_shard_gets_data_from_fewer_envs_than_shards():
    options = {"num_collectors": 1, "envs_per_collector": 1, "total_steps": 240}
    async with small(lambda: Counter(10), buffer=hr.ReplayBuffer(999, shards=3), **options) as pipe:
        await pipe.join()
        assert (await pipe.stats()).buffer.shard_sizes == (80, 80, 80)
        windows = await pipe.sample(500, sequence_length=10)
    assert_consecutive(windows)
    assert len(windows["observation"][:, 0, 1].unique()) == 24


@both_inferences
async def test_the_caller_s_global_state_is_left_alone(inference):
    acting, looked = threading.Event(), threading.Event()

    def state():
        generators = random.getstate(), np.random.get_state(), torch.get_rng_state().tolist()
        settings = torch.get_num_threads(), torch.is_grad_enabled(), interaction_type()
        return pickle.dumps(generators), settings, logging.root.handlers[:], logging.root.level

    def build():
        layer = torch.nn.Linear(4, 2)

        def act(seen):
            assert interaction_type() is InteractionType.RANDOM
            acting.set()
            looked.wait()
            return torch.distributions.Categorical(logits=layer(seen)).sample()

        return act

    with set_interaction_type(InteractionType.MODE):
        before = state()
        running = asyncio.ensure_future(
            collect("CartPole-v1", policy_factory=build, inference=inference, random_steps=8)
        )
        await asyncio.to_thread(acting.wait, 60)
        during = state()
        looked.set()
        await running
        assert during == before == state()


@both_inferences
async def test_a_restored_pipeline_goes_on_from_its_checkpoint(tmp_path, inference):
    def pipeline(**options):
        buffer = hr.ReplayBuffer(999, shards=2)
        options |= {"policy": stamping(), "inference": inference, "random_steps": 32}
        return small(lambda: Counter(5), buffer=buffer, **options)

    async with pipeline(total_steps=64) as pipe:
        await pipe.join()
        await pipe.update_policy(stamps(3))
        await pipe.update_policy(stamps(7))
        await pipe.save(tmp_path / "run", extra={"moment": torch.arange(3)})
        saved = await pipe.stats()
    async with pipeline(total_steps=128, restore_from=tmp_path / "run") as pipe:
        await pipe.join()
        stats, rows = await pipe.stats(), await pipe.sample(4000)
        assert (stats.steps, stats.total_steps, stats.buffer.size) == (128, 128, 128)
        assert (stats.episodes, stats.policy_version) == (2 * saved.episodes, 2)
        assert pipe.restored_extra["moment"].tolist() == [0, 1, 2]
        assert await pipe.update_policy({}) == 3
        crossing = await pipe.sample(2000, sequence_length=4, boundary="cross")
    assert (crossing["observation"][..., 0].diff() == 0).all()
    names, episodes, _ = rows["observation"].T
    assert len(names.unique()) == 8
    assert len((names * 100 + episodes).unique()) == len(rows["collector", "traj_ids"].unique())
    new = rows["policy_version"] == 2
    assert len(rows["index"][new].unique()) == 64
    assert (rows["stamp"][new] == 7).all()


@pytest.mark.parametrize("budget", [32, 64])
async def test_a_restored_pipeline_with_its_budget_spent_is_finished(tmp_path, budget):
    async with small(buffer=hr.ReplayBuffer(999), total_steps=64) as pipe:
        await pipe.join()
        await pipe.save(tmp_path / "run")
    options = {"total_steps": budget, "restore_from": tmp_path / "run"}
    with pytest.raises(hr.CheckpointError, match=r"would lose. Pass buffer="):
        await small(**options).start()
    async with small(buffer=listing_buffer(), **options) as pipe:
        assert len(await stored(pipe)) == (await pipe.stats()).steps == 64


async def test_an_on_policy_pipeline_is_restored_with_new_episode_ids(tmp_path):
    async with small(policy=stamping(), max_policy_lag=0) as pipe:
        first = await anext(pipe.rollouts())
        await pipe.update_policy(stamps(4))
        await pipe.save(tmp_path / "run")
    second = await collect(policy_factory=stamping, restore_from=tmp_path / "run")
    assert (second["stamp"] == 4).all()
    assert (second["policy_version"] == 1).all()
    assert not torch.isin(second["collector", "traj_ids"], first["collector", "traj_ids"]).any()
    with pytest.raises(hr.SchemaError, match="checkpoint's weights don't fit"):
        await small(policy=stamping(5), restore_from=tmp_path / "run").start()
    with pytest.raises(hr.CheckpointError, match="buffer"):
        await small(buffer=hr.ReplayBuffer(9), restore_from=tmp_path / "run").start()
    with pytest.raises(FileNotFoundError):
        await small(restore_from=tmp_path / "absent").start()


@pytest.mark.parametrize(
    "options",
    [
        {"env": 5},
        {"env": []},
        {"num_collectors": 3, "env": [Counter] * 2},
        {"num_collectors": 0},
        {"envs_per_collector": 1.5},
        {"rollout_length": True},
        {"total_steps": 0},
        {"random_steps": -1},
        {"seed": "0"},
        {"max_policy_lag": -1},
        {"max_restarts": None},
        {"step_timeout": 0},
        {"inference": "remote"},
        {"policy": "net"},
        {"policy": torch.nn.Identity},
        {"policy_factory": torch.nn.Identity()},
        {"policy_factory": stamping, "policy": parity},
        {"postprocess": 1},
        {"buffer": 1000},
        {"acting": "cpu"},
        {"recording": ["lives"]},
        {"restore_from": 1},
        {"runtime": "inline"},
    ],
    ids=lambda options: next(iter(options)),
)
def test_a_bad_option_is_named(options):
    with pytest.raises(hr.OptionError, match=next(iter(options))):
        small(**options)


@pytest.mark.parametrize(
    ("group", "name", "value"),
    [
        (hr.Central, "actors", 0),
        (hr.Central, "max_batch", 0),
        (hr.Central, "max_wait", float("nan")),
        (hr.Acting, "exploration", "greedy"),
        (hr.Acting, "compile", "yes"),
        (hr.Acting, "initial_state", {1: 0}),
        (hr.Recording, "info_keys", "lives"),
        (hr.Recording, "float64", "no"),
    ],
)
def test_a_bad_option_of_a_group_is_named(group, name, value):
    with pytest.raises(hr.OptionError, match=name):
        group(**{name: value})


async def test_a_method_that_does_not_apply_names_the_one_that_does():
    async with small() as pipe:
        with pytest.raises(hr.OptionError, match=r"rollouts\(\)"):
            await pipe.sample(1)
    async with small(buffer=hr.ReplayBuffer(99)) as pipe:
        with pytest.raises(hr.OptionError, match=r"sample\(\)"):
            pipe.rollouts()


async def test_time_that_the_rate_limit_holds_collectors_counts_against_the_learner():
    async with small(Counter, buffer=hr.ReplayBuffer(4096, samples_per_insert=100)) as pipe:

        async def blamed():
            return (await pipe.stats()).bottleneck == "learner"

        await until(blamed)
        assert (await pipe.stats()).times.learner > 0

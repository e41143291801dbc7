"""An actor that raises, dies or hangs is restarted, and no row is lost or repeated."""

import asyncio
import functools
import itertools
import os
import signal
import threading
import time

import psutil
import pytest
import torch

import headrace as hr
from headrace.actors.replay.shard import Shard
from tests.envs import Counter, assert_consecutive
from tests.faults import (
    EPISODE,
    Constant,
    actor,
    assert_nothing_lost_or_repeated,
    counter,
    ended,
    every_row,
    until,
)

SMALL = {"envs_per_collector": 2, "rollout_length": 8}


class Faulty(Counter):
    """Calls `fault` before each step."""

    def __init__(self, fault):
        super().__init__(EPISODE)
        self.fault = fault

    def step(self, action):
        self.fault()
        return super().step(action)


def at_call(number, fault):
    calls = itertools.count(1)
    return lambda: next(calls) == number and fault()


def replace_method(monkeypatch, method, function):
    monkeypatch.setattr(Shard, method.__name__, functools.wraps(method)(function))


def overheat():
    raise RuntimeError("the motor overheated")


def leave():
    raise SystemExit("the motor overheated")


async def assert_complete(pipe, steps, folder):
    await pipe.join()
    stats = await pipe.stats()
    assert stats.steps == stats.buffer.inserted == stats.buffer.size == steps
    assert_nothing_lost_or_repeated(rows := await every_row(pipe.buffer, folder))
    assert stats.episodes == rows["next", "done"].sum()
    assert_consecutive(await pipe.buffer.sample(256, sequence_length=4))


def inline(env, **options):
    return hr.Pipeline(env, buffer=hr.ReplayBuffer(4096), runtime=hr.Inline(), **SMALL, **options)


@pytest.mark.parametrize("fault", [overheat, leave])
async def test_an_env_that_raises_is_restarted_logged_and_counted(fault, caplog, tmp_path):
    once = at_call(75, fault)
    async with inline([counter, lambda: Faulty(once)], total_steps=640) as pipe:
        await assert_complete(pipe, 640, tmp_path)
        assert (await pipe.stats()).restarts == (await actor(pipe, "collector", 1)).restarts == 1
    assert "Restarting collector 1 (1 of 3)" in caplog.text
    assert "the motor overheated" in caplog.text


async def test_an_env_that_blocks_is_restarted_and_then_named(caplog):
    freed = threading.Event()
    options = {"num_collectors": 1, "step_timeout": 0.5, "max_restarts": 1}
    try:
        async with inline(lambda: Faulty(freed.wait), **options) as pipe:
            with pytest.raises(hr.WorkerError, match=r"Collector 0 failed.*hung.*step_timeout"):
                await pipe.sample(1)
    finally:
        freed.set()
    assert "Restarting collector 0 (1 of 1): It hung" in caplog.text


async def test_a_slow_step_within_step_timeout_is_no_hang():
    options = {"num_collectors": 1, "envs_per_collector": 1, "rollout_length": 3, "total_steps": 3}
    slow = functools.partial(Faulty, lambda: time.sleep(2))
    async with hr.Pipeline(slow, step_timeout=2.5, runtime=hr.Inline(), **options) as pipe:
        await anext(pipe.rollouts())
        assert (await pipe.stats()).restarts == 0


async def test_join_raises_when_a_shard_cannot_be_started_again(monkeypatch):
    monkeypatch.setattr("headrace.control.buffer_service._ATTEMPTS", 1)
    async with inline(counter, total_steps=10**9) as pipe:
        replace_method(monkeypatch, Shard.start, lambda shard, node, host: overheat())
        replace_method(monkeypatch, Shard.heartbeat, lambda shard, wait: overheat())
        with pytest.raises(hr.WorkerError, match="could not be started again"):
            await pipe.join()
        assert (await pipe.stats()).state == "failed"


async def test_a_central_policy_that_raises_is_restarted_and_costs_no_step(caplog, tmp_path):
    once = at_call(40, overheat)
    options = {"policy_factory": lambda: Constant(once), "inference": "central"}
    async with inline(counter, total_steps=640, **options) as pipe:
        await assert_complete(pipe, 640, tmp_path)
        assert (await pipe.stats()).restarts == (await actor(pipe, "inference")).restarts == 1
    assert "Restarting inference actor 0" in caplog.text


async def test_a_shard_that_raises_is_restarted_with_its_rows(monkeypatch, caplog, tmp_path):
    async with inline(counter, total_steps=640) as pipe:
        await pipe.join()
        once, heartbeat = at_call(1, overheat), Shard.heartbeat
        replace_method(
            monkeypatch, Shard.heartbeat, lambda shard, wait: once() or heartbeat(shard, wait)
        )

        async def restarted():
            return (await pipe.stats()).restarts == 1

        await until(restarted)
        await assert_complete(pipe, 640, tmp_path)
    assert "Restarting shard 0: RuntimeError: the motor overheated" in caplog.text


async def test_a_successor_acts_on_the_current_weights_with_fresh_seeds():
    broken = threading.Event()

    def fault():
        if broken.is_set():
            broken.clear()
            overheat()

    options = {"policy": Constant(), "num_collectors": 1, "runtime": hr.Inline(), **SMALL}
    async with hr.Pipeline(lambda: Faulty(fault), **options) as pipe:
        rollouts = pipe.rollouts()
        first = (await anext(rollouts))["observation"][..., 0]
        await pipe.update_policy({"action": torch.tensor(1)})
        broken.set()
        async for rollout in rollouts:
            if not torch.isin(rollout["observation"][..., 0], first).any():
                break
    assert rollout["is_init"][:, 0].all()
    assert rollout["action"].eq(1).all()
    assert rollout["policy_version"].eq(1).all()


async def test_past_max_restarts_every_waiting_call_raises_with_the_traceback():
    go = threading.Event()
    env = [lambda: Faulty(lambda: go.wait() and overheat())]
    async with inline(env, max_restarts=2) as pipe:
        calls = (
            pipe.sample(1),
            pipe.buffer.sample(1),
            pipe.join(),
            anext(pipe.batches(1)),
            anext(pipe.episodes()),
        )
        waiting = asyncio.gather(*calls, return_exceptions=True)
        await asyncio.sleep(0)
        go.set()
        for error in await waiting:
            assert isinstance(error, hr.WorkerError)
            assert "Collector 0 failed, and max_restarts=2 is used up" in str(error)
            assert "in overheat\n" in str(error)
        stats = await pipe.stats()
        assert (stats.state, stats.restarts) == ("failed", 2)


async def test_closing_during_the_start_raises_closed_error():
    entered, freed = threading.Event(), threading.Event()
    pipe = inline([lambda: entered.set() or (freed.wait() and counter())])
    starting = asyncio.ensure_future(pipe.start())
    await until(entered.is_set)
    closing = asyncio.ensure_future(pipe.close())
    with pytest.raises(hr.ClosedError, match="while it started"):
        await starting
    freed.set()
    await closing


@pytest.mark.timeout(400)
async def test_actors_that_are_killed_or_stopped_lose_and_repeat_no_row(
    ray_runtime, caplog, tmp_path
):
    # The rate limit lets each fault have its share of the steps, and no more.
    share, roles = 4096, ("collector", "shard", "inference")
    total = 4 * share
    async with hr.Pipeline(
        counter,
        policy=lambda observation: observation[:, 2] % 2,
        inference="central",
        buffer=hr.ReplayBuffer(total, shards=2, samples_per_insert=1),
        total_steps=total,
        step_timeout=3,
        max_restarts=20,
        runtime=ray_runtime,
        **SMALL,
    ) as pipe:

        async def learn(rows):
            for _ in range(rows // 64):
                assert_consecutive(await pipe.sample(16, sequence_length=4))

        async def replaced(old):
            new = await actor(pipe, old.role, old.index)
            return new.pid != old.pid and new.restarts > old.restarts

        for fault, index in ((signal.SIGKILL, 0), (signal.SIGSTOP, -1)):
            await learn(share // 2)
            actors = (await pipe.stats()).actors
            victims = [[a for a in actors if a.role == role][index] for role in roles]
            processes = [psutil.Process(victim.pid) for victim in victims]
            for process in processes:
                process.send_signal(fault)
            await learn(share // 2)
            for victim, process in zip(victims, processes, strict=True):
                await until(lambda victim=victim: replaced(victim))
                await until(lambda process=process: ended(process))
        async for batch in pipe.batches(64, prefetch=0):
            assert torch.equal(batch["action"], batch["observation"][:, 2] % 2)
        await pipe.join()
        stats = await pipe.stats()
        assert stats.steps == stats.buffer.inserted == total
        assert stats.restarts >= 6
        assert_nothing_lost_or_repeated(rows := await every_row(pipe.buffer, tmp_path))
        assert stats.episodes == rows["next", "done"].sum()
    for who in ("collector 0", "collector 1", "shard 0", "shard 1", "inference actor 0"):
        assert f"Restarting {who}" in caplog.text


async def test_an_env_that_ends_its_process_is_restarted_and_then_named(ray_runtime, caplog):
    class Exiting(Counter):
        def step(self, action):
            os._exit(1)

    options = {"buffer": hr.ReplayBuffer(64), "max_restarts": 1, "runtime": ray_runtime}
    async with hr.Pipeline([Exiting], **options) as pipe:
        with pytest.raises(hr.WorkerError, match=r"Collector 0 failed.*process is gone"):
            await pipe.sample(1)
    assert "Restarting collector 0 (1 of 1)" in caplog.text


async def test_a_waiting_call_raises_when_the_owner_of_the_rows_dies(ray_runtime):
    async with hr.ReplayBuffer(64, runtime=ray_runtime) as buffer:
        waiting = asyncio.ensure_future(buffer.sample(1))
        psutil.Process(buffer._service.client.coordinator.pid).kill()
        with pytest.raises((hr.WorkerError, hr.ClosedError), match="storage owner died"):
            await waiting

"""Whole episodes from a queue, stale ones, dead writers, and `finish`."""

import asyncio
import copy
import itertools
import subprocess
import sys

import pytest
import torch

import headrace as hr
from headrace.actors.replay import writer
from headrace.storage.ring import queue as queues
from tests import envs
from tests.buffers import buffer, group, groups_in, numbered, steps
from tests.faults import Constant, counter, until

EPISODES = {"sequence_length": 4, "boundary": "episode"}


def queue(capacity, **options):
    return buffer(capacity, sampler=hr.Fifo(), **options)


async def counts(replay):
    stats = await replay.stats()
    assert stats.inserted == stats.sampled + stats.stale + stats.dropped + stats.size
    return stats.sampled, stats.stale, stats.dropped, stats.size


async def test_episodes_come_whole_in_the_order_in_which_they_finish():
    async with queue(16) as replay:
        for rows in (group(1, 0, 2), group(2, 0, 1), group(3, 0, 3, True), group(2, 1, 2, True)):
            await replay.extend(rows)
        assert groups_in(await replay.sample(2, **EPISODES)) == [(3, 3), (2, 2)]
        with pytest.raises(hr.StallError, match="finish 1 episodes"):
            await replay.sample(1, timeout=0, **EPISODES)
        learner = asyncio.ensure_future(replay.sample(1, **EPISODES))
        await replay.extend(group(1, 2, 4, True))
        assert groups_in(await learner) == [(1, 4)]
        assert await counts(replay) == (9, 0, 0, 0)


async def test_an_unfinished_episode_holds_writers_up_only_once_its_shard_is_full():
    async with queue(8) as replay:
        await replay.extend(group(0, 0, 1))
        for name in (1, 2, 3):
            await replay.extend(group(name, 0, 2, True), timeout=0)
            assert groups_in(await replay.sample(1, **EPISODES)) == [(name, 2)]
        with pytest.raises(hr.StallError, match=r"oldest episode in shard 0.* to finish"):
            await replay.extend(group(4, 0, 2, True), timeout=0)
        await replay.extend(group(0, 1, 2, True), timeout=0)
        assert groups_in(await replay.sample(1, **EPISODES)) == [(0, 2)]
        await replay.extend(group(4, 0, 2, True), timeout=0)


async def test_an_episode_is_never_cut_to_fit_a_batch_or_a_shard():
    async with queue(12, shards=2) as replay:
        producer = copy.copy(replay)
        for name in (0, 1):
            await producer.extend(group(name, 0, 4, True))
        with pytest.raises(hr.StallError, match="learners to take rows"):
            await producer.extend(group(2, 0, 4, True), timeout=0)
        with pytest.raises(hr.OptionError, match="has 4 steps, and sequence_length=3"):
            await replay.sample(1, sequence_length=3, boundary="episode")
        with pytest.raises(hr.StallError):
            await replay.extend(group(2, 0, 4, True), timeout=0)
        assert sorted(groups_in(await replay.sample(2, **EPISODES))) == [(0, 4), (1, 4)]
        await producer.close()


async def test_rows_with_no_ids_are_refused_as_episodes_and_kept():
    async with queue(8) as replay:
        await replay.extend(group(0, 0, 3, True).exclude("collector"))
        with pytest.raises(hr.OptionError, match="traj_ids"):
            await replay.sample(1, **EPISODES)
        assert len(await replay.sample(3)) == 3


async def test_stale_rows_are_dropped_one_by_one_or_with_their_whole_episode():
    async with queue(16, max_staleness=1) as rows, queue(16, max_staleness=1) as episodes:
        for replay in (rows, episodes):
            for name, versions in enumerate(([0, 2], [1, -1], [0, 0], [2, 2])):
                await replay.extend(group(name, 0, 2, True, torch.tensor(versions)))
            for _ in range(3):
                await replay.update_policy({"w": torch.zeros(1)})
        assert (await rows.sample(4))["policy_version"].tolist() == [2, 1, -1, 2]
        assert await counts(rows) == (4, 3, 0, 1)
        assert groups_in(await episodes.sample(1, **EPISODES)) == [(1, 2)]
        assert await counts(episodes) == (2, 4, 0, 2)
        with pytest.raises(hr.StallError, match="dropped 4 stale"):
            await episodes.sample(2, timeout=0, **EPISODES)


async def test_a_killed_writers_episode_is_dropped_and_a_closed_ones_too(monkeypatch):
    async with queue(8) as replay:
        with subprocess.Popen([sys.executable, "-c", "input()"], stdin=subprocess.PIPE) as other:
            with monkeypatch.context() as patch:
                patch.setattr(writer, "getpid", lambda: other.pid)
                await replay.extend(group(0, 0, 3))
            await (closed := copy.copy(replay)).extend(group(1, 0, 2))
            await replay.extend(group(2, 0, 2, True))
            assert groups_in(await replay.sample(1, **EPISODES)) == [(2, 2)]
            await closed.close()
            assert await counts(replay) == (2, 0, 2, 3)
            other.kill()
        writing = asyncio.ensure_future(replay.extend(group(3, 0, 4, True)))
        assert groups_in(await replay.sample(1, timeout=60, **EPISODES)) == [(3, 4)]
        await writing
        assert await counts(replay) == (6, 0, 5, 0)


async def test_a_writer_that_cannot_be_seen_keeps_its_episode_while_it_renews_its_lease(
    monkeypatch,
):
    clock, renewals, expect = [queues._now()], [], queues.Queue.expect
    monkeypatch.setattr(queues, "_now", lambda: clock[0])
    monkeypatch.setattr(queues.Queue, "expect", lambda *call: renewals.append(expect(*call)))
    monkeypatch.setattr(writer.Writer, "_is_leased", lambda *_: True)
    monkeypatch.setattr(writer, "_RENEW_EVERY", 0.01)
    async with queue(8) as replay:
        await replay.extend(group(0, 0, 2))
        await replay.extend(group(1, 0, 1, True))
        await replay.sample(1, **EPISODES)
        clock[0] += 10**4
        renewals.clear()
        await until(lambda: len(renewals) > 1)
        assert await counts(replay) == (1, 0, 0, 2)
        monkeypatch.setattr(queues.Queue, "expect", lambda *_: renewals.clear())
        await until(lambda: not renewals)
        clock[0] += 10**4
        assert await counts(replay) == (1, 0, 2, 0)
        await replay.extend(group(0, 2, 4, True))
        assert await counts(replay) == (1, 0, 4, 0)


@pytest.mark.parametrize("shards", [1, 3])
async def test_learners_share_out_the_episodes_and_end_after_finish(shards):
    async def learn(replay):
        return [g async for batch in replay.batches(2, **EPISODES) for g in groups_in(batch)]

    async with queue(36, shards=shards) as replay:
        ranks = [asyncio.to_thread(asyncio.run, learn(replay)) for _ in range(3)]
        learning = asyncio.gather(*ranks)
        producer = copy.copy(replay)
        for name in range(41):
            await producer.extend(group(name, 0, 1 + name % 4, True), timeout=60)
        await producer.extend(group(99, 0, 2))
        await producer.finish()
        assert sorted(itertools.chain(*await learning)) == [
            (name, 1 + name % 4) for name in range(41)
        ]
        assert await counts(replay) == (101, 0, 2, 0)
        await producer.close()


async def test_a_learner_does_not_end_while_another_may_give_rows_back():
    async with queue(8) as replay:
        await replay.extend(numbered(0, 2))
        await replay.finish()
        table, request = replay._service.client.table, replay._collator(replay._service).request
        request.fit(table.layout)
        table.take(request, queues.Claim(1, 2), None)
        with pytest.raises(hr.StallError, match="given back"):
            await replay.sample(2, timeout=0)
        table.settle(1, False)
        assert [len(batch) async for batch in replay.batches(4)] == [2]


@pytest.mark.parametrize("shards", [1, 2])
async def test_a_checkpoint_has_each_episode_in_one_state(tmp_path, shards):
    async with queue(24, max_staleness=0) as replay, queue(24, shards=shards) as other:
        for name, version in enumerate([1, 0, 1, 1]):
            await replay.extend(group(name, 0, 2, name < 3, version))
        for _ in range(2):
            await replay.update_policy({"w": torch.zeros(1)})
        await replay.sample(1, **EPISODES)
        await replay.save(tmp_path / "saved")
        saved = await hr.read_checkpoint(tmp_path / "saved")
        assert (saved.inserted, saved.sampled, saved.size) == (8, 2, 4)
        await other.restore(tmp_path / "saved")
        assert await counts(other) == (2, 2, 2, 2)
        await other.finish()
        await other.save(tmp_path / "finished")
        await replay.restore(tmp_path / "finished")
        assert [groups_in(batch) async for batch in replay.batches(4, **EPISODES)] == [[(2, 2)]]


@pytest.mark.parametrize(("envs_each", "shards"), [(2, 2), (1, 3)])
async def test_a_pipelines_episodes_come_whole(envs_each, shards):
    options = {"envs_per_collector": envs_each, "rollout_length": 3, "runtime": hr.Inline()}
    replay = queue(90, shards=shards)
    async with hr.Pipeline(
        lambda: envs.Counter(4), buffer=replay, total_steps=180, **options
    ) as pipe:
        with pytest.raises(hr.OptionError, match="pipeline that is collecting"):
            await replay.finish()
        batch = torch.cat([batch async for batch in pipe.batches(2, timeout=60, **EPISODES)])
        assert (batch["observation"][..., 2] == torch.arange(4)).all()
        taken, _, dropped, _ = await counts(replay)
    assert taken == batch.numel() == 180 - dropped
    assert dropped <= 3 * 2 * envs_each


async def test_max_policy_lag_bounds_what_a_learner_gets_from_a_queue():
    options = {"envs_per_collector": 2, "rollout_length": 8, "runtime": hr.Inline()}
    policy = Constant()
    pipeline = hr.Pipeline(counter, policy=policy, buffer=queue(400), max_policy_lag=1, **options)
    async with pipeline as pipe:
        for version in range(20):
            assert (await pipe.sample(4, timeout=60))["policy_version"].min() >= version - 1
            await pipe.update_policy(policy)
        assert (await pipe.buffer.stats()).stale


async def test_a_claim_jumps_over_the_rows_that_were_read_behind_an_unfinished_episode():
    async with queue(4000) as replay:
        await replay.extend(steps(0, 2, env=1))
        await replay.extend(steps(0, 2000, length=10))
        for count in (150, 1):
            await replay.sample(count, sequence_length=10, boundary="pad")
        assert queues.Queue.of(replay._service.client.rings[0])._states[2] <= -1500

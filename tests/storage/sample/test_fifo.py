"""The buffer as a queue."""

import asyncio
import itertools

import pytest
import torch

import headrace as hr
from headrace.actors.replay import fifo
from headrace.storage.ring import queue as claims
from headrace.storage.ring.queue import Claim
from headrace.storage.sample.request import Request
from headrace.storage.sample.windows import Window
from tests import envs
from tests.buffers import (
    all_rows,
    assert_whole,
    buffer,
    each_ring,  # noqa: F401
    frames,
    numbered,
    rollout,
    steps,
)
from tests.collecting import small

MASK = ("collector", "mask")


def queue(capacity, **options):
    return buffer(capacity, sampler=hr.Fifo(), **options)


async def test_rows_come_once_and_oldest_first():
    async with queue(16) as replay:
        for first in range(0, 60, 6):
            await replay.extend(numbered(first, first + 6))
            assert (await replay.sample(4))["n"].tolist() == list(range(first, first + 4))
            assert (await replay.stats()).size == 2
            assert (await replay.sample(2))["n"].tolist() == [first + 4, first + 5]
        await replay.extend(numbered(0, 2))
        with pytest.raises(hr.StallError, match="insert 3 rows: the queue holds 2 unread"):
            await replay.sample(3, timeout=0)


async def test_a_writer_waits_for_room_and_says_so():
    async with queue(8) as replay:
        await replay.extend(numbered(0, 4))
        await replay.extend(numbered(4, 8))
        with pytest.raises(hr.StallError, match="learner"):
            await replay.extend(numbered(8, 12), timeout=0.05)
        writing = asyncio.create_task(replay.extend(numbered(8, 12)))
        drawn = [await replay.sample(4) for _ in range(3)]
        await writing
        assert torch.cat(drawn)["n"].tolist() == list(range(12))


@pytest.mark.parametrize("shards", [1, 3])
async def test_learners_on_threads_share_out_the_rows(shards):
    async with queue(60, shards=shards) as replay:

        async def learn():
            return [await replay.sample(5, timeout=60) for _ in range(40)]

        learners = [asyncio.create_task(asyncio.to_thread(asyncio.run, learn())) for _ in range(3)]
        for first in range(0, 600, 12):
            await replay.extend(numbered(first, first + 12), timeout=60)
        assert_whole(
            rows := torch.cat([b for some in await asyncio.gather(*learners) for b in some])
        )
        assert sorted(rows["n"].tolist()) == list(range(600))


@pytest.mark.parametrize("turns", range(8))
async def test_a_cancelled_sample_or_a_failed_transform_loses_nothing(turns):
    failures = [ZeroDivisionError()]

    def transform(batch):
        if failures:
            raise failures.pop()
        return batch

    async with queue(16, transform=transform) as replay:
        await replay.extend(numbered(0, 2))
        with pytest.raises(ZeroDivisionError):
            await replay.sample(2)
        sampling = asyncio.create_task(replay.sample(4))
        await asyncio.sleep(0)
        await replay.extend(numbered(2, 8))
        for _ in range(turns):
            await asyncio.sleep(0)
        drawn = [] if sampling.cancel() else [sampling.result()]
        await asyncio.wait([sampling])
        drawn.append(await replay.sample(8 - 4 * len(drawn), timeout=60))
        assert torch.cat(drawn)["n"].tolist() == list(range(8))


async def test_a_learner_that_meets_a_locked_shard_loses_nothing():
    async with queue(16, shards=2) as replay:
        await replay.extend(numbered(0, 8))
        with replay._service.client.rings[1].locked():
            sampling = asyncio.create_task(replay.sample(4))
            await asyncio.sleep(0.1)
        rows = torch.cat([await sampling, await replay.sample(4, timeout=5)])
        assert sorted(rows["n"].tolist()) == list(range(8))


async def test_the_claim_of_a_lost_remote_learner_lapses_and_frees_its_rows(monkeypatch):
    async with queue(8) as replay:
        await replay.extend(numbered(0, 4))
        await replay.extend(numbered(4, 8))
        table, request = replay._service.client.table, Request(Window())
        request.fit(table.layout)
        assert len(table.take(request, Claim(1, 2, own=False), None)) == 2
        assert (await replay.sample(4))["n"].tolist() == [2, 3, 4, 5]
        with pytest.raises(hr.StallError, match="a learner to finish taking the oldest rows"):
            await replay.extend(numbered(8, 12), timeout=0)
        later = claims._now() + 10**4
        monkeypatch.setattr(claims, "_now", lambda: later)
        await replay.extend(numbered(8, 12), timeout=60)
        assert (await replay.sample(4))["n"].tolist() == [6, 7, 8, 9]


async def test_a_learner_that_stands_still_loses_nothing_or_is_told(monkeypatch, caplog):
    def transform(batch):
        if later := stalls and stalls.pop():
            monkeypatch.setattr(claims, "_now", lambda: later)
            replay._service.client.table.settle(
                -1, False
            )  # Any claim that has expired ends with it.
            raise ZeroDivisionError
        return batch

    stalls = [claims._now() + 200]
    async with queue(8, transform=transform) as replay:
        await replay.extend(numbered(0, 4))
        with pytest.raises(ZeroDivisionError):
            await replay.sample(4)
        assert (await replay.sample(4, timeout=0))["n"].tolist() == [0, 1, 2, 3]
        assert "may be lost" not in caplog.text
        await replay.extend(numbered(4, 8))
        stalls.append(claims._now() + 10**4)
        monkeypatch.setattr(fifo, "monotonic", itertools.count(0, 10**3).__next__)
        with pytest.raises(ZeroDivisionError):
            await replay.sample(4)
        assert "may be lost" in caplog.text


async def test_an_abandoned_episode_holds_up_no_writer_while_other_sequences_keep_coming():
    window = {"sequence_length": 4, "boundary": "pad", "timeout": 60}
    async with queue(24) as replay:
        await replay.extend(steps(0, 2, env=1))
        for first in range(0, 20, 4):
            await replay.extend(steps(first, first + 4))
        await replay.sample(1, **window)
        with pytest.raises(hr.StallError):
            await replay.extend(steps(20, 24), timeout=0)
        words = claims.Queue.of(replay._service.client.rings[0])._words
        words[claims._WANTED_UNTIL] += 10**4  # The writer goes on waiting.
        assert (await replay.sample(1, **window))[MASK].tolist() == [[True, True, False, False]]
        await replay.extend(steps(20, 24), timeout=0)


@pytest.mark.parametrize("boundary", ["pad", "cross"])
@pytest.mark.parametrize("shards", [1, 2])
async def test_a_pipelines_every_step_is_in_one_sequence(boundary, shards):
    options = {"num_collectors": 2, "envs_per_collector": 3, "rollout_length": 4}
    replay = queue(120, shards=shards)
    pipeline = hr.Pipeline(
        lambda: envs.Counter(7), buffer=replay, total_steps=600, runtime=hr.Inline(), **options
    )
    async with pipeline:
        form = {"sequence_length": 5, "boundary": boundary, "timeout": 60}
        batch = torch.cat([batch async for batch in pipeline.batches(4, **form)])
    real = batch[batch[MASK]]
    names = torch.stack([real["collector", "traj_ids"], real["observation"][:, 2].long()], 1)
    assert len(names.unique(dim=0)) == len(names) == 600
    follows = batch[MASK][:, 1:] & ~batch["next", "done"][:, :-1, 0]
    assert (batch["observation"][:, 1:] == batch["next", "observation"][:, :-1])[follows].all()
    assert (follows != batch[MASK][:, 1:]).any() == (boundary == "cross")


async def test_the_last_batch_may_be_short():
    options = {"envs_per_collector": 2, "rollout_length": 5, "total_steps": 50}
    async with hr.Pipeline(envs.Counter, buffer=queue(40), runtime=hr.Inline(), **options) as run:
        assert [len(batch) async for batch in run.batches(16)] == [16, 16, 16, 2]


@pytest.mark.parametrize("shards", [1, 2])
async def test_a_checkpoint_holds_the_unread_rows_with_their_links(tmp_path, shards):
    window = {"sequence_length": 4, "boundary": "cross"}
    async with queue(100) as replay, queue(100, shards=shards) as other:
        for time in range(8):
            await replay.extend(rollout(3, time, time + 1))
        read = await replay.sample(2, **window)
        assert len(await all_rows(replay)) == (await replay.stats()).size == 16
        await replay.save(tmp_path / "saved")
        await other.restore(tmp_path / "saved")
        seen = torch.cat([read, await other.sample(4, timeout=0, **window)])["observation"]
        assert len(seen.flatten(0, 1).unique(dim=0)) == 24
        assert (seen.diff(dim=1) == torch.tensor([0, 0, 1])).all()


async def test_a_restore_that_would_drop_unread_rows_is_refused(tmp_path):
    async with queue(40) as replay, queue(29) as smaller:
        await replay.extend(numbered(0, 30))
        await replay.save(tmp_path / "saved")
        await smaller.extend(numbered(50, 52))
        with pytest.raises(hr.CapacityError, match=r"30 rows.*capacity=29"):
            await smaller.restore(tmp_path / "saved")
        assert (await smaller.sample(2))["n"].tolist() == [50, 51]


async def test_a_restore_is_refused_while_collectors_could_take_its_room(tmp_path):
    async with queue(100) as replay:
        async with small(buffer=replay) as pipe:
            await pipe.sample(1)
            await pipe.save(tmp_path / "saved")
            with pytest.raises(hr.OptionError, match="restore_from="):
                await replay.restore(tmp_path / "saved")
        async with small(buffer=replay, restore_from=tmp_path / "saved") as pipe:
            assert len(await pipe.sample(50)) == 50


async def test_a_queue_goes_with_compact_frames_and_n_steps():
    written = frames(60, length=10)
    async with queue(24, compact=True) as replay:
        for first in range(0, 60, 10):
            await replay.extend(written[first : first + 10])
            batch = await replay.sample(10, n_step=2, gamma=1.0)
            assert torch.equal(batch["observation"], written["observation"][first : first + 10])
            assert batch["next", "reward"].flatten().tolist() == [*range(3, 20, 2), 10]


async def test_what_a_queue_cannot_do_is_refused_with_the_reason():
    with pytest.raises(hr.OptionError, match="samples_per_insert"):
        queue(100, samples_per_insert=1)
    async with queue(10) as replay:
        with pytest.raises(hr.OptionError, match="one write plus one batch"):
            await replay.extend(rollout(1, 0, 11))
        await replay.extend(rollout(1, 0, 6))
        with pytest.raises(hr.OptionError, match="one write plus one batch"):
            await replay.sample(5)
        with pytest.raises(hr.OptionError, match="'pad', 'cross' or 'episode'"):
            await replay.sample(1, sequence_length=2)
        assert len(await replay.sample(4)) == 4

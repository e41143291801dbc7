"""min_size, the rate limit, prefetching, and waits that end early."""

import asyncio
import copy
import logging
import threading

import pytest

import headrace as hr
from headrace.actors.replay import client, writer
from headrace.actors.runtime import deadline
from headrace.storage import table
from headrace.storage.ring.ring import Ring
from tests.buffers import buffer, each_sampler, numbered, numbers_in, steps
from tests.buffers import each_ring as each_ring
from tests.envs import Counter
from tests.faults import until


async def sampled_reaches(replay, rows):
    async def reached():
        return (await replay.stats()).sampled == rows

    await until(reached)


async def waiting(call):
    """Start a call that can't finish yet."""
    task = asyncio.ensure_future(call)
    assert not (await asyncio.wait([task], timeout=0.02))[0]
    return task


async def cancel(task):
    task.cancel()
    with pytest.raises(asyncio.CancelledError):
        await task


async def test_sample_waits_for_min_size_and_says_so():
    async with buffer(16, shards=2, min_size=6) as replay:
        learner = await waiting(replay.sample(4))
        await replay.extend(numbered(0, 5))
        with pytest.raises(hr.StallError, match=r"learner waited.*holds 5, and min_size=6"):
            await replay.sample(1, timeout=0.01)
        assert not learner.done()
        await replay.extend(numbered(5, 6))
        assert len(await learner) == 4


async def test_a_long_wait_is_logged(monkeypatch, caplog):
    monkeypatch.setattr(deadline, "FIRST_REPORT", 0.0)
    async with buffer(16, min_size=6) as replay:
        with caplog.at_level(logging.WARNING, "headrace"), pytest.raises(hr.StallError):
            await replay.sample(1, timeout=0.2)
    assert "A learner has waited" in caplog.text
    assert "min_size=6" in caplog.text


@pytest.mark.parametrize(
    ("ratio", "write", "batch"), [(1, 8, 8), (0.25, 500, 2), (4, 1, 300), (0.01, 3, 5), (50, 2, 7)]
)
async def test_the_rate_limit_keeps_its_ratio_with_no_deadlock_at_any_size(ratio, write, batch):
    rows = numbered(0, write)

    async def insert():
        while True:
            await replay.extend(rows, timeout=60)

    async with buffer(64, shards=2, samples_per_insert=ratio) as replay:
        await replay.extend(rows, count=False)
        await replay.sample(batch)
        inserting = asyncio.ensure_future(insert())
        for _ in range(max(3, int(4 * ratio * write / batch))):
            await replay.sample(batch, timeout=60)
            stats = await replay.stats()
            assert abs(ratio * (stats.inserted - write) - stats.sampled) <= ratio * write + batch
        await cancel(inserting)


async def test_the_side_that_is_ahead_waits_and_says_for_whom():
    async with buffer(64, samples_per_insert=100, min_size=4) as replay:
        await replay.extend(numbered(0, 4), timeout=0)
        await replay.extend(numbered(4, 40), count=False, timeout=0)
        await replay.sample(10, timeout=0)
        with pytest.raises(hr.StallError, match=r"learner.*writers.*samples_per_insert=100"):
            await replay.sample(10, timeout=0)
        await replay.extend(numbered(40, 42), timeout=0)
        with pytest.raises(hr.StallError, match=r"writer.*learners.*190 rows"):
            await replay.extend(numbered(42, 44), timeout=0)
        await replay.extend(numbered(42, 43), count=False, timeout=0)
        assert (await replay.stats()).inserted == 43


async def test_a_learner_that_waits_for_a_whole_sequence_lets_writers_on():
    async with buffer(64, samples_per_insert=1000) as replay:
        learner = asyncio.ensure_future(replay.sample(1, sequence_length=8, timeout=60))
        for rows in steps(0, 8).split(2):
            await replay.extend(rows, timeout=60)
        assert (await learner)["observation"][0, :, 2].tolist() == list(range(8))


@each_sampler
async def test_cancelled_waits_lose_and_count_nothing(sampler):
    async with buffer(16, sampler=sampler, samples_per_insert=200) as replay:
        await cancel(await waiting(replay.sample(4)))
        await replay.extend(numbered(0, 4))
        await cancel(await waiting(replay.extend(numbered(4, 8))))
        stats = await replay.stats()
        assert (stats.inserted, stats.sampled) == (4, 0)
        assert await numbers_in(replay) == [0, 1, 2, 3]


def test_the_wrong_way_to_start_names_the_right_one():
    with pytest.raises(TypeError, match=r"needs `async with`.*hr\.sync"), buffer(16):
        pass
    with pytest.raises(hr.ClosedError, match=r"in hr\.sync, `with`"):
        hr.sync.ReplayBuffer(16).sample(1)


async def test_closing_ends_every_wait():
    replay = buffer(16, samples_per_insert=200)
    with pytest.raises(hr.ClosedError, match="isn't started"):
        await replay.sample(1)
    async with replay:
        await replay.extend(numbered(0, 4))
        calls = [await waiting(replay.extend(numbered(4, 8)))]
    async with buffer(16) as replay:
        calls += [await waiting(replay.sample(1)), await waiting(anext(replay.batches(1)))]
    for call in (*calls, replay.stats(), replay.clear()):
        with pytest.raises(hr.ClosedError):
            await call


async def test_sampling_in_a_tight_loop_lets_other_tasks_run():
    async with buffer(16) as replay:
        await replay.extend(numbered(0, 4))
        other = asyncio.ensure_future(asyncio.sleep(0))
        for _ in range(100_000):
            await replay.sample(1)
            if other.done():
                break
        assert other.done()


@pytest.mark.parametrize("prefetch", [0, 3])
async def test_batches_go_on_after_a_timeout_and_a_cancel_and_skip_no_row(prefetch):
    async with buffer(24, sampler=hr.WithoutReplacement()) as replay:
        batches = replay.batches(4, prefetch=prefetch)
        with pytest.raises(hr.StallError, match=r"waited (?!0\.0).* s for writers"):
            await anext(replay.batches(4, prefetch=prefetch, timeout=0.1))
        await cancel(await waiting(anext(batches)))
        await replay.extend(numbered(0, 24))
        drawn = [n for _ in range(6) for n in (await anext(batches))["n"].tolist()]
    assert sorted(drawn) == list(range(24))


async def test_prefetching_runs_ahead_and_gives_back_what_was_never_taken():
    async with buffer(24, sampler=hr.WithoutReplacement()) as replay:
        await replay.extend(numbered(0, 24))
        batches = replay.batches(4, prefetch=3)
        first = await anext(batches)
        await sampled_reaches(replay, 16)
        await batches.aclose()
        await sampled_reaches(replay, 4)
        rest = await replay.sample(20)
    assert sorted(first["n"].tolist() + rest["n"].tolist()) == list(range(24))


async def test_an_error_in_a_prefetched_transform_reaches_the_learner():
    async with buffer(4, transform=lambda batch: 1 / 0) as replay:
        await replay.extend(numbered(0, 4))
        with pytest.raises(ZeroDivisionError):
            await anext(replay.batches(2))


@pytest.mark.parametrize("prefetch", [0, 2])
async def test_batches_end_when_a_finished_pipelines_credit_is_spent(prefetch):
    replay = buffer(1000, shards=2, samples_per_insert=2, min_size=16)
    options = {"num_collectors": 1, "envs_per_collector": 2, "rollout_length": 8}
    async with hr.Pipeline(Counter, buffer=replay, total_steps=320, **options) as pipe:
        delivered = sum([len(batch) async for batch in pipe.batches(8, prefetch=prefetch)])
        with pytest.raises(hr.FinishedError):
            await pipe.sample(8)
    assert 0 <= delivered - 2 * (320 - 16) <= 2 * 16 + 8


@each_sampler
async def test_a_large_write_that_is_cancelled_is_whole_or_absent(sampler, monkeypatch):
    monkeypatch.setattr(writer, "_QUICK_ROWS", 0)
    monkeypatch.setattr(table, "QUICK_BYTES", 0)
    async with buffer(400, shards=2, sampler=sampler) as replay:
        await replay.extend(numbered(0, 10))
        for turns in range(1, 12):
            rows = numbered(10 * turns, 10 * turns + 10)
            calls = [asyncio.ensure_future(c) for c in (replay.extend(rows), replay.sample(3))]
            for _ in range(turns):
                await asyncio.sleep(0.0001)
            for call in calls:
                call.cancel()
            await asyncio.wait(calls)
            rows.zero_()
        found = await numbers_in(replay)
    assert found == [
        10 * write + n for write in sorted({n // 10 for n in found}) for n in range(10)
    ]


async def test_a_large_batch_that_is_cancelled_while_it_is_joined_stays_in_its_pass(monkeypatch):
    reached, go_on, join = threading.Event(), threading.Event(), client.join

    def slow_join(*arguments):
        reached.set()
        assert go_on.wait(60), "the join blocked the loop"
        return join(*arguments)

    async with buffer(10, sampler=hr.WithoutReplacement()) as replay:
        await replay.extend(numbered(0, 10))
        first = await replay.sample(6)
        for module in (table, client):
            monkeypatch.setattr(module, "QUICK_BYTES", 0)
        monkeypatch.setattr(client, "join", slow_join)
        call = asyncio.ensure_future(replay.sample(8))
        await until(reached.is_set)
        await cancel(call)
        go_on.set()
        rest = await replay.sample(14)
    assert sorted(first["n"].tolist() + rest["n"].tolist()) == sorted([*range(10)] * 2)


async def test_a_large_write_leaves_the_loop_and_once_begun_runs_to_its_end(monkeypatch):
    reached, go_on, write = threading.Event(), threading.Event(), Ring.store

    def slow_write(*arguments):
        reached.set()
        assert go_on.wait(60), "the write blocked the loop"
        write(*arguments)

    monkeypatch.setattr(writer, "_QUICK_ROWS", 0)
    monkeypatch.setattr(Ring, "store", slow_write)
    async with buffer(16) as replay:
        call = asyncio.ensure_future(replay.extend(numbered(0, 10)))
        await until(reached.is_set)
        call.cancel()
        go_on.set()
        await asyncio.wait([call])
        assert call.cancelled()
        assert await numbers_in(replay) == list(range(10))


async def test_a_copy_survives_the_cancelling_of_its_first_call():
    async with buffer(8) as replay:
        copied = copy.copy(replay)
        first = asyncio.ensure_future(copied.sample(1))
        await asyncio.sleep(0)
        await cancel(first)
        await copied.extend(numbered(0, 2))
        await copied.close()
        assert await numbers_in(replay) == [0, 1]

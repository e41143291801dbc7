"""`batches()` with its defaults: drawing ahead changes no result and no count."""

import asyncio
import itertools
import threading

import pytest
import torch

import headrace as hr
from headrace.replay import pace
from headrace.replay.pace import Pace
from tests.buffers import buffer, numbered


@pytest.fixture(params=["one by one", "in a row", "on a thread"])
def options(request, monkeypatch):
    """A buffer's options for each way to draw ahead, which is taken whatever the timings."""
    monkeypatch.setattr(pace, "_AHEAD", 1e6)
    monkeypatch.setattr(pace, "_COOLING", 1e6 * (request.param == "one by one"))
    monkeypatch.setattr(Pace, "thread_pays", lambda self: True)
    return {"transform": lambda batch: batch} if request.param == "on a thread" else {}


async def taken(batches, count):
    return [(await anext(batches))["n"].tolist() for _ in range(count)]


async def test_a_seed_gives_the_batches_that_sample_would(options):
    async with buffer(99, seed=3, **options) as one, buffer(99, seed=3) as other:
        for replay in (one, other):
            await replay.extend(numbered(0, 99))
        sampled = [(await other.sample(4))["n"].tolist() for _ in range(50)]
        assert await taken(one.batches(4), 50) == sampled


async def test_a_batch_counts_only_once_it_is_taken(options):
    async with buffer(99, **options) as replay:
        await replay.extend(numbered(0, 99))
        batches = replay.batches(4)
        for count in range(1, 40):
            await anext(batches)
            assert (await replay.stats()).sampled == 4 * count


async def test_the_rate_limit_holds_back_batches_that_are_in_stock(options):
    async def until_stalled(draw):
        count = 0
        with pytest.raises(hr.StallError, match="samples_per_insert=2"):  # noqa: PT012
            while await draw() is not None:
                count += 1
        return count

    counts = []
    for iterate in (False, True):
        async with buffer(99, samples_per_insert=2, **options) as replay:
            batches = replay.batches(4, timeout=0)
            draw = batches.__anext__ if iterate else lambda: replay.sample(4, timeout=0)
            for first in (0, 21):
                await replay.extend(numbered(first, first + 21))
                counts.append(await until_stalled(draw))
    assert counts[:2] == counts[2:] == [21, 11]


async def test_a_cancelled_wait_for_the_rate_limit_loses_no_row_of_the_pass(options):
    limit = {"samples_per_insert": 1, "min_size": 90}
    async with buffer(200, sampler=hr.WithoutReplacement(), **limit, **options) as replay:
        await replay.extend(numbered(0, 100))
        batches = replay.batches(2)
        drawn = await taken(batches, 11)
        with pytest.raises(TimeoutError):
            await asyncio.wait_for(anext(batches), 0.02)
        await replay.extend(numbered(100, 200))
        drawn += await taken(batches, 39)
    assert sorted(itertools.chain(*drawn)) == list(range(100))


async def test_closing_gives_the_rows_in_stock_their_turn(monkeypatch):
    monkeypatch.setattr(pace, "_AHEAD", 1e6)
    monkeypatch.setattr(pace, "_COOLING", 0)
    async with buffer(100, sampler=hr.WithoutReplacement()) as replay:
        await replay.extend(numbered(0, 100))
        batches = replay.batches(4)
        drawn = await taken(batches, 7)
        await batches.aclose()
        drawn.append((await replay.sample(72))["n"].tolist())
    assert sorted(itertools.chain(*drawn)) == list(range(100))


@pytest.mark.parametrize("sampler", [hr.Uniform(), hr.WithoutReplacement()], ids=repr)
async def test_no_batch_outlasts_a_clear_or_a_restore(options, sampler, tmp_path):
    async with buffer(100, sampler=sampler, **options) as replay:
        await replay.extend(numbered(0, 100))
        await replay.save(tmp_path / "saved")
        batches = replay.batches(4)
        await taken(batches, 17)
        await replay.clear()
        await replay.extend(numbered(100, 200))
        assert min(itertools.chain(*await taken(batches, 17))) >= 100
        await replay.restore(tmp_path / "saved")
        assert max(itertools.chain(*await taken(batches, 17))) < 100


async def test_small_batches_follow_the_latest_priorities(monkeypatch):
    monkeypatch.setattr(pace, "_AHEAD", 1e6)
    monkeypatch.setattr(pace, "_COOLING", 0)
    async with buffer(20, sampler=hr.Prioritized()) as replay:
        await replay.extend(numbered(0, 20))
        rows, batches = await anext(replay.rows()), replay.batches(4)
        for number in range(20):
            await replay.update_priority(rows["index"], rows["n"] == number)
            assert await taken(batches, 1) == [[number] * 4]


async def test_an_error_on_the_thread_reaches_the_learner_who_can_go_on(monkeypatch):
    monkeypatch.setattr(Pace, "thread_pays", lambda self: True)
    threads = []

    def transform(batch):
        threads.append(threading.current_thread().name)
        return 1 / 0 if len(threads) == 2 else batch

    async with buffer(12, sampler=hr.WithoutReplacement(), transform=transform) as replay:
        await replay.extend(numbered(0, 12))
        batches = replay.batches(4)
        drawn = await taken(batches, 1)
        with pytest.raises(ZeroDivisionError):
            await anext(batches)
        drawn += await taken(batches, 2)
    assert threads[1] == "headrace-prefetch"
    assert sorted(itertools.chain(*drawn)) == list(range(12))


def test_a_blocking_iterator_gives_nothing_from_stock_once_its_buffer_is_closed(options):
    with hr.sync.ReplayBuffer(9, runtime=hr.Inline(), **options) as replay:
        replay.extend(numbered(0, 9))
        batches = replay.batches(4)
        kept = list(itertools.islice(batches, 9))
    assert len({batch["n"].untyped_storage().data_ptr() for batch in kept}) == 9
    assert all(torch.equal(batch["n"], batch["index"]) for batch in kept)
    with pytest.raises(hr.ClosedError):
        next(batches)


class Loop:
    """A learner on a clock of its own."""

    def __init__(self, monkeypatch):
        self.now = 0.0
        monkeypatch.setattr(pace, "perf_counter", lambda: self.now)
        self.pace = Pace()

    def lap(self, worked, waited):
        self.now += worked + waited
        self.pace.waited += waited

    def share_on_thread(self, worked, waited_without, waited_with, batches=1000):
        choices = [False]
        while len(choices) < batches:
            self.lap(worked, waited_with if choices[-1] else waited_without)
            choices += [self.pace.thread_pays()] + [False] * self.pace.untimed
            self.pace.untimed = 0
        return sum(choices) / len(choices)


@pytest.mark.parametrize(("worked", "size"), [(1e-4, 16), (0.011, 4), (1.0, 1)])
def test_a_lot_lasts_a_twentieth_of_a_second_however_slowly_it_comes(monkeypatch, worked, size):
    loop, lot = Loop(monkeypatch), 1
    for _ in range(9):
        loop.lap(worked * lot, waited=5.0)
        lot = loop.pace.lot_size(16)
    assert lot == size


def test_the_thread_is_used_only_while_it_is_faster(monkeypatch):
    loop = Loop(monkeypatch)
    assert loop.share_on_thread(1e-6, 0.005, 0.006) == 0
    assert loop.share_on_thread(0.01, 0.005, 0.006) < 0.03
    assert loop.share_on_thread(0.01, 0.005, 0.001, batches=10_000) > 0.9
    assert loop.share_on_thread(0.01, 0.005, 0.006, batches=10_000) < 0.07


@pytest.mark.parametrize(("worked", "length"), [(1e-5, 1), (1e-3, 16)])
def test_only_a_learner_that_cools_the_caches_gets_batches_in_a_row(monkeypatch, worked, length):
    loop, run = Loop(monkeypatch), 1
    for _ in range(9):
        loop.lap(worked * run, waited=1e-3)
        run = loop.pace.run_length(16)
    assert (run, bool(loop.pace.untimed)) == (length, length == 1)

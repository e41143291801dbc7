"""`batches()`: drawing ahead changes no result and no count."""

import asyncio
import copy
import itertools

import pytest
import torch

import headrace as hr
from headrace.actors.replay.client import Client
from tests.buffers import all_rows, buffer, each_sampler, numbered, steps


async def taken(batches, count):
    return [(await anext(batches))["n"].tolist() for _ in range(count)]


async def test_a_seed_gives_the_batches_that_sample_would():
    async with buffer(99, seed=3) as one, buffer(99, seed=3) as other:
        for replay in (one, other):
            await replay.extend(numbered(0, 99))
        sampled = [(await other.sample(4))["n"].tolist() for _ in range(50)]
        assert await taken(one.batches(4), 50) == sampled


async def test_a_batch_counts_only_once_it_is_taken():
    async with buffer(99) as replay:
        await replay.extend(numbered(0, 99))
        batches = replay.batches(4)
        for count in range(1, 40):
            await anext(batches)
            assert (await replay.stats()).sampled == 4 * count


async def test_the_rate_limit_holds_back_batches_that_are_drawn_ahead():
    async def until_stalled(draw):
        count = 0
        with pytest.raises(hr.StallError, match="samples_per_insert=2"):  # noqa: PT012
            while await draw() is not None:
                count += 1
        return count

    counts = []
    for iterate in (False, True):
        async with buffer(99, samples_per_insert=2) as replay:
            batches = replay.batches(4, timeout=0)
            draw = batches.__anext__ if iterate else lambda: replay.sample(4, timeout=0)
            for first in (0, 21):
                await replay.extend(numbered(first, first + 21))
                counts.append(await until_stalled(draw))
    assert counts[:2] == counts[2:] == [21, 11]


async def test_a_cancelled_wait_for_the_rate_limit_loses_no_row_of_the_pass():
    limit = {"samples_per_insert": 1, "min_size": 90}
    async with buffer(200, sampler=hr.WithoutReplacement(), **limit) as replay:
        await replay.extend(numbered(0, 100))
        batches = replay.batches(2)
        drawn = await taken(batches, 11)
        with pytest.raises(TimeoutError):
            await asyncio.wait_for(anext(batches), 0.02)
        await replay.extend(numbered(100, 200))
        drawn += await taken(batches, 39)
    assert sorted(itertools.chain(*drawn)) == list(range(100))


async def test_closing_gives_the_rows_drawn_ahead_their_turn():
    async with buffer(100, sampler=hr.WithoutReplacement()) as replay:
        await replay.extend(numbered(0, 100))
        batches = replay.batches(4)
        drawn = await taken(batches, 7)
        await batches.aclose()
        drawn.append((await replay.sample(72))["n"].tolist())
    assert sorted(itertools.chain(*drawn)) == list(range(100))


@each_sampler
@pytest.mark.parametrize("mixed", [False, True])
@pytest.mark.parametrize("prefetch", [None, 3])
async def test_no_batch_outlasts_a_clear_or_a_restore(sampler, mixed, prefetch, tmp_path):
    async with buffer(100, sampler=sampler) as replay:
        await replay.extend(numbered(0, 100))
        await replay.save(tmp_path / "saved")
        batches = (hr.mix({replay: 1}) if mixed else replay).batches(4, prefetch=prefetch)
        await taken(batches, 17)
        await replay.clear()
        await replay.extend(numbered(100, 200))
        assert min(itertools.chain(*await taken(batches, 17))) >= 100
        await replay.restore(tmp_path / "saved")
        assert max(itertools.chain(*await taken(batches, 17))) < 100
        await batches.aclose()
        assert (await replay.stats()).sampled >= 17 * 4


async def test_small_batches_follow_the_latest_priorities():
    async with buffer(20, sampler=hr.Prioritized()) as replay:
        await replay.extend(numbered(0, 20))
        rows, batches = await anext(replay.rows()), replay.batches(4)
        for number in range(20):
            await replay.update_priority(rows["index"], rows["n"] == number)
            assert await taken(batches, 1) == [[number] * 4]


@pytest.mark.parametrize("sampler", [hr.Uniform(), hr.WithoutReplacement()], ids=repr)
async def test_a_transform_runs_on_hand_over_and_its_error_loses_no_row(sampler):
    calls = []

    def transform(batch):
        calls.append(1)
        return 1 / 0 if len(calls) == 9 else batch

    async with buffer(48, sampler=sampler, transform=transform) as replay:
        await replay.extend(numbered(0, 48))
        batches = replay.batches(4)
        drawn = await taken(batches, 8)
        with pytest.raises(ZeroDivisionError):
            await anext(batches)
        drawn += await taken(batches, 4)
        assert (len(calls), (await replay.stats()).sampled) == (13, 48)
    assert sampler == hr.Uniform() or sorted(itertools.chain(*drawn)) == list(range(48))


def test_a_blocking_iterator_gives_nothing_drawn_ahead_once_its_buffer_is_closed():
    with hr.sync.ReplayBuffer(9, runtime=hr.Inline()) as replay:
        replay.extend(numbered(0, 9))
        batches = replay.batches(4)
        kept = list(itertools.islice(batches, 9))
    assert len({batch["n"].untyped_storage().data_ptr() for batch in kept}) == 9
    assert all(torch.equal(batch["n"], batch["index"]) for batch in kept)
    with pytest.raises(hr.ClosedError):
        next(batches)


async def test_batches_are_drawn_together_only_while_the_buffer_stays_as_it_is(monkeypatch):
    draws, draw = [], Client.try_sample
    monkeypatch.setattr(Client, "try_sample", lambda *a, **k: draws.append(1) or draw(*a, **k))

    async def draws_for_each_batch(between):
        counts = []
        for _ in range(64):
            await between()
            draws.clear()
            await anext(batches)
            counts.append(len(draws))
        return counts

    async with buffer(99) as replay:
        await replay.extend(numbered(0, 99))
        batches = replay.batches(4)
        assert max(await draws_for_each_batch(replay.stats)) == 16
        assert max((await draws_for_each_batch(lambda: replay.extend(numbered(0, 1))))[4:]) <= 1


@pytest.mark.parametrize("sampler", [hr.Uniform(), hr.Prioritized(), hr.Recent(20)], ids=repr)
@pytest.mark.parametrize("by_a_copy", [False, True])
async def test_no_batch_holds_a_row_that_can_no_longer_be_drawn(sampler, by_a_copy):
    async with buffer(100 if sampler == hr.Recent(20) else 20, sampler=sampler) as replay:
        writer = copy.copy(replay) if by_a_copy else replay
        batches = replay.batches(4)
        for first in range(0, 100, 20):
            await writer.extend(numbered(first, first + 20))
            assert min(itertools.chain(*await taken(batches, 37))) >= first
        await writer.close()


@pytest.mark.parametrize("by_a_copy", [False, True])
async def test_no_batch_misses_an_update_or_a_priority(by_a_copy):
    async with buffer(20, sampler=hr.Prioritized()) as replay:
        await replay.extend(numbered(0, 20))
        writer = copy.copy(replay) if by_a_copy else replay
        index, batches = (await all_rows(replay))["index"], replay.batches(4)
        for number in range(3):
            await writer.update_priority(index, torch.arange(20) == number)
            assert await taken(batches, 37) == [[number] * 4] * 37
            await writer.update(index[number], {"n": torch.tensor(-1)})
            assert await taken(batches, 37) == [[-1] * 4] * 37
        await writer.close()


async def test_a_window_that_was_drawn_ahead_grows_with_its_episode():
    async with buffer(20) as replay:
        await replay.extend(steps(0, 1))
        batches = replay.batches(64, n_step=2, gamma=1.0)
        for _ in range(20):
            await anext(batches)
        await replay.extend(steps(1, 2))
        batch = await anext(batches)
    assert torch.equal(batch["steps_to_next_obs"], 2 - batch["observation"][:, 2:])


async def test_an_epoch_covers_the_rows_that_were_written_after_the_last_one():
    async with buffer(300, sampler=hr.WithoutReplacement()) as replay:
        batches = replay.batches(4)
        for size in (100, 200, 300):
            await replay.extend(numbered(size - 100, size))
            assert sorted(itertools.chain(*await taken(batches, size // 4))) == list(range(size))

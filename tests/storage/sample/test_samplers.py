"""Which rows are drawn, and how often."""

import math

import pytest
import torch

import headrace as hr
from tests.buffers import assert_distributed, buffer, each_sampler, held, numbered, steps
from tests.buffers import each_ring as each_ring


def prioritized(capacity, alpha=1.0, beta=1.0, **options):
    return buffer(capacity, sampler=hr.Prioritized(alpha, beta), **options)


async def weights_in(replay):
    rows = await held(replay)
    return dict(zip(rows["n"].tolist(), rows["priority_weight"].tolist(), strict=True))


def origins(batch):
    return list(map(tuple, batch["observation"].reshape(len(batch), -1)[:, [0, 2]].tolist()))


@each_sampler
@pytest.mark.parametrize("length", [None, 3])
async def test_every_start_is_as_likely_however_unequal_the_shards(sampler, length):
    sizes = (100, 3, 10)
    async with buffer(300, shards=3, sampler=sampler) as replay:
        for env, size in enumerate(sizes):
            await replay.extend(steps(0, size, env=env))
        assert (await replay.stats()).shard_sizes == sizes
        batch = await replay.sample(8000, sequence_length=length)
    starts = [(env, t) for env, size in enumerate(sizes) for t in range(size - (length or 1) + 1)]
    assert_distributed(origins(batch), dict.fromkeys(starts, 1))


@pytest.mark.parametrize("length", [None, 2])
async def test_rows_and_weights_are_global_with_shard_masses_of_1_to_99(length):
    masses = [[1.0, 2.0, 3.0, 4.0], [90.0, 400.0, 200.0, 300.0]]
    async with prioritized(8, alpha=0.5, beta=0.4, shards=2) as replay:
        for env, own in enumerate(masses):
            await replay.extend(steps(0, 4, env=env).set("priority", torch.tensor(own) ** 2))
        batch = await replay.sample(20_000, sequence_length=length)
        undone = await replay.sample(100, sequence_length=length, beta=1.0)
    valid = {(env, t): masses[env][t] for env in (0, 1) for t in range(5 - (length or 1))}
    assert_distributed(origins(batch), valid)
    for rows, beta in ((batch, 0.4), (undone, 1.0)):
        expected = torch.tensor([valid[origin] for origin in origins(rows)]) ** -beta
        assert torch.allclose(rows["priority_weight"].reshape(len(rows), -1), expected[:, None])


@pytest.mark.parametrize("shards", [1, 2])
async def test_a_new_row_takes_the_largest_priority_so_far(shards):
    async with prioritized(8, alpha=0.5, shards=shards) as replay:
        await replay.extend(numbered(0, 1))
        await replay.update_priority((await replay.sample(1))["index"], torch.tensor([16.0]))
        await replay.extend(numbered(1, 2))
        assert_distributed((await replay.sample(4000))["n"].tolist(), {0: 1, 1: 1})


async def test_updates_to_evicted_rows_are_dropped():
    async with prioritized(8, shards=2) as replay:
        await replay.extend(numbered(0, 8))
        old = (await held(replay))["index"]
        await replay.extend(numbered(8, 16))
        await replay.update_priority(old[:5], torch.full((5,), 1e6))
        await replay.update_priority([-1, 2**62], [1e6, 1e6])
        await replay.extend(numbered(16, 17))
        assert await weights_in(replay) == dict.fromkeys(range(9, 17), 1.0)


@pytest.mark.parametrize("bad", [math.nan, math.inf, -1.0])
async def test_a_bad_priority_is_refused_whole_and_sampling_goes_on(bad):
    priorities = torch.tensor([5.0, bad])
    async with prioritized(8, shards=2) as replay:
        await replay.extend(numbered(0, 2))
        with pytest.raises(hr.SchemaError, match=r"priority\[1\]"):
            await replay.update_priority((await held(replay))["index"], priorities)
        with pytest.raises(hr.SchemaError, match=r"priority\[1\]"):
            await replay.extend(numbered(2, 4, priority=priorities))
        assert await weights_in(replay) == {0: 1.0, 1: 1.0}


async def test_a_million_updates_leave_no_drift_and_draw_no_empty_row():
    generator = torch.Generator().manual_seed(0)
    async with prioritized(500, shards=2) as replay:
        await replay.extend(numbered(0, 100))
        rows = await held(replay)
        for _ in range(100):
            keys = rows["index"][torch.randint(100, (10_000,), generator=generator)]
            await replay.update_priority(
                keys, 10 ** (torch.rand(10_000, generator=generator) * 16 - 8)
            )
        await replay.update_priority(rows["index"], (rows["n"] % 4 + 1) * 1e-8)
        batch = await replay.sample(10_000)
    assert_distributed(batch["n"].tolist(), {n: n % 4 + 1 for n in range(100)})
    assert torch.allclose(batch["priority_weight"], 1 / (batch["n"] % 4 + 1))


async def test_an_update_takes_columns_and_the_last_of_a_repeated_index():
    async with prioritized(4) as replay:
        await replay.extend(numbered(0, 2))
        index = (await held(replay))["index"][[1, 1]]
        await replay.update_priority(index[:, None], torch.tensor([[9.0], [2.0]]).requires_grad_())
        assert await weights_in(replay) == {0: 1.0, 1: 0.5}
        with pytest.raises(hr.SchemaError, match=r"\[3\] and index is \[2\]"):
            await replay.update_priority(index, torch.ones(3))


async def test_priority_zero_is_drawn_only_when_all_rows_have_it():
    async with prioritized(4, shards=2) as replay:
        await replay.extend(numbered(0, 3, priority=torch.zeros(3)))
        assert await weights_in(replay) == {0: 1.0, 1: 1.0, 2: 1.0}
        await replay.extend(numbered(3, 4, priority=torch.tensor([1e-9])))
        assert await weights_in(replay) == {3: 1.0}


@pytest.mark.parametrize("batch_size", [1, 7, 35])
async def test_without_replacement_shows_each_row_once_a_pass_in_a_new_order(batch_size):
    async with buffer(100, shards=3, sampler=hr.WithoutReplacement()) as replay:
        await replay.extend(numbered(0, 35))
        drawn = torch.cat([(await replay.sample(batch_size))["n"] for _ in range(70 // batch_size)])
    first, second = drawn.view(2, 35).tolist()
    assert sorted(first) == sorted(second) == list(range(35))
    assert sorted(first) != first != second


async def test_a_pass_skips_evicted_rows_and_leaves_new_ones_to_the_next():
    async with buffer(20, sampler=hr.WithoutReplacement()) as replay:
        await replay.extend(numbered(0, 20))
        seen = set((await replay.sample(5))["n"].tolist())
        await replay.extend(numbered(20, 28))
        rest = set(range(8, 20)) - seen
        assert set((await replay.sample(len(rest)))["n"].tolist()) == rest
        assert sorted((await replay.sample(20))["n"].tolist()) == list(range(8, 28))

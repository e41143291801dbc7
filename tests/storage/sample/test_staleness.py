"""`max_staleness` and `finish`, for buffers that are no queue."""

import asyncio

import pytest
import torch

import headrace as hr
from headrace.storage.sample.rings import Rings
from tests.buffers import assert_distributed, buffer, numbered, rollout


class Own(hr.Sampler):
    mass, draw = hr.Uniform.mass, hr.Uniform.draw


BUILT_IN = [hr.Uniform(), hr.Prioritized(), hr.WithoutReplacement(), hr.Recent(10**6)]
every_sampler = pytest.mark.parametrize(
    "sampler", [*BUILT_IN, Own()], ids=lambda s: type(s).__name__
)


async def publish(replay, version):
    while await replay.update_policy({"w": torch.zeros(1)}) < version:
        pass


def versioned(first, versions):
    return numbered(first, first + len(versions), policy_version=torch.tensor(versions))


@every_sampler
@pytest.mark.parametrize("shards", [1, 3])
async def test_just_the_fresh_and_the_exempt_rows_are_drawn_and_evenly(sampler, shards):
    versions = [-1, 0, 2, 1, 0, 3, -1, 2, 3, 1, 0, 4] * 3
    async with buffer(30, shards=shards, sampler=sampler, max_staleness=1) as replay:
        for newest in range(6):
            await publish(replay, newest)
            if newest < 3:
                await replay.extend(versioned(12 * newest, versions[:12]))
            held = range(12 * min(newest + 1, 3))[-30:]
            fresh = [n for n in held if versions[n] < 0 or versions[n] >= newest - 1]
            batch = await replay.sample(2000, keys=["n"])
            assert_distributed(batch["n"].tolist(), dict.fromkeys(fresh, 1))


@every_sampler
async def test_no_step_of_a_sequence_is_stale(sampler):
    rows = rollout(1, 0, 8).set("policy_version", torch.tensor([[0, 1, 1, -1, 0, -1, 1, 1]]))
    async with buffer(30, sampler=sampler, max_staleness=0) as replay:
        await replay.extend(rows)
        await publish(replay, 1)
        batch = await replay.sample(200, sequence_length=3)
        assert batch["observation"][:, 0, 2].unique().tolist() == [1, 5]


@every_sampler
async def test_a_learner_is_told_that_all_rows_are_stale_and_goes_on_with_fresh_ones(sampler):
    async with buffer(30, sampler=sampler, max_staleness=1, samples_per_insert=1000) as replay:
        await replay.extend(versioned(0, [0] * 8))
        await publish(replay, 2)
        with pytest.raises(hr.StallError, match=r"all 8 are stale.*max_staleness=1"):
            await replay.sample(4, timeout=0)
        learner = asyncio.ensure_future(replay.sample(4))
        await replay.extend(versioned(8, [2]), timeout=60)
        assert (await learner)["n"].tolist() == [8] * 4
        assert len(await replay.get([0])) == 1


@pytest.mark.parametrize("sampler", BUILT_IN, ids=lambda s: type(s).__name__)
async def test_the_rows_that_a_sample_looks_at_dont_grow_with_the_stale_ones(sampler, monkeypatch):
    looked, column = [], Rings.column
    monkeypatch.setattr(Rings, "column", lambda *call: looked.append(call[2].size) or column(*call))
    async with buffer(60_000, sampler=sampler, max_staleness=0) as replay:
        await replay.extend({"policy_version": torch.zeros(50_000, dtype=torch.long)})
        for version in range(6):
            await publish(replay, version)
            await replay.extend({"policy_version": torch.full([40], version)})
            batch = await replay.sample(32)
            assert (batch["policy_version"] == version).all()
            if version == 1:
                looked.clear()
    assert sum(looked) < 4 * 2500, "A few probes for each version, not the 50,000 stale rows."


@pytest.mark.parametrize("prefetch", [None, 0, 3])
async def test_a_batch_that_was_drawn_ahead_is_not_handed_over_once_stale(prefetch):
    async with buffer(30, max_staleness=0) as replay:
        await replay.extend(versioned(0, list(range(8))))
        batches = replay.batches(4, prefetch=prefetch, keys=["n"])
        for version in range(8):
            await publish(replay, version)
            for _ in range(5):
                assert (await anext(batches))["n"].min() >= version


async def test_stale_rows_have_no_say_in_priorities_and_come_back_with_an_older_checkpoint(
    tmp_path,
):
    async with buffer(8, sampler=hr.Prioritized(1.0, 1.0), max_staleness=0) as replay:
        await replay.extend(versioned(0, [0, 1, 1]).set("priority", torch.tensor([1.0, 2, 4])))
        await publish(replay, 0)
        await replay.save(tmp_path / "early")
        await publish(replay, 1)
        await replay.sample(1)
        await replay.update_priority([0], [0.5])
        batch = await replay.sample(100)
        assert (batch["priority_weight"] == 1 / batch["n"]).all()
        await replay.save(tmp_path / "late")
        for saved, drawn in (("late", [1, 2]), ("early", [0, 1, 2])):
            await replay.restore(tmp_path / saved)
            assert (await replay.sample(200))["n"].unique().tolist() == drawn


async def test_rows_whose_staleness_cannot_be_told_are_refused():
    with pytest.raises(hr.OptionError, match="max_staleness"):
        buffer(8, max_staleness=-1)
    async with buffer(8, max_staleness=1) as replay:
        with pytest.raises(hr.SchemaError, match="max_staleness needs the key 'policy_version'"):
            await replay.extend(numbered(0, 2))
        with pytest.raises(hr.SchemaError, match="one integer a row"):
            await replay.extend(versioned(0, [0.0]))
        await replay.extend(versioned(0, [0]))
        with pytest.raises(hr.SchemaError, match="can't rewrite 'policy_version'"):
            await replay.update([0], {"policy_version": torch.tensor([1])})


async def test_a_finished_buffer_refuses_rows_and_serves_all_else(tmp_path):
    async with buffer(8, sampler=hr.Prioritized(), samples_per_insert=1000) as replay:
        await replay.extend(numbered(0, 4))
        await replay.save(tmp_path / "open")
        waiting = asyncio.ensure_future(replay.extend(numbered(4, 8)))
        await replay.finish()
        for write in (waiting, replay.add(numbered(0, 1)[0], count=False)):
            with pytest.raises(hr.FinishedError, match="finish"):
                await write
        await replay.update_priority([0], [2.0])
        await replay.update([0], {"n": torch.tensor([9])})
        assert await replay.update_policy({"w": torch.zeros(1)}) == 0
        assert (await replay.sample(200))["n"].unique().tolist() == [1, 2, 3, 9]
        await replay.restore(tmp_path / "open")
        await replay.extend(numbered(4, 8), count=False)

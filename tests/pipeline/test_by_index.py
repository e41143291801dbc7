"""`get`, `rows` and `update`."""

import asyncio
import threading

import pytest
import torch

import headrace as hr
from tests.buffers import (
    all_rows,
    assert_same,
    assert_whole,
    buffer,
    each_ring,  # noqa: F401
    each_sampler,
    frames,
    numbered,
    rollout,
    steps,
)

MASK = ("collector", "mask")


@each_sampler
@pytest.mark.parametrize("shards", [1, 3])
async def test_get_gives_the_rows_in_the_order_asked_for(sampler, shards):
    async with buffer(60, shards=shards, sampler=sampler) as replay:
        await replay.extend(numbered(0, 50))
        batch = await replay.sample(30)
        index = torch.cat([batch["index"].flip(0), batch["index"][:3]])
        expected = torch.cat([batch[torch.arange(29, -1, -1)], batch[:3]])
        assert_same(await replay.get(index), expected, but=["priority_weight"])
        assert (await replay.get(index.tolist(), keys=["n"])).sorted_keys == ["index", "n"]
        assert (await replay.get(int(index[0])))["n"].tolist() == [expected["n"][0]]
        assert (await replay.get([]))["deep", "wide"].shape == (0, 80)
        assert (await replay.stats()).sampled == 30


async def test_keys_of_every_short_size_come_back_to_the_byte():
    random = torch.Generator().manual_seed(0)
    sizes = [*range(1, 35), *range(62, 67), *range(126, 131)]
    rows = {f"k{n}": torch.randint(256, (50, n), generator=random).byte() for n in sizes}
    async with buffer(50) as replay:
        await replay.extend(rows | {"n": torch.arange(50)})
        batch = await replay.sample(37)
    assert all(torch.equal(batch[key], values[batch["n"]]) for key, values in rows.items())


@pytest.mark.parametrize(
    "window",
    [
        {"sequence_length": 3},
        {"sequence_length": 4, "boundary": "pad"},
        {"sequence_length": 7, "boundary": "cross"},
        {"sequence_length": 6, "boundary": "episode"},
        {"n_step": 3, "gamma": 0.5},
    ],
    ids=str,
)
async def test_get_gives_the_windows_that_were_sampled(window):
    async with buffer(100, shards=2) as replay:
        await replay.extend(rollout(4, 0, 22, length=5))
        batch = await replay.sample(40, **window)
        assert_same(await replay.get(batch["index"], **window), batch)


async def test_an_evicted_row_is_an_index_error_or_is_skipped():
    async with buffer(8, shards=2) as replay:
        await replay.extend(numbered(0, 8))
        index = (rows := await all_rows(replay))["index"][rows["n"].argsort()]
        await replay.extend(numbered(8, 12))
        with pytest.raises(hr.EvictedError, match=r"4 of the rows.*missing='skip'") as raised:
            await replay.get(index)
        assert isinstance(raised.value, IndexError)
        assert (await replay.get(index.flip(0), missing="skip"))["n"].tolist() == [7, 6, 5, 4]
        assert not len(await replay.get([-1, 10**15], missing="skip"))
        await replay.clear()
        await replay.extend(numbered(0, 8))
        assert not len(await replay.get(index, missing="skip"))


async def test_get_tells_a_row_that_starts_no_sequence_from_an_evicted_one():
    async with buffer(8) as replay:
        await replay.extend(steps(0, 4))
        index = (await all_rows(replay))["index"]
        with pytest.raises(hr.OptionError, match="can't start such a sequence"):
            await replay.get(index, sequence_length=3)
        assert len(await replay.get(index, sequence_length=3, missing="skip")) == 2


@pytest.mark.parametrize("index", [[0.5], "a", [[[0, 1], [2, 3]]], [True], None])
async def test_get_refuses_what_is_no_index(index):
    async with buffer(8) as replay:
        await replay.extend(numbered(0, 8))
        with pytest.raises(hr.HeadraceError, match="index"):
            await replay.get(index)


async def test_get_and_rows_are_free_under_the_rate_limit():
    async with buffer(64, samples_per_insert=1) as replay:
        await replay.extend(numbered(0, 8))
        for _ in range(10):
            assert len(await replay.get((await all_rows(replay))["index"], timeout=0)) == 8
        assert (await replay.stats()).sampled == 0


@each_sampler
@pytest.mark.parametrize("size", [1, 7, 4096])
async def test_rows_gives_each_row_once_with_each_episode_in_order(sampler, size):
    async with buffer(90, shards=3, sampler=sampler) as replay:
        for first in range(0, 40, 4):
            await replay.extend(rollout(3, first, first + 4, length=6))
        batches = [batch async for batch in replay.rows(size)]
        assert max(map(len, batches)) == min(size, 90)
        seen = torch.cat(batches)["observation"]
        for env in range(3):
            own = seen[seen[:, 0] == env]
            assert (6 * own[:, 1] + own[:, 2]).tolist() == list(range(10, 40))


async def test_rows_leaves_out_what_comes_later_and_what_is_evicted_first():
    async with buffer(10) as replay:
        assert [batch async for batch in replay.rows()] == []
        await replay.extend(numbered(0, 10))
        seen = []
        async for batch in replay.rows(2, keys=["n"]):
            seen += batch["n"].tolist()
            if len(seen) == 2:
                await replay.extend(numbered(10, 15))
        assert seen == [0, 1, 5, 6, 7, 8, 9]


async def test_rows_of_a_compact_buffer_are_the_rows_written():
    async with buffer(64, compact=True, transform=lambda batch: batch[:0]) as replay:
        await replay.extend(written := frames(30, length=7))
        assert_same(await all_rows(replay), written, but=["index", "policy_version"])


@each_sampler
@pytest.mark.parametrize("shards", [1, 3])
async def test_update_rewrites_only_those_keys_of_only_those_rows(sampler, shards):
    async with buffer(30, shards=shards, sampler=sampler) as replay:
        await replay.extend(numbered(0, 30, small=torch.zeros(30, 2), other=torch.ones(30)))
        expected = await all_rows(replay)
        new = {"small": torch.rand(10, 2), "deep": {"wide": torch.rand(10, 80)}}
        await replay.update(expected["index"][::3], new)
        expected["small"][::3], expected["deep", "wide"][::3] = new["small"], new["deep"]["wide"]
        assert_same(await all_rows(replay), expected)


async def test_update_passes_over_evicted_rows_and_the_last_of_a_repeat_wins():
    async with buffer(4) as replay:
        await replay.extend({"n": torch.arange(4)})
        index = (await all_rows(replay))["index"]
        await replay.extend({"n": torch.arange(4, 6)})
        await replay.update(index[[0, 1, 3, 3]], {"n": torch.tensor([10, 11, 12, 13])})
        await replay.update([-1, 10**15], {"n": torch.tensor([0, 0])})
        assert (await all_rows(replay))["n"].tolist() == [2, 13, 4, 5]


async def test_an_update_larger_than_the_redo_record_is_whole():
    async with buffer(3000) as replay:
        await replay.extend({"state": torch.zeros(3000, 1024)})
        index, new = (await all_rows(replay))["index"], torch.rand(3000, 1024)
        await replay.update(index, {"state": new})
        assert torch.equal((await all_rows(replay))["state"], new)


@pytest.mark.parametrize("boundary", ["strict", "pad", "cross", "episode"])
async def test_update_goes_along_each_window(boundary):
    async with buffer(100, shards=2) as replay:
        await replay.extend(rollout(4, 0, 12, length=5).set("state", torch.zeros(4, 12, 3).long()))
        batch = await replay.sample(5, sequence_length=4, boundary=boundary)
        mask = batch.get(MASK, None)
        await replay.extend(rollout(4, 12, 20, length=5).set("state", torch.zeros(4, 8, 3).long()))
        new = {"state": batch["observation"] + 1}
        await replay.update(batch["index"], new)
        rows, real = await all_rows(replay), batch if mask is None else batch[mask]
        sampled = (rows["observation"][:, None] == real["observation"].reshape(-1, 3)).all(2).any(1)
        assert torch.equal(rows["state"], (rows["observation"] + 1) * sampled[:, None])


@pytest.mark.parametrize(
    "cut",
    [lambda b: b[1:, :4], lambda b: b[:, 2:].clone(), lambda b: b[:, ::2], lambda b: b.reshape(-1)],
    ids=["first steps", "after a burn-in", "every other step", "flattened"],
)
@pytest.mark.parametrize("masked", [False, True])
async def test_each_value_of_sliced_sequences_goes_to_its_own_row(cut, masked):
    async with buffer(40, shards=2) as replay:
        await replay.extend(rollout(2, 0, 16, length=8).set("state", torch.zeros(2, 16, 3).long()))
        part = cut(await replay.sample(5, sequence_length=6, boundary="pad"))
        assert torch.equal(part["index"] >= 0, part[MASK])
        mask = part["action"] == 1 if masked else None
        await replay.update(part["index"], {"state": part["observation"] + 1}, mask=mask)
        rows = await all_rows(replay)
    written = torch.isin(rows["index"], part["index"]) & ((rows["action"] == 1) | (not masked))
    assert written.any()
    assert torch.equal(rows["state"], (rows["observation"] + 1) * written[:, None])


async def test_one_value_for_each_sequence_goes_to_its_first_row():
    async with buffer(20) as replay:
        await replay.extend(steps(0, 10).set("state", torch.zeros(10)))
        batch = await replay.get((await all_rows(replay))["index"][[2, 6]], sequence_length=3)
        await replay.update(batch["index"], {"state": torch.ones(2)})
        assert (await all_rows(replay))["state"].nonzero().flatten().tolist() == [2, 6]


@pytest.mark.parametrize(
    ("data", "options", "message"),
    [
        ({"nothing": torch.zeros(4, 2)}, {}, "'nothing'"),
        ({"action": torch.zeros(4, 2)}, {}, "float32"),
        ({"action": torch.zeros(3, 2).long()}, {}, r"index is \[4, 2\]"),
        ({"is_init": torch.zeros(4, 2, 1).bool()}, {}, "defines the episodes"),
        ({"next": {"done": torch.zeros(4, 2, 1).bool()}}, {}, "defines the episodes"),
        ({"observation": torch.zeros(4, 2, 4, 20, 20).byte()}, {}, "rows share the bytes"),
        ({"priority": torch.zeros(4, 2)}, {}, "update_priority"),
        ({"action": torch.zeros(4, 2).long()}, {"mask": torch.ones(3)}, r"mask is \[3\]"),
        ({"next": {"reward": torch.zeros(4, 2)}}, {}, r"must be \[rows, 1\]"),
        ({}, {}, "no key"),
    ],
)
async def test_a_bad_update_is_named_and_changes_nothing(data, options, message):
    async with buffer(20, compact=True, sampler=hr.Prioritized()) as replay:
        await replay.extend(frames(10, length=5))
        before, batch = await all_rows(replay), await replay.sample(4, sequence_length=2)
        with pytest.raises(hr.HeadraceError, match=message):
            await replay.update(batch["index"], data, **options)
        assert_same(await all_rows(replay), before)


async def test_a_reader_never_sees_half_an_update():
    async with buffer(64) as replay:
        await replay.extend(numbered(0, 64))
        index, over = (await all_rows(replay))["index"], threading.Event()

        async def update():
            first = 0
            while not over.is_set():
                await replay.update(index, numbered(first := first + 64, first + 64))

        updating = asyncio.create_task(asyncio.to_thread(asyncio.run, update()))
        try:
            seen = set()
            while len(seen) < 40 and not updating.done():
                assert_whole(batch := await replay.sample(512))
                seen.add(int(batch["n"][0]) // 64)
                await asyncio.sleep(0)
        finally:
            over.set()
            await updating


async def test_updated_rows_are_saved(tmp_path):
    async with buffer(8) as replay, buffer(8) as other:
        await replay.extend(numbered(0, 8))
        await replay.update((await all_rows(replay))["index"], numbered(8, 16))
        await replay.save(tmp_path / "saved")
        await other.restore(tmp_path / "saved")
        assert_same(await all_rows(other), numbered(8, 16), but=["index"])

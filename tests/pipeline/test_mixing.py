"""hr.mix: batches with a fixed share from each of several buffers."""

import asyncio
from fractions import Fraction

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from tensordict import TensorDict

import headrace as hr
from headrace.mixing import _exact, apportion
from tests.buffers import (
    all_rows,
    assert_distributed,
    assert_whole,
    buffer,
    numbered,
    rollout,
    use_device_ring,
)
from tests.envs import Counter, assert_consecutive, assert_transitions


@pytest.fixture
async def filled():
    """Makes started buffers that hold the given rows."""
    made = []

    async def make(rows, capacity=100, **options):
        made.append(replay := await buffer(capacity, **options).start())
        if rows is not None:
            await replay.extend(rows)
        return replay

    yield make
    for replay in made:
        await replay.close()


async def sampled(replay):
    return (await replay.stats()).sampled


@pytest.mark.parametrize(
    ("shares", "size", "counts"),
    [
        ((0.5, 0.5, 0), 7, [4, 3, 0]),
        ((0.1, 0.2, 0.7), 5, [1, 1, 3]),
        ((1, 1, 1), 8, [3, 3, 2]),
        ((0.26, 0.37, 0.37), 10, [2, 4, 4]),
    ],
)
async def test_shares_round_by_largest_remainder(filled, shares, size, counts):
    buffers = [await filled(numbered(100 * n, 100 * n + 9)) for n in range(3)]
    batch = await hr.mix(dict(zip(buffers, shares, strict=True))).sample(size)
    assert batch.shape == batch["source"].shape == (size,)
    assert batch["source"].dtype == torch.int64
    assert batch["source"].bincount(minlength=3).tolist() == counts
    assert torch.equal(batch["source"], batch["n"] // 100)
    assert [await sampled(replay) for replay in buffers] == counts
    assert_whole(batch)


@given(st.lists(st.integers(0, 99), min_size=1, max_size=6).filter(any), st.integers(1, 999))
def test_counts_add_up_and_stay_near_the_exact_shares(shares, total):
    exact, owed = _exact(tuple(map(Fraction, shares)), total), [0.0] * len(shares)
    for _ in range(200):
        counts = apportion(exact, owed)
        errors = [s * total / sum(shares) - n for n, s in zip(counts, shares, strict=True)]
        owed = [sum(pair) for pair in zip(owed, errors, strict=True)]
        assert sum(counts) == total
        assert max(map(abs, errors)) < 1
        assert max(map(abs, owed)) < 2


@pytest.mark.parametrize(
    "sampler", [hr.Prioritized(), hr.WithoutReplacement(), hr.Fifo()], ids=repr
)
async def test_a_share_of_less_than_a_row_comes_in_time_and_every_batch_has_its_keys(
    filled, sampler
):
    large = await filled(numbered(100, 109, own=torch.ones(9)))
    small = await filled(numbered(0, 16), sampler=sampler)
    batches = [await hr.mix({large: 0.99, small: 0.01}).sample(32, timeout=9) for _ in range(50)]
    assert len({tuple(batch.sorted_keys) for batch in batches}) == 1
    rows = torch.cat(batches)
    assert (rows["source"].sum(), await sampled(small)) == (16, 16)
    assert sampler == hr.Prioritized() or len(rows["n"][rows["source"] == 1].unique()) == 16


async def test_a_group_of_agents_has_its_axis_as_from_one_buffer(filled):
    rows = {
        "agent": {"action": torch.ones(4, 3)},
        "next": {"agent": {"reward": torch.ones(4, 3, 1)}},
    }
    rows = TensorDict(rows, [4])
    rows["agent"].batch_size = [4, 3]
    one, other = await filled(rows), await filled(rows)
    for batch in (await one.sample(6), await hr.mix({one: 1, other: 1}).sample(6)):
        assert batch["agent"].shape == batch["next", "agent"].shape == (6, 3)


@pytest.mark.parametrize("on_device", [False, True])
async def test_each_buffer_keeps_its_own_distribution(filled, on_device, monkeypatch):
    plain = await filled(numbered(0, 5), shards=2)
    if on_device:
        use_device_ring(monkeypatch)
    rows = numbered(5, 9, priority=torch.arange(1.0, 5))
    weighted = await filled(rows, sampler=hr.Prioritized(alpha=1, beta=0))
    batch = await hr.mix({plain: 1, weighted: 3}).sample(8000, beta=1)
    assert_distributed(batch["n"].tolist(), dict(enumerate([2] * 5 + [3, 6, 9, 12])))
    assert torch.allclose(batch["priority_weight"], 1 / (batch["n"] - 4).clamp(min=1))


async def test_priorities_go_to_the_buffer_that_gave_the_row(filled):
    sampler = hr.Prioritized(alpha=1)
    buffers = [await filled(numbered(0, 4), sampler=s) for s in (sampler, hr.Uniform(), sampler)]
    mixed = hr.mix(dict.fromkeys(buffers, 1))
    batch = await mixed.sample(300)
    index, source = batch["index"], batch["source"]
    await mixed.update_priority(index, (batch["n"] == source).float(), source)
    for bad in ((torch.ones(300).index_fill(0, torch.tensor(299), torch.nan), source),
                (torch.ones(300), source + 1), (torch.ones(300), source[1:])):  # fmt: skip
        with pytest.raises(hr.SchemaError):
            await mixed.update_priority(index, *bad)
    batch = await mixed.sample(300)
    assert [set(rows.tolist()) for rows in batch["n"].split(100)] == [{0}, {0, 1, 2, 3}, {2}]


@pytest.mark.parametrize("form", [{}, {"sequence_length": 3, "boundary": "pad"}], ids=str)
async def test_an_update_goes_to_the_buffer_that_gave_the_row_or_to_none(filled, form):
    rows = rollout(1, 0, 20, length=5).set("value", torch.zeros(1, 20))
    buffers = [await filled(rows.clone().set("own", torch.zeros(1, 20))), await filled(rows)]
    mixed = hr.mix(dict.fromkeys(buffers, 1))
    batch = await mixed.sample(6, **form)
    index, source, new = batch["index"], batch["source"], {"value": batch["source"] + 1.0}
    for bad in ((new | {"own": new["value"]}, source), (new, source + 1), (new, source[1:])):
        with pytest.raises(hr.SchemaError):
            await mixed.update(index, *bad)
    assert not (await all_rows(buffers[0]))["value"].any()
    await mixed.update(index, new, source)
    for number, replay in enumerate(buffers):
        stored = await all_rows(replay)
        written = torch.isin(stored["index"], index[source == number])
        assert torch.equal(stored["value"], written * (number + 1.0))


async def test_windows_futures_and_keys_apply_to_every_buffer(filled):
    first = await filled(rollout(2, 0, 20, length=5), sampler=hr.Prioritized())
    second = await filled(rollout(1, 0, 20, length=5).set("extra", torch.ones(1, 20)), compact=True)
    mixed = hr.mix({first: 0.5, second: 0.5})
    sequences = await mixed.sample(6, sequence_length=3, device="cpu")
    assert_consecutive(sequences)
    assert "extra" not in sequences
    assert sequences["source"].tolist() == [[0] * 3] * 3 + [[1] * 3] * 3
    await mixed.update_priority(sequences["index"], torch.ones(6), sequences["source"])
    batch = await mixed.sample(64, n_step=3, gamma=1.0)
    ahead = batch["next", "observation"] - batch["observation"]
    assert torch.equal(ahead[:, 2:], batch["steps_to_next_obs"])
    batch = await mixed.sample(64, future=hr.Future(["observation"]), keys=["observation"])
    assert set(batch.keys()) == {"observation", "future", "index", "priority_weight", "source"}
    ahead = batch["future", "observation"] - batch["observation"]
    assert torch.equal(ahead[:, 2], batch["future", "steps"].flatten())


async def test_hindsight_relabels_the_rows_of_every_buffer(filled):
    rows = rollout(1, 0, 20, length=5, truncate=True)
    for key in (("observation",), ("next", "observation")):
        rows[key] = {"achieved_goal": rows[key], "desired_goal": -torch.ones_like(rows[key])}
    mixed = hr.mix({await filled(rows): 1, await filled(rows): 1})
    hindsight = hr.Hindsight(lambda achieved, goal, _: (goal - achieved)[:, 2], share=1)
    batch = await mixed.sample(64, future=hindsight)
    assert (batch["observation", "desired_goal"] >= 0).all()
    assert torch.equal(
        batch["next", "reward"].flatten(), batch["future", "steps"].flatten().float()
    )


async def test_seeded_buffers_give_the_same_batches_again(filled):
    async def drawn():
        mixed = hr.mix({await filled(numbered(0, 50), seed=seed): 1 for seed in (1, 2)})
        return (await mixed.sample(32))["n"].tolist()

    assert await drawn() == await drawn()


async def test_each_buffers_transform_runs_on_its_own_rows(filled):
    first = await filled({"x": torch.ones(4)})
    second = await filled({"y": torch.ones(4)}, transform=lambda rows: rows.set("x", -rows["y"]))
    assert (await hr.mix({first: 1, second: 1}).sample(4))["x"].tolist() == [1, 1, -1, -1]


async def test_a_queues_sequences_keep_their_mask(filled):
    queue = await filled(rollout(1, 0, 8), sampler=hr.Fifo())
    mixed = hr.mix({await filled(rollout(1, 0, 8)): 1, queue: 1})
    assert (await mixed.sample(2, sequence_length=4, boundary="cross"))["collector", "mask"].all()


@pytest.mark.parametrize("sampler", [hr.Uniform(), hr.WithoutReplacement(), hr.Fifo()], ids=repr)
@pytest.mark.parametrize("ending", ["timeout", "cancel", "transform", "mismatch"])
async def test_a_call_that_fails_loses_no_row_and_counts_none(filled, sampler, ending):
    first = await filled(numbered(0, 8), sampler=sampler)
    rows = {"transform": numbered(0, 8), "mismatch": {"n": torch.ones(8)}}.get(ending)
    second = await filled(rows, transform=(lambda _: 1 / 0) if ending == "transform" else None)
    mixed = hr.mix({first: 1, second: 1})
    error, text = {
        "timeout": (hr.StallError, "writers to insert.*source 1 of the mix"),
        "cancel": (TimeoutError, None),
        "transform": (ZeroDivisionError, None),
        "mismatch": (hr.SchemaError, "'n' differs.*int64.*source 0.*float32.*source 1"),
    }[ending]
    with pytest.raises(error, match=text):
        await asyncio.wait_for(
            mixed.sample(6, timeout=0 if ending == "timeout" else None),
            0.05 if ending == "cancel" else 30,
        )
    assert await sampled(first) == await sampled(second) == 0
    if sampler != hr.Uniform():
        assert sorted((await first.sample(8, timeout=5))["n"].tolist()) == list(range(8))


async def test_a_waiting_call_gets_its_batch_once_every_buffer_has_rows(filled):
    buffers = [await filled(None), await filled(None, sampler=hr.Fifo())]
    waiting = asyncio.create_task(hr.mix(dict.fromkeys(buffers, 1)).sample(4, timeout=30))
    for replay in reversed(buffers):
        await asyncio.sleep(0.01)
        assert not waiting.done()
        await replay.extend(numbered(0, 2))
    assert (await waiting)["n"][2:].tolist() == [0, 1]


@pytest.mark.parametrize("change", ["clear", "weights"])
async def test_rows_outdated_while_another_buffer_is_awaited_are_drawn_anew(filled, change):
    def of_version(version):
        return {"n": torch.full((8,), version), "policy_version": torch.full((8,), version)}

    first, second = await filled(of_version(0), max_staleness=0), await filled(None)
    await first.update_policy({"w": torch.zeros(1)})
    waiting = asyncio.create_task(hr.mix({first: 1, second: 1}).sample(8, timeout=30))
    await asyncio.sleep(0.05)
    await (first.clear() if change == "clear" else first.update_policy({"w": torch.ones(1)}))
    for replay in (first, second):
        await replay.extend(of_version(1))
    assert (await waiting)["n"].tolist() == [1] * 8
    assert await sampled(second) == 4


async def test_closing_an_iterator_gives_back_what_it_fetched_ahead(filled):
    buffers = [await filled(numbered(0, 8)) for _ in range(2)]
    batches = hr.mix(dict.fromkeys(buffers, 1)).batches(4, prefetch=3)
    await anext(batches)
    batches.close()
    async with asyncio.timeout(10):
        while [await sampled(replay) for replay in buffers] != [2, 2]:
            await asyncio.sleep(0.01)
    assert await anext(batches, None) is None


@pytest.mark.parametrize("prefetch", [0, 2])
def test_batches_keep_a_pipelines_rate_limit_and_end_with_it(prefetch):
    online = buffer(1000, samples_per_insert=2)
    options = {"num_collectors": 1, "envs_per_collector": 2, "rollout_length": 8}
    pipe = hr.sync.Pipeline(Counter, buffer=online, total_steps=640, **options)
    with pipe, hr.sync.ReplayBuffer(100, runtime=hr.Inline()) as demos:
        demos.extend(rollout(1, 0, 9, length=3))
        mixed = hr.sync.mix({pipe.asynchronous: 1, demos: 3})
        batches = list(mixed.batches(32, prefetch=prefetch))
        assert 8 * len(batches) == pytest.approx(2 * 640, abs=48)
        assert_transitions(torch.cat(batches), 3)
        with pytest.raises(hr.FinishedError):
            mixed.sample(32)


async def test_a_mix_that_makes_no_sense_is_refused_with_the_reason(filled):
    one, other = await filled({"x": torch.ones(4)}), await filled({"x": torch.ones(4)})
    for shares, reason in (
        ([one, other], "a dict"),
        ({}, "at least one"),
        ({one: 0}, "above 0"),
        ({one: -1}, "share"),
        ({one: float("nan")}, "share"),
        ({"demos": 1}, "a buffer or a pipeline"),
        ({hr.Pipeline(Counter): 1}, "no buffer"),
        ({one: 1, hr.Pipeline(Counter, buffer=one): 1}, "twice"),
        ({one: 1, hr.sync.ReplayBuffer.wrap(one): 1}, "twice"),
    ):
        with pytest.raises(hr.OptionError, match=reason):
            hr.mix(shares)
    mixed = hr.mix({one: 1, other: 1})
    for options, reason in (({"beta": 1}, "Prioritized"), ({"seq_len": 2}, "sequence_length")):
        with pytest.raises(hr.OptionError, match=reason):
            await mixed.sample(2, **options)
    with pytest.raises(hr.OptionError, match="Prioritized"):
        await mixed.update_priority([0], [1.0], [0])
    for pair, reason in (
        ([one, await filled({"y": torch.ones(4)})], "no key in common"),
        ([one, await filled({"x": torch.ones(4)}, transform=lambda b: b["x"])], "TensorDict"),
        ([await filled({"source": torch.ones(4)}) for _ in range(2)], "adds the key 'source'"),
        ([await filled(None, sampler=hr.Fifo()) for _ in range(2)], "one hr.Fifo"),
    ):
        with pytest.raises(hr.HeadraceError, match=reason):
            await hr.mix(dict.fromkeys(pair, 1)).sample(2)
    await other.close()
    with pytest.raises(hr.ClosedError):
        await mixed.sample(2)

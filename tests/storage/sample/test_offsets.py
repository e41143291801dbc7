"""`offsets=`: each key's own steps around the anchor."""

import numpy as np
import pytest
import torch

import headrace as hr
from headrace.storage.sample.rings import Rings
from headrace.storage.threads import background
from tests.buffers import (
    all_rows,
    assert_distributed,
    assert_same,
    buffer,
    each_ring,  # noqa: F401
    each_sampler,
    frames,
    held,
    numbered,
    rollout,
    steps,
)

CHUNK = {"observation": [-2, 0], ("next", "reward"): range(4)}


def assert_chunks(batch, length):
    """The items of `CHUNK`, over episodes of `length` steps."""
    env, episode, time = (batch["next", "observation"] - torch.tensor([0, 0, 1])).split(1, -1)
    back, ahead = time + torch.tensor([-2, 0]), time + torch.arange(4)
    seen = torch.stack(torch.broadcast_tensors(env, episode, back.clamp(min=0)), -1)
    assert torch.equal(batch["observation"], seen)
    assert torch.equal(batch["next", "reward"][..., 0], ahead.clamp(max=length - 1) + 1.0)
    assert torch.equal(batch["is_pad", "observation"], back < 0)
    assert torch.equal(batch["is_pad", "next", "reward"], ahead >= length)


def counts(batch, length):
    _, episode, time = batch["next", "observation"].unbind(-1)
    return (episode * length + time - 1).tolist()


@each_sampler
@pytest.mark.parametrize("shards", [1, 2])
async def test_every_row_is_as_likely_unless_a_step_is_evicted_or_to_come(sampler, shards):
    async with buffer(2 * 15, shards=shards, sampler=sampler) as replay:
        for first in range(23):
            await replay.extend(rollout(2, first, first + 1, length=6))
        batch = await replay.sample(3000, offsets=CHUNK)
        assert (await replay.stats()).sampled == 3000
        assert_same(await replay.get(batch["index"], offsets=CHUNK), batch, but=["priority_weight"])
    assert batch.shape == batch["index"].shape == (3000,)
    assert_chunks(batch, 6)
    # Steps 8 to 22 are held. Those before 10 look back too far, and those after 19 ahead.
    assert_distributed(counts(batch, 6), dict.fromkeys(range(10, 20), 1))


async def test_a_first_step_is_an_anchor_when_the_episode_before_it_is_evicted():
    async with buffer(6) as replay:
        for first in range(12):
            await replay.extend(rollout(1, first, first + 1, length=6))
        assert counts(await held(replay, offsets=CHUNK), 6) == list(range(6, 12))


async def test_an_episode_whose_first_steps_were_never_stored_is_not_padded_before_them():
    async with buffer(20) as replay:
        await replay.extend(steps(3, 8, length=8))
        assert counts(await held(replay, offsets=CHUNK), 8) == [5, 6, 7]


async def test_rows_with_no_reward_and_no_is_init_have_offsets():
    rows = steps(0, 8, length=4).select("action", "collector", ("next", "done"))
    async with buffer(8) as replay:
        await replay.extend(rows.set("action", torch.arange(8)))
        batch = await held(replay, offsets={"action": [1, -1, 1]})
    assert batch["action"][:, 0].tolist() == [1, 2, 3, 3, 5, 6, 7, 7]
    assert batch["action"][:, 1].tolist() == [0, 0, 1, 2, 4, 4, 5, 6]
    assert torch.equal(batch["action"][:, 0], batch["action"][:, 2])


async def test_offsets_last_through_a_checkpoint_with_other_shards(tmp_path):
    async with buffer(40) as replay, buffer(60, shards=2) as other:
        await replay.extend(rollout(2, 0, 15, length=5))
        await replay.save(tmp_path / "saved")
        await other.restore(tmp_path / "saved")
        batch = await held(other, offsets=CHUNK)
    assert len(batch) == 30
    assert_chunks(batch, 5)


@pytest.mark.parametrize("options", [{}, {"frame_stack": 4}], ids=str)
async def test_a_group_of_keys_and_shared_frames_get_their_steps(options):
    written = frames(20, length=10).set("n", torch.arange(20))
    async with buffer(20, **options) as replay:
        await replay.extend(written)
        wanted = {"observation": np.array([-1, 0]), "next": torch.tensor([0, 50])}
        batch = await replay.sample(30, offsets=wanted, keys=["n", "is_pad"])
    n, first = batch["n"], batch["n"] // 10 * 10
    assert set(batch.keys()) == {"n", "observation", "next", "is_pad", "index"}
    earlier = torch.stack([(n - 1).maximum(first), n], 1)
    assert torch.equal(batch["observation"], written["observation"][earlier])
    assert_same(batch["next"], written["next"][torch.stack([n, first + 9], 1)])
    assert batch["is_pad", "next"].tolist() == [[False, True]] * 30


async def test_an_action_chunk_goes_with_its_n_step_return_and_a_future():
    async with buffer(20) as replay:
        await replay.extend(steps(0, 20, length=5))
        form = {"n_step": 3, "gamma": 0.5, "future": hr.Future(["action"])}
        batch, plain = (
            await held(replay, offsets={"action": range(3)}, **form),
            await held(replay, **form),
        )
    assert_same(batch, plain, but=["action", "is_pad", "future"])
    assert torch.equal((~batch["is_pad", "action"]).sum(1), batch["steps_to_next_obs"][:, 0])
    assert batch["future", "action"].shape == (20,)


async def test_a_mix_and_its_iterator_give_offsets():
    async with buffer(30) as one, buffer(30, sampler=hr.Prioritized(), compact=True) as other:
        for replay in (one, other):
            await replay.extend(rollout(2, 0, 15, length=5))
        for source in (one, hr.mix({one: 1, other: 1}), hr.mix({one: 1000, other: 1})):
            batches = source.batches(8, offsets=CHUNK)
            assert_chunks(torch.cat([await anext(batches) for _ in range(9)]), 5)


async def test_a_row_whose_steps_are_missing_is_named_or_skipped():
    async with buffer(8) as replay:
        await replay.extend(steps(0, 3))
        with pytest.raises(hr.StallError, match="steps from -2 to 3 around a row"):
            await replay.sample(1, offsets=CHUNK, timeout=0)
        index = (await all_rows(replay))["index"]
        with pytest.raises(hr.EvictedError, match="still to come"):
            await replay.get(index, offsets=CHUNK)
        none = await replay.get(index, offsets=CHUNK, missing="skip")
    assert (none["observation"].shape, none["is_pad", "observation"].shape) == ((0, 2, 3), (0, 2))


async def test_a_step_that_is_evicted_while_it_is_copied_is_not_returned(monkeypatch):
    around, evictions = Rings.around, [steps(8, 10)]

    def overtaken(*arguments):
        found = around(*arguments)
        if evictions:
            background("writer").submit(replay.extend(evictions.pop())).result()
        return found

    async with buffer(8) as replay:
        await replay.extend(steps(0, 8))
        monkeypatch.setattr(Rings, "around", overtaken)
        batch = await replay.sample(200, offsets={"observation": [-2, 0]})
    assert batch["observation"][:, 0, 2].min() == 2
    assert (batch["observation"][..., 2].diff() == 2).all()


@pytest.mark.parametrize(
    ("offsets", "options", "message"),
    [
        ([0, 1], {}, "must be a dict"),
        ({"action": 3}, {}, "must list whole numbers"),
        ({"action": []}, {}, "must list whole numbers"),
        ({"action": [0.5]}, {}, "must list whole numbers"),
        ({"action": {0, 1}}, {}, "must list whole numbers"),
        ({"action": range(10**12)}, {}, "limit of 65,536"),
        ({"actions": [0]}, {}, "offsets= needs the key 'actions'"),
        ({"next": [0], ("next", "reward"): [1]}, {}, "names both"),
        ({"action": [0]}, {"sequence_length": 2}, "not both"),
        ({"next": [0]}, {"n_step": 2, "gamma": 1.0}, "would both choose"),
        ({"action": [0]}, {"future": hr.Hindsight(max)}, "single steps"),
        ({"action": [0]}, {"keys": None}, "overwrite the stored key 'is_pad'"),
    ],
)
async def test_offsets_that_make_no_sense_are_refused_with_the_reason(offsets, options, message):
    async with buffer(8) as replay:
        await replay.extend(steps(0, 8).set("is_pad", torch.zeros(8)))
        with pytest.raises(hr.HeadraceError, match=message):
            await replay.sample(1, offsets=offsets, **{"keys": ["action"]} | options)


async def test_a_queue_and_independent_rows_refuse_offsets():
    for sampler, message in ((hr.Fifo(), "hr.Fifo"), (hr.Uniform(), "independent")):
        async with buffer(16, sampler=sampler) as replay:
            await replay.extend(numbered(0, 4))
            with pytest.raises(hr.OptionError, match=message):
                await replay.sample(1, offsets={"n": [0, 1]}, timeout=9)

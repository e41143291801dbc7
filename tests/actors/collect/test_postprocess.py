"""What `postprocess` returns is what is stored."""

import pytest
import torch
from tensordict import TensorDict

import headrace as hr
from tests.collecting import (
    both_inferences,
    collect,
    listing_buffer,
    small,
    stamping,
    stamps,
    stored,
)
from tests.envs import Counter, assert_consecutive, assert_transitions
from tests.kinds import Turns


async def test_it_gets_a_dense_rollout_and_may_change_it_in_place():
    def double(rollout):
        assert rollout.batch_size == (2, 8)
        rollout["next", "reward"].mul_(2)
        return rollout.set("time", rollout["observation"][..., 2]).exclude("action")

    async with small(postprocess=double, buffer=hr.ReplayBuffer(999), total_steps=96) as pipe:
        await pipe.join()
        windows = await pipe.sample(200, sequence_length=3)
        assert set((await pipe.stats()).recent_returns) == {6}
    assert_consecutive(windows)
    assert "action" not in windows
    assert torch.equal(windows["next", "reward"][..., 0], 2.0 * (windows["time"] + 1))


async def test_its_priorities_are_the_rows_first():
    def prioritize(rollout):
        return rollout.set("priority", 1.0 + 3 * rollout["is_init"])

    buffer = hr.ReplayBuffer(999, shards=2, sampler=hr.Prioritized(alpha=1, beta=1))
    async with small(postprocess=prioritize, buffer=buffer, total_steps=96) as pipe:
        await pipe.join()
        batch = await pipe.sample(200)
    expected = torch.where(batch["is_init"][:, 0], 0.25, 1.0)
    torch.testing.assert_close(batch["priority_weight"], expected, rtol=1e-3, atol=0)


@both_inferences
async def test_its_context_has_the_policy_with_the_newest_weights(inference):
    def ask(rollout, context):
        stamp = context.policy.module(rollout.reshape(-1))[1]
        facts = torch.tensor([context.index, context.count, stamp[0, 0]])
        return rollout.set("facts", facts.expand(2, 8, 3))

    options = {"postprocess": ask, "inference": inference, "max_policy_lag": 0}
    async with small(policy=stamping(), **options) as pipe:
        stream = pipe.rollouts()
        await anext(stream)
        await pipe.update_policy(stamps(9))
        assert (await anext(stream))["facts"][::2, 0].tolist() == [[0, 2, 9], [1, 2, 9]]


def last_steps(rollout):
    return rollout[rollout["next", "done"][..., 0]]


async def test_it_may_keep_some_rows_or_none():
    options = {"postprocess": last_steps, "rollout_length": 2, "total_steps": 48}
    async with small(buffer=listing_buffer(shards=2), **options) as pipe:
        rows = await stored(pipe)
        assert (await pipe.stats()).steps == 48
    assert rows["next", "observation"][:, 2].tolist() == [3] * 16
    for lazy in (False, True):
        async with small(num_collectors=1, **options) as pipe:
            sizes = [len(rows) async for rows in pipe.rollouts(lazy=lazy)]
        assert sizes == [0, 2, 2] * 4


async def test_no_window_spans_steps_that_it_cut_off():
    async with small(
        lambda: Counter(100),
        postprocess=lambda rollout: rollout[:, :5],
        buffer=hr.ReplayBuffer(999),
        total_steps=128,
    ) as pipe:
        await pipe.join()
        assert_consecutive(await pipe.sample(500, sequence_length=3))


async def test_an_episode_that_it_ends_stops_windows():
    def end_early(rollout):
        for key in ("done", "terminated"):
            rollout["next", key] = rollout["next", "observation"][..., 2:] % 2 == 0
        return rollout

    options = {"postprocess": end_early, "buffer": hr.ReplayBuffer(999), "total_steps": 64}
    async with small(lambda: Counter(100), **options) as pipe:
        await pipe.join()
        batch = await pipe.sample(200, n_step=5, gamma=0.5)
    assert batch["steps_to_next_obs"].max() == 2
    assert not batch["discount"].any()


async def test_its_draws_are_seeded_and_leave_the_caller_s_alone():
    def noisy(rollout):
        return rollout.set("noise", torch.rand(rollout.batch_size))

    before = torch.get_rng_state()
    first, second = [await collect(postprocess=noisy) for _ in range(2)]
    assert torch.equal(torch.get_rng_state(), before)
    assert torch.equal(first["noise"], second["noise"])
    assert len(first["noise"].unique()) == 32
    assert_transitions(first, 3)


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (lambda rollout: None, "must return a TensorDict.*NoneType"),
        (lambda rollout: rollout[0, 0], r"must return a TensorDict.*\[\]"),
        (lambda rollout: rollout.set_non_tensor("note", object()), "'note'"),
    ],
)
async def test_a_result_that_cannot_be_stored_is_explained(function, message):
    with pytest.raises(hr.SchemaError, match=message):
        await collect(postprocess=function)


async def test_text_that_it_adds_is_carried():
    rollout = await collect(postprocess=lambda rollout: rollout.set_non_tensor("note", "text"))
    assert list(rollout.reshape(-1)["note"]) == ["text"] * 32


async def test_the_bookkeeping_that_it_drops_from_transitions_is_put_back():
    def slim(rollout):
        return rollout.select("observation", "action", "next")

    options = {"postprocess": slim, "policy": stamping(), "total_steps": 96}
    async with small(buffer=listing_buffer(), **options) as pipe:
        rows = await stored(pipe)
    assert_transitions(rows, 3)
    assert len(rows["collector", "traj_ids"].unique()) == 32
    assert (rows["policy_version"] == 0).all()
    assert "is_init" not in await collect(postprocess=slim)


def flip_in_place(rollout):
    return rollout.update_(rollout[:, torch.arange(7, -1, -1)])


@pytest.mark.parametrize(
    "reorder",
    [
        lambda rollout: rollout[:, torch.randperm(8)],
        lambda rollout: rollout[:, torch.randperm(8)].select("observation", "next"),
        lambda rollout: rollout[:, ::2],
        lambda rollout: rollout.transpose(0, 1),
        lambda rollout: rollout.reshape(1, -1),
        flip_in_place,
        lambda rollout: flip_in_place(rollout).select("observation", "next"),
        lambda rollout: rollout.set("observation", rollout["observation"] + 0.5)[:, [1, 0, 2, 3]],
    ],
    ids=[
        "shuffled",
        "without ids",
        "thinned",
        "transposed",
        "joined",
        "in place",
        "both",
        "changed",
    ],
)
async def test_steps_that_it_reorders_form_no_window(reorder, caplog):
    options = {"postprocess": reorder, "total_steps": 64, "num_collectors": 1}
    async with small(lambda: Counter(100), buffer=hr.ReplayBuffer(999), **options) as pipe:
        await pipe.join()
        with pytest.raises(hr.OptionError, match=r"postprocess.*\[rows, 1\]"):
            await pipe.sample(200, n_step=3, gamma=1)
    assert caplog.text.count("stored as independent") == 1


@pytest.mark.parametrize("env", [lambda: Counter(100), Turns], ids=["single", "turn-based"])
async def test_rows_that_it_returns_as_a_column_are_windows_of_one_step(env):
    def column(rollout):
        return rollout.reshape(-1)[torch.randperm(rollout.numel())].unsqueeze(1)

    options = {"postprocess": column, "total_steps": 64, "num_collectors": 1}
    async with small(env, buffer=hr.ReplayBuffer(999), **options) as pipe:
        await pipe.join()
        batch = await pipe.sample(200, n_step=3, gamma=1)
    assert (batch["steps_to_next_obs"] == 1).all()


def rebuilt(rollout):
    kept = {key: rollout[key] for key in ("action", "next")}
    return TensorDict({"observation": rollout["observation"] * 1, **kept}, rollout.batch_size)


@pytest.mark.parametrize("keep", [rebuilt, TensorDict.clone, TensorDict.float])
async def test_steps_that_it_keeps_in_place_stay_linked_across_rollouts(keep):
    options = {"postprocess": keep, "total_steps": 64, "num_collectors": 1}
    async with small(lambda: Counter(100), buffer=hr.ReplayBuffer(999), **options) as pipe:
        await pipe.join()
        windows = await pipe.sample(50, sequence_length=12, timeout=0)
    assert (windows["observation"][..., 2].diff() == 1).all()
    assert ("collector", "row") not in windows.keys(True)


@pytest.mark.parametrize("scale", [1, 2])
async def test_envs_that_it_reorders_have_windows_only_within_a_rollout(scale):
    def swap_every_other(rollout):
        odd = rollout["observation"][0, 0, 2] // 8 % 2
        for key in ("observation", ("next", "observation")):
            rollout[key] *= scale
        return rollout[torch.tensor([1, 0])] if odd else rollout

    options = {"postprocess": swap_every_other, "total_steps": 128}
    async with small(lambda: Counter(100), buffer=hr.ReplayBuffer(999), **options) as pipe:
        await pipe.join()
        assert_consecutive(await pipe.sample(500, sequence_length=3))


async def test_an_episode_that_it_ends_by_one_flag_alone_stops_windows():
    def cut(rollout):
        rollout["next", "truncated"] = rollout["next", "observation"][..., 2:] % 2 == 0
        return rollout.exclude(("next", "done"))

    options = {"postprocess": cut, "buffer": hr.ReplayBuffer(999), "total_steps": 64}
    async with small(lambda: Counter(100), **options) as pipe:
        await pipe.join()
        assert (await pipe.sample(200, n_step=5, gamma=0.5))["steps_to_next_obs"].max() == 2

"""Whatever kind of env gives them, rows are true, and so is all that is built on them."""

import functools
import itertools

import pytest
import torch
from tensordict.nn import TensorDictModule

import headrace as hr
from tests.collecting import both_inferences, collect, listing_buffer, small, stored
from tests.envs import assert_consecutive, assert_transitions
from tests.kinds import KINDS

every_kind = pytest.mark.parametrize("kind", KINDS.values(), ids=KINDS)
with_info = pytest.mark.parametrize("name", [name for name in KINDS if KINDS[name].has_info])


def remembering(kind):
    """Acts on the step's parity, and counts its own calls in its state."""
    at = kind.group
    return {
        "policy": TensorDictModule(
            lambda seen, count, *_: (seen[..., 2] % 2, count + 1),
            [(*at, "observation"), "count", (*at, "previous_action"), (*at, "previous_reward")],
            [(*at, "action"), ("next", "count")],
        ),
        "acting": hr.Acting(initial_state={"count": torch.tensor(10)}),
    }


def assert_none_lost_or_repeated(rows):
    names, episodes, times = rows["observation"].reshape(-1, 3).T
    for name in names.unique():
        steps = (3 * episodes + times)[names == name]
        assert sorted(steps.tolist()) == list(range(len(steps)))


@both_inferences
@every_kind
async def test_rollouts_hold_real_steps_with_each_one_s_own_state(kind, inference):
    rollout = await collect(kind.make, rounds=3, inference=inference, **remembering(kind))
    assert rollout.batch_size == (4, 24)
    rows = kind.counters(rollout)
    time = rows["observation"][..., 2]
    assert_transitions(rows, 3)
    assert_none_lost_or_repeated(rows)
    assert torch.equal(rows["action"], time % 2)
    assert torch.equal(rows["count"], 10 + time)
    assert torch.equal(rows["next", "count"], 11 + time)
    assert torch.equal(rows["previous_action"], (time == 2).long())
    assert torch.equal(rows["previous_reward"][..., 0], time.float())


@every_kind
async def test_a_buffer_gets_every_step_once_with_its_episode_s_id(kind):
    async with small(kind.make, buffer=listing_buffer(shards=2), total_steps=192) as pipe:
        rows = kind.counters(await stored(pipe))
        episodes = [episode async for episode in pipe.episodes()]
    assert len(rows) == 192
    assert_transitions(rows, 3)
    assert_none_lost_or_repeated(rows)
    assert rows["action"].unique().tolist() == [0, 1]
    named = torch.cat([rows["observation"][:, :2], rows["collector", "traj_ids"][:, None]], 1)
    assert len({len(named[:, keys].unique(dim=0)) for keys in ([0, 1], [2], [0, 1, 2])}) == 1
    assert len(episodes) == rows["next", "done"].sum()
    assert {(e.episode_return, e.length) for e in episodes} == {(7 if kind.group else 6, 3)}


@both_inferences
@every_kind
async def test_windows_follow_one_episode_across_rollouts_and_never_across_a_restart(
    kind, inference
):
    steps = itertools.count()

    def breaks():
        if next(steps) == 30:
            raise RuntimeError("The simulator crashed.")

    async with small(
        functools.partial(kind.make, breaks=breaks),
        inference=inference,
        buffer=hr.ReplayBuffer(999, shards=2),
        rollout_length=4,
        total_steps=160,
        **remembering(kind),
    ) as pipe:
        await pipe.join()
        sequences = kind.counters(await pipe.sample(300, sequence_length=3))
        summed = kind.counters(await pipe.sample(300, n_step=3, gamma=0.5))
        stats = await pipe.stats()
    assert (stats.restarts + stats.dropped_steps, stats.buffer.size) == (1, 160)  # Or one env's.
    assert_transitions(sequences, 3)
    assert_consecutive(sequences)
    assert len(sequences["collector", "traj_ids"].unique()) > 30
    time, length = summed["observation"][:, 2], summed["steps_to_next_obs"].reshape(-1)
    assert length.max() == 3
    assert torch.equal(summed["next", "observation"][:, :2], summed["observation"][:, :2])
    assert torch.equal(summed["next", "observation"][:, 2], time + length)
    expected = sum(0.5**n * (time + n + 1) * (n < length) for n in range(3))
    assert torch.equal(summed["next", "reward"][:, 0], expected)


@both_inferences
@with_info
async def test_a_policy_reads_the_info_that_came_with_its_observation(name, inference):
    kind = KINDS[name]
    policy = TensorDictModule(
        lambda time: (time % 2, time),
        [(*kind.group, "info", "time")],
        [(*kind.group, "action"), (*kind.group, "read")],
    )
    recording = hr.Recording(info_keys=["time"])
    options = {"policy": policy, "inference": inference, "recording": recording}
    rows = kind.counters(await collect(kind.make, rounds=2, **options))
    time = rows["observation"][..., 2]
    assert_transitions(rows, 3)
    assert torch.equal(rows["read"], time)
    assert torch.equal(rows["info", "time"], time)
    assert torch.equal(rows["next", "info", "time"], time + 1)


@every_kind
async def test_postprocess_keeps_the_windows_of_every_kind(kind):
    buffer = hr.ReplayBuffer(999)
    options = {"postprocess": lambda rollout: rollout, "rollout_length": 2, "total_steps": 96}
    async with small(kind.make, buffer=buffer, **options) as pipe:
        await pipe.join()
        sequences = kind.counters(await pipe.sample(100, sequence_length=3))
    assert_transitions(sequences, 3)
    assert_consecutive(sequences)


@pytest.mark.parametrize("env", [object(), lambda: object(), lambda: "CartPole-v1"])
async def test_what_fits_no_adapter_is_told_what_does(env):
    with pytest.raises(hr.OptionError, match=r"Gymnasium.*num_envs.*PettingZoo.*TorchRL"):
        await small(env).start()


async def test_one_factory_makes_one_kind():
    kinds = iter([KINDS["single"], KINDS["turn-based"]])
    with pytest.raises(hr.OptionError, match="different kinds: Single and Turns"):
        await small(lambda: next(kinds).make(), num_collectors=1).start()

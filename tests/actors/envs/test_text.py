"""Text and sequences from envs reach policies, buffers and rollouts as they were."""

import gymnasium as gym
import numpy as np
import pytest
import torch
from gymnasium import spaces
from gymnasium.vector import AutoresetMode
from tensordict.nn import TensorDictModule

import headrace as hr
from tests.collecting import Scripted, both_inferences, collect, small
from tests.envs import Counter
from tests.kinds import Awaited, Turns, vector

SPACE = spaces.Dict(
    count=Counter.observation_space,
    said=spaces.Text(99),
    seen=spaces.Sequence(spaces.Box(0, 9, (2,), np.float64), stack=True),
)


def words(count):
    return "é" * int(count[2]) + f" from {int(count[0])}"


def observed(count):
    return {"count": count, "said": words(count), "seen": np.full((count[2], 2), count[2] / 2)}


class Talking(Counter):
    observation_space = SPACE

    def observe(self):
        return observed(super().observe())


class TalkingAwaited(Awaited, Talking):
    pass


class TalkingTurns(Turns):
    def observation_space(self, agent):
        return SPACE

    def observe(self, agent):
        return observed(super().observe(agent))


def assert_as_observed(rows):
    rows = rows.reshape(-1)
    for at in (("observation",), ("next", "observation")):
        counts, seen = rows[*at, "count"], rows[*at, "seen"]
        assert list(rows[*at, "said"]) == list(map(words, counts))
        assert torch.equal(rows["length", *at, "seen"], counts[:, 2])
        inside = torch.arange(seen.shape[1]) < counts[:, 2:]
        assert torch.equal(seen, (inside * counts[:, 2:] / 2)[..., None].expand(-1, -1, 2))
    assert torch.equal(
        rows["next", "observation", "count"][:, 2], rows["observation", "count"][:, 2] + 1
    )


ENVS = {
    "single": Talking,
    "async": TalkingAwaited,
    "turn-based": TalkingTurns,
    **{mode.name: lambda mode=mode: vector(mode, Talking) for mode in AutoresetMode},
}


@pytest.mark.parametrize("env", ENVS.values(), ids=ENVS)
async def test_they_reach_a_buffer_and_dense_rollouts(env):
    async with small(env, buffer=hr.ReplayBuffer(999, shards=2), total_steps=160) as pipe:
        await pipe.join()
        assert_as_observed(await pipe.sample(100))
    async with small(env, max_policy_lag=0) as pipe:
        assert_as_observed(await anext(pipe.rollouts()))


async def test_each_lazy_rollout_has_its_own():
    async with small(Talking, num_collectors=1, total_steps=80) as pipe:
        async for rollout in pipe.rollouts(lazy=True):
            assert_as_observed(rollout.contiguous())


@both_inferences
@pytest.mark.parametrize("keyed", [False, True])
async def test_a_policy_reads_them(keyed, inference):
    def plain(seen):
        lengths = torch.tensor(list(map(len, seen["seen"])))
        return act(seen["said"], lengths)

    def act(said, lengths):
        assert [text.count("é") for text in said] == lengths.tolist()
        return lengths % 2

    keys = [("observation", "said"), ("length", "observation", "seen")]
    policy = TensorDictModule(act, keys, ["action"]) if keyed else plain
    options = {"policy": policy, "inference": inference, "total_steps": 64, "max_restarts": 0}
    async with small(Talking, buffer=hr.ReplayBuffer(99), **options) as pipe:
        await pipe.join()
        rows = await pipe.sample(50)
    assert torch.equal(rows["action"], rows["observation", "count"][:, 2] % 2)


async def test_they_pass_through_postprocess():
    options = {"postprocess": lambda rollout: rollout, "total_steps": 64}
    async with small(Talking, buffer=hr.ReplayBuffer(99), **options) as pipe:
        await pipe.join()
        assert_as_observed(await pipe.sample(50))


async def test_a_rollout_may_hold_more_text_than_a_message():
    env = Scripted(spaces.Text(10**6), lambda time: str(time) * 10 ** (3 + time))
    async with small(env, num_collectors=1) as pipe:
        rollout = await anext(pipe.rollouts())
    assert [len(text) for text in rollout[0]["next", "observation"]][:3] == [10**4, 10**5, 10**6]


@pytest.mark.slow
async def test_minigrid_s_mission_is_stored_on_ray(ray_runtime):
    options = {"runtime": ray_runtime, "num_collectors": 1, "total_steps": 64}
    async with small(
        "minigrid:MiniGrid-Fetch-5x5-N2-v0", buffer=hr.ReplayBuffer(99), **options
    ) as pipe:
        await pipe.join()
        missions = (await pipe.sample(20))["observation", "mission"]
    assert all(mission.endswith(("key", "ball")) for mission in missions)


@pytest.mark.parametrize(
    ("space", "value", "message"),
    [
        (spaces.Text(5), b"go", "needs a str"),
        (spaces.Sequence(spaces.Discrete(2)), 1, "needs a sequence"),
        (spaces.Sequence(spaces.Discrete(2)), (0.5,), "can't hold"),
        (spaces.Sequence(spaces.Box(0, 1, (2,))), ([1, 2, 3],), r"shape \[1, 2\]"),
        (spaces.Sequence(spaces.Box(0, 1, (1,))), ([np.nan],), "gave nan"),
    ],
)
async def test_a_value_that_does_not_fit_is_refused(space, value, message):
    with pytest.raises(hr.SchemaError, match=message):
        await collect(Scripted(space, lambda _: value))


async def test_actions_and_onnx_need_fixed_sizes():
    with pytest.raises(hr.SchemaError, match="an action must have a fixed size"):
        await small(Scripted(spaces.Discrete(4), int, gym.spaces.Text(5))).start()
    with pytest.raises(hr.OptionError, match="needs inputs of a fixed size"):
        await small(Talking, policy=torch.nn.Identity(), acting=hr.Acting(compile="onnx")).start()

"""Every space of a fixed size is stored under its own keys, and any other is refused."""

import gymnasium as gym
import numpy as np
import pytest
import torch
from gymnasium import spaces
from tensordict.nn import TensorDictModule

import headrace as hr
from tests.collecting import Scripted, both_inferences, collect, small

NESTED = spaces.Dict(
    a=spaces.Discrete(9),
    b=spaces.Tuple([spaces.MultiBinary(2), spaces.MultiDiscrete([9, 9])]),
    c=spaces.Box(0, 255, (2, 2), np.uint8),
)


def nested_value(time):
    """In another key order than the space's."""
    pair = np.array([time % 2, 1], np.int8), np.array([time, 5])
    return {"c": np.full((2, 2), 200 + time, np.uint8), "b": pair, "a": time}


def nested_env():
    return Scripted(NESTED, nested_value, NESTED)


@both_inferences
@pytest.mark.parametrize(
    "env",
    [
        nested_env,
        lambda: gym.vector.SyncVectorEnv([nested_env] * 2),
        lambda: gym.vector.SyncVectorEnv([nested_env] * 2, autoreset_mode="SameStep"),
    ],
    ids=["single", "vector", "same step"],
)
async def test_nested_values_land_under_their_keys(env, inference):
    rollout = await collect(env, policy=lambda seen: seen, inference=inference, random_steps=8)
    following = rollout["next", "observation"][0, :3]
    assert following["a"].tolist() == [1, 2, 3]
    assert following["b", "0"].tolist() == [[1, 1], [0, 1], [1, 1]]
    assert following["b", "1"].tolist() == [[1, 5], [2, 5], [3, 5]]
    assert following["c"].dtype == torch.uint8
    assert following["c"][:, 0, 0].tolist() == [201, 202, 203]
    assert (rollout["action"][:, 2:] == rollout["observation"][:, 2:]).all()


@both_inferences
async def test_a_tensordict_module_reads_and_writes_nested_keys(inference):
    actions = spaces.Dict(move=spaces.Discrete(9))
    policy = TensorDictModule(lambda a: a + 1, [("observation", "a")], [("action", "move")])
    env = Scripted(NESTED, nested_value, actions)
    rollout = await collect(env, policy=policy, inference=inference)
    assert torch.equal(rollout["action", "move"], rollout["observation", "a"] + 1)


@both_inferences
async def test_blackjack_gives_a_policy_a_tuple(inference):
    rollout = await collect("Blackjack-v1", policy=lambda s: s[0] < 17, inference=inference)
    assert set(rollout["observation"].keys()) == {"0", "1", "2"}
    assert torch.equal(rollout["action"], (rollout["observation", "0"] < 17).long())


@pytest.mark.parametrize(
    ("space", "dtype"),
    [
        (spaces.Box(-1, 1, ()), torch.float32),
        (spaces.Box(-1, 1, (2, 3), np.float64), torch.float32),
        (spaces.Box(-1, 1, (2,), np.float16), torch.float16),
        (spaces.Box(0, 1, (2,), np.bool_), torch.bool),
        (spaces.Discrete(3, start=-5), torch.int64),
        (spaces.Discrete(3, dtype=np.int32), torch.int64),
        (spaces.MultiDiscrete([[2, 3], [4, 5]]), torch.int64),
        (spaces.MultiBinary([2, 2]), torch.int8),
    ],
    ids=str,
)
@pytest.mark.filterwarnings("ignore:.*Casting input x")
async def test_random_and_chosen_actions_are_members_of_their_space(space, dtype):
    space.seed(0)
    value = space.sample()
    env = Scripted(space, lambda _: value, space)
    rollout = await collect(env, policy=lambda seen: seen, random_steps=16, max_restarts=0)
    assert rollout["action"].shape[2:] == space.shape
    assert rollout["action"].dtype == rollout["observation"].dtype == dtype
    assert (rollout["action"][:, 4:] == torch.tensor(value).to(dtype)).all()


async def test_float64_is_kept_when_asked():
    env = Scripted(spaces.Box(0, 9, (1,), np.float64), lambda time: np.array([time + 1e-12]))
    rollout = await collect(env, recording=hr.Recording(float64=True))
    assert rollout["observation"][0, 1].item() == 1 + 1e-12


@pytest.mark.parametrize(
    "space", [spaces.Graph(spaces.Discrete(2), None), spaces.Sequence(spaces.Text(2))], ids=str
)
async def test_a_space_that_no_row_can_hold_is_refused_at_start(space):
    env = Scripted(spaces.Dict(mission=space), lambda _: {"mission": "go"})
    with pytest.raises(hr.SchemaError, match=r"\('observation', 'mission'\).*FilterObservation"):
        await small(env).start()


async def test_an_observation_that_lacks_a_key_is_refused():
    env = Scripted(NESTED, lambda time: {"a": time})
    with pytest.raises(hr.MissingKeyError, match=r"\('observation', 'b', '0'\)"):
        await small(env).start()

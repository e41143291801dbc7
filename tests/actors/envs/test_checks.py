"""The first message about a mistake names its cause and who made it, and values stay as given."""

import gymnasium as gym
import numpy as np
import pytest
import torch
from gymnasium import spaces

import headrace as hr
from tests.collecting import Scripted, both_inferences, collect, small
from tests.envs import Counter


async def failure(env, **options):
    """The headline of the error that ends a pipeline with no restart."""
    async with small(env, buffer=hr.ReplayBuffer(99), num_collectors=1, **options) as pipe:
        with pytest.raises(hr.SchemaError) as caught:
            await pipe.join()
        assert (await pipe.stats()).restarts == 0
    return str(caught.value).partition("\n")[0]


class Four(Counter):
    def step(self, action):
        seen, reward, done, _, info = super().step(action)
        return seen, reward, done, info


class Bare(Counter):
    def reset(self, *, seed=None, options=None):
        return super().reset(seed=seed)[0]


@pytest.mark.parametrize(
    "env",
    [Four, lambda: gym.vector.SyncVectorEnv([Four])],
)
async def test_an_old_step_is_named(env):
    assert "must return 5" in await failure(env)


async def test_an_old_reset_is_named():
    with pytest.raises(hr.SchemaError, match=r"must return \(observation, info\)"):
        await small(Bare).start()


@pytest.mark.parametrize(
    ("policy", "message"),
    [
        (lambda seen: (seen[:, 0] * 0, None), "tuple of 2, but must return only the action"),
        (lambda seen: (seen[:, 0] * 0, torch.zeros(len(seen))), "tuple of 2"),
        (lambda seen: torch.zeros(len(seen), 2), "argmax"),
        (lambda seen: torch.distributions.Categorical(torch.ones(2, 2)), r"sample\(\)"),
    ],
)
async def test_a_policy_that_returns_more_than_the_action_is_told_so(policy, message):
    with pytest.raises(hr.SchemaError, match=message):
        await small(policy=policy).start()


def poisoned(actions=None):
    return Scripted(
        spaces.Box(0, 9, (1,)), lambda t: np.float32([np.nan if t == 2 else t]), actions
    )


class Drawing(torch.nn.Linear):
    def forward(self, seen):
        return torch.distributions.Categorical(logits=super().forward(seen)).sample()


@both_inferences
@pytest.mark.parametrize(
    ("env", "policy"),
    [(poisoned(spaces.Box(-9, 9, (1,))), torch.nn.Linear(1, 1)), (poisoned(), Drawing(1, 2))],
)
async def test_a_policy_is_not_blamed_for_nan_from_the_env(env, policy, inference):
    message = await failure(env, policy=policy, inference=inference)
    assert "its input 'observation' has nan" in message


async def test_weights_with_nan_are_named_when_the_policy_raises():
    async with small("CartPole-v1", policy=Drawing(4, 2), buffer=hr.ReplayBuffer(99)) as pipe:
        await pipe.update_policy({"bias": torch.full((2,), torch.nan)})
        with pytest.raises(hr.SchemaError, match="the weight 'bias' of version 1 has NaN"):
            await pipe.join()


@pytest.mark.parametrize(
    ("env", "message"),
    [
        (poisoned(), "nan for ('next', 'observation')"),
        (Scripted(spaces.Discrete(4), int, reward=lambda t: np.inf), "inf for ('next', 'reward')"),
    ],
)
async def test_nan_is_refused_unless_it_is_allowed(env, message):
    assert message in await failure(env)
    rollout = await collect(env, recording=hr.Recording(allow_nan=True))
    assert not (rollout["next", "observation"].sum() + rollout["next", "reward"].sum()).isfinite()


async def test_nan_in_a_stored_info_is_refused_unless_it_is_the_default():
    class Lost(Counter):
        def step(self, action):
            return *super().step(action)[:4], {"distance": np.nan}

    assert "'distance'" in await failure(Lost, recording=hr.Recording(info_keys=["distance"]))
    rollout = await collect(Lost, recording=hr.Recording(info_keys={"distance": np.nan}))
    assert rollout["next", "info", "distance"].isnan().all()


@pytest.mark.parametrize("flag", [None, 0.5, "no", np.zeros(2, bool)], ids=str)
async def test_a_flag_must_be_one_truth_value(flag):
    class Odd(Counter):
        def step(self, action):
            return *super().step(action)[:3], flag, {}

    assert "truncated" in await failure(Odd)


@pytest.mark.parametrize("env", [Counter, "CartPole-v1"], ids=["takes it", "raises"])
async def test_an_action_outside_its_space_is_put_down_to_the_policy(env):
    message = await failure(env, policy=lambda seen: torch.full((len(seen),), 7))
    assert "The policy gave 7 for 'action'" in message


@pytest.mark.parametrize("space", [spaces.MultiBinary(2), spaces.MultiDiscrete([9, 2])], ids=str)
async def test_each_choice_of_an_action_is_held_to_its_own_range(space):
    env = Scripted(spaces.Discrete(4), int, space)
    assert "gave 2 for 'action'" in await failure(env, policy=lambda seen: [[1, 2]] * len(seen))


@both_inferences
async def test_an_env_gets_a_float64_action_unrounded(inference):
    env = Scripted(spaces.Discrete(4), int, spaces.Box(-0.1, 0.1, (1,), np.float64))

    def at_the_bound(seen):
        return torch.full((len(seen), 1), 0.1, dtype=torch.float64)

    rollout = await collect(env, policy=at_the_bound, inference=inference, max_restarts=0)
    assert torch.equal(rollout["action"], torch.full((4, 8, 1), 0.1))

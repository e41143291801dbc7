"""An env with a `reward_space` gives vectors of rewards."""

import gymnasium as gym
import mo_gymnasium
import numpy as np
import pytest
import torch
from tensordict.nn import TensorDictModule

import headrace as hr
from tests.collecting import both_inferences, collect, small
from tests.envs import Counter


class Objectives(Counter):
    reward_space = gym.spaces.Box(-9, 9, (2,))

    def step(self, action):
        seen, reward, *rest = super().step(action)
        return seen, np.array([reward, -1.0]), *rest


def echo():
    return TensorDictModule(lambda r: r[:, 0].long() * 0, ["previous_reward"], ["action"])


@both_inferences
async def test_each_objective_is_stored_summed_over_n_steps_and_read_back(inference):
    options = {"policy": echo(), "inference": inference, "total_steps": 96}
    async with small(Objectives, buffer=hr.ReplayBuffer(999), **options) as pipe:
        await pipe.join()
        batch = await pipe.sample(200, n_step=2, gamma=0.5)
        assert set((await pipe.stats()).recent_returns) == {3}
    time = batch["observation"][:, 2]
    assert torch.equal(
        batch["next", "reward"], torch.tensor([[2, -1.5], [3.5, -1.5], [3, -1]])[time]
    )
    assert torch.equal(batch["previous_reward"], torch.tensor([[0.0, 0], [1, -1], [2, -1]])[time])


def treasure():
    return mo_gymnasium.make("deep-sea-treasure-v0")


@pytest.mark.parametrize(
    "make", [treasure, lambda: mo_gymnasium.wrappers.vector.MOSyncVectorEnv([treasure] * 2)]
)
async def test_mo_gymnasium_s_envs_give_vectors(make):
    rollout = await collect(make, policy=echo())
    assert rollout["next", "reward"].shape == (4, 8, 2)
    assert (rollout["next", "reward"][..., 1] == -1).all()


async def test_a_wrapper_may_add_the_objectives_up():
    def make():
        return mo_gymnasium.wrappers.LinearReward(treasure(), np.array([0.0, 2.0]))

    rollout = await collect(make, policy=echo())
    assert rollout["next", "reward"].tolist() == [[[-2]] * 8] * 4


async def test_a_vector_without_a_space_is_told_to_declare_one():
    class Undeclared(Objectives):
        reward_space = None

    with pytest.raises(hr.SchemaError, match="needs a reward_space"):
        await collect(Undeclared)

"""Random steps draw from each env's own space, within its mask."""

import gymnasium as gym
import numpy as np
import pytest
import torch
from gymnasium import spaces
from scipy.stats import chisquare

import headrace as hr
from tests.collecting import Scripted, collect
from tests.envs import Counter
from tests.kinds import vector


def taxi():
    return gym.make("Taxi-v4")


@pytest.mark.parametrize(
    "env",
    [taxi, *(lambda mode=mode: vector(mode, taxi) for mode in gym.vector.AutoresetMode)],
    ids=["single", "next step", "same step", "disabled"],
)
async def test_taxi_makes_no_illegal_move_also_after_a_reset(env):
    rows = (await collect(env, rollout_length=220, num_collectors=1)).reshape(-1)
    rules = taxi().unwrapped
    assert rows["is_init"].sum() > 2
    for seen, action in zip(rows["observation"].tolist(), rows["action"].tolist(), strict=True):
        assert rules.action_mask(seen)[action]


class Masking(Counter):
    def __init__(self, actions, mask):
        super().__init__()
        self.action_space, self.mask = actions, mask

    def reset(self, **options):
        return super().reset(**options)[0], {"action_mask": self.mask}

    def step(self, action):
        return *super().step(action)[:4], {"action_mask": self.mask}


async def test_the_allowed_actions_are_equally_likely():
    env = Masking(spaces.Discrete(4, start=10), [True, False, True, True])
    values, counts = (await collect(env, rollout_length=300))["action"].unique(return_counts=True)
    assert values.tolist() == [10, 12, 13]
    assert chisquare(counts).pvalue > 0.001


@pytest.mark.parametrize(
    ("space", "mask", "allowed"),
    [
        (spaces.MultiDiscrete([2, 3]), np.array([0, 1, 1, 0, 1]), [[1, 0], [1, 2]]),
        (spaces.MultiDiscrete([2, 3]), ([0, 1], [1, 0, 1]), [[1, 0], [1, 2]]),
        (spaces.MultiBinary(2), np.array([True, False]), [[0, 0], [1, 0]]),
        (spaces.Discrete(3), torch.tensor([0.0, 0.0, 1.0]), [2]),
    ],
)
async def test_masks_of_other_spaces_and_types_are_obeyed(space, mask, allowed):
    rollout = await collect(Masking(space, mask))
    assert rollout["action"].flatten(0, 1).unique(dim=0).tolist() == allowed


async def test_a_mask_in_the_observation_may_have_a_part_for_each_action():
    actions = spaces.Dict(move=spaces.Discrete(3), say=spaces.Discrete(2))
    masks = spaces.Dict(move=spaces.MultiBinary(3), say=spaces.MultiBinary(2))

    def observe(time):
        return {"action_mask": {"move": np.eye(3, dtype="i1")[time % 3], "say": np.int8([0, 1])}}

    rollout = await collect(Scripted(spaces.Dict(action_mask=masks), observe, actions))
    assert rollout["action", "move"].tolist() == [([0, 1, 2] * 3)[:8]] * 4
    assert rollout["action", "say"].all()


async def test_a_mask_that_does_not_fit_is_refused():
    with pytest.raises(hr.SchemaError, match="action_mask, but it doesn't fit"):
        await collect(Masking(spaces.Discrete(2), [1, 0, 0]), num_collectors=1)


class Simplex(spaces.Box):
    def sample(self, mask=None):
        return self.np_random.dirichlet(np.ones(3)).astype("f4")


@pytest.mark.parametrize("batch", [lambda make: make(), lambda make: vector("SameStep", make)])
async def test_a_space_s_own_sample_is_used_and_seeded(batch):
    def make():
        return batch(lambda: Scripted(spaces.Discrete(4), int, Simplex(0, 1, (3,))))

    first, again = (await collect(make))["action"], (await collect(make))["action"]
    torch.testing.assert_close(first.sum(-1), torch.ones(4, 8))
    assert len(first.flatten(0, 1).unique(dim=0)) == 32
    assert torch.equal(first, again)


async def test_each_env_draws_from_its_own_space():
    sizes = iter([9, 1])
    rollout = await collect(
        lambda: Scripted(spaces.Discrete(4), int, spaces.Discrete(next(sizes))),
        num_collectors=1,
        max_restarts=0,
    )
    assert rollout["action"].any(1).tolist() == [True, False]


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
async def test_bounds_at_the_end_of_the_type_give_finite_actions(dtype):
    largest = np.finfo(dtype).max
    env = Scripted(spaces.Discrete(4), int, spaces.Box(-largest, largest, (2,), dtype))
    assert (await collect(env))["action"].isfinite().all()

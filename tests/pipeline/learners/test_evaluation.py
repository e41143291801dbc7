import itertools

import gymnasium as gym
import pytest

from headrace.learners import evaluation, make_learner
from headrace.learners.evaluation import Evaluator


class Lasts(gym.Env):
    """Pays 1 a step for `length` steps."""

    observation_space = action_space = gym.spaces.Discrete(2)

    def __init__(self, length):
        self.length, self.seeds = length, []

    def reset(self, *, seed=None, options=None):
        self.time = 0
        self.seeds += [] if seed is None else [seed]
        return 0, {}

    def step(self, action):
        self.time += 1
        return 0, 1.0, self.time == self.length, False, {}


@pytest.fixture
def learner():
    return make_learner(Lasts.observation_space, Lasts.action_space)


async def test_short_episodes_count_no_more_than_long_ones(learner):
    lengths = iter([1, 2, 9])
    assert await Evaluator(lambda: Lasts(next(lengths)), 3, seed=0).mean_return(learner) == 4


async def test_a_vector_env_plays_until_there_are_enough_episodes(learner):
    envs = gym.vector.SyncVectorEnv([lambda: Lasts(1), lambda: Lasts(4)])
    assert await Evaluator(lambda: envs, 3, seed=0).mean_return(learner) == (1 + 4 + 1) / 3


async def test_an_endless_episode_is_cut_off(learner, monkeypatch):
    monkeypatch.setattr(evaluation, "LONGEST_EPISODE", 50)
    assert await Evaluator(lambda: Lasts(None), 2, seed=0).mean_return(learner) == 50


async def test_every_episode_has_a_seed_of_its_own(learner):
    evaluator = Evaluator(lambda: Lasts(1), 3, seed=0)
    for _ in range(2):
        await evaluator.mean_return(learner)
    assert len(set(itertools.chain(*evaluator.envs.get_attr("seeds")))) == 6

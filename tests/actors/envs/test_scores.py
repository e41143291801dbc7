"""The episode that is scored is the one that the env declares, with every reward counted."""

import envpool
import gymnasium as gym
import numpy as np
import pettingzoo
import pytest
import torch
from gymnasium.vector import AutoresetMode
from gymnasium.wrappers import RecordEpisodeStatistics, TimeLimit, TransformReward

import headrace as hr
from tests.collecting import small
from tests.envs import Counter
from tests.kinds import vector


class Lives(gym.Wrapper):
    """Ends an episode at every second step, and resets the game only once it is over."""

    over = True

    def reset(self, **options):
        return self.env.reset(**options) if self.over else (self.unwrapped.observe(), {})

    def step(self, action):
        seen, reward, self.over, truncated, info = self.env.step(action)
        return seen, reward, self.over or info["time"] % 2 == 0, truncated, info


class Success(gym.Wrapper):
    def step(self, action):
        seen, reward, _, truncated, info = self.env.step(action)
        return seen, reward, info["time"] == 2, truncated, info


def monitor(env):
    from stable_baselines3.common.monitor import Monitor

    return Monitor(env)


async def scores(env, steps=48, **options):
    buffer = hr.ReplayBuffer(steps)
    async with small(env, buffer=buffer, total_steps=steps, num_collectors=1, **options) as pipe:
        return [(episode.episode_return, episode.length) async for episode in pipe.episodes()]


@pytest.mark.parametrize("mode", [None, *AutoresetMode])
@pytest.mark.parametrize(
    ("outer", "score"),
    [
        (Lives, (21, 6)),
        (lambda env: TransformReward(env, np.sign), (21, 6)),
        (lambda env: TimeLimit(env, 3), (6, 3)),
        (Success, (3, 2)),
    ],
    ids=["lives", "clipped", "time limit", "success"],
)
async def test_statistics_declare_the_episode_whatever_wraps_them(outer, score, mode):
    def make():
        return outer(RecordEpisodeStatistics(Counter(6), stats_key="game"))

    found = await scores(make if mode is None else lambda: vector(mode, make))
    assert set(found) == {score}
    assert len(found) >= 48 // score[1] - 2


@pytest.mark.parametrize("mode", [None, AutoresetMode.NEXT_STEP])
async def test_a_monitor_declares_it_too(mode):
    pytest.importorskip("stable_baselines3")

    def make():
        return Lives(monitor(Counter(6)))

    assert await scores(make if mode is None else lambda: vector(mode, make)) == [(21, 6)] * 8


@pytest.mark.parametrize("mode", AutoresetMode)
async def test_a_vector_env_s_statistics_count_rewards_before_they_are_scaled(mode):
    def make():
        env = gym.wrappers.vector.RecordEpisodeStatistics(vector(mode))
        return gym.wrappers.vector.TransformReward(env, np.sign)

    assert set(await scores(make)) == {(6, 3)}


def breakout(mode, **options):
    from ale_py.vector_env import AtariVectorEnv

    small_frames = {"img_height": 8, "img_width": 8, "num_threads": 1, "noop_max": 0}
    return AtariVectorEnv("breakout", 1, autoreset_mode=mode, **small_frames | options)


def fire(seen):
    return torch.ones(len(seen), dtype=torch.int64)


@pytest.mark.parametrize("mode", [AutoresetMode.NEXT_STEP, AutoresetMode.SAME_STEP])
async def test_ale_s_lost_lives_end_rows_but_no_game(mode):
    whole = await scores(lambda: breakout(mode), 304, policy=fire)
    assert len(whole) == 2
    assert await scores(lambda: breakout(mode, life_loss_info=True), 304, policy=fire) == whole


async def test_envpool_s_lost_lives_end_no_game():
    def make(**options):
        return lambda: envpool.make_gymnasium("Breakout-v5", num_envs=1, **options)

    [(_, whole), *_] = await scores(make(), 200, policy=fire)
    [(_, length), *_] = await scores(make(episodic_life=True), 200, policy=fire)
    assert 0.8 * whole < length <= whole  # Its reset after a lost life takes a step of the game.


async def test_a_player_that_never_moves_has_its_reward():
    def fold(seen):
        return torch.full([len(seen["action_mask"])], 2)

    found = await scores(lambda: pettingzoo.make("aec", "classic/texas_holdem"), 16, policy=fold)
    assert sorted(found) == [(-0.5, 1)] * 16 + [(0.5, 0)] * 16

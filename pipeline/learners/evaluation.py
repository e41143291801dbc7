"""Greedy episodes, on envs that no collector touches."""

import asyncio
import statistics
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from gymnasium.envs.registration import EnvSpec
from gymnasium.vector import SyncVectorEnv, VectorEnv

from headrace.learners import Learner
from headrace.learners.observations import from_envs

# A greedy policy can walk in a circle for ever, so episodes end here if the env has no limit.
LONGEST_EPISODE = 10_000


class Evaluator:
    """Plays `episodes` episodes side by side, from new start states each time.

    `make_env` is called once for each episode, or only once if it gives a vector env.
    """

    def __init__(self, make_env: Callable[[], Any], episodes: int, seed: int) -> None:
        first = make_env()
        self.spec: EnvSpec | None = first.spec
        self.envs: VectorEnv[Any, Any, Any] = (
            first
            if isinstance(first, VectorEnv)
            else SyncVectorEnv([lambda: first, *[make_env] * (episodes - 1)])
        )
        self._episodes = episodes
        self._seeds = np.random.default_rng(seed)

    async def mean_return(self, learner: Learner) -> float:
        """The greedy policy's mean return. Other tasks run between steps."""
        returns: list[float] = []
        while len(returns) < self._episodes:
            returns += await self._first_episodes(learner)
        return statistics.fmean(returns[: self._episodes])

    def close(self) -> None:
        self.envs.close()

    async def _first_episodes(self, learner: Learner) -> list[float]:
        """One episode of each env. Counting the first to finish would favour short ones."""
        observations, _ = self.envs.reset(seed=int(self._seeds.integers(2**30)))
        returns = np.zeros(self.envs.num_envs)
        playing = np.ones(self.envs.num_envs, dtype=bool)
        for _ in range((self.spec and self.spec.max_episode_steps) or LONGEST_EPISODE):
            with torch.no_grad():
                actions = learner.policy.greedy(from_envs(observations, learner.device))
            observations, rewards, terminated, truncated, _ = self.envs.step(actions.cpu().numpy())
            returns += rewards * playing
            playing &= ~(terminated | truncated)
            if not playing.any():
                break
            await asyncio.sleep(0)
        return [float(each) for each in returns]

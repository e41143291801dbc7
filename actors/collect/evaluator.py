"""The evaluator actor: it plays whole episodes on a rollout worker, and stores nothing.

Its caller calls `setup`, `load`, `play` until that returns a result, and `close`, and may then
begin another job. Only the first episode of each env counts, or short episodes would count more.
For further episodes, single envs are built anew, so that nothing is left of those that played on.
A simulator is only reset, as a process may be able to build just one.
"""

import asyncio
import contextlib
from collections.abc import Hashable, Sequence
from dataclasses import dataclass, replace
from itertools import cycle
from time import monotonic
from typing import Any, NamedTuple

import gymnasium as gym
import numpy as np
from gymnasium.vector import AsyncVectorEnv

from headrace.actors.collect.collector import CollectorConfig
from headrace.actors.collect.episodes import EpisodeTracker
from headrace.actors.collect.normalizers import STATISTICS, normalizers
from headrace.actors.collect.rollout import Finished
from headrace.actors.collect.rollout_worker import RolloutWorker
from headrace.actors.collect.video import Video
from headrace.actors.envs import steering
from headrace.actors.envs.base import Envs
from headrace.actors.envs.env_set import EnvSet
from headrace.actors.envs.layers import attribute, every_layer, members
from headrace.actors.envs.source import kind_of
from headrace.actors.options import Context
from headrace.actors.policy.spec import Signature
from headrace.actors.policy.torch_policy import TorchPolicy
from headrace.actors.policy.weights import WeightFields
from headrace.actors.randomness import seeded
from headrace.storage.errors import OptionError
from headrace.storage.schema import Array

SEEDS = 2**31  # Some simulators take no larger one.
ENDLESS = 250_000  # Steps after which an episode with no time limit is taken to have no end.
_A_CALL = 0.1  # Seconds after which `play` returns, to show that nothing hangs.


@dataclass(frozen=True)
class EvaluationJob:
    """Episodes on one collector's kind of env. The nth env gets the seed `context.seed + n`.

    Attributes:
        attributes: What `set_attr` has set.
        video: The suffix of a video to make.
    """

    config: CollectorConfig
    context: Context
    attributes: Sequence[steering.EnvRequest]
    episodes: int
    max_steps: int | None
    video: str | None


class Score(NamedTuple):
    """One episode. Its `info` is empty if `max_steps` cut it."""

    episode_return: float
    length: int
    info: dict[str, Any]
    player: int | None


class JobResult(NamedTuple):
    scores: list[Score]
    video: bytes | None
    warnings: dict[Hashable, str]


class Evaluator:
    def __init__(self) -> None:
        self._turn = asyncio.Lock()
        self._undo = contextlib.AsyncExitStack()

    async def setup(self, job: EvaluationJob) -> tuple[WeightFields, list[str]]:
        """Build the envs and the policy.

        Returns the policy's weights, and what to ask the envs that are being trained on.
        """
        config, self._job = job.config, job
        self._scores: list[Score] = []
        self._statistics: list[list[Any]] = []  # Of each env that was trained on.
        self._next_seed = job.context.seed
        self._video = self._undo.enter_context(Video(job.video)) if job.video else None
        seeded(job.context.seed, shares_process=config.shares_process)
        await self._build_envs()
        self._undo.push_async_callback(lambda: self._env_set.close())
        await self._reset_envs()
        envs, self._policy = self._envs, None
        self._signature = Signature(envs.observation.schema, envs.action.unrounded)
        if config.policy:
            self._policy = TorchPolicy(config.policy, job.context, envs.interface())
            self._signature = self._policy.signature
        normalizes = any(normalizers(self._env_set.envs[0]))
        return self._signature.weights, [STATISTICS] if normalizes else []

    async def load(
        self, weights: dict[str, Array], statistics: dict[str, list[steering.Answer]]
    ) -> None:
        """Take the weights, and each collector's answer to what `setup` asked for."""
        if self._policy:
            self._policy.load(weights)
            self._policy.version = 0
        if collectors := [envs for answer in statistics.get(STATISTICS, ()) if (envs := answer())]:
            self._statistics = collectors[self._job.context.index % len(collectors)]
            await self._reset_envs()
        self._begin_playing()

    async def _build_envs(self) -> None:
        job, config = self._job, self._job.config
        count = 1 if job.video else min(config.envs, job.episodes - len(self._scores))
        self._seeds = [(self._next_seed + n) % SEEDS for n in range(count)]
        source = (lambda: config.env().rendering()) if job.video else config.env
        # An env that fails isn't rebuilt, as leaving its episode out would bias the score.
        settings = replace(config.env_settings(), max_restarts=0)
        self._env_set = env_set = EnvSet(settings, config.warnings)
        async with contextlib.AsyncExitStack() as undo:
            undo.push_async_callback(env_set.close)
            await env_set.build(source, job.context, self._seeds, job.attributes)
            undo.pop_all()
        if self._video:
            self._video.film(env_set.envs[0])

    async def _reset_envs(self) -> None:
        for env, trained in zip(self._env_set.envs, cycle(self._statistics)):
            for normalizer, values in zip(normalizers(env), trained, strict=True):
                normalizer.take(values)
        self._envs = await self._env_set.reset(self._seeds, SEEDS - 1 - self._seeds[0])

    def _begin_playing(self) -> None:
        job, envs = self._job, self._envs
        first_env = job.context.index * job.config.envs
        self._next_seed += envs.count
        self._worker = RolloutWorker(envs, self._signature, self._policy, first_env=first_env)
        count = min(envs.count, job.episodes - len(self._scores))
        self._board = _Scoreboard(envs, count, job.max_steps, first_env)
        self._endless = ENDLESS + _time_limit(self._env_set.envs[0])

    async def play(self) -> JobResult | None:
        """Play on for a moment. Returns None if there is more to play."""
        job, until = self._job, monotonic() + _A_CALL
        async with self._turn:
            while monotonic() < until:
                if not self._board.over.all():
                    await self._step()
                    continue
                self._scores += self._board.scores()
                if len(self._scores) >= job.episodes:
                    video = self._video.encoded() if self._video else None
                    scores = self._scores[: job.episodes]
                    return JobResult(scores, video, job.config.warnings.take())
                if _is_simulator(self._env_set.envs[0]):
                    self._seeds = [self._next_seed % SEEDS]
                else:
                    await self._env_set.close()
                    await self._build_envs()
                await self._reset_envs()
                self._begin_playing()
        return None

    async def _step(self) -> None:
        if self._video and not self._board.over[0].all():
            with self._env_set.scope:
                self._video.add_frame(self._envs.count)
        most = 1 if self._video else self._job.config.rollout_length
        finished = await self._worker.play(self._board.steps_to_cut(self._worker.episodes, most))
        self._board.add(finished, self._worker.episodes)
        if self._job.max_steps is None and self._worker.episodes.lengths.max() > self._endless:
            raise OptionError(
                f"An episode has not ended after {ENDLESS:,} steps. Give the env a time limit, or "
                "pass max_steps= to score the first so many steps of each episode."
            )

    async def close(self) -> None:
        async with self._turn:
            await self._undo.aclose()


def _is_simulator(env: Any) -> bool:
    """Whether it is a batched env that isn't made of single ones."""
    parts = (members(layer) or isinstance(layer, AsyncVectorEnv) for layer in every_layer(env))
    kind = kind_of(env)
    return bool(kind and kind.batched) and not any(parts)


def _time_limit(env: Any) -> int:
    """The steps of an episode that the env declares to be its longest, or 0."""
    limits = [getattr(attribute(env, "spec"), "max_episode_steps", None) or 0]
    wrappers = (layer for layer in every_layer(env) if isinstance(layer, gym.wrappers.TimeLimit))
    return max(*limits, *(wrapper._max_episode_steps for wrapper in wrappers), 0)


class _Scoreboard:
    """Follows the first episode of the first `count` envs, whose numbers begin at `first_env`.

    Attributes:
        over: For each env and player, whether that episode has ended.
    """

    def __init__(self, envs: Envs, count: int, max_steps: int | None, first_env: int) -> None:
        self.over = np.zeros((count, max(envs.players, 1)), bool)
        self._envs, self._max_steps, self._first_env = envs, max_steps, first_env
        self._scores: dict[tuple[int, int], Score] = {}
        self._ended: set[tuple[int, int]] = set()  # Those that weren't cut.

    def steps_to_cut(self, under_way: EpisodeTracker, most: int) -> int:
        """How many steps, up to `most`, take no episode past `max_steps`."""
        if self._max_steps is None:
            return most
        lengths = under_way.lengths.reshape(-1, self.over.shape[1])[: len(self.over)]
        return max(min(most, self._max_steps - int(lengths[~self.over].max())), 1)

    def add(self, finished: Finished, under_way: EpisodeTracker) -> None:
        """Count the episodes that a step has ended, and cut those that have reached `max_steps`."""
        for n, env in enumerate((finished.envs - self._first_env).tolist()):
            player = max(int(finished.players[n]), 0)
            if env >= len(self.over):
                continue
            if not self.over[env, player]:
                info = finished.infos[n] if finished.infos else {}
                self._end(env, player, finished.returns[n], finished.lengths[n], info)
                self._ended.add((env, player))
            elif (env, player) in self._ended:
                self.over[env] = True  # A second game is over, so the others weren't in the first.
        if self._max_steps is not None:
            self._cut(under_way, self._max_steps)

    def _cut(self, under_way: EpisodeTracker, max_steps: int) -> None:
        count, players = self.over.shape
        returns = under_way.returns.reshape(-1, players)[:count]
        lengths = under_way.lengths.reshape(-1, players)[:count]
        no_turn_comes = lengths.sum(1, keepdims=True) >= 2 * (max_steps + 1) * players
        for env, player in np.argwhere(((lengths >= max_steps) | no_turn_comes) & ~self.over):
            self.over[env, player] = True
            if lengths[env, player]:
                of_rows = returns[env, player], lengths[env, player]
                total, length = self._envs.counted(env) or of_rows
                self._end(env, player, total, length, {})

    def _end(self, env: int, player: int, total: float, length: int, info: dict[str, Any]) -> None:
        whose = int(player) if self._envs.players else None
        self._scores[env, player] = Score(float(total), int(length), info, whose)
        self.over[env, player] = True

    def scores(self) -> list[Score]:
        return [self._scores[place] for place in sorted(self._scores)]

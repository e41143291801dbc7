"""The evaluator actor: it plays whole episodes with a collector's parts, and stores nothing.

Its caller calls `setup`, `load`, `play` until that returns a result, and `close`, and may then
begin again. Episodes are played in *waves*: every env is reset with a seed of its own, and only its
first episode counts. Each match has new envs and a new policy, so none affects the next.
"""

import asyncio
import contextlib
from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from time import monotonic
from typing import NamedTuple

import torch

from headrace.actors.collect.collector import CollectorConfig
from headrace.actors.collect.rollout_worker import RolloutWorker
from headrace.actors.collect.scores import Score, Scoreboard
from headrace.actors.collect.video import Video, cannot_render
from headrace.actors.envs import steering
from headrace.actors.envs.env_set import EnvSet
from headrace.actors.envs.layers import is_a
from headrace.actors.options import Context
from headrace.actors.policy.spec import Signature
from headrace.actors.policy.torch_policy import TorchPolicy
from headrace.actors.policy.weights import Fields, WeightStore
from headrace.actors.randomness import seeded
from headrace.storage.schema import Array

SEEDS = 2**31  # Some simulators take no larger one.
_A_CALL = 0.1  # Seconds after which `play` returns, to show that nothing hangs.


@dataclass(frozen=True)
class Match:
    """Episodes on the envs of one job. The nth env to be reset gets the seed `context.seed + n`.

    Attributes:
        attributes: What `set_attr` has set.
        video: The suffix of a video to make.
    """

    job: CollectorConfig
    context: Context
    attributes: Sequence[steering.Request]
    episodes: int
    max_steps: int
    video: str | None


class Result(NamedTuple):
    scores: list[Score]
    video: bytes | None
    warnings: dict[Hashable, str]


class Evaluator:
    def __init__(self) -> None:
        self._turn = asyncio.Lock()
        self._undo = contextlib.ExitStack()

    async def setup(self, match: Match) -> Fields:
        """Build the envs and the policy. Returns the policy's weights."""
        job, self._match = match.job, match
        self._scores: list[Score] = []
        self._resets = 0
        self._opened = EnvSet(job.recording, job.reset_options(), job.shares_process, job.warnings)
        self._undo.callback(self._opened.close)
        self._scope = seeded(match.context.seed, shares_process=job.shares_process)
        with self._scope():
            self._build_envs()
        self._video = None
        if match.video:
            self._video = Video(self._opened.envs[0], match.video)
            self._undo.callback(self._video.close)
        await self._reset_envs()
        self._signature = Signature(self._envs.observation.schema, self._envs.action.unrounded)
        self._policy = None
        if job.policy:
            self._policy = TorchPolicy(job.policy, match.context, self._envs.interface())
            self._signature = self._policy.signature
        return self._signature.weights

    def _build_envs(self) -> None:
        match, job, envs = self._match, self._match.job, self._opened.envs
        seeds = self._seeds(1 if match.video else min(job.envs, match.episodes))
        source = (lambda: job.env().rendering()) if match.video else job.env
        try:
            self._opened.build(source, match.context, seeds, match.attributes)
        except TypeError as error:
            if match.video and "render_mode" in str(error):
                raise cannot_render("this one takes no render_mode") from error
            raise
        self._torchrl = is_a(envs[0], "torchrl.envs", "EnvBase")
        if not self._torchrl:  # The scope costs time, and other envs have generators of their own.
            self._scope = contextlib.nullcontext

    def _seeds(self, count: int) -> list[int]:
        return [(self._match.context.seed + self._resets + n) % SEEDS for n in range(count)]

    async def _reset_envs(self) -> None:
        job, left = self._match.job, self._match.episodes - len(self._scores)
        seeds = self._seeds(min(left, len(self._opened.envs)))
        # Seeding a TorchRL env seeds PyTorch, which would make a learner here repeat its draws.
        gpus = range(torch.cuda.device_count() if torch.cuda.is_initialized() else 0)
        kept = torch.random.fork_rng(gpus, enabled=self._torchrl and job.shares_process)
        with self._scope(), kept:
            self._envs = await self._opened.reset(seeds, SEEDS - 1 - seeds[0])
        self._resets += self._envs.count

    async def load(self, weights: dict[str, Array]) -> None:
        self._store = WeightStore(self._signature.weights)
        self._store.publish(weights, 0, wait=True)
        if self._policy:
            self._policy.store = self._store
        self._begin_wave()

    def _begin_wave(self) -> None:
        match = self._match
        first_env = match.context.index * match.job.envs
        self._worker = RolloutWorker(self._envs, self._signature, self._policy, first_env=first_env)
        left = match.episodes - len(self._scores)
        self._board = Scoreboard(self._envs, left, match.max_steps, first_env)

    async def play(self) -> Result | None:
        """Play on for a moment. Returns None if there is more to play."""
        match, until = self._match, monotonic() + _A_CALL
        async with self._turn:
            while monotonic() < until:
                if self._board.playing():
                    await self._step()
                    continue
                self._scores += self._board.scores()
                if len(self._scores) >= match.episodes:
                    video = self._video.encoded() if self._video else None
                    return Result(self._scores[: match.episodes], video, match.job.warnings.take())
                await self._reset_envs()
                self._begin_wave()
        return None

    async def _step(self) -> None:
        if self._video and self._board.playing(1):
            with self._opened.scope:
                self._video.add_frame(self._envs.count)
        with self._scope():
            self._board.add(await self._worker.play(1), self._worker.episodes)

    async def close(self, *, last: bool) -> None:
        """End the match. After the `last`, the actor is of no more use."""
        async with self._turn:
            self._undo.close()

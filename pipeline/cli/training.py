"""The loop that gives a learner its batches or rollouts, and publishes its policy."""

import asyncio
import contextlib
from collections.abc import Mapping
from typing import Any

import torch
from tensordict import TensorDict

import headrace as hr
from headrace.actors.envs.checks import Warnings
from headrace.cli.learner import Built, Replay
from headrace.cli.progress import Progress

_UPDATES_PER_VERSION = 16
_LEAST_PRIORITY = 1e-6


class Training:
    """The learner is whole whenever this awaits, so other tasks may copy it then.

    Attributes:
        updates: Calls of `learn`, those before a resume included.
        published: Set whenever the policy has been published.
    """

    def __init__(self, built: Built, pipe: hr.Pipeline, progress: Progress, updates: int) -> None:
        self._learner, self._feeding, self._options = built.learner, built.feeding, built.options
        self._pipe, self._progress = pipe, progress
        self.updates = updates
        self.published = asyncio.Event()
        self._metrics: dict[str, Any] = {}
        self._warnings = Warnings()

    async def run(self) -> None:
        """Return when the budget of steps has been learned from."""
        if isinstance(self._feeding, Replay):
            await self._from_buffer(self._feeding.batch_size)
        else:
            await self._from_rollouts()

    def take_metrics(self) -> dict[str, float]:
        """The newest value of each figure that `learn` has returned since the last call.

        They become numbers only here, because reading one waits for a GPU.
        """
        metrics, self._metrics, numbers = self._metrics, {}, {}
        for name, value in metrics.items():
            try:
                numbers[name] = torch.as_tensor(value, dtype=torch.float64).mean().item()
            except (TypeError, ValueError, RuntimeError):
                message = (
                    f"The figure {name!r} isn't logged: a {type(value).__name__} is no number."
                )
                self._warnings.once(name, message)
        return numbers

    async def _from_buffer(self, batch_size: int) -> None:
        options = {"device": self._options.device, **self._learner.sample_options()}
        async with contextlib.aclosing(self._pipe.batches(batch_size, **options)) as batches:
            async for batch in batches:
                self._learn(batch, self._progress.stats.steps)
                if self._options.prioritized:
                    await self._update_priority(batch)
                if self.updates % _UPDATES_PER_VERSION == 0:
                    await self._publish()

    async def _from_rollouts(self) -> None:
        steps = self._progress.stats.steps if self._options.resume else 0
        async with contextlib.aclosing(self._pipe.rollouts()) as rollouts:
            async for rollout in rollouts:
                self._learn(rollout.to(self._options.device), steps)
                steps += rollout.numel()
                await self._publish()

    def _learn(self, batch: TensorDict, steps: int) -> None:
        learner = self._learner
        learner.progress = min(steps / self._options.total_steps, 1.0)
        metrics = learner.learn(batch)
        if not isinstance(metrics, Mapping | None):
            raise hr.OptionError(
                f"{type(learner).__name__}.learn must return a dict of figures to log, as in "
                f"{{'loss': loss}}, or None. It returned a {type(metrics).__name__}."
            )
        if metrics is not None:
            self._metrics.update(metrics.items())
        self.updates += 1

    async def _update_priority(self, batch: TensorDict) -> None:
        if (error := batch.get("td_error", None)) is None:
            name = type(self._learner).__name__
            raise hr.OptionError(f'For --prioritized, {name}.learn must set batch["td_error"].')
        largest = error.detach().abs().reshape(len(batch), -1).amax(dim=1)  # Of a sequence's steps.
        await self._pipe.update_priority(batch["index"], largest + _LEAST_PRIORITY)

    async def _publish(self) -> None:
        await self._pipe.update_policy(self._learner.policy)
        self.published.set()

"""Running evaluations in turn, on an actor that is started for the first and then kept."""

import asyncio
import contextlib
import itertools
import logging
from collections.abc import Awaitable, Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, Literal, NamedTuple, TypeVar

import numpy as np

from headrace.actors.collect.collector import CollectorConfig
from headrace.actors.collect.evaluator import SEEDS, Evaluator, Match, Result
from headrace.actors.envs.source import EnvSource
from headrace.actors.envs.steering import Request
from headrace.actors.options import Context
from headrace.actors.policy.weights import WeightStore
from headrace.actors.runtime.deadline import answered
from headrace.actors.runtime.failure import ActorLostError, Failure
from headrace.actors.runtime.runtime import Actor
from headrace.control.config import PipelineConfig
from headrace.control.weights import as_tensors, checked
from headrace.stats import Evaluation
from headrace.storage.errors import (
    ClosedError,
    DeviceError,
    HeadraceError,
    MissingExtraError,
    OptionError,
    StallError,
    WorkerError,
)
from headrace.storage.schema import Array
from headrace.storage.threads import in_thread, stop

T = TypeVar("T")
Exploration = Literal["deterministic", "random"]

_WHO = "the evaluator"
_SET_UP = 60.0  # Seconds beyond `step_timeout` for imports and factories.
_STOP = 5.0  # Seconds for an evaluator that is no longer wanted to close its envs.
_CLOSE = 30.0  # The same for one that has finished, for each env.

_log = logging.getLogger("headrace")


@dataclass(frozen=True)
class Order:
    """The checked arguments of `evaluate`. `envs` are copiers, and `video` is a suffix."""

    episodes: int
    weights: dict[str, Array]
    envs: list[Callable[[], EnvSource]] | None
    seed: int | None
    exploration: Exploration
    max_steps: int
    video: str | None


class Outcome(NamedTuple):
    evaluation: Evaluation
    video: bytes | None


class Evaluations:
    """Lives on the background loop. `jobs` are those of `plan`."""

    def __init__(self, plan: PipelineConfig, jobs: Sequence[CollectorConfig]) -> None:
        self._plan, self._jobs = plan, list(jobs)
        self._actor: Actor[Evaluator] | None = None
        self._turn, self._tasks = asyncio.Lock(), set[asyncio.Task[Outcome]]()
        self._unseeded = itertools.count()
        self._closed = False

    async def of_newest(
        self, order: Order, store: WeightStore, attributes: Sequence[Request]
    ) -> Outcome:
        """Evaluate the store's weights as they are now, but for those in the order."""
        version, arrays = await in_thread(store.copy)
        weights = await in_thread(as_tensors, arrays | order.weights, store.fields)
        return await self.run(order, weights, version, attributes)

    async def run(
        self, order: Order, weights: Any, version: int = 0, attributes: Sequence[Request] = ()
    ) -> Outcome:
        if not self._closed:
            matches = self._matches(order, attributes)
            self._tasks.add(task := asyncio.ensure_future(self._run(matches, weights, version)))
            task.add_done_callback(self._tasks.discard)
            try:
                return await task
            except asyncio.CancelledError:
                caller = asyncio.current_task()
                if not self._closed or (caller and caller.cancelling()):
                    raise
        raise ClosedError("The pipeline is closed.")

    def _matches(self, order: Order, attributes: Sequence[Request]) -> list[Match]:
        """One for each different env, with an even share of the episodes."""
        job, seed = self._jobs[0], order.seed
        if seed is None:
            entropy = np.random.SeedSequence(self._plan.seed, spawn_key=[next(self._unseeded)])
            seed = int(entropy.generate_state(1)[0])
        if recipe := job.policy:
            training = recipe.acting.training and order.exploration == "random"
            acting = replace(
                recipe.acting, exploration=order.exploration, compile=False, training=training
            )
            job = replace(job, policy=replace(recipe, acting=acting))
        # Nothing is stored, so an env need give no final observation, nor keys of its info.
        defaults = job.recording.info_keys if isinstance(job.recording.info_keys, Mapping) else ()
        recording = replace(job.recording, info_keys=defaults, final_fallback="reset")
        job = replace(job, recording=recording, postprocess=None)
        envs, count = list(dict.fromkeys(each.env for each in self._jobs)), len(self._jobs)
        if order.envs:
            envs, count, attributes = order.envs, len(order.envs), ()
            job = replace(job, reset_options=self._plan.runtime.copier(None, "reset_options"))
        matches = []
        for index, env in enumerate(envs[: order.episodes]):
            share, video = len(range(index, order.episodes, len(envs))), order.video
            context = Context(index, count, seed % SEEDS)
            rest = attributes, share, order.max_steps, None if index else video
            matches.append(Match(replace(job, env=env), context, *rest))
            seed += share
        return matches

    async def _run(self, matches: list[Match], weights: Any, version: int) -> Outcome:
        async with self._turn:
            results = [await self._play_or_explain(match, weights) for match in matches]
        warnings = self._jobs[0].warnings
        for cause, message in (pair for result in results for pair in result.warnings.items()):
            warnings.once(cause, message)
        returns, lengths, infos, players, cut = zip(
            *(score for result in results for score in result.scores), strict=True
        )
        if any(cut):
            warnings.once(
                "max_steps",
                f"evaluate() cut {sum(cut)} of {len(cut)} episodes short, at "
                f"max_steps={matches[0].max_steps:,}. Raise it to score them whole.",
            )
        return Outcome(Evaluation(returns, lengths, infos, version, players), results[0].video)

    async def _play_or_explain(self, match: Match, weights: Any) -> Result:
        try:
            try:
                return await self._play(match, weights)
            except ActorLostError as error:
                _log.warning("Restarting %s: %s", _WHO, error)
                return await self._play(match, weights)
        except StallError as error:
            raise WorkerError(
                f"The evaluator failed: {error} If that is normal, raise step_timeout."
            ) from None
        except (OptionError, DeviceError, MissingExtraError):
            raise
        except HeadraceError as error:
            raise Failure.of(error).blame("The evaluator failed").error() from None

    async def _play(self, match: Match, weights: Any) -> Result:
        plan, lost = self._plan, False
        actor = self._actor = self._actor or await plan.runtime.spawn(
            "evaluator", Evaluator, device=plan.acting.device if match.job.policy else "cpu"
        )
        try:
            fields = await self._ask(actor.call(Evaluator.setup, match), "set up", _SET_UP)
            arrays = await in_thread(checked, weights, fields, saved=True)
            await self._ask(actor.call(Evaluator.load, arrays), "set up", _SET_UP)
            while not (result := await self._ask(actor.call(Evaluator.play), "take one step")):
                pass
            return result
        except (ActorLostError, StallError):
            lost = True
            raise
        except asyncio.CancelledError:  # Its last call may be under way, and must reach no other.
            lost = True
            await self._close_envs(_STOP, last=True)
            raise
        finally:
            if lost:
                self._kill()
            else:
                await self._close_envs(_CLOSE * min(match.episodes, match.job.envs), last=False)

    async def _ask(self, call: Awaitable[T], what: str, spare: float = 0.0) -> T:
        timeout = self._plan.step_timeout
        return await answered(call, _WHO, what, timeout and timeout + spare)

    async def _close_envs(self, limit: float, *, last: bool) -> None:
        kept = False
        try:
            with contextlib.suppress(HeadraceError):
                if self._actor:
                    call = self._actor.call(Evaluator.close, last=last)
                    await answered(call, _WHO, "close its envs", limit)
                    kept = not last
        finally:
            if not kept:
                self._kill()

    def _kill(self) -> None:
        if self._actor:
            self._actor.kill()
        self._actor = None

    async def close(self) -> None:
        self._closed = True
        await stop(*self._tasks)
        await self._close_envs(_STOP, last=True)

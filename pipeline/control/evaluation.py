"""`evaluate`: its arguments, and the evaluator that is started for the first call and then kept."""

import asyncio
import contextlib
import itertools
import logging
import os
from collections.abc import Awaitable, Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, Literal, TypeVar

import numpy as np

from headrace.actors.collect import video as videos
from headrace.actors.collect.collector import CollectorConfig
from headrace.actors.collect.evaluator import SEEDS, EvaluationJob, Evaluator, JobResult
from headrace.actors.envs.source import EnvSource
from headrace.actors.envs.steering import Answer, EnvRequest
from headrace.actors.options import Context, wants_context
from headrace.actors.policy.state_dict import checked
from headrace.actors.runtime.deadline import Deadline, answered
from headrace.actors.runtime.failure import ActorLostError, Failure
from headrace.actors.runtime.runtime import Actor
from headrace.control.config import PipelineConfig
from headrace.stats import Evaluation
from headrace.storage import checks
from headrace.storage.errors import (
    ClosedError,
    DeviceError,
    DiskError,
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
VideoPath = str | os.PathLike[str] | None
Scored = tuple[Evaluation, bytes | None]  # With the encoded video.

_WHO = "the evaluator"
_SET_UP = 60.0  # Seconds beyond `step_timeout` for imports and factories.
_STOP = 5.0  # Seconds for an evaluator that is no longer wanted to close its envs.
_CLOSE = 30.0  # The same for one that has finished, for each env.

_log = logging.getLogger("headrace")


@dataclass(frozen=True)
class EvaluationRequest:
    """The checked arguments of `evaluate`. `video` is a suffix, and `envs` are copiers."""

    episodes: int
    seed: int | None
    exploration: Exploration
    max_steps: int | None
    video: str | None
    weights: dict[str, Array] = field(default_factory=dict)
    envs: list[Callable[[], EnvSource]] | None = None


Evaluate = Callable[[EvaluationRequest], Awaitable[Scored]]


def checked_request(
    episodes: int, seed: int | None, exploration: Exploration, max_steps: int | None, video: Any
) -> EvaluationRequest:
    checks.one_of("exploration", exploration, ("deterministic", "random"))
    file = None if video is None else Path(checks.path("video", video))
    if file and (file.suffix.lower() not in videos.FORMATS or file.is_dir()):
        raise OptionError(
            f"video must name a file that ends in {', '.join(videos.FORMATS)}, not {str(video)!r}."
        )
    return EvaluationRequest(
        checks.whole("episodes", episodes, limit=checks.MAX_EVALUATION_EPISODES),
        None if seed is None else checks.whole("seed", seed, 0),
        exploration,
        None if max_steps is None else checks.whole("max_steps", max_steps),
        file.suffix.lower() if file else None,
    )


async def with_video(
    evaluate: Evaluate, request: EvaluationRequest, video: VideoPath
) -> Evaluation:
    """Carry the request out, and write its video, which may have been made on another machine."""
    if video is None:
        return (await evaluate(request))[0]
    file = Path(checks.path("video", video))

    async def on_disk(step: Callable[[], object]) -> None:
        try:
            await in_thread(step)
        except OSError as error:
            raise DiskError(f"Could not write the video {str(file)!r}: {error}.") from error

    await in_thread(videos.import_ffmpeg)
    await on_disk(lambda: file.parent.mkdir(parents=True, exist_ok=True))
    evaluation, encoded = await evaluate(request)
    await on_disk(lambda: file.write_bytes(encoded or b""))
    return evaluation


@dataclass(frozen=True)
class Trained:
    """What an evaluation takes from a pipeline as it is now.

    Attributes:
        weights: A module or a state dict.
        collectors: How many there are, or None for as many as it began with.
        attributes: What `set_attr` has set.
        steer: Asks the envs that are being trained on.
    """

    weights: Any
    version: int = 0
    collectors: int | None = None
    attributes: Sequence[EnvRequest] = ()
    steer: Callable[[EnvRequest], Awaitable[list[Answer]]] | None = None


class Evaluations:
    """Runs evaluations in turn, on the background loop. `collectors` are those of `config`."""

    def __init__(self, config: PipelineConfig, collectors: Sequence[CollectorConfig]) -> None:
        self._config, self._collectors = config, list(collectors)
        self._actor: Actor[Evaluator] | None = None
        self._turn, self._tasks = asyncio.Lock(), set[asyncio.Task[Scored]]()
        self._unseeded = itertools.count()
        self._closed = False

    async def run(self, request: EvaluationRequest, trained: Trained) -> Scored:
        if not self._closed:
            if request.envs:
                trained = Trained(trained.weights, trained.version)
            task = asyncio.ensure_future(self._run(self._jobs(request, trained), trained))
            self._tasks.add(task)
            task.add_done_callback(self._tasks.discard)
            try:
                return await task
            except asyncio.CancelledError:
                caller = asyncio.current_task()
                if not self._closed or (caller and caller.cancelling()):
                    raise
        raise ClosedError("The pipeline is closed.")

    def _jobs(self, request: EvaluationRequest, trained: Trained) -> list[EvaluationJob]:
        """One for each collector, if their envs or policies can differ, with even shares."""
        config, first, seed = self._config, self._settings(request), request.seed
        if seed is None:
            entropy = np.random.SeedSequence(config.seed, spawn_key=[next(self._unseeded)])
            seed = int(entropy.generate_state(1)[0])
        envs = request.envs or [each.env for each in self._collectors]
        count = len(envs) if config.listed else trained.collectors or len(envs)
        if not (request.envs or config.listed):
            own_policies = config.is_factory and not config.central and wants_context(config.policy)
            envs = envs[:1] * (count if own_policies or config.envs[0].wants_context else 1)
        played, jobs = min(len(envs), request.episodes), list[EvaluationJob]()
        for place in range(played):  # With too few episodes for all, they are spread evenly.
            index, share = place * len(envs) // played, len(range(place, request.episodes, played))
            context = Context(index, len(envs) if request.envs else count, seed % SEEDS)
            rest = trained.attributes, share, request.max_steps, None if jobs else request.video
            jobs.append(EvaluationJob(replace(first, env=envs[index]), context, *rest))
            seed += share
        return jobs

    def _settings(self, request: EvaluationRequest) -> CollectorConfig:
        """A collector's, as far as they apply to an evaluation."""
        config = self._collectors[0]
        if recipe := config.policy:
            training = recipe.acting.training and request.exploration == "random"
            acting = replace(
                recipe.acting, exploration=request.exploration, compile=False, training=training
            )
            config = replace(config, policy=replace(recipe, acting=acting))
        if request.envs:
            nothing = self._config.runtime.copier(None, "reset_options")
            config = replace(config, reset_options=nothing)
        # Nothing is stored, so an env need give no final observation, nor keys of its info.
        info_keys = config.recording.info_keys
        defaults = info_keys if isinstance(info_keys, Mapping) else ()
        recording = replace(config.recording, info_keys=defaults, final_fallback="reset")
        return replace(config, recording=recording, postprocess=None)

    async def _run(self, jobs: list[EvaluationJob], trained: Trained) -> Scored:
        async with self._turn:
            results = [await self._play_or_explain(job, trained) for job in jobs]
        for result in results:
            for cause, message in result.warnings.items():
                self._collectors[0].warnings.once(cause, message)
        scores = [score for result in results for score in result.scores]
        returns, lengths, infos, players = zip(*scores, strict=True)
        return Evaluation(returns, lengths, infos, trained.version, players), results[0].video

    async def _play_or_explain(self, job: EvaluationJob, trained: Trained) -> JobResult:
        try:
            try:
                return await self._play(job, trained)
            except ActorLostError as error:
                _log.warning("Restarting %s: %s", _WHO, error)
                return await self._play(job, trained)
        except StallError as error:
            raise WorkerError(
                f"The evaluator failed: {error} If that is normal, raise step_timeout."
            ) from None
        except (OptionError, DeviceError, MissingExtraError):
            raise
        except HeadraceError as error:
            raise Failure.of(error).blame("The evaluator failed").error() from None

    async def _play(self, job: EvaluationJob, trained: Trained) -> JobResult:
        config = self._config
        actor = self._actor = self._actor or await config.runtime.spawn(
            "evaluator", Evaluator, device=config.acting.device if job.config.policy else "cpu"
        )
        try:
            fields, kept = await self._ask(actor.call(Evaluator.setup, job), "set up")
            arrays = await in_thread(checked, trained.weights, fields, saved=True)
            statistics = {}
            if trained.steer:
                nothing = config.runtime.copier(((), {}), "No argument")
                for name in kept:
                    statistics[name] = await trained.steer(EnvRequest(name, nothing, sets=False))
            await self._ask(actor.call(Evaluator.load, arrays, statistics), "set up")
            deadline = Deadline("evaluate()", slow=True)
            while not (result := await self._ask(actor.call(Evaluator.play), "take one step", 0)):
                deadline.allow("its episodes to end.")
            return result
        except (ActorLostError, StallError):
            self._kill()
            raise
        except asyncio.CancelledError:  # Its last call may be under way, and must reach no other.
            await self._end_job(_STOP, keep=False)
            raise
        finally:
            await self._end_job(_CLOSE * min(job.episodes, job.config.envs), keep=True)

    async def _ask(self, call: Awaitable[T], what: str, spare: float = _SET_UP) -> T:
        timeout = self._config.step_timeout
        return await answered(call, _WHO, what, timeout and timeout + spare)

    async def _end_job(self, limit: float, *, keep: bool) -> None:
        """Have the actor close its envs. It is killed if it doesn't, or isn't to be kept."""
        closed = False
        try:
            if self._actor:
                with contextlib.suppress(HeadraceError):
                    await answered(self._actor.call(Evaluator.close), _WHO, "close its envs", limit)
                    closed = True
        finally:
            if not (closed and keep):
                self._kill()

    def _kill(self) -> None:
        if self._actor:
            self._actor.kill()
        self._actor = None

    async def close(self) -> None:
        self._closed = True
        await stop(*self._tasks)
        await self._end_job(_STOP, keep=False)

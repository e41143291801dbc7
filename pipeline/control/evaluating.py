"""`evaluate`, from its arguments to its result, in the caller's process."""

import os
from abc import ABC, abstractmethod
from collections.abc import Awaitable, Callable
from pathlib import Path
from typing import Any

from headrace.actors.collect import video as videos
from headrace.actors.policy.weights import Fields
from headrace.actors.runtime.runtime import Runtime
from headrace.control import config
from headrace.control.evaluations import Exploration, Order, Outcome
from headrace.control.lifecycle import inherited
from headrace.control.weights import checked
from headrace.stats import Evaluation
from headrace.storage import checks
from headrace.storage.errors import DiskError, OptionError
from headrace.storage.threads import in_thread

Evaluate = Callable[[Order], Awaitable[Outcome]]
VideoPath = str | os.PathLike[str] | None


@inherited
class EvaluatingCalls(ABC):
    """What a pipeline and a program that is attached to it can both do to score the policy."""

    @abstractmethod
    def _evaluating(self) -> tuple[Runtime, Fields, Evaluate]:
        """What copies for actors, the policy's weights, and what carries an order out."""

    async def evaluate(
        self,
        episodes: int = 10,
        *,
        weights: Any = None,
        env: Any = None,
        seed: int | None = None,
        exploration: Exploration = "deterministic",
        max_steps: int = 10_000,
        video: VideoPath = None,
    ) -> Evaluation:
        """Play whole episodes with the newest weights, frozen, in an actor of its own.

        Collecting goes on, and nothing is stored. Short episodes get no extra weight.

        Args:
            weights: A module, or a whole or partial state dict, in place of the published ones.
            env: Another id, factory, env or list than the pipeline's.
            seed: The same seed plays the same episodes. None gives new ones in each call.
            exploration: tensordict's interaction type, which its probabilistic modules follow.
            max_steps: Cut an episode after this many steps.
            video: An .mp4, .webm or .gif file to film the episodes into.

        Raises:
            WorkerError: The env or the policy raised or hung. The pipeline goes on.
        """
        runtime, fields, evaluate = self._evaluating()
        given = {} if weights is None else checked(weights, fields)
        copies = {name: array.copy() for name, array in given.items()}
        if env is not None:
            listed = config.env_sources(env, None if isinstance(env, list | tuple) else 1)
            env = await in_thread(lambda: [runtime.copier(each, "The env") for each in listed])
        return await evaluated(evaluate, episodes, copies, env, seed, exploration, max_steps, video)


async def evaluated(
    evaluate: Evaluate,
    episodes: int,
    weights: dict[str, Any],
    envs: list[Callable[[], Any]] | None,
    seed: int | None,
    exploration: Exploration,
    max_steps: int,
    video: VideoPath,
) -> Evaluation:
    """Check the other arguments, have `evaluate` carry them out, and write the video."""
    checks.one_of("exploration", exploration, ("deterministic", "random"))
    file = None if video is None else Path(checks.path("video", video))
    order = Order(
        checks.whole("episodes", episodes, limit=checks.MAX_EVALUATION_EPISODES),
        weights,
        envs,
        None if seed is None else checks.whole("seed", seed, 0),
        exploration,
        checks.whole("max_steps", max_steps),
        file.suffix.lower() if file else None,
    )
    if file:
        if order.video not in videos.FORMATS or file.is_dir():
            raise OptionError(
                f"video must name a file that ends in {', '.join(videos.FORMATS)}, "
                f"not {str(video)!r}."
            )
        await in_thread(videos.import_ffmpeg)
        await _on_disk(file, lambda: file.parent.mkdir(parents=True, exist_ok=True))
    evaluation, encoded = await evaluate(order)
    if file and encoded:
        await _on_disk(file, lambda: file.write_bytes(encoded))
    return evaluation


async def _on_disk(file: Path, step: Callable[[], object]) -> None:
    try:
        await in_thread(step)
    except OSError as error:
        raise DiskError(f"Could not write the video {str(file)!r}: {error}.") from error

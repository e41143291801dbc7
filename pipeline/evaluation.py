"""Scoring a policy, with no pipeline."""

from collections.abc import Callable, Mapping
from typing import Any

from headrace.actors.options import Acting, Recording
from headrace.actors.runtime.inline import Inline
from headrace.actors.runtime.runtime import Runtime
from headrace.control import evaluation
from headrace.control.evaluation import (
    EvaluationRequest,
    Evaluations,
    Exploration,
    Scored,
    Trained,
    VideoPath,
)
from headrace.pipeline import Pipeline
from headrace.stats import Evaluation
from headrace.storage import checks
from headrace.storage.threads import background, in_thread, shielded

_ACTING, _RECORDING = Acting(), Recording()


async def evaluate(
    env: Any,
    policy: Callable[..., Any] | None = None,
    episodes: int = 10,
    *,
    weights: Any = None,
    seed: int | None = None,
    exploration: Exploration = "deterministic",
    max_steps: int | None = None,
    video: VideoPath = None,
    policy_factory: Callable[..., Any] | None = None,
    env_kwargs: Mapping[str, Any] | None = None,
    reset_options: Mapping[str, Any] | None = None,
    num_envs: int = 16,
    acting: Acting = _ACTING,
    recording: Recording = _RECORDING,
    step_timeout: float | None = 120.0,
    runtime: Runtime | None = None,
) -> Evaluation:
    """`Pipeline.evaluate`, with nothing started but the evaluator: by default a thread.

    `num_envs` episodes are played at a time. The arguments from `policy_factory` on are otherwise
    those of `Pipeline`.
    """
    request = evaluation.checked_request(episodes, seed, exploration, max_steps, video)
    config = Pipeline(
        env,
        env_kwargs=env_kwargs,
        reset_options=reset_options,
        policy=policy,
        policy_factory=policy_factory,
        num_collectors=None if isinstance(env, list | tuple) else 1,
        envs_per_collector=checks.whole("num_envs", num_envs, limit=checks.MAX_ENVS_PER_COLLECTOR),
        seed=seed,
        acting=acting,
        recording=recording,
        step_timeout=step_timeout,
        runtime=runtime or Inline(),
    )._service.config

    async def carry_out(request: EvaluationRequest) -> Scored:
        evaluations = Evaluations(config, await in_thread(config.collector_configs))
        async with config.runtime:
            try:
                trained = Trained({} if weights is None else weights)
                return await background().run(evaluations.run(request, trained))
            finally:
                await shielded(evaluations.close(), grace=None)

    return await evaluation.with_video(carry_out, request, video)

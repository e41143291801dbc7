"""`headrace run`: a learner's loop around a pipeline."""

import contextlib
import copy
import dataclasses
import time
from typing import Any

import torch
from torch import Tensor, nn

import headrace as hr
from headrace.cli.assembly import build_pipeline
from headrace.cli.factories import EnvFactory, PolicyFactory, driver_context
from headrace.cli.folder import RunFolder, create_folder
from headrace.cli.monitor import Monitor
from headrace.cli.options import RunOptions
from headrace.cli.progress import Progress
from headrace.cli.terminal import Interruption, Result, note
from headrace.learners import DQNSettings, Learner, make_learner
from headrace.learners.evaluation import Evaluator
from headrace.learners.state import flat_state, load_flat_state

_UPDATES_PER_VERSION = 16
_UPDATES_PER_EVALUATION = 200
_TRAINING_PER_EVALUATION = 4  # Train at least this many times as long as evaluating took.
_CUSTOMARY_TARGETS = {"Pendulum-v1": -200.0}  # Gymnasium gives it no threshold.


async def train(options: RunOptions, interruption: Interruption) -> Result | None:
    """Train until the target, the budget or a signal, and save."""
    torch.set_num_threads(options.threads)
    torch.manual_seed(options.seed)
    make_env, context = EnvFactory(options.env), driver_context(options.seed)
    evaluator = Evaluator(lambda: make_env(context), options.eval_episodes, options.seed)
    async with contextlib.AsyncExitStack() as stack:
        stack.callback(evaluator.close)
        learner = _build_learner(options, evaluator)
        settings = learner.settings
        pipe = build_pipeline(
            options,
            min_size=min(max(settings.random_steps, settings.batch_size), options.capacity),
            samples_per_insert=settings.samples_per_insert,
            policy=learner.policy,
            envs_per_collector=settings.envs_per_collector,
            rollout_length=settings.rollout_length,
            random_steps=settings.random_steps,
        )
        folder = create_folder(options.run_dir, options)
        stack.push_async_callback(pipe.close)
        note(f"Starting {options.env}. Files go to {folder.path}")
        await interruption.guard(pipe.start())
        if interruption.signal:
            return None
        if options.resume:
            load_flat_state(learner, pipe.restored_extra)
        folder.save_options(options)

        first = await pipe.stats()
        monitor = Monitor(pipe, Progress(first), folder)
        training = Training(options, pipe, learner, evaluator, monitor, folder)
        title = f"{type(learner).__name__} on {options.env}"
        watched = monitor.watch(training.learn(), title, training.save, options.checkpoint_interval)
        stopped_by = await interruption.guard(watched) or "signal"
        await pipe.pause()
        last = await pipe.stats()
        await training.save()

    if interruption.signal:
        note(f"Saved. To go on: headrace run --resume {folder.path}")
    return {
        "env": options.env,
        "learner": type(learner).__name__,
        "stopped_by": stopped_by,
        "steps": last.steps,
        "steps_per_second": (last.steps - (first.steps if options.resume else 0)) / last.elapsed,
        "updates": int(learner.updates),
        "seconds": last.elapsed,
        "eval_return": monitor.progress.eval_return,
        "run_dir": str(folder.path),
        "policy": str(folder.policy),
    }


class Training:
    """The loop. The policy that is saved is always the one that was evaluated last."""

    def __init__(
        self,
        options: RunOptions,
        pipe: hr.Pipeline,
        learner: Learner,
        evaluator: Evaluator,
        monitor: Monitor,
        folder: RunFolder,
    ) -> None:
        self._prioritized = options.prioritized
        self._pipe = pipe
        self._learner = learner
        self._evaluator = evaluator
        self._monitor = monitor
        self._folder = folder
        self._target = monitor.progress.target_return = _target_return(options, evaluator)
        self._evaluated: dict[str, Tensor] | None = None

    async def learn(self) -> str:
        """Update from batches until the target or the budget is reached, and say which."""
        pipe, learner, settings = self._pipe, self._learner, self._learner.settings
        batches = pipe.batches(
            settings.batch_size, n_step=settings.n_step, gamma=settings.gamma, device=learner.device
        )
        evaluate_after = 0.0
        async with contextlib.aclosing(batches):
            async for batch in batches:
                error, self._monitor.metrics = learner.update(batch)
                if self._prioritized:
                    await pipe.update_priority(batch["index"], error + 1e-6)
                updates = int(learner.updates)
                if updates % _UPDATES_PER_VERSION == 0:
                    await pipe.update_policy(learner.policy)
                if updates % _UPDATES_PER_EVALUATION == 0 and time.monotonic() >= evaluate_after:
                    began = time.monotonic()
                    # A second, fresh evaluation is the one reported: the first was picked for
                    # being high.
                    if await self._reaches_target() and await self._reaches_target():
                        return "target"
                    ended = time.monotonic()
                    evaluate_after = ended + _TRAINING_PER_EVALUATION * (ended - began)
        await self._reaches_target()
        return "budget"

    async def save(self) -> None:
        """Write the policy and the checkpoint."""
        self._folder.save_policy(self._evaluated or self._weights())
        await self._pipe.save(self._folder.checkpoint, extra=flat_state(self._learner))

    async def _reaches_target(self) -> bool:
        mean_return = await self._evaluator.mean_return(self._learner)
        self._evaluated = self._weights()
        self._monitor.add_evaluation(mean_return)
        return self._target is not None and mean_return >= self._target

    def _weights(self) -> dict[str, Tensor]:
        return copy.deepcopy(self._learner.policy.network).cpu().state_dict()


def _build_learner(options: RunOptions, evaluator: Evaluator) -> Learner:
    try:
        torch.empty(0, device=options.device)
    except (RuntimeError, AssertionError, ImportError) as error:
        reason = str(error).splitlines()[0]
        raise hr.OptionError(f"The device {options.device!r} can't be used: {reason}") from error
    spaces = evaluator.envs.single_observation_space, evaluator.envs.single_action_space
    network = None
    if options.policy is not None:
        network = PolicyFactory(options.policy, *spaces)(driver_context(options.seed))
        if not isinstance(network, nn.Module):
            raise hr.OptionError(f"To be trained, {options.policy!r} must give a torch.nn.Module.")
    # The options that are settings of one learner are settings of both.
    names = [field.name for field in dataclasses.fields(DQNSettings)]
    given: dict[str, Any] = {name: getattr(options, name, None) for name in names}
    settings = {name: value for name, value in given.items() if value is not None}
    return make_learner(*spaces, network, options.device, **settings)


def _target_return(options: RunOptions, evaluator: Evaluator) -> float | None:
    if options.target_return is not None or evaluator.spec is None:
        return options.target_return
    return _CUSTOMARY_TARGETS.get(evaluator.spec.id, evaluator.spec.reward_threshold)

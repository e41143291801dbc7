"""`headrace run`: a learner's loop around a pipeline, with evaluations beside it.

The learner is whole whenever its loop awaits, so the other tasks may copy it then.
"""

import asyncio
import contextlib
import time
from collections.abc import AsyncGenerator, Mapping
from typing import Any

import numpy as np
import torch
from tensordict import TensorDict

import headrace as hr
from headrace.actors.runtime.failure import Failure
from headrace.cli.command import PipelineCommand, build_buffer
from headrace.cli.config import Given
from headrace.cli.folder import (
    BestPolicy,
    RunFolder,
    checkpoint_to_resume,
    own_folder,
    save_weights,
)
from headrace.cli.learner import build
from headrace.cli.options import RunOptions, env_arguments
from headrace.cli.terminal import Result, note
from headrace.learners import migration
from headrace.learners.state import (
    PolicyCopy,
    check_savable,
    copy_policy,
    load_state,
    restore_random_state,
    state_of,
)
from headrace.storage.extras import require
from headrace.storage.threads import stop

_LEAST_PRIORITY = 1e-6
_REPEATABLE_EVALUATIONS = 25  # In a repeatable run, unless --eval-interval says otherwise.


class RunCommand(PipelineCommand[RunOptions]):
    """Trains until the target, the budget or a signal. Keeps the best and the last policy."""

    name = "run"
    folder: RunFolder

    def __init__(self, given: Given) -> None:
        super().__init__(RunOptions(**given.options))
        self._given = given
        self._stopped_by = "signal"
        self._updates = 0  # Calls of `learn`, those before a resume included.
        self._evaluated: PolicyCopy | None = None
        self._rest_until = 0.0
        self._metrics: dict[str, Any] = {}
        self._noted: set[str] = set()

    def prepare(self) -> None:
        torch.set_num_threads(self.options.threads)
        torch.manual_seed(self.options.seed)
        if self.options.wandb:
            require("wandb", "wandb", "--wandb")
        built = build(self._given, self.cwd)
        options, learner = built.options, built.learner
        self.options, self.record = options, built.record
        self._learner, self._env = learner, built.env
        sampler = built.buffer_options.get("sampler")
        self._prioritized = options.prioritized or isinstance(sampler, hr.Prioritized)
        check_savable(learner)
        self._interval = options.eval_interval
        if options.repeatable and self._interval is None:  # The clock must not decide.
            self._interval = max(options.total_steps // _REPEATABLE_EVALUATIONS, 1)
            self.record["eval_interval"] = self._interval

        self._saved: Mapping[str, Any] = {}
        if checkpoint := checkpoint_to_resume(options, self.cwd):
            # The checkpoint may be older than config.toml, which each launch writes anew.
            self._saved = migration.upgraded(learner, hr.sync.read_checkpoint(checkpoint).extra)
            self._updates = load_state(learner, self._saved)

        more: dict[str, Any] = {"max_policy_lag": 0}
        if not learner.on_policy:
            self._min_size = min(max(options.random_steps, options.batch_size), options.capacity)
            sizes = {"min_size": self._min_size, "samples_per_insert": options.samples_per_insert}
            buffer = build_buffer(options, self.cwd, **sizes | built.buffer_options)
            more = {"buffer": buffer, "random_steps": options.random_steps}
        self.pipe = self.build_pipeline(
            built.make_env,
            policy=learner.policy,
            repeatable=options.repeatable,
            acting=built.acting,
            recording=built.recording,
            postprocess=getattr(learner, "postprocess", None),
            **more,
        )
        self.title = f"{type(learner).__name__} on {options.env}, preset {options.preset}"
        self.folder = self.undo.enter_context(own_folder(options, self.cwd))
        note(f"Starting {options.env}. Files go to {self.folder.shown}")

    async def start(self) -> None:
        await super().start()
        options = self.options
        resumed = RunFolder(options.resume, self.cwd) if options.resume else None
        task: dict[str, Any] = {"env": options.env, "env_kwargs": env_arguments(options.env_kwargs)}
        if options.eval_max_steps:  # Scores of episodes that are cut elsewhere don't compare.
            task["eval_max_steps"] = options.eval_max_steps
        self._best = BestPolicy(self.folder, task, resumed)
        target = self._env.target if options.target_return is None else options.target_return
        self.progress.target_return = target
        self._steps = self.earlier_steps
        restore_random_state(self._saved)
        self._saved = {}

    async def work(self) -> None:
        if (earlier := self._best.unscored) is not None:
            policy = copy_policy(self._learner, earlier)
            self._best.offer(earlier, await self._mean_return(policy, self._steps, 0), self._steps)
        updates = self._updates
        self._begin_evaluation(rests=False)  # The first one starts an actor too.
        try:
            reached = await self._train()
            if self._interval and not reached:
                reached = await self._evaluation
        finally:
            await stop(self._evaluation)
        if not reached:
            self._steps = (await self.pipe.stats()).steps
            self._begin_evaluation()
            await self._evaluation
        self._stopped_by = "target" if reached else "budget"
        if not reached and self._updates == updates:
            note(
                "Nothing was learned in this launch. Raise --total-steps, which counts random "
                "steps and those before a resume too."
            )

    async def save(self) -> None:
        self._check_weights()
        if self._best.unscored is None:
            save_weights((self._evaluated or copy_policy(self._learner)).saved, self.folder.policy)
        await self.pipe.save(self.folder.checkpoint, extra=state_of(self._learner, self._updates))

    def scalars(self) -> dict[str, float | None]:
        """The learner's figures become numbers only here, because reading one waits for a GPU."""
        metrics, self._metrics, scalars = self._metrics, {}, super().scalars()
        for name, value in metrics.items():
            try:
                number = torch.as_tensor(value, dtype=torch.float64).mean().item()
                scalars[f"learner/{name}"] = number
            except (TypeError, ValueError, RuntimeError):
                self._note_once(f"The figure {name!r} isn't logged, because it is no number.")
        return scalars

    def result(self, stats: hr.PipelineStats) -> Result:
        best = self._best.mean_return
        return {
            "learner": type(self._learner).__name__,
            "preset": self.options.preset,
            "stopped_by": self._stopped_by,
            "eval_return": self.progress.eval_return,
            "best_return": best,
            "updates": self._updates,
            "policy": str(self.folder.shown / self.folder.policy.name),
            "best_policy": None if best is None else str(self.folder.shown / self.folder.best.name),
        }

    async def _train(self) -> bool:
        """Learn until the budget is spent, or until an evaluation reaches the target: then True."""
        learner, options = self._learner, self.options
        source: Any = (
            self.pipe.rollouts(device=options.device) if learner.on_policy else self._batches()
        )
        async with contextlib.aclosing(source):
            async for batch in source:
                self._learn(batch)
                if self._prioritized:
                    await self._update_priority(batch)
                if learner.on_policy or self._updates % learner.publish_interval == 0:
                    self._check_weights()
                    await self.pipe.update_policy(learner.policy)
                self._steps = self._steps_after(batch)
                if await self._evaluate_if_due():
                    return True
        return False

    async def _batches(self) -> AsyncGenerator[Any, None]:
        """Batches are drawn ahead for as long as the learner's options stay the same."""
        size, options = self.options.batch_size, self._sample_options()
        async with contextlib.aclosing(self.pipe.batches(size, **options)) as batches:
            async for batch in batches:
                yield batch
                if self._sample_options() != options:
                    break
            else:
                return
        while True:
            try:
                batch = await self.pipe.sample(size, **self._sample_options())
            except hr.FinishedError:
                return
            yield batch

    def _sample_options(self) -> dict[str, Any]:
        options = {"device": self.options.device, **self._learner.sample_options()}
        if "batch_size" in options:
            raise hr.OptionError("sample_options can't give batch_size. Make it a setting.")
        return options

    def _steps_after(self, batch: TensorDict) -> int:
        """The steps so far. In a repeatable run the count follows from the batches alone."""
        if self._learner.on_policy:
            return self._steps + int(batch.numel())
        if not self.options.repeatable:
            return self.progress.stats.steps
        return self._min_size + int(self._updates * batch.numel() / self.options.samples_per_insert)

    def _check_weights(self) -> None:
        """End a run that has diverged, before its weights reach a collector or a file."""
        weights = self._learner.parameters()
        trained = [w for w in weights if w.requires_grad and not torch.nn.parameter.is_lazy(w)]
        if torch.nn.utils.get_total_norm(trained).isnan():
            raise hr.HeadraceError(
                f"The learner's weights are NaN after {self._updates:,} updates, so nothing more "
                "is saved. Lower --learning-rate, or look for huge values in the env."
            )

    def _learn(self, batch: TensorDict) -> None:
        learner = self._learner
        learner.progress = min(self._steps / self.options.total_steps, 1.0)
        metrics = learner.learn(batch)
        if not isinstance(metrics, Mapping | None):
            raise hr.OptionError(
                f"{type(learner).__name__}.learn must return a dict of figures to log, as in "
                f"{{'loss': loss}}, or None. It returned a {type(metrics).__name__}."
            )
        if metrics is not None:
            self._metrics.update(metrics.items())
        self._updates += 1

    async def _update_priority(self, batch: TensorDict) -> None:
        if (error := batch.get("td_error", None)) is None:
            name = type(self._learner).__name__
            raise hr.OptionError(f'With priorities, {name}.learn must set batch["td_error"].')
        largest = error.detach().abs().reshape(len(batch), -1).amax(dim=1)  # Of a sequence's steps.
        await self.pipe.update_priority(batch["index"], largest + _LEAST_PRIORITY)

    async def _evaluate_if_due(self) -> bool:
        """Returns whether the latest evaluation has reached the target.

        With an interval, the run waits for that result where the next evaluation is due. So the
        clock decides neither which weights are scored nor where the run stops.
        """
        waits = self._interval and self._is_due()
        if not waits and (self.options.repeatable or not self._evaluation.done()):
            return False
        if await self._evaluation:
            return True
        if self._is_due():
            self._begin_evaluation()
        return False

    def _is_due(self) -> bool:
        if self._interval:
            return self._steps // self._interval > self._evaluated_steps // self._interval
        return time.monotonic() >= self._rest_until

    def _begin_evaluation(self, rests: bool = True) -> None:
        self._check_weights()
        self._evaluated_steps = self._steps
        evaluating = self._evaluate(copy_policy(self._learner), self._steps, rests)
        self._evaluation = asyncio.create_task(evaluating)

    async def _evaluate(self, policy: PolicyCopy, steps: int, rests: bool) -> bool:
        """Returns whether it reaches the target. The next one waits as long as this one took."""
        target, began = self.progress.target_return, time.monotonic()
        try:
            mean = await self._mean_return(policy, steps, 0)
            if target is not None and mean >= target:
                # A second, fresh evaluation counts, because the first was picked for being high.
                mean = await self._mean_return(policy, steps, 1)
        except (hr.WorkerError, hr.OptionError) as error:
            # If the pipeline has failed too, training will say so.
            cause = Failure.of(error).message.replace("max_steps=", "--eval-max-steps")
            self._note_once(f"The run goes on without this score. {cause}")
            self._evaluated, self.progress.eval_return = policy, None
            return False
        finally:
            if rests:
                self._rest_until = 2 * time.monotonic() - began
        self._evaluated, self.progress.eval_return = policy, mean
        self._best.offer(policy.saved, mean, steps)
        return target is not None and mean >= target

    async def _mean_return(self, policy: PolicyCopy, steps: int, attempt: int) -> float:
        options = self.options
        seed = int(np.random.default_rng([options.seed, steps, attempt]).integers(2**30))
        played = await self.pipe.evaluate(
            options.eval_episodes,
            weights=policy.greedy,
            seed=seed,
            max_steps=options.eval_max_steps,
        )
        self.log({"return/eval": played.mean_return}, steps)
        return played.mean_return

    def _note_once(self, message: str) -> None:
        """Print the message, unless one with the same first sentence was printed before."""
        if (topic := message.partition(". ")[0]) not in self._noted:
            self._noted.add(topic)
            note(message)

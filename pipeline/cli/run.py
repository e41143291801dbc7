"""`headrace run`: a learner's loop around a pipeline, with evaluations beside it.

The learner is whole whenever its loop awaits, so the other tasks may copy it then.
"""

import asyncio
import contextlib
import time
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from tensordict import TensorDict

import headrace as hr
from headrace.actors.runtime.failure import Failure
from headrace.cli.command import Command
from headrace.cli.config import Given
from headrace.cli.factories import longest_episode, spaces_of
from headrace.cli.folder import BestPolicy, RunFolder, own_folder, save_weights
from headrace.cli.learner import build
from headrace.cli.options import RunOptions, env_arguments
from headrace.cli.terminal import Result, note
from headrace.learners import migration
from headrace.learners.state import PolicyCopy, check_savable, copy_policy, load_state, state_of

_CUSTOMARY_TARGETS = {"Pendulum-v1": -200.0}  # Gymnasium gives it no threshold.
_UPDATES_PER_VERSION = 16
_LEAST_PRIORITY = 1e-6


class RunCommand(Command[RunOptions]):
    """Trains until the target, the budget or a signal. Keeps the best and the last policy."""

    name = "run"
    folder: RunFolder

    def __init__(self, given: Given) -> None:
        super().__init__(RunOptions(**given.options))
        self._given = given
        self._stopped_by = "signal"
        self._updates = 0  # Calls of `learn`, those before a resume included.
        self._evaluated: PolicyCopy | None = None
        self._published = asyncio.Event()
        self._metrics: dict[str, Any] = {}
        self._noted: set[str] = set()

    def prepare(self) -> None:
        torch.set_num_threads(self.options.threads)
        torch.manual_seed(self.options.seed)
        with contextlib.closing(self.make_env(self.context)) as env:
            spaces, self._spec, self._max_steps = spaces_of(env), env.spec, longest_episode(env)
        built = build(self._given, *spaces, self.cwd)
        self._learner, self.options, self.record = built.learner, built.options, built.record
        check_savable(self._learner)

        options = self.options
        source: dict[str, object] = {"max_policy_lag": 0}
        if not self._learner.on_policy:
            min_size = min(max(options.random_steps, options.batch_size), options.capacity)
            source = {"buffer": self.build_buffer(min_size), "random_steps": options.random_steps}
        self.pipe = self.build_pipeline(policy=self._learner.policy, **source)
        self.title = f"{type(self._learner).__name__} on {options.env}"
        self.folder = self.undo.enter_context(own_folder(options, self.cwd))
        note(f"Starting {options.env}. Files go to {self.folder.shown}")

    def begin(self) -> None:
        options, spec = self.options, self._spec
        resumed = RunFolder(options.resume, self.cwd) if options.resume else None
        if resumed:
            state = self.pipe.restored_extra
            if self._given.old_format:
                state = migration.upgraded(self._learner, state)
            self._updates = load_state(self._learner, state)
        task = {"env": options.env, "env_kwargs": env_arguments(options.env_kwargs)}
        self._best = BestPolicy(self.folder, task, resumed)
        self._seeds = np.random.default_rng([options.seed, self._updates])
        target = options.target_return
        if target is None and spec is not None:
            target = _CUSTOMARY_TARGETS.get(spec.id, spec.reward_threshold)
        self.progress.target_return = target
        super().begin()

    async def work(self) -> None:
        if (earlier := self._best.unscored) is not None:
            policy, steps = copy_policy(self._learner, earlier), self.progress.stats.steps
            self._best.offer(earlier, await self._mean_return(policy, steps), steps)
        updates, on_policy = self._updates, self._learner.on_policy
        training = asyncio.create_task(self._from_rollouts() if on_policy else self._from_buffer())
        reaching = asyncio.create_task(self._evaluate_until_target())
        try:
            done, _ = await asyncio.wait([training, reaching], return_when=asyncio.FIRST_COMPLETED)
        finally:
            training.cancel()
            reaching.cancel()
            await asyncio.gather(training, reaching, return_exceptions=True)
        for task in done:
            task.result()
        if reaching not in done:
            await self._reaches_target()
        self._stopped_by = "target" if reaching in done else "budget"
        if self._stopped_by == "budget" and self._updates == updates:
            note(
                "Nothing was learned in this launch. Raise --total-steps, which counts random "
                "steps and those before a resume too."
            )

    async def save(self) -> None:
        diverged = any(weight.isnan().any() for weight in self._learner.parameters())
        if diverged and self.folder.checkpoint.exists():
            self._note_once("The learner's weights are NaN, so the earlier files stay.")
            return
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
            "stopped_by": self._stopped_by,
            "eval_return": self.progress.eval_return,
            "best_return": best,
            "updates": self._updates,
            "policy": str(self.folder.shown / self.folder.policy.name),
            "best_policy": None if best is None else str(self.folder.shown / self.folder.best.name),
        }

    async def _from_buffer(self) -> None:
        options = {"device": self.options.device, **self._learner.sample_options()}
        if "batch_size" in options:
            raise hr.OptionError("sample_options can't give batch_size. Make it a setting.")
        batches = self.pipe.batches(self.options.batch_size, **options)
        async with contextlib.aclosing(batches):
            async for batch in batches:
                self._learn(batch, self.progress.stats.steps)
                if self.options.prioritized:
                    await self._update_priority(batch)
                if self._updates % _UPDATES_PER_VERSION == 0:
                    await self._publish()

    async def _from_rollouts(self) -> None:
        steps = self.progress.stats.steps if self.options.resume else 0
        async with contextlib.aclosing(self.pipe.rollouts()) as rollouts:
            async for rollout in rollouts:
                self._learn(rollout.to(self.options.device), steps)
                steps += rollout.numel()
                await self._publish()

    def _learn(self, batch: TensorDict, steps: int) -> None:
        learner = self._learner
        learner.progress = min(steps / self.options.total_steps, 1.0)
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
            raise hr.OptionError(f'For --prioritized, {name}.learn must set batch["td_error"].')
        largest = error.detach().abs().reshape(len(batch), -1).amax(dim=1)  # Of a sequence's steps.
        await self.pipe.update_priority(batch["index"], largest + _LEAST_PRIORITY)

    async def _publish(self) -> None:
        await self.pipe.update_policy(self._learner.policy)
        self._published.set()

    async def _evaluate_until_target(self) -> None:
        """Rest as long as each evaluation took, but for the first, which starts an actor too."""
        first = True
        while True:
            began = time.monotonic()
            self._published.clear()
            if await self._reaches_target():
                return
            await asyncio.sleep(0 if first else time.monotonic() - began)
            await self._published.wait()
            first = False

    async def _reaches_target(self) -> bool:
        policy, target = copy_policy(self._learner), self.progress.target_return
        steps = (await self.pipe.stats()).steps
        try:
            mean = await self._mean_return(policy, steps)
            if target is not None and mean >= target:
                # A second, fresh evaluation counts, because the first was picked for being high.
                mean = await self._mean_return(policy, steps)
        except hr.WorkerError as error:  # If the pipeline has failed too, training will say so.
            self._note_once(f"The run goes on without this score. {Failure.of(error).message}")
            self._evaluated, self.progress.eval_return = policy, None
            return False
        self._evaluated, self.progress.eval_return = policy, mean
        self._best.offer(policy.saved, mean, steps)
        return target is not None and mean >= target

    async def _mean_return(self, policy: PolicyCopy, steps: int) -> float:
        seed = int(self._seeds.integers(2**30))
        played = await self.pipe.evaluate(
            self.options.eval_episodes, weights=policy.greedy, seed=seed, max_steps=self._max_steps
        )
        self.log({"return/eval": played.mean_return}, steps)
        return played.mean_return

    def _note_once(self, message: str) -> None:
        """Print the message, unless one with the same first sentence was printed before."""
        if (topic := message.partition(". ")[0]) not in self._noted:
            self._noted.add(topic)
            note(message)

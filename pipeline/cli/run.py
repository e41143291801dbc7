"""`headrace run`: a learner's loop around a pipeline, with evaluations beside it."""

import asyncio
import contextlib
import time

import numpy as np
import torch

import headrace as hr
from headrace.actors.envs.checks import Warnings
from headrace.actors.runtime.failure import Failure
from headrace.cli.best import Best
from headrace.cli.command import Command
from headrace.cli.factories import longest_episode, spaces_of
from headrace.cli.folder import RunFolder, own_folder, save_weights
from headrace.cli.learner import Replay, build
from headrace.cli.options import RunOptions
from headrace.cli.snapshots import Snapshot, snapshot, snapshot_with
from headrace.cli.terminal import Result, note
from headrace.cli.training import Training
from headrace.learners.state import load_state, state_of

_CUSTOMARY_TARGETS = {"Pendulum-v1": -200.0}  # Gymnasium gives it no threshold.


class Run(Command[RunOptions]):
    """Trains until the target, the budget or a signal. Keeps the best and the last policy."""

    name = "run"
    folder: RunFolder
    _stopped_by = "signal"
    _evaluated: Snapshot | None = None

    def prepare(self) -> None:
        options = self.options
        torch.set_num_threads(options.threads)
        torch.manual_seed(options.seed)
        with contextlib.closing(self.make_env(self.context)) as env:
            spaces, self._spec, self._max_steps = spaces_of(env), env.spec, longest_episode(env)
        self._built = built = build(options, *spaces, self.cwd)
        self._learner, self.options, feeding = built.learner, built.options, built.feeding
        source: dict[str, object] = {"max_policy_lag": 0}
        if isinstance(feeding, Replay):
            min_size = min(max(feeding.random_steps, feeding.batch_size), options.capacity)
            buffer = self.build_buffer(min_size, feeding.samples_per_insert)
            source = {"buffer": buffer, "random_steps": feeding.random_steps}
        self.pipe = self.build_pipeline(
            policy=self._learner.policy,
            envs_per_collector=feeding.envs_per_collector,
            rollout_length=feeding.rollout_length,
            **source,
        )
        self.title = f"{type(self._learner).__name__} on {options.env}"
        self.folder = self.undo.enter_context(own_folder(options.run_dir, options, self.cwd))
        note(f"Starting {options.env}. Files go to {self.folder.shown}")

    def begin(self) -> None:
        options, spec = self.options, self._spec
        resumed = RunFolder(options.resume, self.cwd) if options.resume else None
        updates = load_state(self._learner, self.pipe.restored_extra) if resumed else 0
        self._training = Training(self._built, self.pipe, self.progress, updates)
        self._best = Best(self.folder, options, resumed)
        self._warnings = Warnings()
        self._seeds = np.random.default_rng([options.seed, updates])
        target = options.target_return
        if target is None and spec is not None:
            target = _CUSTOMARY_TARGETS.get(spec.id, spec.reward_threshold)
        self.progress.target_return = target
        super().begin()

    async def work(self) -> None:
        if (earlier := self._best.unscored) is not None:
            policy, steps = snapshot_with(self._learner, earlier), self.progress.stats.steps
            self._best.offer(earlier, await self._mean_return(policy, steps), steps)
        updates = self._training.updates
        training = asyncio.create_task(self._training.run())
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
        if self._stopped_by == "budget" and self._training.updates == updates:
            note(
                "Nothing was learned in this launch. Raise --total-steps, which counts random "
                "steps and those before a resume too."
            )

    async def save(self) -> None:
        diverged = any(weight.isnan().any() for weight in self._learner.parameters())
        if diverged and self.folder.checkpoint.exists():
            message = "The learner's weights are NaN, so the earlier checkpoint and policy.pt stay."
            self._warnings.once("NaN", message)
            return
        if self._best.unscored is None:
            save_weights((self._evaluated or snapshot(self._learner)).saved, self.folder.policy)
        extra = state_of(self._learner, self._training.updates)
        await self.pipe.save(self.folder.checkpoint, extra=extra)

    def scalars(self) -> dict[str, float | None]:
        metrics = self._training.take_metrics()
        return super().scalars() | {f"learner/{name}": value for name, value in metrics.items()}

    def result(self, stats: hr.PipelineStats) -> Result:
        best = self._best.mean_return
        return {
            "learner": type(self._learner).__name__,
            "stopped_by": self._stopped_by,
            "eval_return": self.progress.eval_return,
            "best_return": best,
            "updates": self._training.updates,
            "policy": str(self.folder.shown / self.folder.policy.name),
            "best_policy": None if best is None else str(self.folder.shown / self.folder.best.name),
        }

    async def _evaluate_until_target(self) -> None:
        """Rest as long as each evaluation took, but for the first, which starts an actor too."""
        published, first = self._training.published, True
        while True:
            began = time.monotonic()
            published.clear()
            if await self._reaches_target():
                return
            await asyncio.sleep(0 if first else time.monotonic() - began)
            await published.wait()
            first = False

    async def _reaches_target(self) -> bool:
        policy, target = snapshot(self._learner), self.progress.target_return
        steps = (await self.pipe.stats()).steps
        try:
            mean = await self._mean_return(policy, steps)
            if target is not None and mean >= target:
                # A second, fresh evaluation counts, because the first was picked for being high.
                mean = await self._mean_return(policy, steps)
        except hr.WorkerError as error:  # If the pipeline has failed too, training will say so.
            cause = Failure.of(error).message
            self._warnings.once("score", f"The run goes on without this score. {cause}")
            self._evaluated, self.progress.eval_return = policy, None
            return False
        self._evaluated, self.progress.eval_return = policy, mean
        self._best.offer(policy.saved, mean, steps)
        return target is not None and mean >= target

    async def _mean_return(self, policy: Snapshot, steps: int) -> float:
        seed = int(self._seeds.integers(2**30))
        played = await self.pipe.evaluate(
            self.options.eval_episodes, weights=policy.greedy, seed=seed, max_steps=self._max_steps
        )
        self.log({"return/eval": played.mean_return}, steps)
        return played.mean_return

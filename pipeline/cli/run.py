"""`headrace run`: a learner's loop around a pipeline."""

import contextlib
import copy
import dataclasses
import time

import torch
from torch import Tensor, nn

import headrace as hr
from headrace.cli.command import Command
from headrace.cli.factories import PolicyFactory, spaces_of
from headrace.cli.folder import RunFolder, create_folder
from headrace.cli.options import RunOptions
from headrace.cli.terminal import Result, note
from headrace.learners import DQNSettings, Learner, make_learner
from headrace.learners.evaluation import Evaluator
from headrace.learners.state import flat_state, load_flat_state

_UPDATES_PER_VERSION = 16
_UPDATES_PER_EVALUATION = 200
_TRAINING_PER_EVALUATION = 4  # Train at least this many times as long as evaluating took.
_CUSTOMARY_TARGETS = {"Pendulum-v1": -200.0}  # Gymnasium gives it no threshold.


class Run(Command[RunOptions]):
    """Trains until the target, the budget or a signal, and saves the policy evaluated last."""

    name = "run"
    folder: RunFolder
    _stopped_by = "signal"
    _evaluated: dict[str, Tensor] | None = None

    def prepare(self) -> None:
        options = self.options
        torch.set_num_threads(options.threads)
        torch.manual_seed(options.seed)
        self._evaluator = Evaluator(
            lambda: self.make_env(self.context), options.eval_episodes, options.seed
        )
        self.undo.callback(self._evaluator.close)
        self._learner = self._build_learner()
        settings = self._learner.settings
        min_size = min(max(settings.random_steps, settings.batch_size), options.capacity)
        self.pipe = self.build_pipeline(settings, min_size, policy=self._learner.policy)
        self.title = f"{type(self._learner).__name__} on {options.env}"
        self.folder = create_folder(options.run_dir, options, self.cwd)
        note(f"Starting {options.env}. Files go to {self.folder.shown}")

    def begin(self) -> None:
        if self.options.resume:
            load_flat_state(self._learner, self.pipe.restored_extra)
        target, spec = self.options.target_return, self._evaluator.spec
        if target is None and spec is not None:
            target = _CUSTOMARY_TARGETS.get(spec.id, spec.reward_threshold)
        self.progress.target_return = target
        super().begin()

    async def work(self) -> None:
        pipe, learner, settings = self.pipe, self._learner, self._learner.settings
        batches = pipe.batches(
            settings.batch_size, n_step=settings.n_step, gamma=settings.gamma, device=learner.device
        )
        evaluate_after = 0.0
        async with contextlib.aclosing(batches):
            async for batch in batches:
                error, self.progress.metrics = learner.update(batch)
                if self.options.prioritized:
                    await pipe.update_priority(batch["index"], error + 1e-6)
                updates = int(learner.updates)
                if updates % _UPDATES_PER_VERSION == 0:
                    await pipe.update_policy(learner.policy)
                if updates % _UPDATES_PER_EVALUATION == 0 and time.monotonic() >= evaluate_after:
                    began = time.monotonic()
                    # A second, fresh evaluation is the one reported: the first was picked for
                    # being high.
                    if await self._reaches_target() and await self._reaches_target():
                        self._stopped_by = "target"
                        return
                    ended = time.monotonic()
                    evaluate_after = ended + _TRAINING_PER_EVALUATION * (ended - began)
        await self._reaches_target()
        self._stopped_by = "budget"

    async def save(self) -> None:
        self.folder.save_policy(self._evaluated or self._weights())
        await self.pipe.save(self.folder.checkpoint, extra=flat_state(self._learner))

    def result(self, stats: hr.PipelineStats) -> Result:
        return {
            "learner": type(self._learner).__name__,
            "stopped_by": self._stopped_by,
            "eval_return": self.progress.eval_return,
            "updates": int(self._learner.updates),
            "policy": str(self.folder.shown / self.folder.policy.name),
        }

    def _build_learner(self) -> Learner:
        options, spaces, network = self.options, spaces_of(self._evaluator.envs), None
        try:
            torch.empty(0, device=options.device)
        except (RuntimeError, AssertionError, ImportError) as error:
            cause = str(error).splitlines()[0]
            raise hr.OptionError(f"The device {options.device!r} can't be used: {cause}") from error
        if options.policy is not None:
            network = PolicyFactory(options.policy, str(self.cwd), *spaces)(self.context)
            if not isinstance(network, nn.Module):
                raise hr.OptionError(
                    f"To be trained, {options.policy!r} must give a torch.nn.Module."
                )
        # The options that are settings of one learner are settings of both.
        names = {field.name for field in dataclasses.fields(DQNSettings)}
        given = {name: value for name, value in vars(options).items() if value is not None}
        settings = {name: given[name] for name in names & given.keys()}
        return make_learner(*spaces, network, options.device, **settings)

    async def _reaches_target(self) -> bool:
        progress = self.progress
        progress.eval_return = await self._evaluator.mean_return(self._learner)
        self._evaluated = self._weights()
        self.log({"return/eval": progress.eval_return})
        return progress.target_return is not None and progress.eval_return >= progress.target_return

    def _weights(self) -> dict[str, Tensor]:
        return copy.deepcopy(self._learner.policy.network).cpu().state_dict()

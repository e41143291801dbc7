"""The pipeline, as its users see it."""

import asyncio
import contextlib
import os
import secrets
from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace
from typing import Any, Literal

import torch

from headrace.actors.collect.collector import Job
from headrace.actors.options import Acting, Central, PolicyRecipe, Recording
from headrace.actors.policy import weight_store
from headrace.actors.policy.policy import weights_of
from headrace.actors.runtime.deadline import Deadline
from headrace.actors.runtime.ray_runtime import Ray
from headrace.actors.runtime.runtime import Runtime
from headrace.attached import advertise, name_tag
from headrace.buffer import ReplayBuffer, check_placing
from headrace.control import sources
from headrace.control.run import NEW, Run
from headrace.control.supervisor import Plan
from headrace.control.weights import as_tensors, publish
from headrace.replay import checkpoint
from headrace.control.service import Service, Stream, import_tensordict
from headrace.stats import Episode, PipelineStats
from headrace.storage import checks
from headrace.storage.errors import CheckpointError, OptionError
from headrace.storage.tensors import cuda
from headrace.storage.threads import background, in_thread, shielded, together

_ACTING, _RECORDING = Acting(), Recording()


class Pipeline(Service):
    """Collectors that step envs with a policy, into a buffer or straight to the learner.

    Start it with `async with` or `start()`. Collection then runs in the background, also while the
    caller computes. Its methods work from any thread or event loop.

    Args:
        env: A Gymnasium id, a factory, an env to copy, or a list with one of those a collector.
            A factory runs in the collector. If it returns a vector env, it is called only once.
        policy: A module or callable from a batch of observations to a batch of actions, or a
            `TensorDictModule`. Actors get copies, which `update_policy` keeps up to date.
        policy_factory: Builds the policy in each actor. With neither, actions are random.
        buffer: Started and closed with the pipeline, unless it was started before. With None,
            take `rollouts()`.
        num_collectors: By default 2, or the length of a list of envs.
        envs_per_collector: Envs that each collector steps.
        rollout_length: Steps of each env that are handed on at a time.
        inference: `"local"` runs the policy in each collector, `"central"` or `Central(...)` in
            inference actors.
        total_steps: Stop after this many steps, rounded up to whole rollouts.
        random_steps: Act at random for this many first steps.
        seed: Seeds the envs, the policy's draws and a buffer that has no seed. None is random.
        max_policy_lag: Each collector may begin this many rollouts, plus one, and one more for
            each `update_policy`. 0 is on-policy.
        postprocess: Called in the collector with each dense rollout. What it returns is stored.
        acting: The policy's device, exploration, compilation and initial state.
        recording: Keys of `info` to store, and whether to keep float64.
        max_restarts: Restarts of each collector or inference actor, before the pipeline fails.
        step_timeout: Seconds that one step of all of a collector's envs may take, before the
            collector counts as hung. None waits for ever, which suits a debugger.
        restore_from: A checkpoint from `save` to go on from.
        name: Lets other programs `connect` to the pipeline.
        runtime: `Ray()` or `Inline()`. By default the buffer's, or else `Ray()`.
    """

    _what = "pipeline"

    def __init__(
        self,
        env: Any,
        *,
        policy: Callable[..., Any] | None = None,
        policy_factory: Callable[..., Any] | None = None,
        buffer: ReplayBuffer | None = None,
        num_collectors: int | None = None,
        envs_per_collector: int = 16,
        rollout_length: int = 64,
        inference: Literal["local", "central"] | Central = "local",
        total_steps: int | None = None,
        random_steps: int = 0,
        seed: int | None = 0,
        max_policy_lag: int | None = None,
        postprocess: Callable[..., Any] | None = None,
        acting: Acting = _ACTING,
        recording: Recording = _RECORDING,
        max_restarts: int = 3,
        step_timeout: float | None = 120.0,
        restore_from: str | os.PathLike[str] | None = None,
        name: str | None = None,
        runtime: Runtime | None = None,
    ) -> None:
        super().__init__()
        self._envs = sources.env_sources(env, num_collectors)
        sources.check_policy(policy, policy_factory)
        checks.instance("buffer", buffer, (ReplayBuffer, type(None)), "an hr.ReplayBuffer")
        checks.instance("acting", acting, Acting, "an hr.Acting")
        checks.instance("recording", recording, Recording, "an hr.Recording")
        checks.instance("restore_from", restore_from, (str, os.PathLike, type(None)), "a path")
        checks.optional_callable("postprocess", postprocess)
        check_placing(name, runtime)
        if not isinstance(inference, Central):
            checks.one_of("inference", inference, ("local", "central"))
        self.buffer = buffer
        self.restored_extra: dict[str, torch.Tensor] = {}
        self._policy = policy_factory if policy is None else policy
        self._is_factory = policy is None
        self._postprocess, self._acting = postprocess, acting
        self._restore_from, self._name = restore_from, name
        self._runtime = _runtime_for(runtime, buffer)
        if not self._runtime.joins_cluster:
            cuda.resolve(acting.device, "Acting.device")
        self._seed = None if seed is None else checks.whole("seed", seed, 0)
        self._lag = (
            None if max_policy_lag is None else checks.whole("max_policy_lag", max_policy_lag, 0)
        )
        central = None
        if inference != "local" and self._policy is not None:
            central = inference if isinstance(inference, Central) else Central()
        if central and central.actors > len(self._envs):
            raise OptionError(
                f"Central(actors={central.actors}) is more than the {len(self._envs)} collectors."
            )
        self._job = Job(
            env=object,
            envs=checks.whole("envs_per_collector", envs_per_collector),
            rollout_length=checks.whole("rollout_length", rollout_length),
            policy=None,
            central=central is not None,
            overlap=central is not None and self._overlaps(central),
            recording=recording,
            postprocess=None,
            buffered=buffer is not None,
            in_rounds=self._lag is not None,
            shares_process=self._runtime.shares_process,
        )
        self._plan = Plan(
            jobs=[],
            central=central,
            seeds=(secrets.randbits(31) if self._seed is None else self._seed,),
            total_steps=None if total_steps is None else checks.whole("total_steps", total_steps),
            random_steps=checks.whole("random_steps", random_steps, 0),
            max_restarts=checks.whole("max_restarts", max_restarts, 0),
            step_timeout=None
            if step_timeout is None
            else checks.number("step_timeout", step_timeout, zero=False),
        )
        self._last_stats: PipelineStats | None = None

    def _overlaps(self, central: Central) -> bool:
        """With no core to spare for the policy, halves only double the number of batches."""
        if central.overlap is not None:
            return central.overlap
        elsewhere = self._acting.device != "cpu" or self._runtime.joins_cluster
        return elsewhere or len(os.sched_getaffinity(0)) > len(self._envs)

    def _jobs(self) -> list[Job]:
        """Take copies of the user's objects, as they are now, for the actors."""
        runtime, job = self._runtime, self._job
        if self._policy is not None:
            parcel = runtime.copier(sources.on_host(self._policy), "The policy")
            recipe = PolicyRecipe(
                parcel,
                self._is_factory,
                self._acting,
                self._plan.seeds[0] % 2**32,
                runtime.shares_process,
            )
            job = replace(job, policy=recipe)
        if self._postprocess is not None:
            job = replace(job, postprocess=runtime.copier(self._postprocess, "postprocess"))
        return [replace(job, env=runtime.copier(env, "The env")) for env in self._envs]

    async def _open(self) -> None:
        jobs, saved, initial = await in_thread(self._jobs), NEW, {}
        if hasattr(self._policy, "state_dict") and not self._is_factory:
            state = self._policy.state_dict()  # type: ignore[union-attr]
            initial = {name: state[name].detach().clone() for name in weights_of(self._policy)}
        async with contextlib.AsyncExitStack() as stack:
            archive = None
            if self._restore_from is not None:
                archive = await stack.enter_async_context(checkpoint.reading(self._restore_from))
                if "pipeline" not in archive.manifest:
                    raise CheckpointError(
                        f"The checkpoint {archive.name} holds only a buffer. Load it with "
                        "ReplayBuffer.restore."
                    )
                saved = archive.manifest["pipeline"]
                initial = checkpoint.read_tensors(archive, saved["weights"])
                self.restored_extra = checkpoint.read_tensors(archive, saved["extra"])
            plan, done = self._plan, saved["steps"]
            plan = replace(
                plan,
                jobs=jobs,
                seeds=(*plan.seeds, done),
                total_steps=plan.total_steps and plan.total_steps - done,
                random_steps=max(0, plan.random_steps - done),
            )
            run = self._run = Run(self._runtime, plan, self._lag, saved)
            owns = await self._launch(run)
            link = self.buffer._link if self.buffer else None
            if archive and link:
                await checkpoint.restore_buffer(link, archive)
        await run.begin(link, owns, initial)
        self._undo.callback(self._keep_stats)
        if self._tag:
            await self._tag.call("open", run.store.fields, run.store.address)
            await advertise(self._tag, run, self.buffer, once=True)
            self._keep(advertise(self._tag, run, self.buffer))

    async def _launch(self, run: Run) -> bool:
        """Start the buffer and the actors side by side. Returns whether the buffer is ours."""
        buffer, imported = self.buffer, await import_tensordict(self._runtime)
        owns = buffer is not None and buffer._adopt(
            self._runtime, self._plan.step_timeout, self._seed
        )
        acquired = asyncio.ensure_future(self._acquire(self._runtime))
        await asyncio.sleep(0)  # It registers its undoing first, so that Ray is released last.
        if buffer and owns:
            self._undo.push_async_callback(buffer.close)
        self._undo.push_async_callback(run.close)

        async def actors() -> None:
            await acquired
            self._tag = await name_tag(self._runtime, self._name, self._undo)
            await run.supervisor.launch()

        await together(
            acquired, actors(), shielded(imported), *([buffer.start()] if buffer else [])
        )
        return owns

    def _keep_stats(self) -> None:
        self._last_stats = replace(self._run.snapshot(), state="closed")

    def _live(self) -> Run:
        if not self._running:
            raise self._not_running()
        self._run.guard()
        return self._run

    def _buffered(self, method: str) -> ReplayBuffer:
        self._live()
        if self.buffer is None:
            raise OptionError(f"{method}() needs a buffer. Pass buffer=, or use rollouts().")
        return self.buffer

    async def sample(self, batch_size: int, *, timeout: float | None = None, **options: Any) -> Any:
        """`ReplayBuffer.sample`. It raises WorkerError if the pipeline fails."""
        buffer = self._buffered("sample")
        await buffer._ready()
        order = buffer._batcher.order(batch_size, **options)
        return (await buffer._fetch(order, timeout, self._run.guard))[0]

    def batches(self, batch_size: int, *, prefetch: int = 2, **options: Any) -> Stream[Any]:
        """`ReplayBuffer.batches`. It raises WorkerError if the pipeline fails."""
        return self._buffered("batches")._batches(batch_size, prefetch, options, self._run.guard)

    async def update_priority(self, index: Any, priority: Any) -> None:
        """`ReplayBuffer.update_priority`."""
        await self._buffered("update_priority").update_priority(index, priority)

    async def update_policy(self, weights: Any) -> int:
        """Publish a module's or a state dict's parameters and buffers. Returns the new version.

        A partial dict updates only its keys. Actors on this machine use it from their next step.

        Raises:
            SchemaError: A key is unknown, or has another shape. Nothing was updated.
        """
        version = await publish(self._live().store, weights)
        await asyncio.sleep(0)
        return version

    async def weights(self) -> dict[str, torch.Tensor]:
        """A copy of the newest weights. Of a factory's policy, only those ever published."""
        home = self._live().store
        return as_tensors((await in_thread(home.copy))[1], home.fields)

    def rollouts(self, *, lazy: bool = False, timeout: float | None = None) -> Stream[Any]:
        """Each collector's `[envs, time]` TensorDicts, for a pipeline with no buffer.

        With `max_policy_lag`, each one joins a rollout from every collector.

        Args:
            lazy: Lend a lazy stack over the collector's memory, until the next one is asked for.
            timeout: Seconds to wait for each, before raising StallError.
        """
        run = self._live()
        if (feed := run.learner) is None:
            raise OptionError("rollouts() needs a pipeline with no buffer. Use sample().")
        timeout = None if timeout is None else checks.number("timeout", timeout)

        async def step() -> Any:
            feed.give_back()
            await asyncio.sleep(0)
            deadline = Deadline("rollouts()", timeout)
            while True:
                mark = run.changed.mark()
                run.guard()
                if (rollout := feed.take(lazy=lazy)) is not None:
                    run.note_taken()
                    if run.delivered:
                        feed.give_back()  # Nothing will overwrite it, and `join` needs it back.
                    return rollout
                if run.delivered:
                    raise StopAsyncIteration
                await run.changed.wait(mark, deadline.allow(run.holdup()))

        return Stream(step)

    def episodes(self) -> Stream[Episode]:
        """Every finished episode, from the start of this run until collection has finished."""
        run, cursor = self._live(), 0
        ahead: Iterator[Episode] = iter(())

        async def step() -> Episode:
            nonlocal cursor, ahead
            await asyncio.sleep(0)
            deadline = Deadline("episodes()")
            while (episode := next(ahead, None)) is None:
                mark, finished, before = run.changed.mark(), run.finished, cursor
                cursor, ahead = run.supervisor.progress.since(cursor)
                if cursor == before:
                    if finished:
                        raise StopAsyncIteration
                    run.guard()
                    await run.changed.wait(mark, deadline.allow(run.holdup()))
            return episode

        return Stream(step)

    async def pause(self) -> None:
        """Stop every collector before its next step. Returns once they have stopped."""
        run, deadline = self._live(), Deadline("pause()")
        run.store.set(weight_store.PAUSED, 1)
        old = run.last_old_reports()
        while run.store.words[weight_store.PAUSED]:
            await background().run(run.supervisor.poll())
            run.guard()
            if run.at_rest(old):
                return
            await asyncio.sleep(min(0.005, deadline.allow("the collectors to finish their step.")))

    async def resume(self) -> None:
        """Undo `pause`."""
        self._live().store.set(weight_store.PAUSED, 0)

    async def join(self, timeout: float | None = None) -> None:
        """Return once `total_steps`, rounded up to whole rollouts, are stored.

        The buffer can still be sampled. With no `total_steps`, it waits for a failure or `close`.
        """
        run, steps = self._live(), -1
        limit = Deadline(
            "join()", None if timeout is None else checks.number("timeout", timeout), quiet=True
        )
        while True:
            mark = run.changed.mark()
            run.guard()
            if run.finished:
                return
            if run.steps != steps:  # Only a standstill is worth a log line.
                steps, standstill = run.steps, Deadline("join()")
            reason = run.holdup()
            await run.changed.wait(mark, min(limit.allow(reason), standstill.allow(reason)))

    async def stats(self) -> PipelineStats:
        """The counters, fresh from the collectors. It also works after a failure or `close`."""
        if self._last_stats is None and not self._running:
            raise self._not_running()
        return self._last_stats or await background().run(self._run.stats())

    async def save(
        self, path: str | os.PathLike[str], *, extra: Mapping[str, torch.Tensor] | None = None
    ) -> None:
        """Write the buffer, counters, weights and rate limit to one file, while collecting goes on.

        It also works after a failure. `extra` is for the learner's own tensors, which come back as
        `restored_extra`.
        """
        if not self._running:
            raise self._not_running()
        checks.instance("extra", extra, (Mapping, type(None)), "a dict of tensors")
        for key, value in (extra or {}).items():
            checks.instance("A key of extra", key, str, "a string")
            checks.instance(f"extra[{key!r}]", value, torch.Tensor, "a tensor")
        copies = {key: value.detach().clone() for key, value in (extra or {}).items()}
        await background().run(self._run.save(path, copies))


def _runtime_for(runtime: Runtime | None, buffer: ReplayBuffer | None) -> Runtime:
    theirs = buffer._about.runtime if buffer else None
    if runtime and theirs and type(runtime) is not type(theirs):
        raise OptionError("A pipeline and its buffer need the same kind of runtime.")
    return runtime or theirs or Ray()

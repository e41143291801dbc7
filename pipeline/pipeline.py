"""The pipeline, as its users see it."""

import os
import secrets
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import TYPE_CHECKING, Any, Literal, Protocol, Self

from headrace.actors.envs.steering import EnvRequest
from headrace.actors.options import Acting, Central, Recording
from headrace.actors.policy import state_dict
from headrace.actors.policy.weights import PAUSED, WeightFields
from headrace.actors.replay.client import Guard
from headrace.actors.runtime.ray_runtime import Ray
from headrace.actors.runtime.runtime import Runtime
from headrace.buffer import ReplayBuffer, check_placing
from headrace.calls import Device, Keys, ReplayCalls
from headrace.control import config
from headrace.control.buffer_service import BufferService
from headrace.control.config import PipelineConfig
from headrace.control.evaluation import Exploration, VideoPath, checked_request, with_video
from headrace.control.lifecycle import Handle, inherited
from headrace.control.run import EpisodeCursor, Request, Run
from headrace.control.weights import WeightCalls, WeightClient
from headrace.prefetch import Iteration
from headrace.stats import Episode, Evaluation, PipelineStats
from headrace.storage import checks
from headrace.storage.checkpoint.extra import Packed
from headrace.storage.columns import cuda
from headrace.storage.errors import OptionError
from headrace.storage.schema import as_wanted
from headrace.storage.threads import background, in_thread, shielded

if TYPE_CHECKING:
    from tensordict import TensorDictBase

_COLLECTORS_OWN = ("reset", "step", "close")
_ACTING, _RECORDING = Acting(), Recording()


class _SyncBuffer(Protocol):
    asynchronous: ReplayBuffer


class Driver(Protocol):
    """A pipeline's run, or another program's connection to it."""

    runtime: Runtime
    fields: WeightFields

    async def serve(self, request: Request) -> Any: ...


@inherited
class PipelineCalls(ABC):
    """What a pipeline and a program that is attached to it can both ask of its actors."""

    @abstractmethod
    def _driver(self, call: str) -> Driver:
        """What carries this call out."""

    async def scale(self, num_collectors: int) -> None:
        """Add or retire collectors. Returns once `stats()` shows them, or shows them as pending.

        A retired collector finishes its rollout and closes its envs. No stored step is lost, and
        `total_steps` stays exact. A cancelled call still takes effect.

        Raises:
            OptionError: The pipeline has a list of envs or `max_policy_lag`, or Ray has no room.
            WorkerError: A new collector failed to start. Either way, nothing was changed.
        """
        count = checks.whole("num_collectors", num_collectors, limit=checks.MAX_COLLECTORS)
        await self._driver("scale").serve(count)

    async def call(self, name: str, /, *args: Any, **kwargs: Any) -> list[object]:
        """Call a method of every env, between two of its steps and through its wrappers.

        An attribute that isn't callable is read. Arguments and results are copies.

        Returns:
            The results, by `env_index`.

        Raises:
            WorkerError: The method raised in some env. Collecting goes on.
        """
        checks.instance("name", name, str, "a string")
        if name in _COLLECTORS_OWN:
            raise OptionError(f"call({name!r}) would make stored steps false: collectors call it.")
        driver = self._driver("call")
        given = driver.runtime.copier((args, kwargs), "An argument")
        answers = await driver.serve(EnvRequest(name, given, sets=False))
        return await in_thread(lambda: [each for answer in answers for each in answer()])

    async def set_attr(self, name: str, value: Any) -> None:
        """Give every env a copy of `value`, between two of its steps and through its wrappers.

        The envs of a restarted or added collector get it too, before their first reset, and so do
        those of a restored pipeline.
        """
        checks.instance("name", name, str, "a string")
        driver = self._driver("set_attr")
        await driver.serve(config.attribute_request(driver.runtime, name, value))

    async def evaluate(
        self,
        episodes: int = 10,
        *,
        weights: Any = None,
        env: Any = None,
        seed: int | None = None,
        exploration: Exploration = "deterministic",
        max_steps: int | None = None,
        video: VideoPath = None,
    ) -> Evaluation:
        """Play whole episodes with the newest weights, frozen, in an actor of its own.

        Collecting goes on, and nothing is stored. Short episodes get no extra weight.

        Args:
            weights: A module, or a whole or partial state dict, in place of the published ones.
            env: Another id, factory, env or list than the pipeline's.
            seed: The same seed plays the same episodes. None gives new ones in each call.
            exploration: tensordict's interaction type, which its probabilistic modules follow.
            max_steps: Score only the first so many steps of each episode.
            video: An .mp4, .webm or .gif file to film the episodes into.

        Raises:
            WorkerError: The env or the policy raised or hung. The pipeline goes on.
        """
        driver = self._driver("evaluate")
        request = checked_request(episodes, seed, exploration, max_steps, video)
        if weights is not None:
            arrays = state_dict.checked(weights, driver.fields)
            request = replace(request, weights={name: a.copy() for name, a in arrays.items()})
        if env is not None:
            listed = config.env_sources(env, None if isinstance(env, list | tuple) else 1)
            envs = await in_thread(lambda: [driver.runtime.copier(e, "The env") for e in listed])
            request = replace(request, envs=envs)
        return await with_video(driver.serve, request, video)


class Pipeline(Handle[Run], ReplayCalls, PipelineCalls, WeightCalls):
    """Collectors that step envs with a policy, into a buffer or straight to the learner.

    Start it with `async with` or `start()`. Collection then runs in the background, also while the
    caller computes. Its methods work from any thread or event loop.

    Args:
        env: A Gymnasium id, a factory, an env to copy, or a list with one of those a collector.
            A factory runs in the collector. If it returns a batched env, it is called only once.
            An env may be Gymnasium's, PettingZoo's or TorchRL's, or a simulator of tensors.
        env_kwargs: Arguments for `gym.make` or for the factory.
        reset_options: The `options` of every reset.
        env_attributes: Values that every env gets before its first reset, as from `set_attr`. They
            take the place of a checkpoint's.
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
        repeatable: One seed gives the same batches, bit for bit, however busy the machine is. A
            buffer needs `samples_per_insert`.
        max_policy_lag: Each collector may begin this many rollouts, plus one, and one more for
            each `update_policy`. 0 is on-policy.
        postprocess: Called in the collector with each dense rollout. What it returns is stored.
        acting: The policy's device, exploration, compilation, initial state and mode.
        recording: Keys of `info` to store, whether to keep float64, and how a batched env resets.
        max_restarts: Restarts of each collector or inference actor, before the pipeline fails.
        step_timeout: Seconds that one step of all of a collector's envs may take, before the
            collector counts as hung. An `async def` env has that long for each of its own
            calls. None waits for ever, which suits a debugger.
        restore_from: A checkpoint from `save` to go on from.
        name: Lets other programs `connect` to the pipeline.
        runtime: `Ray()` or `Inline()`. By default the buffer's, or else `Ray()`.
    """

    def __init__(
        self,
        env: Any,
        *,
        env_kwargs: Mapping[str, Any] | None = None,
        reset_options: Mapping[str, Any] | None = None,
        env_attributes: Mapping[str, Any] | None = None,
        policy: Callable[..., Any] | None = None,
        policy_factory: Callable[..., Any] | None = None,
        buffer: ReplayBuffer | _SyncBuffer | None = None,
        num_collectors: int | None = None,
        envs_per_collector: int = 16,
        rollout_length: int = 64,
        inference: Literal["local", "central"] | Central = "local",
        total_steps: int | None = None,
        random_steps: int = 0,
        seed: int | None = 0,
        repeatable: bool = False,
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
        replay = getattr(buffer, "asynchronous", buffer)
        if replay is not None and not isinstance(replay, ReplayBuffer):
            raise OptionError(f"buffer must be an hr.ReplayBuffer, not {buffer!r}.")
        config.check_policy(policy, policy_factory)
        check_placing(name, runtime)
        checks.instance("env_attributes", env_attributes, (Mapping, type(None)), "a dict")
        if not isinstance(inference, Central):
            checks.one_of("inference", inference, ("local", "central"))
        central = inference if isinstance(inference, Central) else Central()
        acts = policy is not None or policy_factory is not None
        seed = None if seed is None else checks.whole("seed", seed, 0)
        if total_steps is not None:
            total_steps = checks.whole("total_steps", total_steps)
        if max_policy_lag is not None:
            max_policy_lag = checks.whole(
                "max_policy_lag", max_policy_lag, 0, limit=checks.MAX_POLICY_LAG
            )
        if step_timeout is not None:
            step_timeout = checks.number("step_timeout", step_timeout, zero=False)
        checked = PipelineConfig(
            runtime=_runtime_for(runtime, replay),
            envs=config.env_sources(env, num_collectors, env_kwargs),
            listed=isinstance(env, list | tuple),
            reset_options=reset_options,
            envs_per_collector=checks.whole(
                "envs_per_collector", envs_per_collector, limit=checks.MAX_ENVS_PER_COLLECTOR
            ),
            rollout_length=checks.whole("rollout_length", rollout_length),
            policy=policy_factory if policy is None else policy,
            is_factory=policy is None,
            central=central if acts and inference != "local" else None,
            acting=acting,
            recording=recording,
            postprocess=postprocess,
            buffered=replay is not None,
            gpu_buffer=replay is not None and replay._service.info.config.device != "cpu",
            seed=secrets.randbits(31) if seed is None else seed,
            total_steps=total_steps,
            random_steps=checks.whole("random_steps", random_steps, 0),
            max_policy_lag=max_policy_lag,
            max_restarts=checks.whole("max_restarts", max_restarts, 0),
            step_timeout=step_timeout,
            repeatable=repeatable,
            env_attributes=dict(env_attributes or {}),
        )
        if repeatable and seed is None:
            raise OptionError("repeatable=True needs a seed, but seed=None.")
        if repeatable and replay and replay._service.info.config.samples_per_insert is None:
            raise OptionError(
                "repeatable=True needs a buffer with samples_per_insert, which fixes the samples "
                "between which each rollout is stored."
            )
        file = None if restore_from is None else checks.path("restore_from", restore_from)
        self._buffer = replay
        self._service = Run(checked, replay._service if replay else None, seed, file, name)

    @property
    def buffer(self) -> ReplayBuffer | None:
        return self._buffer

    @property
    def restored_extra(self) -> dict[Any, Any]:
        """The `extra` of the checkpoint that it was started from."""
        return self._service.saved.extra

    async def start(self) -> Self:
        """Start the actors. A second call does nothing. A start that fails leaves nothing."""
        await super().start()
        if self._buffer and self._lifeline and self._lifeline not in self._buffer._pipelines:
            self._buffer._pipelines += (self._lifeline,)
        return self

    def _started(self, call: str | None = None) -> Run:
        """The run. A `call` that is named needs its threads, which a forked child lacks."""
        if not (run := self._service).running:
            raise run.not_running()
        if call and run.inherited:
            raise run.fork_error(f"{call}()")
        return run

    def _live(self, call: str | None = None) -> Run:
        """The same, unless it has failed."""
        (run := self._started(call)).guard()
        return run

    def _replay(self, call: str) -> tuple[BufferService, Guard]:
        if (run := self._live()).buffer is None:
            raise OptionError(f"{call}() needs a buffer. Pass buffer=, or use rollouts().")
        return run.buffer, run.guard

    def _driver(self, call: str) -> Driver:
        return self._live(call)

    def _weights(self) -> WeightClient:
        return self._started().weights

    def rollouts(
        self,
        *,
        lazy: bool = False,
        keys: Keys | None = None,
        device: Device = None,
        timeout: float | None = None,
    ) -> "Iteration[TensorDictBase]":
        """Each collector's `[envs, time]` TensorDicts, for a pipeline with no buffer.

        With `max_policy_lag` or `repeatable`, each one joins a rollout from every collector.

        Args:
            lazy: Lend a lazy stack over the collector's memory, until the next one is asked for.
            keys: Copy only these, and those nested in them.
            device: Where to deliver each. A frame that several observations share goes there once.
            timeout: Seconds to wait for each, before raising StallError.
        """
        if self._live("rollouts").buffer:
            raise OptionError("rollouts() needs a pipeline with no buffer. Use sample().")
        from headrace.rollouts import RolloutForm  # See `import_tensordict`.

        place = None if device is None else cuda.resolve(device)
        wanted = None if keys is None else as_wanted("keys", keys)
        on_host = place is not None and place.type == "cpu"
        form = RolloutForm(lazy, wanted, None if on_host else place, on_host)
        if lazy and (form.keys or form.device):
            raise OptionError("lazy=True copies nothing, so it takes neither keys= nor a GPU.")
        timeout = checks.timeout(timeout)
        return Iteration(lambda check: self._service.next_rollout(form, timeout, check))

    def episodes(self, *, missing: Literal["error", "skip"] = "error") -> Iteration[Episode]:
        """Every finished episode, from the start of this run until collection has finished.

        Raises:
            EvictedError: The iterator is more than 200,000 episodes behind, and older ones are no
                longer kept. With `missing="skip"`, it goes on from the oldest that is.
        """
        checks.one_of("missing", missing, ("error", "skip"))
        self._live("episodes")
        cursor = EpisodeCursor(skips=missing == "skip")
        return Iteration(lambda check: cursor.next(self._service, check))

    async def pause(self) -> None:
        """Stop every collector before its next step. Returns once they have stopped."""
        await shielded(self._live("pause").pause())

    async def resume(self) -> None:
        """Undo `pause`."""
        self._live().acting.set(PAUSED, 0)

    async def join(self, timeout: float | None = None) -> None:
        """Return once `total_steps`, rounded up to whole rollouts, are stored.

        The buffer can still be sampled. With no `total_steps`, it waits for a failure or `close`.
        """
        await self._live("join").join(checks.timeout(timeout))

    async def stats(self) -> PipelineStats:
        """The counters, fresh from the collectors. It also works after a failure or `close`."""
        return self._service.last_stats or await background().run(self._started("stats").stats())

    async def save(
        self, path: str | os.PathLike[str], *, extra: Mapping[Any, Any] | None = None
    ) -> None:
        """Write the buffer, counters, weights and rate limit to one file, while collecting goes on.

        It also works after a failure. `extra` is for the learner's own state, which comes back as
        `restored_extra`: dicts, lists and tuples of tensors, arrays, numbers and text, such as an
        optimizer's state dict.
        """
        run, file = self._started("save"), checks.path("path", path)
        await background().run(run.save(file, Packed(extra)))


def _runtime_for(runtime: Runtime | None, buffer: ReplayBuffer | None) -> Runtime:
    theirs = buffer._service.info.runtime if buffer else None
    if runtime and theirs and type(runtime) is not type(theirs):
        raise OptionError("A pipeline and its buffer need the same kind of runtime.")
    return runtime or theirs or Ray()

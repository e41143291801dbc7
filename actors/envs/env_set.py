"""The envs that one actor has open: building, resetting, steering and closing them."""

import asyncio
import contextlib
import logging
import math
import random
import sys
import threading
import time
import traceback
import weakref
from asyncio import _enter_task, _get_running_loop, _leave_task, _set_running_loop
from collections.abc import Callable, Coroutine, Iterable, Iterator, Sequence
from dataclasses import replace
from importlib.machinery import PathFinder
from typing import Any

import numpy as np

from headrace.actors.envs import steering
from headrace.actors.envs.base import Envs, EnvSettings
from headrace.actors.envs.checks import Warnings
from headrace.actors.envs.layers import every_layer, is_async, parts, start_members
from headrace.actors.envs.pools import EnvPoolEnvs, with_seed
from headrace.actors.envs.single import AsyncEnvs, awaited
from headrace.actors.envs.source import TAKEN, EnvKind, EnvSource, kind_of
from headrace.actors.options import Context
from headrace.storage.errors import OptionError

LONGEST_TURN = 10.0  # Seconds that an actor waits for the factories of others in its process.

_log = logging.getLogger("headrace")
_owners: "weakref.WeakValueDictionary[int, EnvSet]" = weakref.WeakValueDictionary()  # By env.
_owning, _building = threading.Lock(), threading.Lock()


class EnvSet:
    """Make it on the actor's loop, then call `build`, `reset`, and at last `close`.

    Attributes:
        envs: The user's objects.
        scope: The scope in which their code has to run, unless it is an `async def`.
    """

    def __init__(self, settings: EnvSettings, warnings: Warnings) -> None:
        self.envs: list[Any] = []
        self.scope = NoLoopScope()
        self._settings, self._warnings = settings, warnings
        self._parts: dict[int, list[Any]] = {}  # Those of each env that is open, by its place.
        self._attributes: dict[str, steering.EnvRequest] = {}
        self._adapter: Envs | None = None
        self._closing: set[asyncio.Task[None]] = set()

    async def build(
        self,
        source: Callable[[], EnvSource],
        context: Context,
        seeds: Sequence[int],
        attributes: Sequence[steering.EnvRequest] = (),
    ) -> None:
        """Make an env for each seed, or one batched env, and set the attributes."""
        self._source, self._context = source, context
        self._attributes = {request.name: request for request in attributes}
        self._new_seeds = np.random.default_rng(context.seed)
        if not self._settings.shares_process:
            _seed_process(context.seed)
        await self._make(0, seeds[0])
        if self._kind.adapter is AsyncEnvs:
            self.envs += [None] * (len(seeds) - 1)
            await _all_or_none(self._make(n, seeds[n]) for n in range(1, len(seeds)))
        elif not self._kind.batched:
            for place in range(1, len(seeds)):
                await self._make(place, seeds[place])

    async def _make(self, place: int, seed: int) -> None:
        source, context = self._source(), replace(self._context, seed=seed)
        with _turn_to_build(), contextlib.nullcontext() if source.needs_loop else self.scope:
            env = source.make(context)
            start_members(env)
        self._add(place, await awaited(env))
        with self.scope:
            for request in self._attributes.values():
                steering.assign(self.envs[place], request, self._warnings)

    def _add(self, place: int, env: Any) -> None:
        if (kind := kind_of(env)) is None:
            raise OptionError(f"The env factory returned {env!r:.80}, but an env is {TAKEN}.")
        own = parts(env)
        with _owning:
            numbers = {id(part) for part in own}
            if len(numbers) < len(own) or any(number in _owners for number in numbers):
                raise OptionError(
                    "The env factory returned the same env twice, or envs that wrap or hold the "
                    "same env, so its steps would mix. Make a new one in each call."
                )
            _owners.update(dict.fromkeys(numbers, self))
        self.envs[place : place + 1], self._parts[place] = [env], own
        if kind != kind_of(self.envs[0]):
            names = f"{type(self.envs[0]).__name__} and {type(env).__name__}"
            raise OptionError(f"The env factory returned envs of different kinds: {names}.")
        if kind.adapter is not AsyncEnvs and any(map(is_async, every_layer(env))):
            raise OptionError(
                f"{type(env).__name__} is or wraps an env with an async def step. Only a single "
                "env may have one, and its wrappers need one too. Pass its class, not an id."
            )
        self._kind: EnvKind = kind

    async def reset(self, seeds: Sequence[int], action_seed: int) -> Envs:
        """Reset an env for each seed, or the batched env. Returns their new adapter."""
        if self._adapter and self._adapter.asynchronous:  # Its envs are in the middle of steps.
            self._stop()
            for place in range(len(self.envs)):
                await self._close(place)
                await self._make(place, seeds[place % len(seeds)])
        with _turn_to_build(), self.scope:
            if self._kind.adapter is EnvPoolEnvs:
                self.envs[0] = with_seed(self.envs[0], seeds[0])
            envs = self.envs[: len(seeds)]
            adapter = self._kind.adapter(envs, seeds[: len(envs)], action_seed, self._settings)
        self._adapter, adapter.scope = adapter, self.scope
        if isinstance(adapter, AsyncEnvs):
            await adapter.start(self._rebuild)
        return adapter

    async def _rebuild(self, place: int, error: Exception) -> tuple[Any, int]:
        """Replace an `async def` env that has failed. Returns the new one, and its seed."""
        self._warnings.once(
            ("rebuilt", type(error).__name__),
            "An env failed, and is rebuilt alone. Its step is lost, and counted in "
            "stats().dropped_steps. Further errors of this type aren't logged.\n"
            + "".join(traceback.format_exception(error)),
        )
        timeout = self._settings.step_timeout
        await self._close(place, timeout and timeout / 2)
        await self._make(place, seed := int(self._new_seeds.integers(1 << 30)))
        return self.envs[place], seed

    async def steer(self, request: steering.EnvRequest) -> steering.Answer:
        """Call a method of each env, or set an attribute, between two of its steps."""
        adapter = self._adapter
        assert adapter is not None
        async with (
            adapter.at_rest() if isinstance(adapter, AsyncEnvs) else contextlib.nullcontext()
        ):
            with self.scope:
                if request.sets:
                    for env in self.envs:
                        steering.assign(env, request, self._warnings)
                    self._attributes[request.name] = request
                    return list  # Setting gives no results.
                results = steering.call_each(request, self.envs, adapter.count)
            if isinstance(adapter, AsyncEnvs):
                results = await _all_or_none(map(awaited, results))
            return steering.answer(request, results, self._settings.shares_process)

    async def close(self, seconds: float | None = None) -> bool:
        """Close envs for about so long. Returns whether any is left."""
        self._stop()
        deadline = time.monotonic() + (seconds or math.inf)
        while self._parts and time.monotonic() < deadline:
            await self._close(next(reversed(self._parts)), 0)
        if self._closing:
            await asyncio.wait(self._closing, timeout=seconds)
        if not self._parts:
            self.scope.close()
        return bool(self._parts or self._closing)

    def _stop(self) -> None:
        if isinstance(self._adapter, AsyncEnvs):
            self._adapter.stop()

    async def _close(self, place: int, timeout: float | None = None) -> None:
        """Close an env, if it is open. An `async def close` goes on after `timeout`."""
        if (own := self._parts.pop(place, None)) is None:
            return
        with _owning:
            for part in own:
                _owners.pop(id(part), None)

        async def close(env: Any) -> None:
            try:
                with contextlib.nullcontext() if is_async(env) else self.scope:
                    closing = env.close() if hasattr(env, "close") else None
                await awaited(closing)
            except Exception:
                _log.warning("An env raised while it was closed.", exc_info=True)

        self._closing.add(task := asyncio.ensure_future(close(self.envs[place])))
        task.add_done_callback(self._closing.discard)
        await asyncio.wait([task], timeout=timeout)


async def _all_or_none(calls: Iterable[Coroutine[Any, Any, Any]]) -> list[Any]:
    """The results of calls that run side by side. The first that raises cancels the others."""
    try:
        async with asyncio.TaskGroup() as group:
            tasks = [group.create_task(call) for call in calls]
    except ExceptionGroup as errors:
        raise errors.exceptions[0] from errors.exceptions[0].__cause__
    return [task.result() for task in tasks]


def _seed_process(seed: int) -> None:
    """Seed the global generators, from which an env may draw."""
    random.seed(seed)
    np.random.seed(seed)
    if torch := sys.modules.get("torch"):
        torch.manual_seed(seed)
    else:
        sys.meta_path.insert(0, _TorchSeeder(seed))


class _TorchSeeder:
    """Seeds PyTorch if an env imports it. Importing it beforehand would cost the others seconds."""

    def __init__(self, seed: int) -> None:
        self._seed = seed

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> Any:
        spec: Any = PathFinder.find_spec(name, path) if name == "torch" else None
        if spec:
            execute = spec.loader.exec_module

            def execute_and_seed(torch: Any) -> None:
                execute(torch)
                torch.manual_seed(self._seed)

            spec.loader.exec_module = execute_and_seed
        return spec


@contextlib.contextmanager
def _turn_to_build() -> Iterator[None]:
    """Let the actors of one process build their envs one after the other.

    Constructors are seldom safe in threads. TorchRL's, for one, remove and put back methods of
    their own classes. The wait is limited, as another actor's factory may hang.
    """
    has_turn = _building.acquire(timeout=LONGEST_TURN)
    try:
        yield
    finally:
        if has_turn:
            _building.release()


class NoLoopScope:
    """Hides the actor's event loop, so that an env can run one. Nothing may be awaited in it.

    An actor's calls run in a task of its loop, where `asyncio.run` refuses to. The functions that
    hide both are those that asyncio exports for other implementations of a loop. An env blocks
    the actor's loop in any case, so nothing else can run meanwhile and notice.
    """

    def __init__(self) -> None:
        self._loop = asyncio.get_running_loop()
        self._task: Any = None
        # Playwright's sync API leaves its loop marked as running, and expects to find it so.
        self._theirs: asyncio.AbstractEventLoop | None = None
        self._spare = asyncio.new_event_loop()  # What get_event_loop() gives an env.
        asyncio.set_event_loop(self._spare)

    def __enter__(self) -> None:
        self._task = asyncio.current_task(self._loop)
        _leave_task(self._loop, self._task)
        _set_running_loop(self._theirs)

    def __exit__(self, *exception: object) -> None:
        self._theirs = _get_running_loop()
        _set_running_loop(self._loop)
        _enter_task(self._loop, self._task)

    def close(self) -> None:
        if not self._spare.is_running():
            self._spare.close()

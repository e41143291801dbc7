"""The envs that one actor has open: building, resetting, steering and closing them."""

import asyncio
import contextlib
import logging
import math
import random
import sys
import threading
import time
import weakref
from asyncio import _enter_task, _get_running_loop, _leave_task, _set_running_loop
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from importlib.machinery import PathFinder
from typing import Any

import numpy as np

from headrace.actors.envs import steering
from headrace.actors.envs.base import Envs, EnvSettings
from headrace.actors.envs.checks import Warnings
from headrace.actors.envs.layers import parts
from headrace.actors.envs.pools import EnvPoolEnvs, with_seed
from headrace.actors.envs.source import EnvKind, EnvSource, kind_of
from headrace.actors.options import Context, Recording
from headrace.storage.errors import OptionError

LONGEST_TURN = 10.0  # Seconds that an actor waits for the factories of others in its process.

_log = logging.getLogger("headrace")
_owners: "weakref.WeakValueDictionary[int, EnvSet]" = weakref.WeakValueDictionary()  # By env.
_owning, _building = threading.Lock(), threading.Lock()


class EnvSet:
    """Make it on the actor's loop, then call `build`, `reset`, and at last `close`.

    Attributes:
        envs: The user's objects.
        scope: The scope in which their code has to run.
    """

    def __init__(
        self,
        recording: Recording,
        reset_options: Mapping[str, Any] | None,
        shares_process: bool,
        warnings: Warnings,
    ) -> None:
        self.envs: list[Any] = []
        self.scope = NoLoopScope()
        self._settings = EnvSettings(recording, reset_options, shares_process)
        self._warnings = warnings
        self._parts: list[list[Any]] = []

    def build(
        self,
        source: Callable[[], EnvSource],
        context: Context,
        seeds: Sequence[int],
        attributes: Sequence[steering.EnvRequest] = (),
    ) -> None:
        """Make an env for each seed, or one batched env, and set the attributes."""
        if not self._settings.shares_process:
            _seed_process(context.seed)
        with _turn_to_build(), self.scope:
            for seed in seeds:
                self._add(source().make(replace(context, seed=seed)))
                if self._kind.batched:
                    break
        for request in attributes:
            self.steer(request)

    def _add(self, env: Any) -> None:
        own = parts(env)
        with _owning:
            numbers = {id(part) for part in own}
            if len(numbers) < len(own) or any(number in _owners for number in numbers):
                raise OptionError(
                    "The env factory returned the same env twice, or envs that wrap or hold the "
                    "same env, so its steps would mix. Make a new one in each call."
                )
            _owners.update(dict.fromkeys(numbers, self))
        self.envs.append(env)
        self._parts.append(own)
        kind = kind_of(env)
        if kind is None or kind != kind_of(self.envs[0]):
            names = f"{type(self.envs[0]).__name__} and {type(env).__name__}"
            raise OptionError(f"The env factory returned envs of different kinds: {names}.")
        self._kind: EnvKind = kind

    async def reset(self, seeds: Sequence[int], action_seed: int) -> Envs:
        """Reset an env for each seed, or the batched env. Returns their new adapter."""
        with _turn_to_build(), self.scope:
            if self._kind.adapter is EnvPoolEnvs:
                self.envs[0] = with_seed(self.envs[0], seeds[0])
            envs = self.envs[: len(seeds)]
            self._adapter = self._kind.adapter(
                envs, seeds[: len(envs)], action_seed, self._settings
            )
        self._adapter.scope = self.scope
        return self._adapter

    def steer(self, request: steering.EnvRequest) -> steering.Answer:
        """Call a method of each env, or set an attribute. No step may be under way."""
        with self.scope:
            if not request.sets:
                count, shared = self._adapter.count, self._settings.shares_process
                return steering.answer(request, self.envs, count, shared)
            for env in self.envs:
                steering.assign(env, request, self._warnings)
            return list  # Setting gives no results.

    def close(self, seconds: float = math.inf) -> bool:
        """Close envs for about so long. Returns whether any is left."""
        deadline = time.monotonic() + seconds
        while self.envs and time.monotonic() < deadline:
            with _owning:
                for part in self._parts.pop():
                    _owners.pop(id(part), None)
            try:
                with self.scope:
                    if close := getattr(self.envs.pop(), "close", None):
                        close()
            except Exception:
                _log.warning("An env raised while it was closed.", exc_info=True)
        if not self.envs:
            self.scope.close()
        return bool(self.envs)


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

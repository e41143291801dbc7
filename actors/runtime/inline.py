"""The runtime that keeps every actor in the caller's process."""

import asyncio
import concurrent.futures
import contextlib
import contextvars
import copy
import os
import secrets
from collections.abc import Callable
from typing import Any

from headrace.actors.runtime.failure import ActorLostError, Failure
from headrace.actors.runtime.runtime import Actor, Role, Runtime
from headrace.storage.errors import OptionError
from headrace.storage.threads import LoopThread

_NODE = "inline"


class _Host:
    """An actor, its thread, and the calls that it has yet to answer."""

    def __init__(self, role: str) -> None:
        self.thread = LoopThread(f"headrace-{role}")
        self.instance: Any = None
        self.calls: set[concurrent.futures.Future[Any]] = set()

    async def build(self, cls: type, args: tuple[Any, ...]) -> None:
        self.instance = cls(*args)

    async def answer(self, reply: concurrent.futures.Future[Any], method: str, args: Any) -> None:
        with contextlib.suppress(concurrent.futures.InvalidStateError):  # Killed meanwhile.
            try:
                result = await getattr(self.instance, method)(*args)
            except (Exception, SystemExit) as error:
                reply.set_exception(Failure.of(error).error())
            else:
                reply.set_result(result)


_hosts: dict[str, _Host] = {}


class _InlineActor(Actor):
    def __init__(self, key: str) -> None:
        self._key, self.node, self.pid = key, _NODE, os.getpid()

    async def call(self, method: str, *args: Any) -> Any:
        if self.pid != os.getpid():
            raise OptionError("hr.Inline() works within one process. Use hr.Ray() to share.")
        if (host := _hosts.get(self._key)) is None:
            raise ActorLostError("The actor has ended.")
        reply: concurrent.futures.Future[Any] = concurrent.futures.Future()
        reply.set_running_or_notify_cancel()
        host.calls.add(reply)
        try:
            if _hosts.get(self._key) is not host:
                raise ActorLostError("The actor has ended.")
            # An actor sees none of its caller's context variables, as in a process of its own.
            contextvars.Context().run(host.thread.submit, host.answer(reply, method, args))
            return await asyncio.wrap_future(reply)
        finally:
            host.calls.discard(reply)

    def kill(self) -> None:
        if host := _hosts.pop(self._key, None):
            for reply in host.calls.copy():
                with contextlib.suppress(concurrent.futures.InvalidStateError):
                    reply.set_exception(ActorLostError("The actor has ended."))
            host.thread.stop()


class Inline(Runtime):
    """Runs the same actors on threads of this process, for debuggers and quick tests.

    It needs no Ray and pickles nothing. The actors share the GIL, and one that hangs is abandoned
    rather than killed.
    """

    shares_process = True

    def acquire(self) -> None:
        """There is nothing to connect to."""

    def release(self) -> None:
        """There is nothing to disconnect from."""

    def here(self) -> str:
        return _NODE

    def nodes(self) -> list[str]:
        return [_NODE]

    def parcel(self, value: Any, what: str) -> Callable[[], Any]:
        if callable(value) and not hasattr(value, "state_dict"):
            return lambda: value
        original = copy.deepcopy(value)
        return lambda: copy.deepcopy(original)

    async def spawn(
        self,
        role: Role,
        cls: type,
        *args: Any,
        index: int = 0,
        node: str | None = None,
        name: str | None = None,
        device: str = "cpu",
    ) -> Actor:
        key = secrets.token_hex(8) if name is None else f"name:{name}"
        if key in _hosts:
            raise OptionError(f"name={name!r} is taken by another buffer or pipeline.")
        host = _hosts[key] = _Host(role)
        actor = _InlineActor(key)
        try:
            await host.thread.run(host.build(cls, args))
        except BaseException:
            actor.kill()
            raise
        return actor

    async def find(self, name: str) -> Actor | None:
        return _InlineActor(f"name:{name}") if f"name:{name}" in _hosts else None

    def __repr__(self) -> str:
        return "Inline()"

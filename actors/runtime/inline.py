"""The runtime that keeps every actor in the caller's process."""

import contextlib
import contextvars
import copy
import os
import secrets
from collections.abc import Callable
from concurrent.futures import Future, InvalidStateError
from typing import Any

from headrace.actors.runtime.failure import ActorLostError
from headrace.actors.runtime.runtime import Actor, Answer, Host, OnPending, Role, Runtime
from headrace.storage.errors import OptionError
from headrace.storage.threads import LoopThread, shielded

_NODE = "inline"


class _Thread(LoopThread):
    """An actor's thread, its host, and the calls that it has yet to answer."""

    def __init__(self, role: str) -> None:
        super().__init__(f"headrace-{role}")
        self.calls: set[Future[Answer]] = set()
        self._host = Host()

    async def answer(self, reply: Future[Answer], *call: Any) -> None:
        with contextlib.suppress(InvalidStateError):  # Killed meanwhile.
            reply.set_result(await self._host.answer(*call))


# By process and name. A forked child lacks its parent's threads, and must not end their loops.
_threads: dict[tuple[int, str], _Thread] = {}


class _InlineActor(Actor[Any]):
    def __init__(self, name: str) -> None:
        self.node, self.pid = _NODE, os.getpid()
        self._key = self.pid, name

    async def _send(
        self, method: str, args: tuple[Any, ...], kwargs: dict[str, Any], *, repeatable: bool
    ) -> Answer:
        if self.pid != os.getpid():
            raise OptionError(
                "hr.Inline() works within one process, and this is a fork of it or another. Start "
                "a new buffer or pipeline here, or use hr.Ray() and a process that isn't forked."
            )
        if (thread := _threads.get(self._key)) is None:
            raise ActorLostError("The actor has ended.")
        reply: Future[Answer] = Future()
        thread.calls.add(reply)
        try:
            if _threads.get(self._key) is not thread:
                raise ActorLostError("The actor has ended.")
            # An actor sees none of its caller's context variables, as in a process of its own.
            contextvars.Context().run(thread.submit, thread.answer(reply, method, args, kwargs))
            return await shielded(reply)
        finally:
            thread.calls.discard(reply)

    def kill(self) -> None:
        if self.pid == os.getpid() and (thread := _threads.pop(self._key, None)):
            for reply in thread.calls.copy():
                with contextlib.suppress(InvalidStateError):
                    reply.set_exception(ActorLostError("The actor has ended."))
            thread.stop()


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

    def copier(self, value: Any, what: str) -> Callable[[], Any]:
        if callable(value) and not hasattr(value, "state_dict"):
            return lambda: value
        try:
            original = copy.deepcopy(value)
        except OptionError:
            raise
        except Exception as error:
            raise OptionError(
                f"{what} can't be copied for the actors ({type(error).__name__}: {error}). Pass a "
                "factory that builds it."
            ) from error
        return lambda: copy.deepcopy(original)

    async def _place(
        self,
        role: Role,
        index: int,
        node: str | None,
        name: str | None,
        device: str,
        on_pending: OnPending,
    ) -> Actor[Any]:
        key = secrets.token_hex(8) if name is None else f"name:{name}"
        _threads[os.getpid(), key] = _Thread(role)
        return _InlineActor(key)

    async def find(self, name: str) -> Actor[Any] | None:
        key = f"name:{name}"
        return _InlineActor(key) if (os.getpid(), key) in _threads else None

    def __repr__(self) -> str:
        return "Inline()"

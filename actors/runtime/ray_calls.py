"""Calls through Ray that take effect once, however often they fail on their way.

Invariant: a call is sent until it is answered or Ray says that the actor is dead, and its method
runs for the first copy only. Each call has an id, and the actor keeps its answer under that id
until a later call says that the answer arrived. Only an answer to a call that was sent once is
forgotten that way, as an earlier copy of any other may still be on its way.
"""

import asyncio
import contextlib
import sys
from collections import deque
from collections.abc import Awaitable, Callable
from concurrent.futures import Future
from typing import Any

from headrace.actors.runtime import ray_connection
from headrace.actors.runtime.deadline import Deadline
from headrace.actors.runtime.failure import ActorLostError
from headrace.actors.runtime.runtime import Answer
from headrace.storage.errors import WorkerError
from headrace.storage.threads import shielded

CallId = bytes

_KEPT = 4096  # Answers that an actor keeps for callers who never said that they arrived.
_TRIES = 4  # For a failure other than an actor out of reach, which may be the call's own fault.
_FIRST_PAUSE, _LONGEST_PAUSE = 0.02, 0.5  # Seconds before a call is sent again. They double.
_DEATHS = (
    "ActorDiedError",
    "ActorPlacementGroupRemoved",
    "ActorUnschedulableError",
    "LocalRayletDiedError",
    "OutOfMemoryError",
    "RuntimeEnvSetupError",
)


class Answers:
    """The actor's side: the answers that their callers may still ask for."""

    def __init__(self) -> None:
        self._answers: dict[CallId, asyncio.Future[Answer]] = {}

    async def once(self, call: CallId, run: Callable[[], Awaitable[Answer]]) -> Answer:
        """The answer of `run()`, or of the one that an earlier copy of this call began."""
        if call in self._answers:
            return await self._answers[call]
        if len(self._answers) >= _KEPT:
            del self._answers[next(iter(self._answers))]
        answer = self._answers[call] = asyncio.Future[Answer]()
        try:
            answer.set_result(await run())
        finally:
            answer.cancel()  # Unless it has its result: later copies must not wait for ever.
        return answer.result()

    def forget(self, calls: list[CallId]) -> None:
        for call in calls:
            self._answers.pop(call, None)


class Receipts:
    """The caller's side: the answers that have arrived since its last call. Any thread may call."""

    def __init__(self) -> None:
        self._calls: deque[CallId] = deque()

    def expect(self, call: CallId, reply: Future[Any]) -> None:
        """Note the call when its first reply has come, even if its caller was cancelled."""

        def note(reply: Future[Any]) -> None:
            if reply.exception() is None:
                self._calls.append(call)

        reply.add_done_callback(note)

    def take(self) -> list[CallId]:
        calls = []
        with contextlib.suppress(IndexError):  # Another thread took the last.
            while self._calls:
                calls.append(self._calls.popleft())
        return calls


async def deliver(send: Callable[[bool], Future[Any]], who: str) -> Any:
    """The reply to `send(first)`, which is called again whenever Ray loses a request or a reply.

    Raises:
        ActorLostError: The actor is dead.
        WorkerError: It lives, but Ray can't carry this call or its answer.
    """
    deadline, tries, pause = None, _TRIES, _FIRST_PAUSE
    while ray_connection.usable():  # With no connection, Ray would start a cluster of its own.
        errors = sys.modules["ray"].exceptions
        try:
            return await shielded(send(deadline is None))
        except errors.RayError as error:
            said = " ".join(line for line in str(error).splitlines() if not line.startswith("\t"))
            if isinstance(error, tuple(getattr(errors, name) for name in _DEATHS)):
                raise ActorLostError(_cause_of_death(error, said)) from None
            if not isinstance(error, errors.ActorUnavailableError):
                tries -= 1
            if not tries:
                raise WorkerError(f"Ray can't carry a call to {who}: {error}") from None
        deadline = deadline or Deadline("A call")
        deadline.allow(f"Ray to reach {who}. Ray says: {said}")
        await asyncio.sleep(pause)
        pause = min(2 * pause, _LONGEST_PAUSE)
    raise ActorLostError("Ray has been shut down.")


def _cause_of_death(error: object, said: str) -> str:
    if isinstance(error, sys.modules["ray"].exceptions.OutOfMemoryError):
        return (
            "Ray's memory monitor killed it, as its node was low on memory. Lower the buffer's "
            "capacity, use fewer actors there, or start the node with a higher "
            f"RAY_memory_usage_threshold. Ray says: {said[:500]}"
        )
    return f"Its process is gone. Ray says: {said}"

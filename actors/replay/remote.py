"""One way to reach the shards on a machine, be it this one or another.

An *operation* is a plain function of that machine's `Reader`. It is run in this process for the
shards here, and by a shard actor for those elsewhere, in one call for all of a machine's shards.
So a new kind of read or write is one function, with no case for where its rows are.
"""

import asyncio
import contextlib
import pickle
from abc import ABC, abstractmethod
from collections.abc import Awaitable, Callable, Mapping
from time import monotonic
from typing import Any, TypeVar, TypeVarTuple

from headrace.actors.replay.state import Reply, ShardCalls, ShardLocation, SharedState
from headrace.actors.runtime.failure import ActorLostError
from headrace.actors.runtime.runtime import Actor
from headrace.actors.transport.direct import Channel
from headrace.actors.transport.packing import unpack
from headrace.storage.errors import ClosedError
from headrace.storage.sample.reader import Reader
from headrace.storage.shm.mutex import BusyError
from headrace.storage.threads import in_thread

Args = TypeVarTuple("Args")
T = TypeVar("T")

_ANSWER = 5.0  # Seconds that another machine gets before it counts as absent.
_RETRY = 0.5  # Seconds until a machine whose shard actors are gone is tried again.


Operation = Callable[[Reader, *Args, bool], T]
"""Its last argument is `wait`. Without, it is quick or raises BusyError. With, it has a thread."""


class AbsentError(BusyError):
    """A machine's shards don't answer just now."""


class Node(ABC):
    """The shards on one machine."""

    shards: tuple[int, ...]

    @property
    def absent(self) -> bool:
        """Whether `fetch` would only fail."""
        return False

    @property
    def reason(self) -> str:
        """The end of "waited for", for whoever waits for this machine."""
        return f"shards {list(self.shards)} to answer."

    @abstractmethod
    async def run(self, operation: Operation[*Args, T], *args: *Args) -> T:
        """Raises BusyError if the operation should be tried again later."""

    async def fetch(self, operation: Operation[*Args, T], *args: *Args) -> T:
        """`run` for an operation that changes nothing, and so can be given up with AbsentError."""
        return await self.run(operation, *args)

    def landing(self, device: Any) -> Any:
        """Where the node should gather rows that are wanted on `device`."""
        return device


class LocalNode(Node):
    def __init__(self, reader: Reader) -> None:
        self.shards = tuple(reader.rings.by_shard)
        self._reader = reader

    async def run(self, operation: Operation[*Args, T], *args: *Args) -> T:
        with contextlib.suppress(BusyError):
            return operation(self._reader, *args, False)
        return await in_thread(lambda: operation(self._reader, *args, True))


class RemoteNode(Node):
    """Calls one of the machine's shard actors, and turns to the next when that one fails."""

    def __init__(self, places: Mapping[int, ShardLocation], state: SharedState, turn: int) -> None:
        self.shards, self.places = tuple(places), places
        self._state, self._turn = state, turn
        self._channels = {s: Channel(p.port, f"shard {s}") for s, p in places.items() if p.port}
        self._asked: dict[asyncio.Future[Reply], float] = {}  # When each open fetch began.
        self._retry_at = 0.0

    @property
    def absent(self) -> bool:
        now = monotonic()
        return (
            now < self._retry_at or now - min(self._asked.copy().values(), default=now) >= _ANSWER
        )

    def landing(self, device: Any) -> None:
        return None

    async def run(self, operation: Operation[*Args, T], *args: *Args) -> T:
        call = self._call(lambda _, actor: actor.call(ShardCalls.serve, operation, args))
        return self._result(await call)  # type: ignore[no-any-return]

    async def fetch(self, operation: Operation[*Args, T], *args: *Args) -> T:
        message = pickle.dumps((operation, args))

        async def ask(shard: int, actor: Actor[ShardCalls]) -> Reply:
            async def through_ray(message: bytes) -> Any:
                return unpack(*await actor.call(ShardCalls.serve_packed, message))

            channel = self._channels.get(shard)
            reply: Reply = await (
                channel.call(through_ray, message) if channel else through_ray(message)
            )
            return reply

        # The call outlasts a caller that gives up, and the node is absent until it is answered.
        call = asyncio.ensure_future(self._call(ask))
        self._asked[call] = monotonic()
        call.add_done_callback(self._answered)
        if not (await asyncio.wait([call], timeout=_ANSWER))[0]:
            raise AbsentError(self.reason)
        return self._result(call.result())  # type: ignore[no-any-return]

    def _answered(self, call: asyncio.Future[Reply]) -> None:
        del self._asked[call]
        if not call.cancelled():
            call.exception()  # Or asyncio would log it, if its caller has left.

    async def _call(self, ask: Callable[[int, Actor[ShardCalls]], Awaitable[Reply]]) -> Reply:
        for _ in self.shards:
            shard = self.shards[self._turn % len(self.shards)]
            if actor := self.places[shard].actor:
                with contextlib.suppress(ActorLostError, ClosedError):
                    return await ask(shard, actor)
            self._turn += 1
        self._retry_at = monotonic() + _RETRY
        raise AbsentError(self.reason)

    def _result(self, reply: Reply) -> Any:
        for shard, stamped in reply.statuses.items():
            self._state.mirror(shard, *stamped)
        if reply.busy is not None:
            raise BusyError(reply.busy)
        return reply.result

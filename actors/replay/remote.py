"""One way to reach the table on a machine, be it this one or another.

An *operation* is a function of that machine's `Table`, such as `Table.sample`. It is run in this
process for the shards here, and by a shard actor for those elsewhere, in one call for all of a
machine's shards. So a new kind of read or write needs no case for where its rows are.
"""

import asyncio
import pickle
from collections.abc import Awaitable, Callable, Mapping
from time import monotonic
from typing import Any, TypeVar, TypeVarTuple

from headrace.actors.replay.state import Reply, ShardCalls, ShardLocation, SharedState
from headrace.actors.runtime.failure import ActorLostError
from headrace.actors.runtime.runtime import Actor
from headrace.actors.transport.direct import Channel, unpack
from headrace.storage.errors import ClosedError, FinishedError
from headrace.storage.shm.mutex import BusyError
from headrace.storage.table import Table
from headrace.storage.threads import run_blocking

Args = TypeVarTuple("Args")
T = TypeVar("T")

_ANSWER = 5.0  # Seconds that another machine gets before it counts as absent.
_RETRY = 0.5  # Seconds until a machine whose shard actors are gone is tried again.


def to_answer(shards: object) -> str:
    """What is waited for while these shards are silent."""
    return f"shards {shards} to answer."


class LocalNode:
    """The shards on this machine."""

    local, absent = True, False

    def __init__(self, table: Table) -> None:
        self.shards, self._table = tuple(table.rings.by_shard), table

    def run(self, operation: Callable[[Table, *Args], T], *args: *Args) -> Awaitable[T]:
        return run_blocking(operation, self._table, *args)

    fetch = run


class RemoteNode:
    """The shards on another machine. It calls one of their actors, and the next if that fails."""

    local = False

    def __init__(self, places: Mapping[int, ShardLocation], state: SharedState, turn: int) -> None:
        self.shards, self.places = tuple(places), places
        self._state, self._turn = state, turn
        self._channels = {s: Channel(p.port, f"shard {s}") for s, p in places.items() if p.port}
        self._asked: dict[asyncio.Future[Reply | None], float] = {}  # When each open fetch began.
        self._retry_at = 0.0

    @property
    def absent(self) -> bool:
        """Whether its shards don't answer just now."""
        now = monotonic()
        oldest = min(self._asked.copy().values(), default=now)
        return now < self._retry_at or now - oldest >= _ANSWER

    async def run(self, operation: Callable[[Table, *Args], T], *args: *Args) -> T:
        """Wait for as long as the operation takes. Raises BusyError if no actor is there."""
        reply = await self._call(lambda _, actor: actor.call(ShardCalls.serve, operation, args))
        if reply is None:
            raise BusyError(to_answer(list(self.shards)))
        result: T = self._result(reply)
        return result

    async def fetch(self, operation: Callable[[Table, *Args], T], *args: *Args) -> T | None:
        """`run` for an operation that changes nothing. It gives None if the machine is absent."""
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
        await asyncio.wait([call], timeout=_ANSWER)
        reply = call.result() if call.done() else None
        return None if reply is None else self._result(reply)

    def _answered(self, call: asyncio.Future[Reply | None]) -> None:
        del self._asked[call]
        if not call.cancelled():
            call.exception()  # Or asyncio would log it, if its caller has left.

    async def _call(
        self, ask: Callable[[int, Actor[ShardCalls]], Awaitable[Reply]]
    ) -> Reply | None:
        for _ in self.shards:
            shard = self.shards[self._turn % len(self.shards)]
            if actor := self.places[shard].actor:
                try:
                    return await ask(shard, actor)
                except (ActorLostError, ClosedError) as error:
                    if isinstance(error, FinishedError):  # The actor is well, and refuses a write.
                        raise
            self._turn += 1
        self._retry_at = monotonic() + _RETRY
        return None

    def _result(self, reply: Reply) -> Any:
        for shard, stamped in reply.statuses.items():
            self._state.mirror(shard, *stamped)
        if reply.busy is not None:
            raise BusyError(reply.busy)
        return reply.result


Node = LocalNode | RemoteNode

"""The actors that stand for a pipeline where its driver can't."""

import asyncio
import contextlib
import itertools
from typing import Any

from headrace.actors.policy.weights import PAUSED, ROUNDS, Address, Fields, WeightStore
from headrace.actors.runtime.failure import Failure
from headrace.actors.runtime.named import Named
from headrace.actors.runtime.runtime import repeatable
from headrace.storage.schema import Array
from headrace.storage.threads import in_thread


class Relay:
    """Holds another machine's weight store, so that weights cross the network once a node."""

    async def open(self, fields: Fields) -> Address:
        self._store = WeightStore(fields)
        return self._store.address

    async def mirror(self, version: int, weights: dict[str, Array]) -> None:
        await in_thread(self._store.publish, weights, version, wait=True)

    async def linger(self) -> None:
        """Never returns. The call costs nothing while it waits, and fails when the relay dies."""
        await asyncio.Event().wait()

    async def switch(self, paused: int, rounds: int) -> None:
        self._store.set(PAUSED, paused)
        self._store.set(ROUNDS, rounds)


class Gateway(Named):
    """Carries a pipeline's name on its driver's machine, for programs that connect to it."""

    def __init__(self) -> None:
        self._store: WeightStore | None = None
        self._requests = asyncio.Queue[tuple[int, Any]]()
        self._replies: dict[int, asyncio.Future[Any]] = {}
        self._numbers = itertools.count()

    async def post(self, description: object, store: Address) -> None:
        self._store = self._store or WeightStore.open(store)
        self.description = description

    async def publish(self, weights: dict[str, Array]) -> int:
        assert self._store is not None
        return await in_thread(self._store.publish, weights, wait=True)

    @repeatable
    async def weights(self) -> dict[str, Array]:
        assert self._store is not None
        return (await in_thread(self._store.copy))[1]

    async def ask_driver(self, request: Any) -> Any:
        """The driver is no actor, so it fetches the request and brings the reply."""
        number = next(self._numbers)
        self._replies[number] = waiting = asyncio.get_running_loop().create_future()
        self._requests.put_nowait((number, request))
        if isinstance(reply := await waiting, Failure):
            raise reply.error()
        return reply

    async def next_request(self, wait: float) -> tuple[int, Any] | None:
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(wait):
                return await self._requests.get()
        return None

    async def reply(self, number: int, reply: Any) -> None:
        self._replies.pop(number).set_result(reply)

"""Carrying the weights to each other machine once, through a relay there.

Each relay is fed on its own, so one that is slow holds up no other's weights. A round begins on
those machines only when its weights are on all of them.
"""

import asyncio
from collections import defaultdict
from collections.abc import Awaitable, Callable, Collection
from typing import TypeVar

from headrace.actors.policy.relay import Relay
from headrace.actors.policy.weights import PAUSED, ROUNDS, VERSION, Address, WeightStore
from headrace.actors.runtime.deadline import answered
from headrace.actors.runtime.failure import Failure
from headrace.actors.runtime.runtime import Actor, Runtime
from headrace.control.supervisor import Supervisor, Worker
from headrace.storage.threads import in_thread, stop

T = TypeVar("T")

_SILENT = 30.0  # Seconds that a relay may take to answer, at most, beside the weights' transfer.
_SLOWEST_NETWORK = 10e6  # Bytes a second.


class WeightStores:
    """The driver's store, `own`, and its mirrors. `timeout` is the pipeline's `step_timeout`."""

    def __init__(
        self,
        runtime: Runtime,
        own: WeightStore,
        supervisor: Supervisor,
        timeout: float | None,
        on_loss: Callable[[], None],
    ) -> None:
        self.own, self.on_loss = own, on_loss
        self.relays: dict[str, RelayWorker] = {}
        nbytes = sum(field.nbytes for field in own.fields.values())
        self.limit = timeout and min(timeout, _SILENT) + nbytes / _SLOWEST_NETWORK
        self._runtime, self._supervisor = runtime, supervisor
        self._starting = defaultdict[str, asyncio.Lock](asyncio.Lock)

    async def on(self, node: str) -> Address:
        if node == self._runtime.here():
            return self.own.address
        async with self._starting[node]:
            if node not in self.relays:
                worker = RelayWorker(self, await self._runtime.spawn("relay", Relay, node=node))
                try:
                    await worker.open()
                except BaseException:
                    await worker.retire()
                    raise
                self.relays[node] = worker
                self._supervisor.add(worker)
            return self.relays[node].address

    async def keep_only(self, nodes: Collection[str]) -> None:
        await self._supervisor.remove(*map(self.relays.pop, self.relays.keys() - nodes))

    def serves(self, node: str, address: Address) -> bool:
        """Whether the store at `address` is still kept up to date."""
        relay = self.relays.get(node)
        return address is self.own.address or (relay is not None and relay.address is address)


class RelayWorker(Worker):
    """A relay that fails is dropped. The actors that used it then restart, and get a new one."""

    address: Address

    def __init__(self, stores: WeightStores, actor: Actor[Relay]) -> None:
        self._stores, self._own, self._actor = stores, stores.own, actor
        self._version, self._rounds = -1, 0
        self._switches: tuple[int, int] | None = None
        self._death = asyncio.ensure_future(actor.call(Relay.linger))

    async def open(self) -> None:
        self.address = await self._ask(self._actor.call(Relay.open, self._own.fields))
        await self._mirror()

    async def heartbeat(self) -> None:
        if self._death.done():
            self._death.result()
        mark = self._own.notifier.mark()
        await self._mirror()
        await self._own.notifier.wait(mark, 1.0)

    async def _mirror(self) -> None:
        words, peers = self._own.words.tolist(), self._stores.relays.values()
        if words[VERSION] != self._version:
            self._version, weights = await in_thread(self._own.copy, self._version)
            await self._ask(self._actor.call(Relay.mirror, self._version, weights))
        if words[ROUNDS] != self._rounds:
            self._rounds = words[ROUNDS]
            self._own.notifier.notify()  # The other relays may have been waiting for this one.
        switches = words[PAUSED], min(relay._rounds for relay in (self, *peers))
        if switches != self._switches:
            await self._ask(self._actor.call(Relay.switch, *switches))
            self._switches = switches

    async def _ask(self, call: Awaitable[T]) -> T:
        return await answered(call, str(self), "take the weights", self._stores.limit)

    def __str__(self) -> str:
        return f"the relay on node {self._actor.node[:8]}"

    def before_restart(self, failure: Failure, attempt: int) -> str:
        return str(self)

    async def retire(self) -> None:
        self.dropped = True
        self._actor.kill()
        if self._stores.relays.get(self._actor.node) is self:
            del self._stores.relays[self._actor.node]
            self._stores.on_loss()
        await stop(self._death)

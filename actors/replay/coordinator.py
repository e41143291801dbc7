"""The storage owner on the driver's machine.

It also fixes the schema, knows where the shards are, starts the other machines' storage owners, and
carries counters and statuses between them. It holds the buffer's weights, or its pipeline's.
"""

import asyncio
import contextlib
from collections.abc import Awaitable, Callable
from dataclasses import replace
from functools import partial
from typing import Any

from headrace.actors.policy.weights import (
    CLOSED,
    REPLACED,
    VERSION,
    Address,
    WeightFields,
    WeightServer,
    WeightStore,
)
from headrace.actors.replay import rate_limiter, state
from headrace.actors.replay.owner import StorageOwner, stamped_statuses
from headrace.actors.replay.state import (
    GENERATION_BITS,
    Config,
    Directory,
    ShardCalls,
    ShardLocation,
    Stamped,
)
from headrace.actors.runtime.failure import ActorLostError, Failure
from headrace.actors.runtime.runtime import Actor, Named, Runtime
from headrace.actors.transport.direct import Port
from headrace.storage.ring.ring import Status
from headrace.storage.schema import Array, Schema
from headrace.storage.threads import in_thread

SYNC_PERIOD = 0.02  # Seconds between exchanges with each other machine.
_SILENT = 3.0  # Seconds without an answer, after which a machine's shards count as empty.


class Coordinator(StorageOwner, Named, WeightServer):
    """`description` is for programs that connect by name."""

    def __init__(self, config: Config, node: str, runtime: Runtime, description: object) -> None:
        super().__init__(config, node)
        self.description = description
        self._runtime = runtime
        self._owners: dict[str, Actor[StorageOwner]] = {}
        self._totals: dict[Actor[StorageOwner], Array] = {}
        self._tasks: list[asyncio.Task[None]] = []
        self._changing = asyncio.Lock()
        self._callers = 0
        self._replacing = asyncio.Lock()
        self._weights_are_own = False  # Whether the buffer, and no pipeline, made its store.

    async def join(self, node: str) -> tuple[Actor[StorageOwner] | None, int]:
        """The storage owner on `node`, or None for this one, and a number for the caller."""
        self._callers += 1
        number = self._callers
        if node != self._node and node not in self._owners:
            async with self._changing:
                await self._start_owner(node)
        return self._owners.get(node), number

    async def _start_owner(self, node: str) -> None:
        if node == self._node or node in self._owners:
            return
        owner = await self._runtime.spawn(
            "owner",
            partial(StorageOwner, self._config, node),
            node=node,
            device=self._config.device,
        )
        await owner.call(StorageOwner.adopt, self._directory)
        await self._exchange(owner)
        self._owners[node] = owner
        self._tasks.append(asyncio.ensure_future(self._follow(owner)))

    async def place(self, shard: int, actor: Actor[ShardCalls], port: Port | None) -> None:
        """Note a shard's new actor. It gets its old ring if that is on its machine."""
        async with self._changing:
            await self._start_owner(actor.node)
            places = list(self._directory.places)
            old, statuses = places[shard], [status for status, _ in self._statuses().values()]
            first, lost = old.first_serial, old.restarts >= 0 and old.node != actor.node
            if lost:  # Past every serial so far, restored ones too, so that no id is used again.
                newest = max(first, *(int(status.head) for status in statuses))
                first = (newest >> GENERATION_BITS) + 1 << GENERATION_BITS
            places[shard] = ShardLocation(actor.node, first, actor, old.restarts + 1, port)
            await self._publish(replace(self._directory, places=tuple(places)))
            if lost:
                for name, word in state.ELSEWHERE.items():
                    self._state.words[word] += int(getattr(statuses[shard], name))
                self._state.mirror(shard, Status(tail=first, head=first), 0.0)

    async def fix_schema(self, schema: Schema) -> None:
        """Allocate the rings, unless an earlier write has."""
        async with self._changing:
            if self._directory.schema is None:
                await self._publish(replace(self._directory, schema=schema))

    async def _publish(self, directory: Directory) -> None:
        directory = replace(directory, epoch=directory.epoch + 1)
        try:
            await self.reserve(directory)
            await self._tell_others(lambda owner: owner.call(StorageOwner.reserve, directory))
        except Exception:
            self._reserved = {}
            await self._tell_others(lambda owner: owner.call(StorageOwner.reserve, self._directory))
            raise
        await self._tell_others(lambda owner: owner.call(StorageOwner.adopt, directory))
        await self.adopt(directory)
        await self.sync()

    async def _tell_others(self, call: Callable[[Actor[StorageOwner]], Awaitable[None]]) -> None:
        calls = map(call, self._owners.values())
        for result in await asyncio.gather(*calls, return_exceptions=True):
            if isinstance(result, BaseException) and not isinstance(result, ActorLostError):
                raise result

    async def add(self, word: int, amount: int) -> int:
        """Add to a counter, once every machine shows all that was written so far."""
        await self.sync()
        self._state.words[word] += amount
        value = self._state.words[word]
        self._state.notifier.notify()
        await self.sync()
        return value

    async def assign(self, values: dict[int, int]) -> None:
        """Set counters on every machine."""
        for word, value in values.items():
            self._state.words[word] = value
        self._state.notifier.notify()
        await self.sync()

    async def weights_address(self, first: WeightFields | None) -> Address | None:
        """The buffer's store. The first weights that are published make it."""
        async with self._replacing:
            if self._store is None and first is not None:
                newest = self._state.words[state.NEWEST_VERSION]  # A restore may have set it.
                store = await in_thread(WeightStore, first, after=newest)
                self._replace_store(store, own=True)
        return await super().weights_address(first)

    async def has_own_weights(self) -> bool:
        return self._weights_are_own

    async def share_weights(self, address: Address) -> bool:
        """Make a pipeline's store the buffer's. False if another running pipeline's is that."""
        async with self._replacing:
            if self._has_running_pipeline():
                return False
            self._replace_store(store := WeightStore.open(address), own=False)
        await self.set_newest_version(store.words[VERSION])
        return True

    async def restore_weights(self, version: int, fields: WeightFields, arrays: Any) -> None:
        """Go on from a checkpoint's version, and its weights if it has some."""
        async with self._replacing:
            if self._has_running_pipeline() or (self._store and not arrays):
                return
            if arrays:
                store = await in_thread(WeightStore, fields)
                await in_thread(store.publish, arrays, version)
                self._replace_store(store, own=True)
        await self.set_newest_version(version)

    def _has_running_pipeline(self) -> bool:
        return bool(self._store and not (self._weights_are_own or self._store.words[CLOSED]))

    def _replace_store(self, store: WeightStore, *, own: bool) -> None:
        if self._store:
            self._store.set(REPLACED, 1)
        self._store, self._weights_are_own, self._newest = store, own, None

    async def set_newest_version(self, version: int | None) -> None:
        """Tell every machine of this version, or with None, of the store's newest."""
        if version is None:
            version = self._store.words[VERSION] if self._store else -1
        self._state.words[state.NEWEST_VERSION] = version
        self._state.notifier.notify()
        await self.sync()

    async def sync(self) -> None:
        """Bring all machines up to date: one round to hear from each, and one to tell them."""
        for _ in range(2 if self._owners else 0):
            calls = [asyncio.wait_for(self._exchange(k), _SILENT) for k in self._owners.values()]
            await asyncio.gather(*calls, return_exceptions=True)

    def _statuses(self) -> Stamped:
        shards = range(self._config.spec.shards)
        heard = {shard: (self._state.status(shard), self._state.stamp(shard)) for shard in shards}
        return heard | stamped_statuses(self._rings)

    async def _exchange(self, owner: Actor[StorageOwner]) -> None:
        shared, limiter = self._state, self._state.limiter
        totals = [limiter.own, *(t for other, t in self._totals.items() if other is not owner)]
        flags, self._totals[owner], statuses = await owner.call(
            StorageOwner.exchange,
            {word: shared.words[word] for word in state.COUNTERS},
            shared.flags,
            shared.ending,
            rate_limiter.combined(totals),
            self._statuses(),
        )
        shared.merge_flags(flags)
        limiter.others[:] = rate_limiter.combined(list(self._totals.values()))
        for shard, stamped in statuses.items():
            shared.mirror(shard, *stamped)
        shared.notifier.notify()

    async def _follow(self, owner: Actor[StorageOwner]) -> None:
        with contextlib.suppress(ActorLostError):
            while True:
                await asyncio.sleep(SYNC_PERIOD)
                try:
                    await asyncio.wait_for(self._exchange(owner), _SILENT)
                except TimeoutError:
                    self._blank(owner.node)
        owner.kill()  # If it was only cut off, its shards must not go on writing to it.
        self._blank(owner.node)
        del self._owners[owner.node]
        async with self._changing:
            places = tuple(
                replace(place, node="", actor=None) if place.node == owner.node else place
                for place in self._directory.places
            )
            await self._publish(replace(self._directory, places=places))

    def _blank(self, node: str) -> None:
        for shard, place in enumerate(self._directory.places):
            if place.node == node:
                status = self._state.status(shard)._replace(size=0, mass=0, least=0, nbytes=0)
                self._state.mirror(shard, status, self._state.stamp(shard))
        self._state.notifier.notify()

    async def close(self, ending: Failure) -> None:
        for task in self._tasks:
            task.cancel()
        await super().close(ending)
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(_SILENT):
                await self._tell_others(lambda owner: owner.call(StorageOwner.close, ending))
        for owner in self._owners.values():
            owner.kill()

"""Where collectors' rollouts go: to a buffer's shards, or to the learner's `rollouts()`."""

import asyncio
import contextlib
import threading
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, NamedTuple

from headrace.actors.replay import state
from headrace.actors.replay.client import Client
from headrace.actors.replay.directory import ShardCalls
from headrace.actors.runtime.deadline import Deadline
from headrace.actors.runtime.failure import ActorLostError
from headrace.actors.transport.queue import Inlet, Slot, Source
from headrace.control import placement
from headrace.control.shards import check_keeper
from headrace.storage.errors import ClosedError
from headrace.storage.schema import Schema, check_fits
from headrace.storage.threads import in_thread
from headrace.storage.write import bookkeeping

if TYPE_CHECKING:
    from tensordict import TensorDictBase


class Feed(ABC):
    """The consumer of a pipeline's rollouts. Collectors are numbered as in `placed`."""

    placed: Sequence[tuple[str, int]]  # Each collector's node and number of envs.

    @abstractmethod
    async def new_writers(self, count: int) -> range:
        """Numbers that no collector of this consumer has had."""

    @abstractmethod
    async def connect(self, collector: int, writer: int, source: Source) -> int:
        """Take rollouts from `source`, in place of any before. Returns the steps taken so far."""

    def check(self) -> None:  # noqa: B027
        """Raise if the consumer has failed for good."""

    async def follow(self, collector: int) -> None:  # noqa: B027
        """Connect the collector again if its consumer was replaced."""

    async def expect(self, schema: Schema) -> None:  # noqa: B027
        """Raise now if rows like these will be refused."""

    @abstractmethod
    async def close(self) -> None: ...


class _Route(NamedTuple):
    """Where a collector's rollouts go: to the actor that `shard` had after so many `restarts`."""

    writer: int
    source: Source
    shard: int
    restarts: int


class BufferFeed(Feed):
    def __init__(self, client: Client) -> None:
        self._client = client
        self._routes: dict[int, _Route] = {}

    async def new_writers(self, count: int) -> range:
        last = await self._client.add(state.WRITERS, count)
        return range(last - count + 1, last + 1)

    async def connect(self, collector: int, writer: int, source: Source) -> int:
        client, deadline = self._client, Deadline(f"Collector {collector}")
        while True:
            await client.refresh()
            client.check()
            places = client.directory.places
            env_shards = placement.env_shards(self.placed, [place.node for place in places])
            own = env_shards[collector] if env_shards else None
            choices = own or [collector % len(places)]
            shard = max(
                choices, key=lambda s: (places[s].node == source.actor.node, choices.count(s))
            )
            reason = f"shard {shard} to answer, or to restart."
            with contextlib.suppress(ActorLostError, ClosedError):
                if (before := self._routes.get(collector)) and before.shard != shard:
                    await deadline.wait(self._unfeed(collector), reason)
                if actor := places[shard].actor:
                    call = actor.call(ShardCalls.feed, writer, source, own)
                    position = await deadline.wait(call, reason)
                    self._routes[collector] = _Route(writer, source, shard, places[shard].restarts)
                    return position
            await asyncio.sleep(min(0.1, deadline.allow(reason)))

    def check(self) -> None:
        check_keeper(self._client)
        self._client.check()

    async def follow(self, collector: int) -> None:
        route = self._routes[collector]
        await self._client.refresh()
        if self._client.directory.places[route.shard].restarts != route.restarts:
            await self.connect(collector, route.writer, route.source)

    async def expect(self, schema: Schema) -> None:
        config = self._client.config
        schema = bookkeeping.storable(schema, config.spec.alpha, config.store_keys)
        check_fits(schema, (await self._client.with_schema(schema)).schema)

    async def _unfeed(self, collector: int) -> None:
        route = self._routes[collector]
        if actor := self._client.directory.places[route.shard].actor:
            with contextlib.suppress(ActorLostError):
                await actor.call(ShardCalls.unfeed, route.writer)

    async def close(self) -> None:
        calls = asyncio.gather(*map(self._unfeed, self._routes), return_exceptions=True)
        with contextlib.suppress(TimeoutError):
            await asyncio.wait_for(calls, 2)


class LearnerFeed(Feed):
    """Holds rollouts for `take`, which any thread may call. `in_rounds` joins one from each."""

    def __init__(
        self, node: str, arrived: Callable[[], None], writers: int, *, in_rounds: bool
    ) -> None:
        self.positions: dict[int, int] = {}
        self.taken = 0
        self._node, self._arrived, self._in_rounds = node, arrived, in_rounds
        self._loop = asyncio.get_running_loop()
        self._inlets: dict[int, Inlet] = {}
        self._lent: list[tuple[Inlet, Slot]] = []
        self._lock = threading.Lock()
        self.writers = writers

    async def new_writers(self, count: int) -> range:
        self.writers += count
        return range(self.writers - count + 1, self.writers + 1)

    async def connect(self, collector: int, writer: int, source: Source) -> int:
        inlet = source.connect(self._node)
        inlet.arrived = self._arrived
        with self._lock:
            if old := self._inlets.get(collector):
                old.close()
            self._inlets[collector] = inlet
            return self.positions.setdefault(collector, 0)

    def give_back(self) -> None:
        """End the loan of the last lazy rollout."""
        with self._lock:
            lent, self._lent = self._lent, []
        for inlet, item in lent:
            self._loop.call_soon_threadsafe(inlet.release, item)

    async def take(self, *, lazy: bool) -> "TensorDictBase | None":
        """The next rollout, or None if there is none yet. A cancelled call has taken nothing."""
        from headrace.control import rollouts  # Late, for the reason in `import_tensordict`.

        while True:
            with self._lock:
                if not (chosen := self._next()):
                    return None
                taken, items = self.taken, [inlet.items[0] for inlet in chosen.values()]
                empty = any(0 in item.shape for item in items)  # No lazy stack has no members.
                form = rollouts.lent if lazy and not empty else rollouts.copied
                if rollouts.quick(items, lazy):
                    rollout: TensorDictBase = form(items)
                    self._lend(chosen)
                    break
            rollout = await in_thread(form, items)
            with self._lock:  # Another caller may have taken them, or a collector been replaced.
                if taken == self.taken and chosen.items() <= self._inlets.items():
                    self._lend(chosen)
                    break
        if not lazy:
            self.give_back()
        return rollout

    def _next(self) -> dict[int, Inlet]:
        """The collectors whose first slots make the next rollout."""
        ready = [index for index, inlet in sorted(self._inlets.items()) if inlet.items]
        if not ready or (self._in_rounds and len(ready) < len(self._inlets)):
            return {}
        chosen = ready if self._in_rounds else [min(ready, key=self.positions.__getitem__)]
        return {index: self._inlets[index] for index in chosen}

    def _lend(self, chosen: dict[int, Inlet]) -> None:
        for index, inlet in chosen.items():
            self._lent.append((inlet, item := inlet.items.popleft()))
            self.positions[index] = item.note.position
        self.taken += 1

    async def close(self) -> None:
        with self._lock:
            for inlet in self._inlets.values():
                inlet.close()
            self._inlets, self._lent = {}, []

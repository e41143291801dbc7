"""Where collectors' rollouts go: to a buffer's shards, or to the learner's `rollouts()`."""

import asyncio
import contextlib
import threading
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from typing import Any

from headrace.actors.replay import state
from headrace.actors.replay.client import Link
from headrace.actors.runtime.deadline import Deadline
from headrace.actors.runtime.failure import ActorLostError
from headrace.actors.transport.queue import Inlet, Slot, Source
from headrace.control import placement
from headrace.storage.schema import PRIORITY, Schema, check_fits, narrow
from headrace.storage.write import bookkeeping


class Feed(ABC):
    """The consumer of a pipeline's rollouts. Collectors are numbered as in `placed`."""

    placed: Sequence[tuple[str, int]]  # Each collector's node and number of envs.

    @abstractmethod
    async def new_streams(self, count: int) -> range:
        """Numbers that no collector of this consumer has had."""

    @abstractmethod
    async def connect(self, collector: int, stream: int, source: Source) -> int:
        """Take rollouts from `source`, in place of any before. Returns the steps taken so far."""

    def check(self) -> None:  # noqa: B027
        """Raise if the consumer has failed for good."""

    async def follow(self, collector: int) -> None:  # noqa: B027
        """Connect the collector again if its consumer was replaced."""

    async def expect(self, schema: Schema) -> None:  # noqa: B027
        """Raise now if rows like these will be refused."""

    @abstractmethod
    async def close(self) -> None: ...


class BufferFeed(Feed):
    def __init__(self, link: Link) -> None:
        self._link = link
        self._routes: dict[int, tuple[int, Source, int, int]] = {}

    async def new_streams(self, count: int) -> range:
        last = await self._link.ask(self._link.home, "add", state.STREAMS, count)
        return range(last - count + 1, last + 1)

    async def connect(self, collector: int, stream: int, source: Source) -> int:
        link, deadline = self._link, Deadline(f"Collector {collector}")
        while True:
            await link.refresh()
            link.check()
            places = link.directory.places
            lanes = placement.lanes(self.placed, [place.node for place in places])
            own = lanes[collector] if lanes else None
            choices = own or [collector % len(places)]
            shard = max(
                choices, key=lambda s: (places[s].node == source.actor.node, choices.count(s))
            )
            with contextlib.suppress(ActorLostError):
                if (before := self._routes.get(collector)) and before[2] != shard:
                    await self._unfeed(collector)
                if actor := places[shard].actor:
                    position: int = await actor.call("feed", stream, source, own)
                    self._routes[collector] = stream, source, shard, places[shard].restarts
                    return position
            await asyncio.sleep(min(0.1, deadline.allow(f"shard {shard} to restart.")))

    def check(self) -> None:
        self._link.check()

    async def follow(self, collector: int) -> None:
        stream, source, shard, restarts = self._routes[collector]
        await self._link.refresh()
        self._link.check()
        if self._link.directory.places[shard].restarts != restarts:
            await self.connect(collector, stream, source)

    async def expect(self, schema: Schema) -> None:
        config = self._link.config
        if config.spec.alpha is not None:
            schema = {key: field for key, field in schema.items() if key != PRIORITY}
        schema = narrow(schema, config.store_keys)
        bookkeeping.check_unreserved(schema, config.spec.alpha)
        check_fits(schema, (await self._link.with_schema(schema)).layout.schema)

    async def _unfeed(self, collector: int) -> None:
        stream, _, shard, _ = self._routes.pop(collector)
        if actor := self._link.directory.places[shard].actor:
            await actor.call("unfeed", stream)

    async def close(self) -> None:
        calls = asyncio.gather(*map(self._unfeed, list(self._routes)), return_exceptions=True)
        with contextlib.suppress(TimeoutError):
            await asyncio.wait_for(calls, 2)


class LearnerFeed(Feed):
    """Holds rollouts for `take`, which any thread may call. `in_rounds` joins one from each."""

    def __init__(self, node: str, arrived: Callable[[], None], *, in_rounds: bool) -> None:
        self.positions: dict[int, int] = {}
        self.taken = 0
        self._node, self._arrived, self._in_rounds = node, arrived, in_rounds
        self._loop = asyncio.get_running_loop()
        self._inlets: dict[int, Inlet] = {}
        self._lent: list[tuple[Inlet, Slot]] = []
        self._lock = threading.Lock()
        self.streams = 0

    async def new_streams(self, count: int) -> range:
        self.streams += count
        return range(self.streams - count + 1, self.streams + 1)

    async def connect(self, collector: int, stream: int, source: Source) -> int:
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

    def take(self, *, lazy: bool) -> Any:
        """The next rollout, or None if there is none yet."""
        from headrace.control import rollouts  # Late, for the reason in `import_tensordict`.

        with self._lock:
            ready = [index for index, inlet in sorted(self._inlets.items()) if inlet.items]
            if not ready or (self._in_rounds and len(ready) < len(self._inlets)):
                return None
            chosen = ready if self._in_rounds else [min(ready, key=self.positions.__getitem__)]
            items = [self._inlets[index].items[0] for index in chosen]
            empty = any(0 in item.shape for item in items)  # No lazy stack has no members.
            rollout = rollouts.lent(items) if lazy and not empty else rollouts.copied(items)
            for index, item in zip(chosen, items, strict=True):
                self.positions[index] = item.note.position
                self._lent.append((self._inlets[index], self._inlets[index].items.popleft()))
            self.taken += 1
        if not lazy:
            self.give_back()
        return rollout

    async def close(self) -> None:
        with self._lock:
            for inlet in self._inlets.values():
                inlet.close()
            self._inlets, self._lent = {}, []

"""The actor that holds a buffer's memory on one machine, so that it outlives any shard.

The keeper on the owner's machine is the *home*. It fixes the schema, knows where the shards are,
starts the other machines' keepers, and carries counters between all boards.
"""

import asyncio
import contextlib
import functools
import time
from collections.abc import Collection
from dataclasses import dataclass, replace
from typing import Any

from headrace.actors.replay import rate_limiter, state
from headrace.actors.replay.state import Board, Config
from headrace.actors.runtime.failure import ActorLostError, Failure
from headrace.actors.runtime.runtime import Actor, Runtime
from headrace.actors.transport.direct import Port
from headrace.storage import allocation
from headrace.storage.allocation import RingHandle
from headrace.storage.ring.layout import Layout
from headrace.storage.ring.ring import Ring, Status
from headrace.storage.schema import Array, Schema
from headrace.storage.shm.memory import Handle
from headrace.storage.threads import in_thread

SYNC_PERIOD = 0.02  # Seconds between exchanges with each other machine.
_SILENT = 3.0  # Seconds without an answer, after which a machine's shards count as empty.

Stamped = dict[int, tuple[Status, float]]


@dataclass(frozen=True)
class Place:
    """Where a shard is. `generation` grows when its rows are lost."""

    node: str = ""
    generation: int = -1
    actor: Actor | None = None
    restarts: int = -1
    port: Port | None = None


@dataclass(frozen=True)
class Directory:
    epoch: int
    schema: Schema | None
    places: tuple[Place, ...]


class Keeper:
    """Holds the board and the rings of one machine."""

    def __init__(self, config: Config, node: str) -> None:
        self._config, self._node = config, node
        self._board = Board(config)
        self._directory = Directory(0, None, (Place(),) * config.spec.shards)
        self._rings: dict[int, Ring] = {}
        self._reserved: dict[int, Ring] = {}

    async def board(self) -> Handle:
        return self._board.segment.handle

    async def directory(
        self, pid: int, opened: Collection[int]
    ) -> tuple[Directory, dict[int, RingHandle]]:
        """The directory, and handles to the rings here that process `pid` hasn't opened."""
        new = {s: ring for s, ring in self._rings.items() if s not in opened}
        return self._directory, {s: allocation.share_ring(ring, pid) for s, ring in new.items()}

    async def reserve(self, directory: Directory) -> None:
        """Allocate the rings that `directory` adds here. Nobody sees them until `adopt`."""
        self._reserved = {}
        if directory.schema is not None:
            self._reserved = await in_thread(self._allocate, directory, directory.schema)

    def _allocate(self, directory: Directory, schema: Schema) -> dict[int, Ring]:
        layout, places = Layout(self._config.spec, schema), directory.places
        new = [s for s, p in enumerate(places) if p.node == self._node and s not in self._rings]
        allocation.check_room_for(layout, new)
        firsts = {shard: places[shard].generation << state.GENERATION_BITS for shard in new}
        return {shard: allocation.create_ring(layout, shard, firsts[shard]) for shard in new}

    async def adopt(self, directory: Directory) -> None:
        rings = self._rings | self._reserved
        self._rings = {s: r for s, r in rings.items() if directory.places[s].node == self._node}
        self._directory, self._reserved = directory, {}
        self._board.words[state.EPOCH] = directory.epoch
        self._board.notifier.notify()

    async def exchange(
        self, words: list[int], ending: Failure | None, others: Array, statuses: Stamped
    ) -> tuple[Array, Stamped]:
        """Take the home's news, and answer with this machine's."""
        for shard, stamped in statuses.items():
            self._board.mirror(shard, *stamped)
        self._board.ledger.others[:] = others
        for word in (state.FEEDERS, state.FINISHED, state.INSERTED_ELSEWHERE):
            self._board.words[word] = words[word]
        if ending:
            self._board.end(ending)
        self._board.notifier.notify()
        return self._board.ledger.own.copy(), self._own_statuses()

    def _own_statuses(self) -> Stamped:
        return {shard: (ring.status(), time.monotonic()) for shard, ring in self._rings.items()}

    async def close(self, ending: Failure) -> None:
        self._board.end(ending)
        for ring in self._rings.values():
            if ring.data is not None:
                ring.data.remove_file()
        self._rings, self._reserved = {}, {}


class Home(Keeper):
    """The keeper on the owner's machine. `about` is handed to programs that connect by name."""

    def __init__(self, config: Config, node: str, runtime: Runtime, about: Any) -> None:
        super().__init__(config, node)
        self._runtime, self._about = runtime, about
        self._keepers: dict[str, Actor] = {}
        self._ledgers: dict[Actor, Array] = {}
        self._tasks: list[asyncio.Task[None]] = []
        self._changing = asyncio.Lock()
        self._callers = 0

    async def describe(self) -> tuple[str, Any]:
        return "buffer", self._about

    async def join(self, node: str) -> tuple[Actor | None, int]:
        """The keeper on `node`, or None for this one, and a number for the caller."""
        self._callers += 1
        number = self._callers
        if node != self._node and node not in self._keepers:
            async with self._changing:
                await self._start_keeper(node)
        return self._keepers.get(node), number

    async def _start_keeper(self, node: str) -> None:
        if node == self._node or node in self._keepers:
            return
        device = gpu_of(self._config)
        keeper = await self._runtime.spawn(
            "keeper", functools.partial(Keeper, self._config, node), node=node, device=device
        )
        await keeper.call("adopt", self._directory)
        await self._exchange(keeper)
        self._keepers[node] = keeper
        self._tasks.append(asyncio.ensure_future(self._follow(keeper)))

    async def place(self, shard: int, actor: Actor, port: Port | None) -> None:
        """Note a shard's new actor. It gets its old ring if that is on its machine."""
        async with self._changing:
            await self._start_keeper(actor.node)
            old, places = self._directory.places[shard], list(self._directory.places)
            generation = old.generation + (old.node != actor.node)
            places[shard] = Place(actor.node, generation, actor, old.restarts + 1, port)
            inserted = self._statuses()[shard][0].inserted
            await self._publish(replace(self._directory, places=tuple(places)))
            if old.node != actor.node:
                self._board.words[state.INSERTED_ELSEWHERE] += int(inserted)
                first = generation << state.GENERATION_BITS
                self._board.mirror(shard, Status(tail=first, head=first), 0.0)

    async def fix_schema(self, schema: Schema) -> None:
        """Allocate the rings, unless an earlier write has."""
        async with self._changing:
            if self._directory.schema is None:
                await self._publish(replace(self._directory, schema=schema))

    async def _publish(self, directory: Directory) -> None:
        directory = replace(directory, epoch=directory.epoch + 1)
        try:
            await self.reserve(directory)
            await self._tell_others("reserve", directory)
        except Exception:
            self._reserved = {}
            await self._tell_others("reserve", self._directory)
            raise
        await self._tell_others("adopt", directory)
        await self.adopt(directory)
        await self.sync()

    async def _tell_others(self, method: str, *args: Any) -> None:
        calls = [keeper.call(method, *args) for keeper in self._keepers.values()]
        for result in await asyncio.gather(*calls, return_exceptions=True):
            if isinstance(result, BaseException) and not isinstance(result, ActorLostError):
                raise result

    async def add(self, word: int, amount: int) -> int:
        """Add to a word of the board, once it shows all that was written so far."""
        await self.sync()
        self._board.words[word] += amount
        value = self._board.words[word]
        self._board.notifier.notify()
        await self.sync()
        return value

    async def end(self, failure: Failure) -> None:
        self._board.end(failure)
        await self.sync()

    async def sync(self) -> None:
        """Bring all boards up to date: one round to hear every machine, one to tell them."""
        for _ in range(2 if self._keepers else 0):
            calls = [asyncio.wait_for(self._exchange(k), _SILENT) for k in self._keepers.values()]
            await asyncio.gather(*calls, return_exceptions=True)

    def _statuses(self) -> Stamped:
        shards = range(self._config.spec.shards)
        return {
            s: (self._board.status(s), self._board.stamp(s)) for s in shards
        } | self._own_statuses()

    async def _exchange(self, keeper: Actor) -> None:
        own = self._board.ledger
        others = rate_limiter.combined(
            [own.own, *(v for k, v in self._ledgers.items() if k is not keeper)]
        )
        news = self._board.words.tolist(), self._board.ending, others, self._statuses()
        self._ledgers[keeper], statuses = await keeper.call("exchange", *news)
        own.others[:] = rate_limiter.combined(list(self._ledgers.values()))
        for shard, stamped in statuses.items():
            self._board.mirror(shard, *stamped)
        self._board.notifier.notify()

    async def _follow(self, keeper: Actor) -> None:
        with contextlib.suppress(ActorLostError):
            while True:
                await asyncio.sleep(SYNC_PERIOD)
                try:
                    await asyncio.wait_for(self._exchange(keeper), _SILENT)
                except TimeoutError:
                    self._blank(keeper.node)
        keeper.kill()  # If it was only cut off, its shards must not go on writing to it.
        self._blank(keeper.node)
        del self._keepers[keeper.node]
        async with self._changing:
            places = self._directory.places
            lost = tuple(
                replace(p, node="", actor=None) if p.node == keeper.node else p for p in places
            )
            await self._publish(replace(self._directory, places=lost))

    def _blank(self, node: str) -> None:
        for shard, place in enumerate(self._directory.places):
            if place.node == node:
                status = self._board.status(shard)._replace(size=0, mass=0, least=0, nbytes=0)
                self._board.mirror(shard, status, self._board.stamp(shard))
        self._board.notifier.notify()

    async def close(self, ending: Failure) -> None:
        for task in self._tasks:
            task.cancel()
        await super().close(ending)
        with contextlib.suppress(TimeoutError):
            await asyncio.wait_for(self._tell_others("close", ending), _SILENT)
        for keeper in self._keepers.values():
            keeper.kill()


def gpu_of(config: Config) -> str:
    """The device that a buffer's keepers need a share of."""
    return next((device for device in config.spec.devices if device != "cpu"), "cpu")

"""One process's connection to a buffer: the board, the rings on its machine, and the directory."""

import asyncio
import functools
import os
import pickle
import random
import time
from collections.abc import Callable
from typing import Any

from headrace.actors.replay import state
from headrace.actors.replay.keeper import Directory, Place
from headrace.actors.replay.state import Board, Config
from headrace.actors.runtime.deadline import Deadline
from headrace.actors.runtime.failure import ActorLostError, Failure
from headrace.actors.runtime.runtime import Actor
from headrace.actors.transport.direct import Channel
from headrace.actors.transport.packing import unpack
from headrace.storage import allocation
from headrace.storage.allocation import RingHandle
from headrace.storage.errors import ClosedError
from headrace.storage.ring.layout import Layout
from headrace.storage.ring.ring import Ring, Status
from headrace.storage.sample.reader import Reader
from headrace.storage.schema import Schema
from headrace.storage.shm.memory import Segment
from headrace.storage.threads import in_thread

_GONE = Failure(ClosedError, "The buffer is gone: its program has ended, or its keeper died.")


class Link:
    """Make one with `attach`. It can be used from any thread or loop."""

    def __init__(
        self, config: Config, home: Actor, keeper: Actor, segment: Segment, seeds: random.Random
    ) -> None:
        self.config, self.home, self.seeds = config, home, seeds
        self.board = Board(config, segment)
        self.directory = Directory(-1, None, (Place(),) * config.spec.shards)
        self.reader: Reader | None = None
        self.rings: dict[int, Ring] = {}
        self.remote: list[int] = []
        self._keeper = keeper
        self._lines: dict[int, Channel] = {}
        self._ending: Failure | None = None
        self._looked = time.monotonic()

    @classmethod
    async def attach(
        cls, config: Config, home: Actor, node: str, seed: int | None, *, own: bool = False
    ) -> "Link":
        """Connect from `node`. Only the owner's stream of random numbers is the seed's own."""
        try:
            keeper, number = await home.call("join", node)
            keeper = keeper or home
            segment = Segment.open(await keeper.call("board"))
        except ConnectionError:
            raise _GONE.error() from None
        seeds = random.Random(seed if seed is None or own else f"{seed}/{number}")
        link = cls(config, home, keeper, segment, seeds)
        await link.refresh()
        return link

    @property
    def current(self) -> bool:
        """Whether the buffer is open and this link knows its directory."""
        words = self.board.words
        return words[state.EPOCH] == self.directory.epoch and not (
            words[state.ENDED] or self._ending
        )

    def check(self) -> None:
        """Raise if the buffer has closed or failed."""
        if ending := self._look():
            raise ending.error()

    def check_open(self) -> None:
        """Raise if the buffer has closed. One whose pipeline failed can still be saved."""
        if (ending := self._look()) and self._ending:
            raise ending.error()

    def _look(self) -> Failure | None:
        ending = self._ending or self.board.ending
        if ending and ending.kind == ClosedError and not self._ending:
            self.detach(ending)
        elif (now := time.monotonic()) - self._looked > 0.25:
            self._looked = now
            if not self._ending and not self.board.segment.handle.alive():
                self.detach(ending := ending or _GONE)
        return ending

    def detach(self, ending: Failure) -> None:
        """Drop the rings. Calls that are under way keep them mapped until they return."""
        self._ending, self.reader, self.rings, self._lines = ending, None, {}, {}
        self.board.notifier.notify()

    async def ask(self, actor: Actor, method: str, *args: Any) -> Any:
        """Call a keeper. If it is gone, raise why the buffer ended."""
        try:
            return await actor.call(method, *args)
        except ActorLostError:
            raise (self._ending or self.board.ending or _GONE).error() from None

    async def refresh(self) -> None:
        """Raise if the buffer has closed, and follow any change of the directory."""
        self.check_open()
        while self.board.words[state.EPOCH] > self.directory.epoch:
            directory, handles = await self.ask(
                self._keeper, "directory", os.getpid(), set(self.rings)
            )
            try:
                reader = await in_thread(self._open, directory, handles)
            except ConnectionError:
                raise (self.board.ending or _GONE).error() from None
            self.check_open()
            if directory.epoch > self.directory.epoch:
                if reader and not (self.reader and reader.rings.keys() == self.rings.keys()):
                    self.reader, self.rings = reader, reader.rings
                self.remote = [s for s in range(len(directory.places)) if s not in self.rings]
                self.directory = directory

    def _open(self, directory: Directory, handles: dict[int, RingHandle]) -> Reader | None:
        if directory.schema is None:
            return None
        layout = self.reader.layout if self.reader else Layout(self.config.spec, directory.schema)
        rings = {s: allocation.open_ring(layout, s, handle) for s, handle in handles.items()}
        here = self._keeper.node
        kept = {s: ring for s, ring in self.rings.items() if directory.places[s].node == here}
        return Reader(layout, rings | kept, self.seeds)

    async def with_schema(self, schema: Schema) -> Reader:
        """The reader, once the buffer has a schema. If it has none yet, this one becomes it."""
        await self.refresh()
        if self.reader is None:
            await self.ask(self.home, "fix_schema", schema)
            await self.refresh()
        if self.reader is None:
            raise ClosedError("The buffer is closed.")
        return self.reader

    def statuses(self) -> list[Status]:
        rings, shards = self.rings, range(self.config.spec.shards)
        return [rings[s].status() if s in rings else self.board.status(s) for s in shards]

    def size(self) -> int:
        size = sum([ring.size for ring in self.rings.values()])
        return size + sum([int(self.board.status(shard).size) for shard in self.remote])

    async def sync(self) -> None:
        """Bring the board up to date with the other machines, if there are any."""
        await self.refresh()
        if self.remote or self._keeper is not self.home:
            await self.ask(self.home, "sync")

    async def call_shard(self, shard: int, method: str, *args: Any) -> Any:
        """Call a shard once, and note the status that it sends along."""
        place = self.directory.places[shard]
        if place.actor is None:
            raise ActorLostError(f"Shard {shard} is being placed again.")
        if method not in ("draw", "read"):  # With no deadline, it needs Ray to notice a lost node.
            call = place.actor.call("serve", method, *args)
        elif place.port is None:
            call = _through_ray(place.actor, method, *args)
        else:
            if (line := self._lines.get(shard)) is None or line.port != place.port:
                line = self._lines[shard] = Channel(place.port, f"shard {shard}")
            call = line.call(functools.partial(_through_ray, place.actor), method, *args)
        result, status, stamp = await call
        self.board.mirror(shard, status, stamp)
        return result

    async def on_shard(
        self, shard: int, local: Callable[[Ring], Any], method: str, *args: Any
    ) -> Any:
        """Run `local` in a thread if the ring is here, else call the shard until it answers."""
        deadline = Deadline("A call to the buffer")
        while True:
            await self.refresh()
            if ring := self.rings.get(shard):
                return await in_thread(local, ring)
            call = asyncio.ensure_future(self.call_shard(shard, method, *args))
            try:
                while not call.done():
                    await asyncio.wait([call], timeout=deadline.allow(f"shard {shard} to answer."))
                    self.check_open()
                return call.result()
            except (ActorLostError, ClosedError):
                await asyncio.sleep(min(0.1, deadline.allow(f"shard {shard} to restart.")))
            finally:
                call.cancel()


async def _through_ray(shard: Actor, *args: Any) -> Any:
    return unpack(*await shard.call("serve_packed", pickle.dumps(args)))

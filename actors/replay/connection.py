"""One process's connection to a buffer: its shared state, its directory, and its shards.

Every wait for rows, room, a lock or another machine goes through `retry`.
"""

import asyncio
import itertools
import os
import random
import time
from collections.abc import Awaitable, Callable, Coroutine, Mapping
from concurrent.futures import Future
from typing import Any, Self, TypeVar, TypeVarTuple

from headrace.actors.replay import state
from headrace.actors.replay.coordinator import Coordinator
from headrace.actors.replay.owner import StorageOwner
from headrace.actors.replay.remote import LocalNode, Node, RemoteNode, to_answer
from headrace.actors.replay.state import Config, Directory, ShardLocation, SharedState
from headrace.actors.runtime.deadline import Deadline
from headrace.actors.runtime.failure import ActorLostError, Failure
from headrace.actors.runtime.runtime import Actor
from headrace.storage import allocation
from headrace.storage.allocation import RingHandle
from headrace.storage.bookkeeping import check_versioned
from headrace.storage.errors import ClosedError, OptionError
from headrace.storage.ring.layout import Layout
from headrace.storage.ring.ring import Ring, Status
from headrace.storage.sample.samplers import Sampler
from headrace.storage.schema import Schema
from headrace.storage.shm.memory import Segment
from headrace.storage.shm.mutex import BusyError
from headrace.storage.table import Table
from headrace.storage.threads import (
    WouldBlockError,
    background,
    finish_all,
    in_thread,
    may_block,
    settled,
    try_on_loop,
)

A = TypeVar("A")
T = TypeVar("T")
Args = TypeVarTuple("Args")

CLOSED = Failure(ClosedError, "The buffer is closed.")
_CATCH_UP = 5.0  # Seconds that a call waits for earlier work that runs behind its caller.
_FIRST_PAUSE, _LONGEST_PAUSE = 0.02, 0.25  # Seconds between tries, unless a notification comes.
_QUEUE_PAUSE = 0.1  # A queue sees that a writer waits only for as long as it keeps trying.
_COSTLY = 0.01  # Seconds that a try may take before a rest follows it.
_OWNER = "the buffer's storage owner to answer."
_GONE = Failure(ClosedError, "The buffer is gone: its program ended, or its storage owner died.")


class BufferConnection:
    """Make one with `attach`. It can be used from any thread or loop.

    Attributes:
        own: Whether this is the connection of the program that made the buffer.
        table: The rings on this machine. None until the buffer has a schema.
        nodes: Each machine's shards, this one's first.
        remote: The numbers of the shards that are not on this machine.
    """

    def __init__(
        self,
        config: Config,
        sampler: Sampler,
        coordinator: Actor[Coordinator],
        owner: Actor[StorageOwner],
        segment: Segment,
        seeds: random.Random,
        own: bool,
    ) -> None:
        self.config, self.sampler, self.seeds = config, sampler, seeds
        self.coordinator, self.own = coordinator, own
        self.state = SharedState(config, segment)
        self.limiter, self.notifier = self.state.limiter, self.state.notifier
        self.directory = Directory(-1, None, (ShardLocation(),) * config.spec.shards)
        self.table: Table | None = None
        self.rings: dict[int, Ring] = {}
        self.nodes: list[Node] = []
        self.remote: list[int] = []
        self._owner = owner
        self._behind: set[Future[None]] = set()
        self._ending: Failure | None = None
        self._looked = time.monotonic()

    @classmethod
    async def attach(
        cls,
        config: Config,
        sampler: Sampler,
        coordinator: Actor[Coordinator],
        node: str,
        seed: int | None = None,
        *,
        own: bool = False,
    ) -> Self:
        """Connect from `node`. Only the driver's random numbers are the seed's own."""
        try:
            found, number = await coordinator.call(Coordinator.join, node)
            owner = found or coordinator
            segment = Segment.open(await owner.call(StorageOwner.shared_state))
        except ConnectionError:
            raise _GONE.error() from None
        seeds = random.Random(seed if seed is None or own else f"{seed}/{number}")
        connection = cls(config, sampler, coordinator, owner, segment, seeds, own)
        await connection.refresh()
        return connection

    def reconnect(self) -> None:
        """In a forked child, drop the parent's channels and unfinished work."""
        self._behind = set()
        self._map_nodes()

    @property
    def current(self) -> bool:
        """Whether the buffer is open and its latest directory is known here."""
        words = self.state.words
        ended = words[state.ENDED] or self._ending
        return words[state.EPOCH] == self.directory.epoch and not ended

    @property
    def layout(self) -> Layout | None:
        """None until the buffer has a schema."""
        return table.layout if (table := self.table) else None

    @property
    def owner_alive(self) -> bool:
        return self.state.segment.handle.alive()

    def check(self) -> None:
        """Raise if the buffer has closed or failed."""
        if ending := self._look():
            raise ending.error()

    def check_open(self) -> None:
        """Raise if the buffer has closed. One whose pipeline failed can still be saved."""
        if (ending := self._look()) and self._ending:
            raise ending.error()

    def _look(self) -> Failure | None:
        ending = self._ending or self.state.ending
        if ending and ending.kind is ClosedError and not self._ending:
            self.detach(ending)
        elif (now := time.monotonic()) - self._looked > 0.25:
            self._looked = now
            if not self._ending and not self.owner_alive:
                self.detach(ending := ending or _GONE)
        return ending

    def detach(self, ending: Failure = CLOSED) -> None:
        """Drop the rings. Calls that are under way keep them mapped until they return."""
        self._ending, self.table, self.rings, self.nodes = ending, None, {}, []
        self.notifier.notify()

    async def ask(self, call: Awaitable[T], deadline: Deadline | None = None) -> T:
        """Await a storage owner's answer. If it is gone, raise why the buffer ended."""
        try:
            return await (deadline or Deadline("A call to the buffer")).wait(call, _OWNER)
        except ActorLostError:
            raise (self._ending or self.state.ending or _GONE).error() from None

    async def refresh(self, deadline: Deadline | None = None) -> None:
        """Raise if the buffer has closed, and follow any change of the directory."""
        self.check_open()
        while self.state.words[state.EPOCH] > self.directory.epoch:
            call = self._owner.call(StorageOwner.directory, os.getpid(), set(self.rings))
            directory, handles = await self.ask(call, deadline)
            try:
                table = await in_thread(self._open, directory, handles)
            except ConnectionError:
                raise (self.state.ending or _GONE).error() from None
            self.check_open()
            if directory.epoch > self.directory.epoch:
                if table and not (self.table and table.rings.by_shard == self.rings):
                    self.table, self.rings = table, table.rings.by_shard
                self._map_nodes(directory)

    def _open(self, directory: Directory, handles: dict[int, RingHandle]) -> Table | None:
        if directory.schema is None:
            return None
        layout = self.table.layout if self.table else Layout(self.config.spec, directory.schema)
        rings = {s: allocation.open_ring(layout, s, handle) for s, handle in handles.items()}
        here = self._owner.node
        kept = {s: ring for s, ring in self.rings.items() if directory.places[s].node == here}
        bounded = self.config.max_staleness is not None and not self.config.spec.queue
        oldest = self.state.oldest_version if bounded else None
        return Table(layout, rings | kept, self.sampler, self.seeds, oldest)

    def _map_nodes(self, directory: Directory | None = None) -> None:
        directory = directory or self.directory
        elsewhere: dict[str, dict[int, ShardLocation]] = {}
        for shard, place in enumerate(directory.places):
            if shard not in self.rings:
                elsewhere.setdefault(place.node, {})[shard] = place
        nodes: list[Node] = [LocalNode(self.table)] if self.table and self.rings else []
        nodes += [RemoteNode(places, self.state, os.getpid()) for places in elsewhere.values()]
        self.nodes, self.remote = nodes, sorted(itertools.chain(*elsewhere.values()))
        self.directory = directory  # Last, as other threads go by its epoch.

    async def with_schema(self, schema: Schema, deadline: Deadline | None = None) -> Layout:
        """The buffer's layout, once it has a schema. If it has none yet, this one becomes it."""
        await self.refresh(deadline)
        if self.config.max_staleness is not None:
            check_versioned(self.directory.schema or schema)
        if self.table is None:  # No timeout: reserving the memory takes as long as it takes.
            await self.ask(self.coordinator.call(Coordinator.fix_schema, schema))
            await self.refresh()
        if self.table is None:
            raise CLOSED.error()
        return self.table.layout

    def statuses(self) -> list[Status]:
        rings, shards = self.rings, range(self.config.spec.shards)
        return [rings[s].status() if s in rings else self.state.status(s) for s in shards]

    def size(self) -> int:
        size = sum([ring.size for ring in self.rings.values()])
        return size + sum([int(self.state.status(shard).size) for shard in self.remote])

    def counts(self, statuses: list[Status]) -> dict[str, int]:
        """The rows that were `inserted`, `sampled`, `stale` and `dropped`, as of these statuses."""
        counts = {
            name: sum(int(getattr(status, name)) for status in statuses) + self.state.words[word]
            for name, word in state.ELSEWHERE.items()
        }
        counts["sampled"] = self.limiter.sampled
        if self.config.spec.queue:  # The limiter also counts padding, and claims that may fail.
            held = sum(int(status.size) for status in statuses)
            taken = counts["inserted"] - held - counts["stale"] - counts["dropped"]
            counts["sampled"] = max(0, min(counts["sampled"], taken))
        return counts

    @property
    def fed(self) -> bool:
        """Whether a pipeline is still collecting into the buffer."""
        return self.state.words[state.FEEDERS] > 0

    @property
    def finished(self) -> bool:
        """Whether `finish` was called, or the buffer's pipeline and all others have finished."""
        words = self.state.words
        return bool(words[state.SEALED] or (words[state.FINISHED] and not self.fed))

    def why_writers_wait(self) -> str | None:
        """What holds writers back, as the end of "waited for", if the learners do."""
        if self.config.spec.queue and any(status.full for status in self.statuses()):
            return "learners to take rows: the queue is full of unread ones."
        return None if self.limiter.may_write() else self.limiter.why_writers_wait()

    def check_room(self, *, write: int | None = None, batch: int | None = None) -> None:
        """Refuse sizes with which a queue's writers and learners could wait for each other."""
        if not self.config.spec.queue:
            return
        latest, capacity = self.limiter.sizes, self.config.spec.capacity
        sizes = write or latest[0], batch or latest[1]
        if sizes[0] + max(sizes[1], 1) > capacity:
            of_batch = f" and a batch {sizes[1]:,}" if sizes[1] else ""
            raise OptionError(
                "hr.Fifo() needs a capacity of at least one write plus one batch. A write, such as "
                f"a collector's rollout, has {sizes[0]:,} rows here{of_batch}, but "
                f"capacity={capacity}. Raise it, or make one of them smaller."
            )
        self.limiter.announce(write, batch)

    async def add(self, counter: int, amount: int) -> int:
        """Add to one of the shared state's counters, on every machine. Returns its new value."""
        return await self.ask(self.coordinator.call(Coordinator.add, counter, amount))

    async def assign(self, values: dict[int, int]) -> None:
        """Set some of the shared state's counters, on every machine."""
        await self.ask(self.coordinator.call(Coordinator.assign, values))

    async def note_version(self, version: int) -> None:
        """Tell every machine that this version of the buffer's weights has been published."""
        if self.remote or self._owner is not self.coordinator:
            await self.ask(self.coordinator.call(Coordinator.set_newest_version, None))
        elif version > self.state.words[state.NEWEST_VERSION]:
            self.state.words[state.NEWEST_VERSION] = version
            self.notifier.notify()

    def behind(self, work: Coroutine[Any, Any, None]) -> None:
        """Do work that the caller needn't wait for. `catch_up` and `sync` do."""
        self._behind.add(future := background().submit(work))
        future.add_done_callback(self._behind.discard)

    @property
    def busy_behind(self) -> bool:
        return bool(self._behind)

    async def catch_up(self) -> None:
        if behind := self._behind.copy():
            await asyncio.wait(list(map(settled, behind)), timeout=_CATCH_UP)

    async def sync(self) -> None:
        """Bring the shared state up to date with the other machines, if there are any."""
        await self.catch_up()
        await self.refresh()
        if self.remote or self._owner is not self.coordinator:
            await self.ask(self.coordinator.call(Coordinator.sync))

    async def retry(
        self,
        attempt: Callable[[], Awaitable[T]],
        deadline: Deadline,
        check: Callable[[], None] | None = None,
    ) -> T:
        """Await `attempt()` until it raises no BusyError. Its message says what the wait is for.

        The wait ends with the deadline, or when `check` raises: by default, if the buffer fails.
        """
        pause, queue = _FIRST_PAUSE, self.config.spec.queue
        while True:
            mark = self.notifier.mark()
            if not self.current:
                await self.refresh(deadline)
            began = time.monotonic()
            try:
                return await attempt()
            except BusyError as busy:
                reason = str(busy)
            (check or self.check)()
            allowed = min(pause, deadline.allow(reason))
            pause = min(2 * pause, _QUEUE_PAUSE if queue else _LONGEST_PAUSE)
            # A long try, such as a scan for sequences, shouldn't be made again for each write.
            if time.monotonic() - began > _COSTLY and not queue:
                await asyncio.sleep(allowed)
            else:
                await self.notifier.wait(mark, allowed)

    def on_loop(self, operation: Callable[[Table, *Args], T], *args: *Args) -> T:
        """Run an operation on all shards now. Raises WouldBlockError if they aren't all here."""
        if self.remote or (table := self.table) is None:
            raise WouldBlockError
        return try_on_loop(operation, table, *args)

    async def on_rings(
        self,
        function: Callable[[Ring, A], T],
        work: Mapping[int, A],
        given_up: Callable[[], bool] = bool,
    ) -> dict[int, T]:
        """Call `function(ring, work[shard])` for each shard, in a thread on its machine.

        While a ring is busy, or its shard is away, it tries again and logs why it waits. Once
        `given_up()`, it stops trying, and returns the results that it has.
        """
        done, deadline = dict[int, T](), Deadline("A call to the buffer")

        async def on(node: Node) -> None:
            if own := {s: work[s] for s in node.shards if s in work and s not in done}:
                call = node.run(_on_rings, function, own)
                results, busy = await deadline.wait(call, to_answer(list(own)))
                done.update(results)
                if busy:
                    raise BusyError(busy)

        async def attempt() -> dict[int, T]:
            try:
                await finish_all(*map(on, self.nodes))
                if len(done) < len(work):
                    raise BusyError("a shard to be placed again.")
            except BusyError:
                if not given_up():
                    raise
            return done

        return await self.retry(attempt, deadline, self.check_open)

    async def on_every_ring(self, function: Callable[[Ring, A], Any], argument: A) -> None:
        await self.on_rings(function, dict.fromkeys(range(self.config.spec.shards), argument))


def _on_rings(
    table: Table, function: Callable[[Ring, A], T], work: Mapping[int, A]
) -> tuple[dict[int, T], str | None]:
    """The results of the rings that weren't busy, and what one that was is waiting for."""
    may_block()
    results, reason, rings = {}, None, table.rings.by_shard
    for shard in work.keys() & rings.keys():
        try:
            results[shard] = function(rings[shard], work[shard])
        except BusyError as busy:
            reason = str(busy)
    return results, reason

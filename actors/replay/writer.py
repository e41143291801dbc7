"""Writing rows into a buffer, from a shard actor or from any caller of `extend`.

Invariant: everything that can refuse or wait comes first and can be cancelled. Once the first row
is copied the write runs to its end, on the background loop if need be.
"""

import itertools
import logging
import secrets
import threading
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from headrace.actors.replay import state
from headrace.actors.replay.by_queue import check_room
from headrace.actors.replay.client import Client
from headrace.actors.runtime.deadline import Deadline
from headrace.storage import bookkeeping
from headrace.storage.bookkeeping import Prepared
from headrace.storage.ring.ring import Ring, Write, write_all
from headrace.storage.ring.rows import Rows
from headrace.storage.ring.writers import WriteId
from headrace.storage.router import EpisodePlacer, QueuePlacer, Route, Router
from headrace.storage.sample.reader import QUICK_BYTES, Reader
from headrace.storage.schema import PRIORITY, REWARD, Array, Schema
from headrace.storage.shm.mutex import BusyError
from headrace.storage.threads import in_thread, shielded, together

_QUICK_ROWS = 1 << 17
_GRACE = 5.0  # Seconds that a cancelled caller waits for the write to stop reading its data.
_EARLIER_WRITE = "an earlier write of this program to end."

_log = logging.getLogger("headrace")


class Writer:
    """One writer. Its writes take effect one at a time. `env_shards` is as for a `Router`."""

    def __init__(
        self, client: Client, env_shards: Sequence[int] | None = None, *, collector: bool = False
    ) -> None:
        self._client = client
        self._router = Router(_placer(client, collector), env_shards)
        self._turn = threading.Lock()
        self._number = secrets.randbits(62) | 1 << 62
        self._positions = itertools.count(1)
        self._fitting: Schema | None = None
        self._row_bytes, self._may_warn = 0, True

    async def prepare(
        self,
        rows: Rows,
        deadline: Deadline | None = None,
        *,
        flags: Array | None = None,
        collected: bool = False,
    ) -> Prepared:
        """Check rows against the schema, or make theirs the schema."""
        client = self._client
        if not client.current:
            await client.refresh(deadline)
        options = rows, client.config.spec.alpha, client.config.store_keys, client.directory.schema
        if len(rows) > _QUICK_ROWS:
            data = await in_thread(bookkeeping.prepare, *options, flags=flags, collected=collected)
        else:
            data = bookkeeping.prepare(*options, flags=flags, collected=collected)
        # Fields are interned, so comparing with the last rows that fitted is by identity.
        if (given := data.rows.schema) != self._fitting:
            layout = await client.with_schema(given, deadline)
            if PRIORITY in given and PRIORITY not in layout.schema:
                self._drop_priorities(data.rows)
            if len(rows) * layout.row_bytes > QUICK_BYTES:
                await in_thread(bookkeeping.conform, data.rows, layout.schema)
            else:
                bookkeeping.conform(data.rows, layout.schema)
            self._fitting = given if given == layout.schema else None
            self._row_bytes = layout.row_bytes
        return data

    def _drop_priorities(self, rows: Rows) -> None:
        """For rows that were saved with priorities, and restored into a buffer without."""
        del rows.leaves[PRIORITY]
        if self._may_warn:
            self._may_warn = False
            _log.warning("The key 'priority' is left out: it needs sampler=hr.Prioritized().")

    async def write(
        self, data: Prepared, deadline: Deadline, *, counted: bool, id: WriteId | None = None
    ) -> bool:
        """Store prepared rows once they may be. Returns whether the learners held them back."""
        client, limited, pause = self._client, False, 0.002
        if client.config.spec.queue:
            check_room(client, write=len(data.rows))
        while True:
            mark = client.notifier.mark()
            if counted and not client.limiter.may_write():
                client.check()
                limited, allowed = True, deadline.allow(client.limiter.why_writers_wait())
            else:
                try:
                    if not client.current:
                        await client.refresh(deadline)
                    if not self._at_once(data, counted, id):
                        await shielded(self._slowly(data, counted, id, deadline), grace=_GRACE)
                    return limited
                except BusyError as busy:
                    client.check()
                    limited |= client.config.spec.queue
                    allowed = min(pause := min(2 * pause, 0.1), deadline.allow(str(busy)))
            await client.notifier.wait(mark, allowed)

    def _at_once(self, data: Prepared, counted: bool, id: WriteId | None) -> bool:
        """Write on the caller's loop, if that takes no wait and no other machine."""
        count, rings = len(data.rows), self._client.rings
        if count * self._row_bytes > QUICK_BYTES or count > _QUICK_ROWS:
            return False
        self._take_turn()
        try:
            route = self._route(data, id)
            if not route.writes.keys() <= rings.keys():
                return False
            write_all([(rings[shard], write) for shard, write in route.writes.items()], wait=False)
        except BusyError:
            return False
        else:
            self._stored(data, route, counted)
            return True
        finally:
            self._turn.release()

    async def _slowly(
        self, data: Prepared, counted: bool, id: WriteId | None, deadline: Deadline
    ) -> None:
        self._take_turn()
        try:
            route = await in_thread(self._route, data, id)
            await self.store(route.writes, deadline)
            self._stored(data, route, counted)
        finally:
            self._turn.release()

    def _take_turn(self) -> None:
        if not self._turn.acquire(blocking=False):
            raise BusyError(_EARLIER_WRITE)

    def _route(self, data: Prepared, id: WriteId | None) -> Route:
        statuses = self._client.statuses()
        largest = max(status.largest for status in statuses) or 1.0
        route = self._router.route(data, statuses)
        for write in route.writes.values():
            write.masses = largest if write.masses is None else write.masses
            write.id = id
        return route

    def _stored(self, data: Prepared, route: Route, counted: bool) -> None:
        route.record()
        writes = route.writes.values()
        if not any(len(write.chains) for write in writes) and REWARD in data.rows.leaves:
            self._client.state.words[state.UNLINKED] = 1
        self._client.limiter.inserted(sum(len(write.select) for write in writes), counted=counted)

    async def store(self, writes: dict[int, Write], deadline: Deadline) -> None:
        """Carry out routed writes on all machines. If it raises BusyError, it has changed nothing.

        The machines elsewhere are asked first, where they may refuse or the caller can't wait.
        """
        client, rings = self._client, self._client.rings
        local = [(rings[shard], write) for shard, write in writes.items() if shard in rings]
        remote = {shard: write for shard, write in writes.items() if shard not in rings}
        packed = await in_thread(self._packed, remote) if remote else {}
        if packed and (deadline.timeout is not None or client.config.spec.may_refuse):
            asked = packed if client.config.spec.may_refuse else {}
            checks = [
                node.run(_check, {s: asked.get(s) for s in node.shards if s in packed})
                for node in client.nodes
                if packed.keys() & set(node.shards)
            ]
            await deadline.wait(together(*checks), f"shards {list(packed)} to answer.")
        if local:
            await in_thread(write_all, local, wait=True)
        if packed:
            for shard, last in (await client.on_rings(_write, packed)).items():
                remote[shard].last[np.unique(remote[shard].chains)] = last

    def _packed(self, writes: dict[int, Write]) -> dict[int, Write]:
        """The same with only their own rows and chains, and with an id, so that each can travel."""
        packed, id = {}, WriteId(self._number, next(self._positions))
        for shard, write in writes.items():
            used, chains = np.unique(write.chains, return_inverse=True)
            rows, select = write.rows.take(write.select), np.arange(len(write.select))
            packed[shard] = Write(
                rows, select, write.flags, chains, write.last[used], write.masses, write.id or id
            )
        return packed


def _placer(client: Client, collector: bool) -> EpisodePlacer:
    if not (spec := client.config.spec).queue:
        return EpisodePlacer(spec.shard_capacity(0))
    # A collector can wait while there is a batch to take. Who calls `extend` may be the learner.
    return QueuePlacer(spec, lambda: not collector or client.size() < client.limiter.sizes[1])


def _own(write: Write) -> Write:
    """What comes through Ray is read-only, which the kernels don't take."""
    names = ("select", "flags", "chains", "last")
    return replace(write, **{name: getattr(write, name).copy() for name in names})


def _write(ring: Ring, write: Write) -> Array:
    """Returns where the write's chains now end."""
    ring.write(write := _own(write), wait=True)
    return write.last


def _check(reader: Reader, writes: dict[int, Write | None], wait: bool) -> None:
    """Raise what these writes would. For None, only see that the ring's locks are free."""
    if not wait:
        raise BusyError
    for shard, write in writes.items():
        if ring := reader.rings.by_shard.get(shard):
            with ring.locked():
                if write is not None:
                    ring.check(_own(write))

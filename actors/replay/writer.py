"""Writing rows into a buffer, from a shard actor or from any caller of `extend`.

Invariant: everything that can refuse or wait comes first and can be cancelled. Once the first row
is copied the write runs to its end, on the background loop if need be.
"""

import asyncio
import contextlib
import itertools
import secrets
import threading
import weakref
from collections.abc import Sequence
from concurrent.futures import Future
from dataclasses import replace
from os import getpid

import numpy as np

from headrace.actors.replay import state
from headrace.actors.replay.connection import BufferConnection
from headrace.actors.replay.remote import to_answer
from headrace.actors.runtime.deadline import Deadline
from headrace.storage import bookkeeping
from headrace.storage.bookkeeping import Prepared
from headrace.storage.errors import FinishedError, HeadraceError, SchemaError, missing_key
from headrace.storage.ring.column import Write, WriteId
from headrace.storage.ring.queue import LEASED, NOBODY, Queue
from headrace.storage.ring.ring import SEALED, Ring
from headrace.storage.ring.rows import Rows
from headrace.storage.router import EpisodePlacer, QueuePlacer, Route, Router, by_shard
from headrace.storage.schema import PRIORITY, TRAJ_IDS, Array, Schema
from headrace.storage.shm.mutex import BusyError
from headrace.storage.table import Table
from headrace.storage.threads import (
    QUICK_BYTES,
    WouldBlockError,
    background,
    in_thread,
    may_block,
    run_blocking,
    shielded,
    together,
    try_on_loop,
)

_QUICK_ROWS = 1 << 17
_QUICK_REFUSAL = 1 << 10  # Rows of a refused write that are looked at on a loop.
_GRACE = 5.0  # Seconds that a cancelled caller waits for the write to stop reading its data.
_RENEW_EVERY = 3.0  # Seconds between renewals of the lease on unfinished episodes.
_EARLIER_WRITE = "an earlier write of this program to end."


class Writer:
    """One writer. Its writes take effect one at a time. `env_shards` is as for a `Router`."""

    def __init__(
        self,
        connection: BufferConnection,
        env_shards: Sequence[int] | None = None,
        *,
        collector: bool = False,
    ) -> None:
        self._connection = connection
        self._router = Router(_placer(connection, collector), env_shards)
        self._turn = threading.Lock()
        self._number = secrets.randbits(62) | 1 << 62
        self._positions = itertools.count(1)
        self._fitting: Schema | None = None
        self._collector = collector
        self._renewing: Future[None] | None = None

    async def extend(
        self, rows: Rows, deadline: Deadline, *, counted: bool, same_envs: bool
    ) -> None:
        """Prepare and write a caller's rows. If that fails, no later row is linked across them."""
        data = None
        try:
            data = await self.prepare(rows, deadline)
            if same_envs and data.episode_ids is None:
                needed_by = "same_envs=True, to tell the episodes apart,"
                raise missing_key(TRAJ_IDS, needed_by, rows.leaves)
            data.same_envs = same_envs
            await self.write(data, deadline, counted=counted)
        except (Exception, asyncio.CancelledError):
            if (rows.timed or TRAJ_IDS in rows.leaves) and not (data and data.stored):
                await run_blocking(self._refuse, rows, data)
            raise

    def _refuse(self, rows: Rows, data: Prepared | None) -> None:
        connection = self._connection
        nbytes = len(rows) * sum(field.nbytes for field in rows.schema.values())
        if len(rows) > _QUICK_REFUSAL or nbytes > QUICK_BYTES or connection.config.spec.devices:
            may_block()
        with contextlib.suppress(SchemaError):  # Its ids or its flags can't be read.
            flags, ids = bookkeeping.episode_flags(rows), bookkeeping.episode_ids(rows)
            self._router.refuse(
                data or Prepared(rows, flags, ids), connection.directory.schema or {}
            )

    async def prepare(
        self,
        rows: Rows,
        deadline: Deadline | None = None,
        *,
        flags: Array | None = None,
        collected: bool = False,
    ) -> Prepared:
        """Check rows against the schema, or make theirs the schema."""
        connection = self._connection
        if not connection.current:
            await connection.refresh(deadline)
        config = connection.config
        if is_ragged := config.spec.ragged_in(connection.directory.schema or {}):
            rows = await run_blocking(rows.with_ragged, is_ragged)
        options = rows, config.spec.alpha, config.store_keys, connection.directory.schema
        if len(rows) > _QUICK_ROWS:
            data = await in_thread(bookkeeping.prepare, *options, flags=flags, collected=collected)
        else:
            data = bookkeeping.prepare(*options, flags=flags, collected=collected)
        # Fields are interned, so comparing with the last rows that fitted is by identity.
        if (given := data.rows.schema) != self._fitting:
            layout = await connection.with_schema(given, deadline)
            if connection.state.words[state.HAD_PRIORITIES] and PRIORITY not in layout.schema:
                data.rows.leaves.pop(PRIORITY, None)
            if len(rows) * layout.row_bytes > QUICK_BYTES:
                await in_thread(bookkeeping.conform, data.rows, layout.schema)
            else:
                bookkeeping.conform(data.rows, layout.schema)
            self._fitting = given if given == layout.schema else None
        return data

    async def write(
        self, data: Prepared, deadline: Deadline, *, counted: bool, id: WriteId | None = None
    ) -> bool:
        """Store prepared rows once they may be. Returns whether the learners held them back."""
        connection, limiter, held_back = self._connection, self._connection.limiter, False
        connection.check_room(write=len(data.rows))

        async def attempt() -> None:
            nonlocal held_back
            if connection.state.words[state.SEALING]:
                raise FinishedError(SEALED)
            if counted and not limiter.may_write():
                held_back = True
                raise BusyError(limiter.why_writers_wait())
            try:
                if not self._write_on_loop(data, counted, id):
                    await shielded(self._write_anywhere(data, counted, id, deadline), grace=_GRACE)
            except BusyError:
                held_back |= connection.config.spec.queue
                raise

        await connection.retry(attempt, deadline)
        return held_back

    def _write_on_loop(self, data: Prepared, counted: bool, id: WriteId | None) -> bool:
        """Write now, unless that takes a thread or another machine."""
        table = self._connection.table
        if table is None or len(data.rows) > min(_QUICK_ROWS, table.quick_rows):
            return False
        self._take_turn()
        try:
            route = self._route(data, id)
            if not route.writes.keys() <= table.rings.by_shard.keys():
                return False
            try_on_loop(table.insert, route.writes)
            self._stored(data, route, counted)
        except WouldBlockError:
            return False
        finally:
            self._turn.release()
        return True

    async def _write_anywhere(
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
        statuses = self._connection.statuses()
        largest = max(status.largest for status in statuses) or 1.0
        route = self._router.route(data, statuses)
        goes_on = data.episode_ids is not None or data.continuity is not None
        for shard, write in route.writes.items():
            write.masses = largest if write.masses is None else write.masses
            write.id = id
            if goes_on and self._connection.config.spec.queue:
                write.writer = LEASED if self._is_leased(shard) else getpid()
        return route

    def _is_leased(self, shard: int) -> bool:
        """Whether a queue's shard can't tell from this process's pid that this writer lives."""
        return self._collector or shard not in self._connection.rings

    async def renew(self) -> None:
        """Tell a queue that this writer's unfinished episodes are still to be finished."""
        ends = self._router.unfinished()
        await self._expect(
            {s: serials for s, serials in ends.items() if self._is_leased(s)}, LEASED
        )

    async def close(self) -> None:
        """Tell a queue that they never will be."""
        if self._renewing:
            self._renewing.cancel()
        if self._connection.config.spec.queue:
            await self._expect(self._router.unfinished(), NOBODY)

    async def _expect(self, ends: dict[int, Array], writer: int) -> None:
        if work := {shard: (serials, writer) for shard, serials in ends.items()}:
            with contextlib.suppress(HeadraceError, TimeoutError):  # The buffer is closed or slow.
                await asyncio.wait_for(self._connection.on_rings(_expect, work), _RENEW_EVERY)

    def _stored(self, data: Prepared, route: Route, counted: bool) -> None:
        connection, writes, data.stored = self._connection, route.writes.values(), True
        if (cut_off := route.record()) and connection.config.spec.queue:
            connection.behind(self._expect(by_shard(cut_off), NOBODY))
        if route.unlinked:
            connection.state.set_flag(state.UNLINKED)
        if route.unknown_starts:
            connection.state.set_flag(state.UNKNOWN_STARTS)
        if self._renewing is None and any(write.writer == LEASED for write in writes):
            self._renewing = background().submit(_keep_renewing(weakref.ref(self)))
        rows = sum([len(write.select) for write in writes])
        connection.limiter.inserted(rows, counted=counted)

    async def store(self, writes: dict[int, Write], deadline: Deadline) -> None:
        """Carry out routed writes on all machines. If it raises BusyError, it has changed nothing.

        The machines elsewhere are asked first, where they may refuse or the caller can't wait.
        """
        connection = self._connection
        table, rings = connection.table, connection.rings
        local = {shard: write for shard, write in writes.items() if shard in rings}
        remote = {shard: write for shard, write in writes.items() if shard not in rings}
        packed = await in_thread(self._packed, remote) if remote else {}
        may_refuse = table is not None and table.layout.may_refuse
        if packed and (deadline.timeout is not None or may_refuse):
            asked = packed if may_refuse else {}
            checks = [
                node.run(_check, {s: asked.get(s) for s in node.shards if s in packed})
                for node in connection.nodes
                if packed.keys() & set(node.shards)
            ]
            await deadline.wait(together(*checks), to_answer(list(packed)))
        if table and local:
            await in_thread(table.insert, local)
        if packed:
            for shard, last in (await connection.on_rings(_write, packed)).items():
                remote[shard].last[np.unique(remote[shard].chains)] = last

    def _packed(self, writes: dict[int, Write]) -> dict[int, Write]:
        """The same with only their own rows and chains, and with an id, so that each can travel."""
        packed, id = {}, WriteId(self._number, next(self._positions))
        for shard, write in writes.items():
            used, chains = np.unique(write.chains, return_inverse=True)
            rows, select = write.rows.take(write.select), np.arange(len(write.select))
            packed[shard] = replace(
                write,
                rows=rows,
                select=select,
                chains=chains,
                last=write.last[used],
                id=write.id or id,
            )
        return packed


def _placer(connection: BufferConnection, collector: bool) -> EpisodePlacer:
    if not (spec := connection.config.spec).queue:
        return EpisodePlacer(spec.shard_capacity(0))

    def may_cut(in_vain: bool) -> bool:
        batch = connection.limiter.sizes[1]
        if connection.state.words[state.TAKES_EPISODES]:
            return False
        if collector:  # It can wait while there is a batch to take.
            return in_vain or connection.size() < batch
        # The buffer's own program may be its only learner. Others wait to see what learners take.
        return in_vain or connection.own or batch > 0

    return QueuePlacer(spec, may_cut)


async def _keep_renewing(reference: weakref.ref[Writer]) -> None:
    while True:
        await asyncio.sleep(_RENEW_EVERY)
        if (writer := reference()) is None:
            return
        await writer.renew()
        del writer


def _expect(ring: Ring, ends: tuple[Array, int]) -> None:
    Queue.of(ring).expect(*ends)


def _own(write: Write) -> Write:
    """What comes through Ray is read-only, which the kernels don't take."""
    names = ("select", "flags", "chains", "last")
    return replace(write, **{name: getattr(write, name).copy() for name in names})


def _write(ring: Ring, write: Write) -> Array:
    """Returns where the write's chains now end."""
    ring.write(write := _own(write))
    return write.last


def _check(table: Table, writes: dict[int, Write | None]) -> None:
    """Raise what these writes would. For None, only see that the ring's locks are free."""
    may_block()
    for shard, write in writes.items():
        if ring := table.rings.by_shard.get(shard):
            with ring.locked():
                if write is not None:
                    ring.check(_own(write))

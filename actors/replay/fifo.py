"""Sampling from a queue: claiming the oldest unread rows on every machine.

Invariant: a claim is settled however its call ends, so only a learner that dies loses rows.
"""

import asyncio
import contextlib
import logging
from concurrent.futures import Future
from dataclasses import replace
from time import monotonic
from typing import Any

from headrace.actors.replay import state
from headrace.actors.replay.connection import BufferConnection
from headrace.actors.replay.remote import Node, to_answer
from headrace.actors.runtime.deadline import Deadline
from headrace.storage.errors import OptionError
from headrace.storage.ring.queue import LEASE, Claim, Queue, new_token
from headrace.storage.ring.ring import Ring
from headrace.storage.sample.batch import Batch, join
from headrace.storage.sample.request import Request
from headrace.storage.sample.windows import WholeEpisode
from headrace.storage.schema import Array
from headrace.storage.shm.mutex import BusyError
from headrace.storage.table import Table
from headrace.storage.threads import WouldBlockError, background, finish_all, settled, shielded

_TO_TURN = 3.0  # Seconds that a writer gets to turn from a full shard to one with room.
_TO_SWEEP = 2.0  # Seconds that `sweep` waits for a slow shard.

_log = logging.getLogger("headrace")


class QueueReader:
    """One caller's claims. Each batch that it gives must be passed to `settle`."""

    def __init__(self, connection: BufferConnection) -> None:
        self._connection = connection
        self._open: dict[int, float] = {}  # When each unsettled claim was made, by its token.
        self._full_since: float | None = None

    def check(self, request: Request, count: int) -> None:
        """Refuse a batch that a queue can't give, and let writers know what is taken."""
        window = request.window
        if isinstance(window, WholeEpisode):
            self._connection.state.words[state.TAKES_EPISODES] = 1
            self._connection.check_room(batch=count)
        elif window.length and window.selective and not window.cross:
            raise OptionError(
                "hr.Fifo() hands out every row once, so its sequences need boundary='pad', "
                "'cross' or 'episode'. With 'strict', rows would be left unread."
            )
        else:
            self._connection.check_room(batch=count * request.rows)

    def lacking(self, request: Request, count: int) -> str:
        """What a learner waits for while it gets no batch."""
        connection, length = self._connection, request.window.length
        wanted = f"insert {count:,} " + (f"whole sequences of {length}" if length else "rows")
        if isinstance(request.window, WholeEpisode):
            wanted = f"finish {count:,} episodes, each with a ('next', 'done') of True"
        reason = f"writers to {wanted}: the queue holds {connection.size():,} unread rows."
        if stale := connection.counts(connection.statuses())["stale"]:
            oldest = connection.state.oldest_version()
            reason += (
                f" It has dropped {stale:,} stale ones, and takes none before version {oldest}."
            )
        return reason

    def try_take(self, request: Request, count: int, device: Any) -> Batch | None:
        """`take` for a whole batch from this machine, on the caller's loop."""
        self.check(request, count)
        if self._connection.size() < count or self._connection.busy_behind:
            return None
        return self._take_on_loop(request, self._new_claim(count), count, device)

    async def take(self, request: Request, count: int, device: Any, last: bool) -> Batch | None:
        """`count` items. There may be fewer if `last` says that no more rows will come."""
        connection = self._connection
        await connection.catch_up()
        size, flush = connection.size(), last or self._full()
        if not flush and size < max(count, connection.config.min_size):
            return None
        # Where writers wait and yet there is no whole batch, only a shorter one can free them.
        scarce = size < count * request.rows or isinstance(request.window, WholeEpisode)
        least = 1 if last or (flush and scarce) else count
        try:
            batch = self._take_on_loop(request, self._new_claim(count, flush, last), least, device)
        except WouldBlockError:
            batch = await self._take(request, self._new_claim(count, flush, last), least, device)
        if last and not batch and connection.size():  # So that all learners end together.
            raise BusyError("the queue's last rows to be taken, or given back.")
        return batch

    async def sweep(self) -> None:
        """Drop what is stale or can't become whole now, rather than when a learner gets to it."""
        connection = self._connection
        episodes = bool(connection.state.words[state.TAKES_EPISODES])
        # Until a learner has asked for a batch, it isn't known whether rows go one by one.
        if episodes or (connection.state.oldest_version() and connection.limiter.sizes[1]):
            claim = replace(self._new_claim(0, last=connection.finished), own=False)
            sweeps = [node.run(Table.sweep, claim, episodes) for node in connection.nodes]
            with contextlib.suppress(BusyError, TimeoutError):  # A claim will do it later.
                await asyncio.wait_for(finish_all(*sweeps), _TO_SWEEP)

    def _new_claim(self, count: int, flush: bool = False, last: bool = False) -> Claim:
        oldest = self._connection.state.oldest_version()
        return Claim(new_token(), count, flush, last, oldest=oldest)

    def _full(self) -> bool:
        """Whether writers wait for learners, and can't turn to a shard with room."""
        connection, statuses = self._connection, self._connection.statuses()
        if not any(status.full for status in statuses):
            self._full_since = None
            return False
        self._full_since = self._full_since or monotonic()
        room = connection.config.spec.capacity - sum(s.head - s.tail for s in statuses)
        return room < connection.limiter.sizes[0] or monotonic() - self._full_since > _TO_TURN

    def _take_on_loop(
        self, request: Request, claim: Claim, least: int, device: Any
    ) -> Batch | None:
        """At least `least` items, or else none. If it raises, it has claimed nothing."""
        if batch := self._connection.on_loop(Table.take, request, claim, device):
            self._open[claim.token] = monotonic()
            return self._kept(claim, batch, least)
        return None

    async def _take(self, request: Request, claim: Claim, least: int, device: Any) -> Batch | None:
        """The same from all machines. A call that is cancelled gives its rows back."""
        self._open[claim.token], batch = monotonic(), None
        taking = background().submit(self._take_everywhere(request, claim, device))
        try:
            reason = to_answer(self._connection.remote)
            batch = await Deadline("A learner").wait(shielded(taking), reason)
        finally:
            batch = self._kept(claim, batch, least, taking)
        return batch

    def _kept(
        self, claim: Claim, batch: Batch | None, least: int, taking: Future[Any] | None = None
    ) -> Batch | None:
        """The batch, if it has `least` items. Otherwise the claim is undone, after `taking`."""
        if batch is None or len(batch.ids) < least:
            self._end(claim.token, False, taking)
            return None
        batch.token = claim.token
        return batch

    async def _take_everywhere(self, request: Request, claim: Claim, device: Any) -> Batch | None:
        """Each machine gives its share, then the fullest give any. Whole sequences come first."""
        filled = [status.head - status.tail for status in self._connection.statuses()]
        nodes = [node for node in self._connection.nodes if not node.absent]
        sizes = {node: sum(filled[shard] for shard in node.shards) for node in nodes}
        parts: list[Batch] = []

        async def take(node: Node, wanted: int, flush: bool) -> None:
            share = replace(claim, count=wanted, flush=flush, own=node.local)
            try:
                part = await node.run(Table.take, request, share, device if node.local else None)
            except BusyError:
                if node.absent:
                    return
                raise
            if part:
                parts.append(part)

        total = sum(sizes.values()) or 1
        shares = [(node, int(claim.count * size // total)) for node, size in sizes.items()]
        await finish_all(*(take(node, share, False) for node, share in shares if share))
        for flush in sorted({False, claim.flush}):
            for node in sorted(nodes, key=sizes.__getitem__, reverse=True):
                if wanted := claim.count - sum(map(len, parts)):
                    await take(node, wanted, flush)
        return join(parts) if parts else None

    def settle(self, batch: Batch, *, read: bool) -> None:
        """The learner has the batch, or never got it."""
        assert batch.claimed is not None
        if read:
            self._full_since = None
        # A claim has further rows if a shard died before it could answer. Those are unread again.
        by_id = read and self._connection.remote
        self._end(batch.token, batch.claimed[batch.claimed >= 0] if by_id else read)

    def _end(self, token: int, read: bool | Array, after: Future[Any] | None = None) -> None:
        connection = self._connection

        async def everywhere() -> None:
            if after is not None:
                await settled(after)
            await connection.on_every_ring(_settle, (token, read))
            self._ended(token, read=read is not False)

        if after is None:
            with contextlib.suppress(WouldBlockError):
                connection.on_loop(Table.settle, token, read)
                self._ended(token, read=read is not False)
                return
        connection.behind(everywhere())

    def _ended(self, token: int, *, read: bool) -> None:
        kept = monotonic() - self._open.pop(token)
        if read:
            self._connection.notifier.notify()
        elif kept > LEASE:
            _log.warning(
                "Rows taken from the queue, and never delivered, may be lost: giving them "
                "back took %.0f s, as the learner or a shard stood still, and after %d s they "
                "count as read.",
                kept,
                LEASE,
            )


def _settle(ring: Ring, claim: tuple[int, bool | Array]) -> None:
    Queue.of(ring).settle(*claim)

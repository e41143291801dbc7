"""Sampling from a queue: claiming the oldest unread rows on every machine.

A claim is settled however its call ends, so only a learner that dies loses rows.
"""

import asyncio
import contextlib
import logging
from concurrent.futures import Future
from time import monotonic
from typing import Any

from headrace.actors.replay.client import Client
from headrace.actors.replay.remote import LocalNode, Node
from headrace.actors.replay.selection import Selection, unless_absent
from headrace.actors.runtime.deadline import Deadline
from headrace.storage.errors import OptionError
from headrace.storage.ring.queue import LEASE, new_token
from headrace.storage.sample import fifo
from headrace.storage.sample.fifo import CLAIMED, Claim
from headrace.storage.sample.items import Items, join
from headrace.storage.sample.reader import Reader
from headrace.storage.sample.request import Request
from headrace.storage.sample.windows import Window
from headrace.storage.schema import Array
from headrace.storage.shm.mutex import BusyError
from headrace.storage.threads import background, settled, shielded

_TO_TURN = 3.0  # Seconds. A collector whose envs have fixed shards never turns.

_log = logging.getLogger("headrace")


def check_room(client: Client, *, write: int | None = None, batch: int | None = None) -> None:
    """Refuse sizes with which a queue's writers and learners could wait for each other."""
    if not client.config.spec.queue:
        return
    latest, capacity = client.limiter.sizes, client.config.spec.capacity
    sizes = write or latest[0], batch or latest[1]
    if sizes[0] + max(sizes[1], 1) > capacity:
        raise OptionError(
            "hr.Fifo() needs a capacity of at least one write plus one batch. A write, such as a "
            f"collector's rollout, has {sizes[0]:,} rows here"
            + f" and a batch {sizes[1]:,}" * bool(sizes[1])
            + f", but capacity={capacity}. Raise it, or make one of them smaller."
        )
    client.limiter.announce(write, batch)


class ByQueue(Selection):
    prefetches = False  # Another learner could have had those rows sooner.
    _jammed_since: float | None = None

    def __init__(self, client: Client) -> None:
        super().__init__(client)
        self._open: dict[int, float] = {}  # When each unsettled claim was made, by its token.

    def _new_token(self) -> int:
        self._open[token := new_token()] = monotonic()
        return token

    def check(self, window: Window, count: int) -> None:
        if window.length and window.selective and not window.cross:
            raise OptionError(
                "hr.Fifo() hands out every row once, so its sequences need boundary='pad' or "
                "'cross'. The others would leave rows unread."
            )
        check_room(self._client, batch=count * (window.length or 1))

    def ready(self, last: bool) -> bool:
        return last or super().ready(last) or self._jammed()

    def _jammed(self) -> bool:
        """Whether writers wait for learners. Given a moment, one turns to shards with room."""
        client, statuses = self._client, self._client.statuses()
        if not any(status.jammed for status in statuses):
            self._jammed_since = None
            return False
        self._jammed_since = self._jammed_since or monotonic()
        room = client.config.spec.capacity - sum(s.head - s.tail for s in statuses)
        return room < client.limiter.sizes[0] or monotonic() - self._jammed_since > _TO_TURN

    def at_once(self, reader: Reader, request: Request, count: int, device: Any) -> Items | None:
        if self._client.size() < count or self._client.busy_behind:
            return None
        token, items = self._new_token(), None
        try:
            items = fifo.take(reader, request, Claim(token, count), device, wait=False)
        finally:
            if items is None or len(items) < count:
                self._settle(token, None)
        return _claimed(items, token) if items and len(items) == count else None

    async def select(self, request: Request, count: int, device: Any, last: bool) -> Items | None:
        client, deadline = self._client, Deadline("A learner")
        await client.catch_up()
        undoing = client.busy_behind  # Of a claim, whose rows are then still to come.
        # Where writers wait and yet there is no whole batch, only a shorter one can free them.
        jammed, size = self._jammed(), client.size()
        short = last or (jammed and size < count * (request.window.length or 1))
        if size < count and not short:
            return None
        claim, items = Claim(self._new_token(), count, flush=last or jammed), None
        taking = background().submit(self._take(request, claim, device))
        try:
            items = await deadline.wait(shielded(taking), f"shards {client.remote} to answer.")
        finally:
            if items is None or (len(items) < count and not short):
                items = None
                client.behind(self._settle_everywhere(claim.token, False, taking))
        if last and undoing and not items:
            raise BusyError("the shards to take back the rows of a cancelled call.")
        return _claimed(items, claim.token) if items else None

    async def _take(self, request: Request, claim: Claim, device: Any) -> Items | None:
        filled = [status.head - status.tail for status in self._client.statuses()]
        shares, count = list[Items](), claim.count
        nodes = [node for node in self._client.nodes if not node.absent]
        sizes = {node: sum(filled[shard] for shard in node.shards) for node in nodes}

        async def take(node: Node, wanted: int, flush: bool) -> None:
            some = Claim(claim.token, wanted, flush, own=isinstance(node, LocalNode))
            call = node.run(fifo.take, request, some, node.landing(device))
            if items := await unless_absent(call):
                shares.append(items)

        total = sum(sizes.values()) or 1
        first = [(node, int(count * size // total)) for node, size in sizes.items()]
        results = await asyncio.gather(
            *(take(node, n, False) for node, n in first if n), return_exceptions=True
        )
        for error in filter(None, results):
            raise error
        for flush in sorted({False, claim.flush}):  # Whole sequences come first.
            for node in sorted(nodes, key=sizes.__getitem__, reverse=True):
                if wanted := count - sum(map(len, shares)):
                    await take(node, wanted, flush)
        return join(shares) if shares else None

    def delivered(self, items: Items) -> None:
        self._jammed_since = None
        assert items.claim is not None
        self._settle(*items.claim)

    def give_back(self, items: Items) -> None:
        assert items.claim is not None
        self._settle(items.claim[0], None)

    def _settle(self, token: int, ids: Array | None) -> None:
        """The rows with these ids are read, and the claim's others unread again."""
        client = self._client
        if not client.remote:
            with contextlib.suppress(BusyError):
                for ring in client.rings.values():
                    fifo.settle(ring, (token, ids is not None), wait=False)
                self._settled(token, read=ids is not None)
                return
        client.behind(self._settle_everywhere(token, False if ids is None else ids[ids >= 0]))

    async def _settle_everywhere(
        self, token: int, read: bool | Array, after: Future[Any] | None = None
    ) -> None:
        if after is not None:
            await settled(after)
        await self._client.on_every_ring(fifo.settle, (token, read))
        self._settled(token, read=read is not False)

    def _settled(self, token: int, *, read: bool) -> None:
        kept = monotonic() - self._open.pop(token)
        if read:
            self._client.notifier.notify()
        elif kept > LEASE:
            _log.warning(
                "Rows taken from the queue, and never delivered, may be lost: giving them "
                "back took %.0f s, as the learner or a shard stood still, and after %d s they "
                "count as read.",
                kept,
                LEASE,
            )

    def lacking(self, request: Request, count: int) -> str:
        length = request.window.length
        wanted = f"{count:,} whole sequences of {length}" if length else f"{count:,} rows"
        return f"writers to insert {wanted}: the queue holds {self._client.size():,} unread rows."


def _claimed(items: Items, token: int) -> Items:
    items.claim = token, items.leaves.pop(CLAIMED)
    return items

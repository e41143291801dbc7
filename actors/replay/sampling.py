"""Sampling from a whole buffer: waiting until it can be done, within the rate limit."""

import asyncio
import contextlib
import logging
from collections.abc import Callable
from dataclasses import dataclass, field
from time import monotonic
from typing import Any

from headrace.actors.replay import state
from headrace.actors.replay.by_mass import ByMass
from headrace.actors.replay.by_pass import ByPass
from headrace.actors.replay.by_queue import ByQueue
from headrace.actors.replay.client import Client
from headrace.actors.replay.selection import Selection
from headrace.actors.runtime.deadline import Deadline
from headrace.storage.errors import CapacityError, FinishedError
from headrace.storage.ring.layout import Layout
from headrace.storage.sample.fifo import Fifo
from headrace.storage.sample.hindsight import Hindsight
from headrace.storage.sample.items import Items
from headrace.storage.sample.reader import QUICK_BYTES
from headrace.storage.sample.request import Lookahead, Request
from headrace.storage.sample.samplers import WithoutReplacement
from headrace.storage.sample.windows import Window
from headrace.storage.schema import Key
from headrace.storage.shm.machine import free_memory
from headrace.storage.shm.memory import size
from headrace.storage.shm.mutex import BusyError

Guard = Callable[[], bool]
"""Raises if the caller's pipeline has failed. Returns whether collection has finished."""

_SELECTIONS: dict[type, type[Selection]] = {
    WithoutReplacement: ByPass,
    Fifo: ByQueue,
    object: ByMass,
}
_UNLINKED = (
    "Some rows were written as [rows] with no ('collector', 'traj_ids'), so they are independent, "
    "and no n-step return or future looks past one. To link them, write them as [envs, time], as "
    "data.unsqueeze(0) does for one env, or give them ids."
)

_log = logging.getLogger("headrace")


@dataclass
class Order:
    """A call's checked arguments. They become a request once the buffer has a schema."""

    count: int
    window: Window
    keys: tuple[Key, ...] | None
    lookaheads: tuple[Lookahead, ...]
    device: Any
    hindsight: Hindsight | None = None
    request: Request = field(init=False)
    fitted: bool = False

    def fit(self, layout: Layout) -> Request:
        if not self.fitted:
            self.request = Request.of(layout, self.window, self.keys, self.lookaheads)
            self.fitted = True
        return self.request

    def rows(self, items: int) -> int:
        return items * (self.window.length or 1)


def check_memory(request: Request, count: int) -> None:
    if (nbytes := count * request.item_bytes) > QUICK_BYTES and nbytes > (free := free_memory()):
        raise CapacityError(
            f"This batch needs {size(nbytes)}, and {size(free)} of memory is available. Ask for "
            "fewer rows, or for fewer keys with keys=."
        )


def _finished(reason: str) -> FinishedError:
    return FinishedError(f"Collection has finished, so there is no use waiting for {reason}")


class Sampling:
    """One caller's sampling. After it has items, it calls `commit` or `give_back`."""

    def __init__(self, client: Client) -> None:
        kind = next(kind for base, kind in _SELECTIONS.items() if isinstance(client.sampler, base))
        self.selection = kind(client)
        self._client, self._limiter = client, client.limiter
        self._advised: set[str] = set()

    def at_once(self, order: Order) -> Items | None:
        """Items, if that takes no wait, no lock and no other machine."""
        client, min_size = self._client, self._client.config.min_size
        self.selection.check(order.window, order.count)
        if (reader := client.reader) is None or client.remote or not client.current:
            return None
        if not self._limiter.may_sample() or (min_size > 1 and client.size() < min_size):
            return None
        request = order.fit(reader.layout)
        try:
            items = self.selection.at_once(reader, request, order.count, order.device)
        except BusyError:
            return None
        if items is not None:
            self._limiter.reserve(order.rows(order.count))
        return items

    async def wait_for(self, order: Order, deadline: Deadline, guard: Guard) -> Items:
        """Items, as soon as they can be had."""
        client, waived = self._client, False
        try:
            while True:
                mark, last = client.notifier.mark(), guard() or client.finished
                await client.refresh(deadline)
                client.check()
                began, short_of_rows = monotonic(), False
                try:
                    if items := self.at_once(order) or await self._select(order, deadline, last):
                        return items
                    reason, short_of_rows = self._lacking(order)
                except BusyError as busy:
                    reason, last = str(busy), False
                if last:
                    raise _finished(reason)
                if short_of_rows and self._limiter.waive():
                    waived = True
                allowed = deadline.allow(reason)
                await asyncio.sleep(rest := min(4 * (monotonic() - began), allowed))  # It may scan.
                await client.notifier.wait(mark, allowed - rest)
        finally:
            if waived and deadline.timeout != 0:  # A caller that only polls needs it to last.
                self._limiter.end_waiver()

    async def _select(self, order: Order, deadline: Deadline, last: bool) -> Items | None:
        client, rows, items = self._client, order.rows(order.count), None
        if client.reader is None:
            return None
        request = order.fit(client.reader.layout)
        check_memory(request, order.count)
        if not (self.selection.ready(last) and self._limiter.may_sample()):
            return None
        self._limiter.reserve(rows)
        try:
            selecting = self.selection.select(request, order.count, order.device, last)
            if client.remote and deadline.timeout is not None:
                reason = f"shards {client.remote} to answer."
                items = await deadline.wait(selecting, reason, self._unselect)
            else:
                items = await selecting
        finally:
            self._limiter.give_back(rows - order.rows(len(items or ())))
        if items is None and (absent := [s for n in client.nodes if n.absent for s in n.shards]):
            raise BusyError(f"shards {absent} to answer.")
        return items

    def _unselect(self, items: Items | None) -> None:
        if items:
            self.selection.give_back(items)

    def _lacking(self, order: Order) -> tuple[str, bool]:
        """Why there is no batch, and whether more rows would help."""
        client = self._client
        if client.reader is None or not self.selection.ready(last=False):
            return (
                f"writers to insert rows: the buffer holds {client.size():,}, and "
                f"min_size={client.config.min_size}."
            ), True
        if not self._limiter.may_sample():
            return self._limiter.why_learners_wait(), False
        return self.selection.lacking(order.fit(client.reader.layout), order.count), True

    def ahead_at_once(self, order: Order, batches: int) -> list[Items]:
        """Up to so many more batches, right after one from this machine. None is counted yet."""
        drawn, reader, select = list[Items](), self._client.reader, self.selection.at_once
        with contextlib.suppress(BusyError):
            while reader and len(drawn) < batches:
                if (items := select(reader, order.request, order.count, order.device)) is None:
                    break
                drawn.append(items)
        return drawn

    async def ahead(self, order: Order, batches: int) -> list[Items]:
        """The same from all machines, with one call to each. It doesn't wait for rows."""
        client, selection, items = self._client, self.selection, None
        # A selection is shuffled, which would mix two passes that it spans.
        count = order.count * (batches if isinstance(selection, ByMass) else 1)
        if client.current and selection.ready(last=False):
            check_memory(order.request, count)
            with contextlib.suppress(BusyError):
                items = await selection.select(order.request, count, order.device, False)
        return items.split(order.count) if items else []

    def admit(self, order: Order) -> bool:
        """Count a batch that was drawn ahead, if the rate limit allows one. Then call `commit`."""
        if admitted := self._limiter.may_sample():
            self._limiter.reserve(order.rows(order.count))
        return admitted

    async def wait_for_credit(self, deadline: Deadline, guard: Guard) -> None:
        """Return once the rate limit allows a batch."""
        client = self._client
        while True:
            mark, last = client.notifier.mark(), guard() or client.finished
            client.check()
            if self._limiter.may_sample():
                return
            if last:
                raise _finished(self._limiter.why_learners_wait())
            await client.notifier.wait(mark, deadline.allow(self._limiter.why_learners_wait()))

    def commit(self, order: Order, items: Items) -> None:
        """The items have become a batch."""
        self._limiter.commit(order.rows(len(items.ids)))
        self.selection.delivered(items)
        for lookahead in order.request.lookaheads:
            self._advise(lookahead.advice)
            if lookahead.rows > 1 and self._client.state.words[state.UNLINKED]:
                self._advise(_UNLINKED)

    def give_back(self, order: Order, items: Items) -> None:
        """Their learner never got the items."""
        self._limiter.give_back(order.rows(len(items)))
        self.selection.give_back(items)
        self._client.notifier.notify()

    def _advise(self, advice: str | None) -> None:
        if advice and advice not in self._advised:
            self._advised.add(advice)
            _log.warning("%s", advice)

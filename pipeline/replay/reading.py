"""Reading rows by their index, and all rows once. Neither counts as sampling."""

import asyncio
from collections.abc import Callable
from typing import TYPE_CHECKING

import numpy as np

from headrace.actors.replay.by_id import by_node, read_from
from headrace.actors.replay.client import Client
from headrace.actors.replay.sampling import Order, check_memory
from headrace.actors.runtime.deadline import Deadline
from headrace.replay.access import Access
from headrace.storage.errors import EvictedError, HeadraceError, OptionError
from headrace.storage.ring.ring import NO_IDS, Ring, serials_of
from headrace.storage.sample.items import Items, join
from headrace.storage.sample.reader import Reader
from headrace.storage.sample.request import no_items
from headrace.storage.schema import Array
from headrace.storage.shm.mutex import BusyError

if TYPE_CHECKING:
    from tensordict import TensorDict


async def get(
    access: Access, ids: Array, order: Order, skip: bool, timeout: float | None
) -> "TensorDict":
    client = access.client
    items = _at_once(client, ids, order) or await _read(
        client, ids, order, Deadline("get()", timeout)
    )
    if len(items.ids) < len(ids) and not skip:
        raise await _absence(client, ids[~np.isin(ids, items.ids)], order)
    return access.batch(order, items, {})


def _at_once(client: Client, ids: Array, order: Order) -> Items | None:
    if (reader := client.reader) is None or client.remote or not client.current:
        return None
    try:
        return reader.read(order.fit(reader.layout), ids, order.device, wait=False)
    except BusyError:
        return None


async def _read(client: Client, ids: Array, order: Order, deadline: Deadline) -> Items:
    """The items that start at those of the ids that can start one, in their order."""
    if not client.current:
        await client.refresh(deadline)
    if (reader := client.reader) is None:
        raise EvictedError("The buffer has never held a row, so no index names one.")
    request, shares, unread = order.fit(reader.layout), list[Items](), ids
    check_memory(request, len(ids))
    while len(unread):
        try:
            if client.remote:
                reading = read_from(client, request, unread, order.device)
                found, unread = await deadline.wait(reading, f"shards {client.remote} to answer.")
            else:
                items = await client.nodes[0].run(Reader.read, request, ids, order.device)
                return items or no_items(request)
            shares, reason = shares + found, "the shards of these rows to answer."
        except BusyError as busy:
            reason = str(busy)
        if len(unread):
            await asyncio.sleep(min(0.05, deadline.allow(reason)))
            await client.refresh(deadline)
            client.check_open()
    if not shares:
        return no_items(request)
    found_ids = np.concatenate([share.ids for share in shares])
    places = np.flatnonzero(np.isin(ids, found_ids))
    by_id = np.argsort(found_ids, kind="stable")
    return join(shares).select(by_id[found_ids[by_id].searchsorted(ids[places])])


async def _absence(client: Client, ids: Array, order: Order) -> HeadraceError:
    held = np.zeros(len(ids), bool)
    if order.window.selective:
        for node, places in by_node(client, ids).items():
            held[places] = await node.fetch(_held, ids[places])
    what = f"{len(ids):,} of the rows, such as index {ids[held.argmin()]},"
    if held.all():
        return OptionError(
            f"{what} can't start such a sequence. Pass boundary='pad', or missing='skip'."
        )
    return EvictedError(
        f"{what} are evicted, or were never in this buffer. Pass missing='skip' to leave them out."
    )


def _held(reader: Reader, ids: Array, wait: bool) -> Array:
    return reader.rings.valid(ids)[0]


class RowCursor:
    """One pass over the rows that a buffer holds at its first step.

    It moves through all shards at the same pace, oldest rows first, as those are evicted next.
    """

    def __init__(self, order: Callable[[Access], Order]) -> None:
        self._order = order
        self._held: dict[int, range | Array] | None = None
        self._done = 0

    async def next(self, access: Access, check_open: Callable[[], None]) -> "TensorDict":
        client, order = access.client, self._order(access)
        if self._held is None:
            await client.sync()
            shards = range(client.config.spec.shards if client.reader else 0)
            self._held = await client.on_rings(_rows_of, dict.fromkeys(shards))
        total = sum(map(len, self._held.values()))
        while self._done < total:
            check_open()
            first = self._done
            ids = self._ids(first, end := min(total, first + order.count), client)
            items = await _read(client, ids, order, Deadline("rows()"))
            if first == self._done:  # Or another task has taken these meanwhile.
                batch = access.build(order, items, {})
                self._done = end
                if len(batch):
                    return batch
            await asyncio.sleep(0)
        raise StopAsyncIteration

    def _ids(self, first: int, end: int, client: Client) -> Array:
        """The ids at those places of the pass."""
        assert self._held is not None
        sizes, ids = np.array([len(rows) for rows in self._held.values()]), [NO_IDS]
        spans = zip(self._held.items(), _shares(first, sizes), _shares(end, sizes), strict=True)
        for (shard, rows), start, stop in spans:
            ids.append(serials_of(rows[start:stop]) << client.config.spec.shift | shard)
        return np.concatenate(ids)


def _shares(count: int, sizes: Array) -> list[int]:
    """How many of the first `count` rows each shard gives. It never falls as `count` grows."""
    shares, rest = [], int(sizes.sum())
    for size in sizes.tolist():
        shares.append(share := count * size // rest if rest else 0)
        count, rest = count - share, rest - size
    return shares


def _rows_of(ring: Ring, _: None) -> range | Array:
    with ring.locked():
        return ring.held()

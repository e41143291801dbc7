"""Sampling without replacement: one caller's walk through a pass over all machines' rows."""

import asyncio
from typing import Any

import numpy as np

from headrace.actors.replay.by_id import by_node, read_from
from headrace.actors.replay.client import Client
from headrace.actors.replay.selection import Selection, unless_absent
from headrace.storage.ring.ring import NO_IDS
from headrace.storage.sample.items import Items
from headrace.storage.sample.passes import Passes
from headrace.storage.sample.reader import Reader
from headrace.storage.sample.request import Request
from headrace.storage.schema import Array

_QUICK_READS = 8
_MOST_SPARE = 1 << 14


class ByPass(Selection):
    def __init__(self, client: Client) -> None:
        super().__init__(client)
        self._passes = Passes(
            client.config.spec.shift, client.seeds.getrandbits(62), client.statuses
        )

    def at_once(self, reader: Reader, request: Request, count: int, device: Any) -> Items | None:
        reader.gather_for(request, count, device, wait=False)
        shares, taken = list[Items](), list[Array]()
        try:
            while count and len(taken) < _QUICK_READS:
                taken.append(self._passes.take(count))
                if items := reader.read(request, taken[-1], device, wait=False):
                    shares.append(items)
                    count -= len(items)
        finally:
            if count and taken:
                self._passes.give_back(np.concatenate(taken))
        return None if count else shares[0] if len(shares) == 1 else self._joined(shares)

    async def select(self, request: Request, count: int, device: Any, last: bool) -> Items | None:
        """A whole pass with no item means that there is none."""
        if request.window.selective and not await self._masses(request):
            return None
        passes, shares, unread = self._passes, list[Items](), NO_IDS
        fruitful, spare, items = passes.number, 0, None
        try:
            while count and passes.number <= fruitful + 1:
                absent = [s for node in self._client.nodes if node.absent for s in node.shards]
                if not len(unread := passes.take(count + spare, absent)):
                    break
                if spare:  # Few rows start an item, so look at many, and keep the rest's turn.
                    startable = await self._startable(request, unread)
                    end = int(np.searchsorted(startable.cumsum(), count)) + 1
                    passes.give_back(unread[end:])
                    unread = unread[:end][startable[:end]]
                found, unread = await read_from(self._client, request, unread, device)
                passes.give_back(unread)
                unread, spare = NO_IDS, min(2 * spare + count, _MOST_SPARE)
                if found:
                    shares += found
                    count, fruitful = count - sum(map(len, found)), passes.number
                if count:
                    await asyncio.sleep(0)
            items = None if count else await self._batch(request, shares)
        finally:
            if items is None:
                passes.give_back(np.concatenate([*(share.ids for share in shares), unread]))
        return items

    async def _startable(self, request: Request, ids: Array) -> Array:
        startable = np.ones(len(ids), bool)
        for node, places in by_node(self._client, ids).items():
            known = await unless_absent(node.fetch(Reader.startable, request, ids[places]))
            startable[places] = True if known is None else known
        return startable

    def give_back(self, items: Items) -> None:
        self._passes.give_back(items.ids)

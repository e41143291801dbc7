"""Keeping the rows that a save has yet to copy from eviction.

Invariant: however the save ends, each hold that it took or renewed is released afterwards. So its
steps run on the background loop, where nothing cancels them, and a release follows the last one.
"""

import asyncio
from collections.abc import Coroutine
from concurrent.futures import Future
from typing import Any, TypeVar

from headrace.actors.replay.client import Client
from headrace.storage.checkpoint import snapshot
from headrace.storage.ring.ring import Ring
from headrace.storage.schema import Array
from headrace.storage.threads import background, settled, shielded, together

T = TypeVar("T")

_GRACE = 5.0  # Seconds that a save waits for other machines to release. Their holds lapse anyway.


class Holds:
    """One save's holds. It takes them in the shards' order, so that two saves can't deadlock."""

    def __init__(self, client: Client) -> None:
        self._client, self._over = client, False
        self._held: dict[int, range | Array] = {}
        self._last: tuple[int, Future[Any]] | None = None  # A shard, and the step on it.

    async def take(self, shard: int) -> range | Array:
        """Hold the shard's present rows. Returns their serials."""

        async def begin() -> None:
            self._held |= await self._client.on_rings(_begin, {shard: None}, lambda: self._over)

        await self._step(shard, begin())
        return self._held[shard]

    async def export(self, shard: int, rows: range | Array) -> snapshot.Chunk:
        """Copy held rows, which frees them and renews the hold on the rest."""
        copying = self._client.on_rings(snapshot.export, {shard: rows}, lambda: self._over)
        return (await self._step(shard, copying))[shard]

    async def _step(self, shard: int, work: Coroutine[Any, Any, T]) -> T:
        self._last = shard, (step := background().submit(work))
        return await shielded(step)

    async def release(self) -> None:
        self._over = True
        if self._last:
            releasing = background().submit(self._release(*self._last))
            await asyncio.wait([settled(releasing)], timeout=_GRACE)

    async def _release(self, last: int, step: Future[Any]) -> None:
        """The other shards don't wait for the last step, whose machine may be stopped."""

        async def free(shards: set[int]) -> None:
            await self._client.on_rings(Ring.hold, dict.fromkeys(shards))
            self._client.notifier.notify()

        async def free_last() -> None:
            await settled(step)
            await free(self._held.keys() & {last})

        await together(free(self._held.keys() - {last}), free_last())


def _begin(ring: Ring, _: None) -> range | Array:
    return ring.begin_hold()

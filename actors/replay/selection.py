"""How one caller's batches are chosen from all machines' shards."""

from abc import ABC, abstractmethod
from collections.abc import Awaitable
from typing import Any, TypeVar

import numpy as np

from headrace.actors.replay.client import Client
from headrace.actors.replay.remote import AbsentError, Node
from headrace.storage.sample.items import Items, join
from headrace.storage.sample.reader import QUICK_BYTES, Reader
from headrace.storage.sample.request import Request
from headrace.storage.sample.windows import Window
from headrace.storage.threads import in_thread, together

T = TypeVar("T")


class Selection(ABC):
    """Both ways to select give `count` items or None, and raise BusyError to be tried again."""

    prefetches = True  # Whether batches may be selected before their learner asks for them.

    def __init__(self, client: Client) -> None:
        self._client = client
        self.random = np.random.default_rng(client.seeds.getrandbits(62))

    def check(self, window: Window, count: int) -> None:  # noqa: B027
        """Refuse a batch that can't be selected this way."""

    def ready(self, last: bool) -> bool:
        """Whether the buffer holds enough rows to be sampled."""
        return self._client.size() >= self._client.config.min_size

    @abstractmethod
    def at_once(self, reader: Reader, request: Request, count: int, device: Any) -> Items | None:
        """Select without waiting, where all shards are on this machine."""

    @abstractmethod
    async def select(self, request: Request, count: int, device: Any, last: bool) -> Items | None:
        """Select from all machines. `last` says that no more rows will come."""

    def give_back(self, items: Items) -> None:  # noqa: B027
        """Undo the selection of items that their learner never got."""

    def delivered(self, items: Items) -> None:  # noqa: B027
        """Note that the learner has these items."""

    def lacking(self, request: Request, count: int) -> str:
        """What a learner waits for while it gets no batch, as the end of "waited for"."""
        return request.window.lacking(self._client.size())

    async def _masses(self, request: Request) -> dict[Node, float]:
        """Each present machine's mass of rows that can start an item."""
        statuses, sampler = self._client.statuses(), self._client.sampler

        async def mass(node: Node) -> float | None:
            known = [sampler.mass_of(statuses[shard]) for shard in node.shards]
            if None in known or (any(known) and request.window.selective):
                return await unless_absent(node.fetch(Reader.mass, request))
            return sum(filter(None, known))

        nodes = [node for node in self._client.nodes if not node.absent]
        if not request.window.selective and sampler.mass_of(statuses[0]) is not None:
            masses = [await mass(node) for node in nodes]  # None of them has to ask.
        else:
            masses = await together(*map(mass, nodes))
        return {node: mass for node, mass in zip(nodes, masses, strict=True) if mass}

    async def _batch(self, request: Request, shares: list[Items]) -> Items:
        """`_joined`, in a thread if that is a large copy."""
        copies = len(shares) > 1 or self._client.remote
        if copies and sum(map(len, shares)) * request.item_bytes > QUICK_BYTES:
            return await in_thread(self._joined, shares)
        return self._joined(shares)

    def _joined(self, shares: list[Items]) -> Items:
        """Shuffled if there are other machines. Else a seed gives one result by either way."""
        mixed = len(shares) > 1 and self._client.remote
        return join(shares, self.random.permutation(sum(map(len, shares))) if mixed else None)


async def unless_absent(fetch: Awaitable[T]) -> T | None:
    try:
        return await fetch
    except AbsentError:
        return None

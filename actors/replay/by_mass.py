"""Sampling with replacement: each machine's share of a batch follows its mass."""

from typing import Any

import numpy as np

from headrace.actors.replay.selection import Selection, unless_absent
from headrace.storage.sample.items import Items
from headrace.storage.sample.reader import Reader
from headrace.storage.sample.request import Request
from headrace.storage.threads import together


class ByMass(Selection):
    """All machines are asked at once. The others take the share of one that has none to give."""

    def at_once(self, reader: Reader, request: Request, count: int, device: Any) -> Items | None:
        return reader.draw(request, count, device, wait=False)

    async def select(self, request: Request, count: int, device: Any, last: bool) -> Items | None:
        nodes, shares = [node for node in self._client.nodes if not node.absent], list[Items]()
        masses = await self._masses(request) if len(nodes) > 1 else dict.fromkeys(nodes, 1.0)
        while count and masses:
            chances = np.array(list(masses.values()))
            counts = self.random.multinomial(count, chances / chances.sum()).tolist()
            asked = {node: n for node, n in zip(masses, counts, strict=True) if n}
            draws = [n.fetch(Reader.draw, request, c, n.landing(device)) for n, c in asked.items()]
            for node, items in zip(asked, await together(*map(unless_absent, draws)), strict=True):
                if items is None:
                    del masses[node]
                else:
                    shares.append(items)
                    count -= len(items)
        return None if count else await self._batch(request, shares)

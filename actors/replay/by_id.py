"""Reading the items that start at given rows, on whichever machines hold them."""

from typing import Any

import numpy as np

from headrace.actors.replay.client import Client
from headrace.actors.replay.remote import AbsentError, Node
from headrace.storage.ring.ring import NO_IDS
from headrace.storage.sample.items import Items
from headrace.storage.sample.reader import Reader
from headrace.storage.sample.request import Request
from headrace.storage.schema import Array
from headrace.storage.threads import together


def by_node(client: Client, ids: Array) -> dict[Node, Array]:
    """For each machine that holds some of these rows, their places among the ids."""
    shards = ids & (1 << client.config.spec.shift) - 1
    places = {node: np.flatnonzero(np.isin(shards, node.shards)) for node in client.nodes}
    return {node: own for node, own in places.items() if len(own)}


async def read_from(
    client: Client, request: Request, ids: Array, device: Any
) -> tuple[list[Items], Array]:
    """Each machine's items, less those that can't be had, and the ids of absent machines."""
    unread = [NO_IDS]

    async def read(node: Node, own: Array) -> Items | None:
        try:
            return await node.fetch(Reader.read, request, own, node.landing(device))
        except AbsentError:
            unread.append(own)
            return None

    found = await together(*(read(node, ids[own]) for node, own in by_node(client, ids).items()))
    return [items for items in found if items], np.concatenate(unread)

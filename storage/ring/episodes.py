"""A ring's rows in the order of their episodes, which its links give."""

from typing import NamedTuple

import numpy as np

from headrace.storage.ring import kernels
from headrace.storage.ring.ring import Ring
from headrace.storage.schema import Array

LAST = 4  # Beside ENDS and TERMINATES: the ring holds no later step of this row's episode.


class InOrder(NamedTuple):
    """Row ids, each episode's side by side and the oldest episodes first, and each row's bits."""

    ids: Array
    flags: Array


def in_order(ring: Ring, _: None = None) -> InOrder:
    """The rows that it holds now. This takes a few integers of memory for each."""
    with ring.locked():
        tail, held = ring.tail, ring.held()
        links = ring.links[ring.slots(tail, ring.head)]
    distances, flags = links >> 2 & kernels.DISTANCE, (links & 3).astype(np.uint8)
    distances[flags & kernels.ENDS != 0] = 0
    order, gone = np.arange(len(links)), np.zeros(len(links), bool)
    if not isinstance(held, range):  # A queue's rows aren't read in their order.
        gone = ~np.isin(tail + order, held)
        distances[gone | gone[order + distances]] = 0
    flags[distances == 0] |= LAST
    if (distances > 1).any():  # Episodes interleave.
        firsts, leading = order.copy(), np.flatnonzero(distances)
        firsts[leading + distances[leading]] = leading
        while not np.array_equal(further := firsts[firsts], firsts):  # It doubles the reach.
            firsts = further
        order = firsts.argsort(kind="stable")
    order = order[~gone[order]]
    return InOrder(ring.ids(tail + order), flags[order])

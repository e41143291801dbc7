"""The buffer as a queue: taking the oldest unread rows from this machine's rings."""

from contextlib import ExitStack
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from headrace.storage.ring.layout import Spec
from headrace.storage.ring.ring import Ring
from headrace.storage.sample.items import Items
from headrace.storage.sample.reader import Reader
from headrace.storage.sample.request import Request
from headrace.storage.sample.samplers import Even
from headrace.storage.sample.windows import Window
from headrace.storage.schema import MASK, Array, Key

CLAIMED: Key = ("_claimed",)  # Among the leaves that `take` gives: the ids of each item's rows.


@dataclass(frozen=True)
class Fifo(Even):
    """A queue: each row goes to one learner, oldest first in each shard.

    Writers wait rather than evict an unread row. Sequences don't overlap, need `boundary="pad"`
    or `"cross"`, and carry a mask. Once collection has finished, the last batch may be short.
    """

    def shape_rings(self, spec: Spec) -> Spec:
        return replace(spec, queue=True)


@dataclass(frozen=True)
class Claim:
    """`count` items under one token.

    Attributes:
        flush: Whether sequences needn't wait for their last rows.
        own: Whether the learner is the process that takes the rows.
    """

    token: int
    count: int
    flush: bool = False
    own: bool = True


def take(reader: Reader, request: Request, claim: Claim, device: Any, wait: bool) -> Items | None:
    """Claim and gather up to `claim.count` items. If it raises, it has claimed none."""
    gather, window = reader.gather_for(request, claim.count, device, wait), request.window
    rings = sorted(reader.rings.by_shard.values(), key=_filled, reverse=True)
    total, count, found = sum(map(_filled, rings)) or 1, claim.count, []
    turns = [(ring, count * _filled(ring) // total) for ring in rings]
    with ExitStack() as undo:
        for ring, share in turns + [(ring, count) for ring in rings]:  # Its share first, then any.
            if wanted := min(count, share):
                with ring.locked(wait=wait):
                    runs = _claim(ring, window, claim, wanted, undo)
                found.append(np.where(runs < 0, -1, ring.ids(runs)))
                count -= len(runs)
        if count == claim.count:
            return None
        ids = np.concatenate(found)
        items = reader.items(gather, request, ids if window.length else ids[:, 0].copy(), wait)
        undo.pop_all()
    if window.length:
        items.leaves[MASK] = ids >= 0
    items.leaves[CLAIMED] = ids
    return reader.still_held(items)


def _filled(ring: Ring) -> int:
    """Read rows count while an unread one keeps them in the ring, as they hold writers up too."""
    return ring.head - ring.tail


def _claim(ring: Ring, window: Window, claim: Claim, count: int, undo: ExitStack) -> Array:
    """A sequence that is in a writer's way can't wait for its last rows. They may never come."""
    claims, held, length = ring.claims, range(ring.tail, ring.head), window.length or 1
    assert claims is not None
    if claim.own:
        claims.own(claim.token)
    runs = np.empty((0, length), np.int64)
    urgent = claims.in_the_way(ring.capacity - len(held)) if length > 1 else 0
    for starts, flush in ((held[:urgent], True), (held, claim.flush)):
        if starts and len(runs) < count:
            shape = count - len(runs), length
            some = claims.take(starts, held.stop, claim.token, shape, window.cross, flush)
            undo.callback(claims.release, some, claim.token)
            runs = np.concatenate([runs, some])
    return runs


def settle(ring: Ring, claim: tuple[int, bool | Array], *, wait: bool = True) -> None:
    """End the claim of a token. All its rows are read, or none, or those with the given ids.

    The others are unread again. A claim has such rows if a shard died before it could answer.
    """
    token, read = claim
    with ring.locked(wait=wait):
        if not isinstance(read, bool):
            assert ring.claims is not None
            serials = read >> ring.layout.spec.shift
            ring.claims.mark_read(serials[ring.ids(serials) == read], token)
        ring.settle(token, read is True)

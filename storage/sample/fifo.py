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
from headrace.storage.schema import MASK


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
    """`count` items under one token. With `flush`, sequences needn't wait for their last rows."""

    token: int
    count: int
    flush: bool


def take(reader: Reader, request: Request, claim: Claim, device: Any, wait: bool) -> Items | None:
    """Claim and gather up to `claim.count` items. If it raises, it has claimed none."""
    gather, window = reader.gather_for(request, claim.count, device, wait), request.window
    rings, count, found = reader.rings.by_shard.values(), claim.count, []
    total = sum(ring.size for ring in rings) or 1
    with ExitStack() as undo:
        for share in (lambda ring: claim.count * ring.size // total, lambda ring: claim.count):
            for ring in sorted(rings, key=lambda ring: -ring.size):  # By size first, then any.
                if wanted := min(count, share(ring)):
                    claims = ring.claims
                    assert claims is not None
                    with ring.locked(wait=wait):
                        shape, held = (wanted, window.length or 1), range(ring.tail, ring.head)
                        runs = claims.take(held, claim.token, shape, window.cross, claim.flush)
                    undo.callback(claims.release, runs, claim.token)
                    found.append(np.where(runs < 0, -1, ring.ids(runs)))
                    count -= len(runs)
        if count == claim.count:
            return None
        ids = np.concatenate(found)
        items = reader.items(gather, request, ids if window.length else ids[:, 0].copy(), wait)
        undo.pop_all()
    if window.length:
        items.leaves[MASK] = ids >= 0
    return reader.still_held(items)


def settle(ring: Ring, claim: tuple[int, bool], *, wait: bool = True) -> None:
    """End the claim of a token. Its rows are read, or else unread again."""
    with ring.locked(wait=wait):
        ring.settle(*claim)

"""Rewriting stored rows, on whichever machines hold them."""

import contextlib

import numpy as np

from headrace.actors.replay.by_id import by_node
from headrace.actors.replay.client import Client
from headrace.actors.replay.selection import unless_absent
from headrace.actors.runtime.deadline import Deadline
from headrace.storage.errors import OptionError
from headrace.storage.sample.reader import QUICK_BYTES, Reader
from headrace.storage.sample.update import Update, apply_to
from headrace.storage.sample.windows import Consecutive
from headrace.storage.schema import Array
from headrace.storage.shm.mutex import BusyError
from headrace.storage.threads import in_thread, shielded

_GRACE = 5.0  # Seconds that a cancelled caller waits for the update to stop reading its data.


async def rewrite(client: Client, reader: Reader, update: Update) -> None:
    """Once begun, it goes on even if the call is cancelled."""
    if update.mask is None and (steps := update.rows.grid[1]) > 1:
        await _check_whole(client, update.starts, Consecutive(steps, update.cross))
    row_bytes = sum(leaf.field.nbytes for leaf in update.rows.leaves.values())
    if not client.remote and len(update.rows) * (row_bytes + 256) <= QUICK_BYTES:
        with contextlib.suppress(BusyError):
            update.apply(reader.rings, wait=False)
            return
    await shielded(_slowly(client, update), grace=_GRACE)


async def _slowly(client: Client, update: Update) -> None:
    def by_shard() -> dict[int, Update]:
        shards = update.starts & (1 << client.config.spec.shift) - 1
        return {s: update.select(np.flatnonzero(shards == s)) for s in np.unique(shards).tolist()}

    await client.on_rings(apply_to, await in_thread(by_shard))


async def _check_whole(client: Client, starts: Array, window: Consecutive) -> None:
    """Without its mask, a padded window's zeros would go into rows that have come since."""
    for node, places in by_node(client, starts).items():
        call = unless_absent(node.fetch(_any_short, starts[places], window))
        if await (Deadline("update()").wait(call, node.reason) if client.remote else call):
            raise OptionError(
                f"Some windows have fewer than the data's {window.length} steps. Pass the boundary "
                "that they were sampled with and, for padded ones, mask=batch['collector', 'mask']."
            )


def _any_short(reader: Reader, starts: Array, window: Consecutive, wait: bool) -> bool:
    short = ~window.can_start(reader.rings, starts)
    return bool(short.any() and reader.rings.valid(starts[short])[0].any())

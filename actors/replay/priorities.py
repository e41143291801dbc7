"""Setting and reading priorities, over all machines."""

from collections.abc import Collection

from headrace.actors.replay.client import Client
from headrace.storage.ring.priorities import masses_of
from headrace.storage.ring.ring import Ring
from headrace.storage.schema import Array
from headrace.storage.shm.mutex import BusyError
from headrace.storage.threads import in_thread, shielded

_QUICK_ROWS = 1 << 16


async def update(client: Client, ids: Array, priorities: Array, alpha: float) -> None:
    """Refuses bad priorities whole. Once begun, it goes on even if the call is cancelled."""
    if len(ids) > _QUICK_ROWS:
        ids, masses = await in_thread(lambda: (ids.copy(), masses_of(priorities, alpha)))
        await shielded(_in_full(client, ids, masses))
        return
    masses, slow = masses_of(priorities, alpha), list(client.remote)
    for shard, ring in client.rings.items():
        try:
            ring.set_masses(ids, masses, wait=False)
        except BusyError:
            slow.append(shard)
    if slow:
        await shielded(_in_full(client, ids.copy(), masses, slow))


async def _in_full(
    client: Client, ids: Array, masses: Array, shards: Collection[int] | None = None
) -> None:
    spec = client.config.spec
    owners = ids & (1 << spec.shift) - 1
    places = {shard: owners == shard for shard in shards or range(spec.shards)}
    work = {shard: (ids[own], masses[own]) for shard, own in places.items() if own.any()}
    if client.reader:
        await client.on_rings(_set_masses, work)


def _set_masses(ring: Ring, update: tuple[Array, Array]) -> None:
    ring.set_masses(update[0].copy(), update[1].copy())


def least_mass(client: Client) -> float:
    """The smallest mass in the buffer, or 0 if every priority is zero."""
    leasts = [ring.tree.least for ring in client.rings.values() if ring.tree]
    leasts += [client.state.status(shard).least for shard in client.remote]
    return min(filter(None, leasts), default=0.0)

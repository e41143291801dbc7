"""The actor that holds a buffer's memory on one machine, so that it outlives any shard."""

import time
from collections.abc import Collection

from headrace.actors.replay import state
from headrace.actors.replay.state import Config, Directory, ShardLocation, SharedState, Stamped
from headrace.actors.runtime.failure import Failure
from headrace.storage import allocation
from headrace.storage.allocation import RingHandle
from headrace.storage.ring.layout import Layout
from headrace.storage.ring.ring import Ring
from headrace.storage.schema import Array, Schema
from headrace.storage.shm.memory import SegmentHandle
from headrace.storage.threads import in_thread


class StorageOwner:
    """Holds the shared state and the rings of one machine."""

    def __init__(self, config: Config, node: str) -> None:
        self._config, self._node = config, node
        self._state = SharedState(config)
        self._directory = Directory(0, None, (ShardLocation(),) * config.spec.shards)
        self._rings: dict[int, Ring] = {}
        self._reserved: dict[int, Ring] = {}

    async def shared_state(self) -> SegmentHandle:
        return self._state.segment.handle

    async def directory(
        self, pid: int, opened: Collection[int]
    ) -> tuple[Directory, dict[int, RingHandle]]:
        """The directory, and handles to the rings here that process `pid` hasn't opened."""
        new = {s: ring for s, ring in self._rings.items() if s not in opened}
        return self._directory, {s: allocation.share_ring(ring, pid) for s, ring in new.items()}

    async def reserve(self, directory: Directory) -> None:
        """Allocate the rings that `directory` adds here. Nobody sees them until `adopt`."""
        self._reserved = {}
        if directory.schema is not None:
            self._reserved = await in_thread(self._allocate, directory, directory.schema)

    def _allocate(self, directory: Directory, schema: Schema) -> dict[int, Ring]:
        layout, places = Layout(self._config.spec, schema), directory.places
        new = [s for s, p in enumerate(places) if p.node == self._node and s not in self._rings]
        allocation.check_room_for(layout, new)
        return allocation.create_rings(layout, {s: places[s].first_serial for s in new})

    async def adopt(self, directory: Directory) -> None:
        rings = self._rings | self._reserved
        self._rings = {s: r for s, r in rings.items() if directory.places[s].node == self._node}
        self._directory, self._reserved = directory, {}
        self._state.words[state.EPOCH] = directory.epoch
        self._state.notifier.notify()

    async def exchange(
        self,
        counters: dict[int, int],
        flags: list[int],
        ending: Failure | None,
        totals: Array,
        statuses: Stamped,
    ) -> tuple[list[int], Array, Stamped]:
        """Take the other machines' news, and answer with this one's."""
        self._state.merge_flags(flags)
        for shard, stamped in statuses.items():
            self._state.mirror(shard, *stamped)
        self._state.limiter.others[:] = totals
        for word, value in counters.items():
            self._state.words[word] = value
        if ending:
            self._state.end(ending)
        self._state.notifier.notify()
        return self._state.flags, self._state.limiter.own.copy(), stamped_statuses(self._rings)

    async def close(self, ending: Failure) -> None:
        self._state.end(ending)
        for ring in self._rings.values():
            allocation.remove_files(ring)
        self._rings, self._reserved = {}, {}


def stamped_statuses(rings: dict[int, Ring]) -> Stamped:
    return {shard: (ring.status(), time.monotonic()) for shard, ring in rings.items()}

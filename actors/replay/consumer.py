"""One collector's rollouts, from its queue into the buffer."""

import asyncio
import contextlib
import logging

import numpy as np

from headrace.actors.collect.rollout import FLAGS, HIDDEN, STEP, TRACK, Header
from headrace.actors.replay.connection import BufferConnection
from headrace.actors.replay.state import EnvShards, Resumption
from headrace.actors.replay.writer import Writer
from headrace.actors.runtime.deadline import Deadline
from headrace.actors.runtime.failure import Failure
from headrace.actors.transport.queue import Receiver, Slot
from headrace.storage import allocation
from headrace.storage.bookkeeping import Continuity, Prepared
from headrace.storage.errors import DeviceError
from headrace.storage.ring.column import WriteId
from headrace.storage.ring.ring import Ring
from headrace.storage.ring.rows import Rows

_log = logging.getLogger("headrace")


class RolloutConsumer:
    """Runs in the actor of `shard`, and goes on from where `writer` `began`."""

    def __init__(
        self,
        connection: BufferConnection,
        shard: int,
        writer: int,
        env_shards: EnvShards,
        began: Resumption,
    ) -> None:
        self._spec = connection.config.spec
        self._number, self._began = writer, began
        self._pins = allocation.on_gpu(self._spec, shard) and self._spec.pin_memory is not False
        self._writer = self._repeater = Writer(connection, env_shards, collector=True)
        if began.env_shards != env_shards:
            self._repeater = Writer(connection, began.env_shards, collector=True)

    async def drain(self, receiver: Receiver) -> None:
        """Store rollouts until their collector ends.

        It answers each with a Failure, or with whether the learners held the rollout back. After
        a Failure it stores none, as the collector's successor takes those steps anew.
        """
        failure = None
        with contextlib.closing(receiver), contextlib.suppress(ConnectionError):
            while True:
                slot = await receiver.get()
                try:
                    receiver.release(slot, failure or await self._store(slot))
                except Exception as error:
                    receiver.release(slot, failure := Failure.of(error))
                await asyncio.sleep(0)

    async def _store(self, slot: Slot) -> bool:
        header: Header = slot.note
        # The last write may be unfinished, and each ring drops what it has had of it. But whole
        # episodes may go to other shards the second time, so there no part of a repeat is written.
        ahead = header.position - self._began.position
        by_env = self._began.env_shards and header.time_major
        if 0 in slot.shape or ahead < 0 or not (ahead or by_env):
            return False
        data, id = slot.cache or await self._prepare(slot), WriteId(self._number, header.position)
        writer = self._writer if ahead else self._repeater
        return await writer.write(data, Deadline("A writer"), counted=True, id=id)

    async def _prepare(self, slot: Slot) -> Prepared:
        """Describe a slot's rows. A description that copied nothing serves its next rollout too."""
        self._pin(slot)
        visible = {key: array for key, array in slot.arrays.items() if key not in HIDDEN}
        if not slot.note.time_major:
            rows = Rows.of(visible, slot.schema, timed=len(slot.shape) == 2)
            return await self._writer.prepare(rows, collected=True)
        hidden = {
            key: np.require(slot.arrays[key].reshape(-1), requirements="W")
            for key in slot.arrays.keys() - visible.keys()
        }
        rows = Rows.of(visible, slot.schema)
        data = await self._writer.prepare(rows, flags=hidden[FLAGS], collected=True)
        tracks = hidden.get(TRACK, np.arange(len(rows)) % slot.shape[1])
        data.continuity = Continuity(tracks, hidden[STEP])
        views = all(leaf is rows.leaves.get(key) for key, leaf in data.rows.leaves.items())
        if views and data.masses is None:
            slot.cache = data
        return data

    def _pin(self, slot: Slot) -> None:
        if slot.segment and self._pins:
            from headrace.storage.columns import cuda

            try:
                cuda.pin(slot.segment)
            except DeviceError as error:
                if self._spec.pin_memory:
                    raise
                self._pins = False
                _log.warning("%s Rollouts reach the GPU from unpinned memory instead.", error)


async def stored_position(connection: BufferConnection, writer: int) -> int:
    """How many of a collector's steps this machine's rings have had."""
    await connection.refresh()
    positions = await connection.on_rings(_position, dict.fromkeys(connection.rings, writer))
    return max(positions.values(), default=0)


def _position(ring: Ring, writer: int) -> int:
    with ring.locked():
        return ring.writers.position(writer)

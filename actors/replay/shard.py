"""The shard actor: it writes collectors' rollouts, and serves callers on other machines.

The storage owner holds the rows, so a shard that is killed comes back with all of them.
It imports PyTorch only for GPU storage.
"""

import asyncio
import contextlib
import logging
import pickle
from collections.abc import Callable
from typing import Any

import numpy as np

from headrace.actors.collect.rollout import FLAGS, HIDDEN, STEP, TRACK, Header
from headrace.actors.replay.connection import BufferConnection
from headrace.actors.replay.coordinator import Coordinator
from headrace.actors.replay.owner import stamped_statuses
from headrace.actors.replay.state import Config, EnvShards, Reply, Resumption, ShardCalls
from headrace.actors.replay.writer import Writer
from headrace.actors.runtime.deadline import Deadline
from headrace.actors.runtime.failure import Failure
from headrace.actors.runtime.runtime import Actor, repeatable
from headrace.actors.transport.direct import Listener, Port, pack
from headrace.actors.transport.queue import QueueAddress, Receiver, Slot
from headrace.storage import allocation
from headrace.storage.bookkeeping import Continuity, Prepared
from headrace.storage.errors import ClosedError, DeviceError
from headrace.storage.ring import kernels
from headrace.storage.ring.column import WriteId
from headrace.storage.ring.ring import Ring
from headrace.storage.ring.rows import Rows
from headrace.storage.sample.samplers import Sampler
from headrace.storage.shm.mutex import BusyError
from headrace.storage.threads import in_thread, run_blocking, stop, together

_log = logging.getLogger("headrace")


class RolloutConsumer:
    """Stores one collector's rollouts, in the actor of `shard`. It resumes where `began` says."""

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
                    receiver.release(slot, failure or await self.store(slot))
                except Exception as error:
                    receiver.release(slot, failure := Failure.of(error))
                await asyncio.sleep(0)

    async def close(self) -> None:
        await together(self._writer.close(), self._repeater.close())

    async def store(self, slot: Slot) -> bool:
        """Returns whether the learners held the rollout back."""
        header: Header = slot.note
        # The last write may be unfinished, and each ring drops what it has had of it. But whole
        # episodes may go to other shards the second time, so there no part of a repeat is written.
        ahead = header.position - self._began.position
        by_env = self._began.env_shards and header.time_major
        if 0 in slot.shape or ahead < 0 or not (ahead or by_env):
            return False
        data = (None if header.tensors else slot.cache) or await self._prepare(slot)
        id = WriteId(self._number, header.position)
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
        if shared := slot.note.tensors:
            rows.leaves |= shared.leaves()
        data = await self._writer.prepare(rows, flags=hidden[FLAGS], collected=True)
        tracks = hidden.get(TRACK, np.arange(len(rows)) % slot.shape[1])
        data.continuity = Continuity(tracks, hidden[STEP])
        views = all(leaf is rows.leaves.get(key) for key, leaf in data.rows.leaves.items())
        if views and data.masses is None and not shared:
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


def load_kernels() -> None:
    """For the process that shards are forked from. The first kernel takes half a second."""
    kernels.prepare("write")


class Shard(ShardCalls):
    """Shard `index` of a buffer. `sampler` gives it its copy."""

    def __init__(
        self,
        config: Config,
        sampler: Callable[[], Sampler],
        coordinator: Actor[Coordinator],
        index: int,
    ) -> None:
        self._config, self._sampler = config, sampler
        self._coordinator, self._index = coordinator, index
        self._consumers: dict[int, asyncio.Task[None]] = {}
        self._listener: Listener | None = None
        self._open, self._reads = asyncio.Event(), False

    async def start(self, node: str, host: str | None) -> Port | None:
        """With a `host`, it also serves samples on a port there."""
        await in_thread(allocation.prepare_kernels, self._config.spec, "write")
        self._node = node
        self._connection = await BufferConnection.attach(
            self._config, self._sampler(), self._coordinator, node
        )
        self._listener = Listener(host, self._serve_pickled) if host else None
        self._open.set()
        return self._listener.port if self._listener else None

    async def heartbeat(self, seconds: int) -> None:
        """Answer after so long. Raises sooner if the storage owner or a consumer has died."""
        for _ in range(seconds):
            await asyncio.sleep(1)
            if not self._connection.owner_alive:
                raise ClosedError("The storage owner of its rows has died.")
            for writer in [writer for writer, task in self._consumers.items() if task.done()]:
                self._consumers.pop(writer).result()

    async def feed(
        self, writer: int, source: QueueAddress, env_shards: EnvShards, began: Resumption
    ) -> int:
        began = began._replace(position=max(began.position, await self.unfeed(writer)))
        consumer = RolloutConsumer(self._connection, self._index, writer, env_shards, began)
        task = asyncio.ensure_future(consumer.drain(source.connect(self._node)))
        task.add_done_callback(lambda _: self._connection.behind(consumer.close()))
        self._consumers[writer] = task
        return began.position

    async def unfeed(self, writer: int) -> int:
        await self._open.wait()
        if task := self._consumers.pop(writer, None):
            await stop(task)
        connection = self._connection
        await connection.refresh()
        positions = await connection.on_rings(_position, dict.fromkeys(connection.rings, writer))
        return max(positions.values(), default=0)

    @repeatable
    async def serve_packed(self, call: bytes) -> Any:
        return pack(await self._serve_pickled(call))

    async def _serve_pickled(self, call: bytes) -> Reply:
        return await self._serve(*pickle.loads(call))

    async def serve(self, operation: Any, args: tuple[Any, ...]) -> Reply:
        reply = await self._serve(operation, args)
        self._connection.notifier.notify()
        return reply

    async def _serve(self, operation: Any, args: tuple[Any, ...]) -> Reply:
        await self._open.wait()
        if not self._reads:
            await in_thread(allocation.prepare_kernels, self._config.spec, "read")
            self._reads = True
        connection = self._connection
        await connection.refresh()
        if (table := connection.table) is None or self._index not in connection.rings:
            raise ClosedError(f"Shard {self._index} has no ring on this machine.")
        try:
            result, reason = await run_blocking(operation, table, *args), None
        except BusyError as busy:
            result, reason = None, str(busy)
        return Reply(result, reason, stamped_statuses(connection.rings))

    async def close(self) -> None:
        await stop(*self._consumers.values())
        self._consumers = {}
        if self._listener:
            await self._listener.close()
        self._connection.detach()


def _position(ring: Ring, writer: int) -> int:
    with ring.locked():
        return ring.writers.position(writer)

"""The shard actor: it writes collectors' rollouts, and serves callers on other machines.

The storage owner holds the rows, so a shard that is killed comes back with all of them.
It imports PyTorch only for GPU storage.
"""

import asyncio
import pickle
from collections.abc import Callable
from typing import Any

from headrace.actors.replay.connection import BufferConnection
from headrace.actors.replay.consumer import RolloutConsumer, stored_position
from headrace.actors.replay.coordinator import Coordinator
from headrace.actors.replay.owner import stamped_statuses
from headrace.actors.replay.state import Config, EnvShards, Reply, Resumption, ShardCalls
from headrace.actors.runtime.runtime import Actor, repeatable
from headrace.actors.transport.direct import Listener, Port, pack
from headrace.actors.transport.queue import QueueAddress
from headrace.storage import allocation
from headrace.storage.errors import ClosedError
from headrace.storage.ring import kernels
from headrace.storage.sample.samplers import Sampler
from headrace.storage.shm.mutex import BusyError
from headrace.storage.threads import in_thread, run_blocking, stop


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
        self._consumers[writer] = asyncio.ensure_future(consumer.drain(source.connect(self._node)))
        return began.position

    async def unfeed(self, writer: int) -> int:
        await self._open.wait()
        if task := self._consumers.pop(writer, None):
            await stop(task)
        return await stored_position(self._connection, writer)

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

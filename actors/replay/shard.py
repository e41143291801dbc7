"""The shard actor: it writes collectors' rollouts, and serves callers on other machines.

It holds no row itself. The keeper does, so a shard that is killed comes back with all of them.
It imports PyTorch only for GPU storage.
"""

import asyncio
import contextlib
import logging
import pickle
import time
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from headrace.actors.collect.rollout import FLAGS, STEP, Header
from headrace.actors.replay.client import Link
from headrace.actors.replay.sampling import read_here, updating
from headrace.actors.replay.state import Config
from headrace.actors.replay.writing import Writer, unpacking
from headrace.actors.runtime.failure import Failure
from headrace.actors.runtime.runtime import Actor
from headrace.actors.transport.direct import Listener, Port
from headrace.actors.transport.packing import pack
from headrace.actors.transport.queue import Inlet, Slot, Source
from headrace.storage import allocation
from headrace.storage.checkpoint import snapshot
from headrace.storage.errors import ClosedError, DeviceError
from headrace.storage.ring.ring import Status, WriteId
from headrace.storage.ring.rows import Rows
from headrace.storage.sample.reader import Reader
from headrace.storage.schema import SKIP
from headrace.storage.threads import in_thread
from headrace.storage.write.bookkeeping import Prepared
from headrace.storage.write.router import Dealer, Lanes

_log = logging.getLogger("headrace")


class Shard:
    """Shard `index` of a buffer."""

    def __init__(self, config: Config, home: Actor, index: int) -> None:
        self._config, self._home, self._index = config, home, index
        self._feeds: dict[int, asyncio.Task[None]] = {}
        self._reader: Reader | None = None
        self._listener: Listener | None = None
        self._open = asyncio.Event()

    async def start(self, node: str, host: str | None) -> Port | None:
        """With a `host`, it also answers `serve` on a port there."""
        await in_thread(allocation.prepare_kernels, self._config.spec, "write")
        self._node = node
        self._link = await Link.attach(self._config, self._home, node, None)
        self._listener = Listener(host, self.serve) if host else None
        self._open.set()
        return self._listener.port if self._listener else None

    async def heartbeat(self, wait: float) -> None:
        await asyncio.sleep(wait)
        if not self._link.board.segment.handle.alive():
            raise ClosedError("The keeper of its rows has died.")

    async def feed(self, stream: int, source: Source, lanes: Sequence[int] | None) -> int:
        """Store a collector's rollouts from now on. Returns the stream's steps stored so far.

        `lanes` has a shard for each env. With None, whole episodes are dealt to the shards.
        """
        await self._open.wait()
        await self.unfeed(stream)
        await self._link.refresh()
        inlet = source.connect(self._node)
        self._feeds[stream] = asyncio.ensure_future(self._drain(stream, inlet, lanes))
        return await in_thread(self._position, stream)

    async def unfeed(self, stream: int) -> None:
        if task := self._feeds.pop(stream, None):
            task.cancel()
            await asyncio.wait([task])

    def _position(self, stream: int) -> int:
        position = 0
        for ring in self._link.rings.values():
            with ring.locked():
                position = max(position, ring.position(stream))
        return position

    async def _drain(self, stream: int, inlet: Inlet, lanes: Sequence[int] | None) -> None:
        by_lane, by_episode = (
            Writer(self._link, (lanes and Lanes(lanes)) or None),
            Writer(self._link),
        )
        # Episodes may be dealt differently a second time, so no part of a repeat is written.
        stored = await in_thread(self._position, stream)
        with contextlib.closing(inlet), contextlib.suppress(ConnectionError):
            while True:
                item = await inlet.get()
                note: Header = item.note
                try:
                    writer = by_lane if note.time_major else by_episode
                    repeat = note.position <= stored and isinstance(writer.dealer, Dealer)
                    limited = not repeat and await self._write(
                        writer, item, WriteId(stream, note.position)
                    )
                except Exception as error:
                    inlet.release(item, Failure.of(error))
                else:
                    inlet.release(item, limited)
                await asyncio.sleep(0)

    async def _write(self, writer: Writer, item: Slot, ticket: WriteId) -> bool:
        """Write a slot's steps as one block. Returns whether the rate limit held them back."""
        if 0 in item.shape:
            return False
        note: Header = item.note
        if note.time_major:
            steps, kept = item.arrays[STEP], item.arrays[FLAGS] < SKIP
            if (gaps := np.flatnonzero(steps[0] != vars(writer).get("expected", 0))).size:
                writer.dealer.forget(*[gaps] * isinstance(writer.dealer, Lanes))
            vars(writer)["expected"] = steps[-1] + kept[-1]
        if (data := item.cache or await self._prepare(writer, item)) is None:
            return False
        limited = await writer.admitted()
        await writer.commit(data, counted=True, ticket=ticket)
        return limited

    async def _prepare(self, writer: Writer, item: Slot) -> Prepared | None:
        """Describe a slot's rows. A description that copied nothing serves its next rollout too."""
        self._pin(item)
        note: Header = item.note
        arrays, flags = dict(item.arrays), None
        if note.time_major:
            del arrays[STEP]
            flags = np.require(arrays.pop(FLAGS).reshape(-1), requirements="W")
        rows = Rows.of(arrays, item.schema, timed=not note.time_major and len(item.shape) == 2)
        by_lane = isinstance(writer.dealer, Lanes)
        if flags is not None and isinstance(writer.dealer, Dealer):
            kept = (flags < SKIP).nonzero()[0]
            rows = Rows.of({k: leaf.take(kept) for k, leaf in rows.leaves.items()}, item.schema)
            flags = flags[kept]
        if not len(rows):
            return None
        data = await writer.prepare(rows, flags)
        if (
            by_lane or not note.time_major
        ):  # `postprocess` may drop steps, so ids don't prove order.
            data.ids = None
        views = all(leaf is rows.leaves.get(key) for key, leaf in data.rows.leaves.items())
        if by_lane and views and data.masses is None:
            item.cache = data
        return data

    def _pin(self, item: Slot) -> None:
        spec = self._config.spec
        if item.segment and allocation.on_gpu(spec, self._index) and spec.pin_memory is not False:
            from headrace.storage.tensors import cuda

            try:
                cuda.pin(item.segment)
            except DeviceError as error:
                if spec.pin_memory:
                    raise
                _log.warning("%s Rollouts reach the GPU from unpinned memory instead.", error)

    async def serve_packed(self, call: bytes) -> Any:
        """`serve`, with its arguments pickled and its answer packed."""
        return pack(await self.serve(*pickle.loads(call)))

    async def serve(self, method: str, *args: Any) -> tuple[Any, Status, float]:
        """Do something on this shard's ring for another machine, and add the ring's status."""
        await self._open.wait()
        await self._link.refresh()
        if (ring := self._link.rings.get(self._index)) is None:
            raise ClosedError(f"Shard {self._index} has no ring on this machine.")
        if self._reader is None:
            await in_thread(allocation.prepare_kernels, self._config.spec, "read")
            self._reader = Reader(ring.layout, {self._index: ring}, self._link.seeds)
        if method in ("draw", "read"):
            part = await read_here(self._reader, method, args[0], args[1], None)
            result = part and part.on_host()
        else:
            reader = self._reader
            special: dict[str, Callable[..., Any]] = {
                "write": lambda parcel: unpacking(parcel)(ring),
                "update": lambda keys, masses: updating(keys, masses)(ring),
                "export": lambda *span: snapshot.export(reader, self._index, *span),
                "eligible_mass": reader.eligible_mass,
            }
            result = await in_thread(special.get(method) or getattr(ring, method), *args)
            self._link.board.notifier.notify()
        return result, ring.status(), time.monotonic()

    async def close(self) -> None:
        for stream in list(self._feeds):
            await self.unfeed(stream)
        if self._listener:
            await self._listener.close()
        self._link.detach(Failure(ClosedError, "The buffer is closed."))
        self._reader = None

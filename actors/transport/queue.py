"""The bounded, awaitable queue between two actors.

Invariant: a slot belongs to the producer until `commit`, then to the consumer until `release`.
Items are numbered and kept until they are released, so a consumer that takes a dead one's place
gets all that is unreleased, in order.

The producer owns the slots, in shared memory. A consumer on the same machine maps them, and the two
pass small messages over a socket that their event loops watch; its end-of-file says that the peer
died. A consumer elsewhere pulls the slots' arrays through the runtime.

    slot = await sender.reserve()                 item = await receiver.get()
    slot.fit(schema, shape); fill slot.arrays     read item.arrays
    sender.commit(slot, note)                     receiver.release(item)
"""

import asyncio
import contextlib
import math
import os
import pickle
import secrets
import socket
import struct
from abc import ABC, abstractmethod
from collections import deque
from collections.abc import Awaitable, Callable
from dataclasses import dataclass, field
from time import monotonic
from typing import Any

from headrace.actors.runtime.deadline import Deadline
from headrace.actors.runtime.failure import ActorLostError
from headrace.actors.runtime.runtime import Actor, repeatable
from headrace.storage.schema import Arrays, Block, Key, Schema
from headrace.storage.shm.memory import Segment

_LARGEST_MESSAGE = 1 << 17
_POLL = 5.0  # Seconds that a remote consumer's call stays parked.
_WINDOW = 0.001  # Seconds to look for.
_CROWDED = 0.003  # A look that took this long lost the core to another program.
_REST = 0.001, 1.0  # The least and the most seconds without looking, after a look that failed.


@dataclass
class Slot:
    """Arrays that share leading axes, and what is said about them. `cache` is the consumer's.

    Text and ragged arrays are each end's own, and travel pickled in `objects`. The schema and the
    shape lie pickled at `layout` in the segment, as many keys would not fit a socket's message.
    """

    index: int = 0
    number: int = -1
    note: Any = None
    schema: Schema = field(default_factory=dict)
    shape: tuple[int, ...] = ()
    arrays: Arrays = field(default_factory=dict)
    segment: Segment | None = None
    objects: Segment | None = None
    variable: list[Key] = field(default_factory=list)
    cache: Any = None
    reply: Any = None
    layout: slice | None = None
    described: bool = False

    def fit(self, schema: Schema, shape: tuple[int, ...]) -> Arrays:
        """Make the slot hold `schema` with these leading axes. It keeps its memory if it can."""
        if shape != self.shape or (schema is not self.schema and schema != self.schema):
            block, pickled = _block(schema, shape), pickle.dumps((schema, shape))
            self.layout = slice(block.nbytes, end := block.nbytes + len(pickled))
            if self.segment is None or end > len(self.segment.bytes):
                self.segment = Segment.create(end)
            self.segment.bytes.data[self.layout] = pickled
            views = block.views(self.segment.bytes, shape)
            self.arrays = {k: f.zeros(shape) if f.variable else views[k] for k, f in schema.items()}
            self.variable = [key for key in schema if key not in views]
            self.schema, self.shape, self.described = schema, shape, False
        return self.arrays

    def pack(self) -> tuple[Any, int]:
        """Pickle the arrays of objects. Returns the handle of their segment, and their size."""
        data = pickle.dumps({key: self.arrays[key] for key in self.variable})
        if self.objects is None or len(data) > len(self.objects.bytes):
            self.objects = Segment.create(2 * len(data))
        self.objects.bytes.data[: len(data)] = data
        return self.objects.handle, len(data)

    def unpack(self, handle: Any, size: int) -> None:
        self.objects = _opened(handle, self.objects)
        self.arrays, self.cache = self.arrays | pickle.loads(self.objects.bytes.data[:size]), None


def _block(schema: Schema, shape: tuple[int, ...]) -> Block:
    return Block({key: f for key, f in schema.items() if not f.variable}, math.prod(shape))


def _opened(handle: Any, known: Segment | None) -> Segment:
    return known if known and known.handle == handle else Segment.open(handle)


class Polling:
    """Looks for an answer for a moment, before its caller sleeps until the answer comes.

    Collectors and inference actors answer each other within microseconds. Sleeping in between costs
    more than the wait: the core halts, and wakes with cold caches. This gives the core to whoever
    else can use it, and backs off while looking doesn't pay.
    """

    def __init__(self, *, enabled: bool) -> None:
        self._resumes = 0.0 if enabled else float("inf")
        self._rest = _REST[0]

    def until(self, ready: Callable[[], bool]) -> bool:
        """Call `ready` until it is true, or for a millisecond. Returns its last answer."""
        if (began := monotonic()) < self._resumes:
            return ready()
        while not (found := ready()) and monotonic() - began < _WINDOW:
            os.sched_yield()
        if found and monotonic() - began < _CROWDED:
            self._rest = max(_REST[0], self._rest / 2)
        else:
            self._resumes = monotonic() + self._rest
            self._rest = min(_REST[1], self._rest * 2)
        return found


class Signal(asyncio.Event):
    """An event that doesn't stay set."""

    def fire(self) -> None:
        """Wake those that wait now."""
        self.set()
        self.clear()


class _Wire:
    """A connected socket on the running loop. `receive` gets each message, then None at the end."""

    def __init__(self, connection: socket.socket, receive: Callable[[Any], None]) -> None:
        credentials = connection.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, 12)
        if struct.unpack("3I", credentials)[1] != os.geteuid():
            connection.close()
            raise ConnectionError("The other end of the queue belongs to another user.")
        connection.setblocking(False)
        self._socket, self._receive = connection, receive
        self._buffer = memoryview(bytearray(_LARGEST_MESSAGE))
        self._loop = asyncio.get_running_loop()
        self._loop.add_reader(connection.fileno(), self.read)

    def read(self) -> None:
        """Take one message, if there is one."""
        try:
            count = self._socket.recv_into(self._buffer)
        except BlockingIOError:
            return
        except OSError:
            count = 0
        if not count:
            self.close()
        self._receive(pickle.loads(self._buffer[:count]) if count else None)

    def send(self, message: Any) -> None:
        """Never blocks: a few small messages are outstanding at most. Reading finds a dead peer."""
        try:
            self._socket.send(pickle.dumps(message), socket.MSG_NOSIGNAL)
        except ConnectionError:
            return

    def close(self) -> None:
        if self._socket.fileno() >= 0:
            self._loop.remove_reader(self._socket.fileno())
            self._socket.close()


class Sender:
    """The producer's end, with `depth` slots. `on_release` sees each slot as it comes back.

    `eager` is for a consumer in another process that answers within microseconds.
    """

    def __init__(
        self, depth: int, on_release: Callable[[Slot], None] | None = None, *, eager: bool = False
    ) -> None:
        self._polling = Polling(enabled=eager)
        self.slots = [Slot(index) for index in range(depth)]
        self.pending: dict[int, Slot] = {}
        self.address = f"\0headrace-{secrets.token_hex(12)}"
        self._on_release = on_release
        self._committed = 0
        self._wire: _Wire | None = None
        self._released, self._filled = Signal(), Signal()
        self._listener = socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET)
        self._listener.bind(self.address)
        self._listener.listen()
        self._listener.setblocking(False)
        asyncio.get_running_loop().add_reader(self._listener.fileno(), self._accept)

    async def reserve(self) -> Slot:
        """The next slot, once the consumer has released it."""
        return await self.returned(self.slots[self._committed % len(self.slots)])

    def is_back(self, slot: Slot) -> bool:
        """Whether the consumer has released the slot. An eager sender looks for a moment."""

        def look() -> bool:
            if self._wire:
                self._wire.read()
            return slot.number not in self.pending

        return slot.number not in self.pending or (bool(self._wire) and self._polling.until(look))

    async def returned(self, slot: Slot) -> Slot:
        """Wait until the consumer has released the slot."""
        self.is_back(slot)
        while slot.number in self.pending:
            await self._released.wait()
        return slot

    def commit(self, slot: Slot, note: Any = None) -> None:
        slot.number, slot.note = self._committed, note
        self._committed += 1
        self.pending[slot.number] = slot
        self._announce(slot)
        self._filled.fire()

    async def pull(self, after: int) -> Slot | None:
        """For a remote consumer: the first unreleased item past `after`, or None for now."""
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(_POLL):
                while (
                    slot := next((s for n, s in self.pending.items() if n > after), None)
                ) is None:
                    await self._filled.wait()
                return Slot(
                    slot.index, slot.number, slot.note, slot.schema, slot.shape, slot.arrays
                )
        return None

    def release(self, number: int, reply: Any, arrays: Arrays | None = None) -> None:
        """Take a slot back. A repeat does nothing."""
        if (slot := self.pending.pop(number, None)) is not None:
            for key, array in (arrays or {}).items():
                slot.arrays[key][...] = array
            slot.reply = reply
            if self._on_release:
                self._on_release(slot)
            self._released.fire()

    def close(self) -> None:
        if self._listener.fileno() >= 0:
            asyncio.get_running_loop().remove_reader(self._listener.fileno())
            self._listener.close()
        if self._wire:
            self._wire.close()
        self.slots, self.pending, self._on_release = [], {}, None

    def _accept(self) -> None:
        try:
            wire = _Wire(self._listener.accept()[0], self._receive)
        except (BlockingIOError, ConnectionError):
            return
        if self._wire:
            self._wire.close()
        self._wire = wire
        for slot in self.slots:
            slot.described = False
        for slot in self.pending.values():
            self._announce(slot)

    def _announce(self, slot: Slot) -> None:
        if self._wire and slot.segment:
            layout = None if slot.described else (slot.segment.handle, slot.layout)
            packed = slot.pack() if slot.variable else None
            self._wire.send((slot.index, slot.number, slot.note, layout, packed))
            slot.described = True

    def _receive(self, message: Any) -> None:
        if message is None:
            self._wire = None
        else:
            self.release(*message)


class Producer:
    """An actor with senders, as consumers on other machines call it."""

    senders: dict[str, Sender]

    @repeatable
    async def pull(self, name: str, after: int) -> Slot | None:
        return await self.senders[name].pull(after)

    async def release(self, name: str, number: int, reply: Any, arrays: Arrays | None) -> None:
        self.senders[name].release(number, reply, arrays)


@dataclass(frozen=True)
class QueueAddress:
    """Where a sender is."""

    actor: Actor[Producer]
    name: str
    address: str

    def connect(self, node: str) -> "Receiver":
        """Open the consumer's end, from `node`. Raises ConnectionError if the producer is gone."""
        return LocalReceiver(self.address) if node == self.actor.node else RemoteReceiver(self)


class Receiver(ABC):
    """The consumer's end. Await `get`, or take from `items` when `arrived` is called."""

    def __init__(self) -> None:
        self.items: deque[Slot] = deque()
        self._signal = Signal()
        self.arrived: Callable[[], None] = self._signal.fire
        self._ended = False

    async def get(self) -> Slot:
        """The next item. Raises ConnectionError once the producer is gone."""
        while not self.items:
            if self._ended:
                raise ConnectionError("The queue's producer has ended.")
            await self._signal.wait()
        return self.items.popleft()

    @abstractmethod
    def release(self, item: Slot, reply: Any = None, arrays: Arrays | None = None) -> None:
        """Give the slot back, with a reply, and with `arrays` written into it."""

    def close(self) -> None:
        self._ended = True
        self._signal.fire()


class LocalReceiver(Receiver):
    """The consumer's end on the producer's machine."""

    def __init__(self, address: str) -> None:
        super().__init__()
        self._slots: dict[int, Slot] = {}
        connection = socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET)
        try:
            connection.connect(address)
        except OSError:
            connection.close()
            raise
        self._wire = _Wire(connection, self._receive)

    def poll(self) -> None:
        """Take an item that has come, without waiting for the loop to notice it."""
        if not self._ended:
            self._wire.read()

    def release(self, item: Slot, reply: Any = None, arrays: Arrays | None = None) -> None:
        if not self._ended:
            for key, array in (arrays or {}).items():
                item.arrays[key][...] = array
            self._wire.send((item.number, reply))

    def close(self) -> None:
        super().close()
        self._wire.close()
        self._slots.clear()

    def _receive(self, message: Any) -> None:
        if message is None:
            self.close()
            return
        index, number, note, layout, packed = message
        slot = self._slots.get(index) or Slot(index)
        try:
            if layout is not None:
                handle, place = layout
                segment = _opened(handle, slot.segment)
                schema, shape = pickle.loads(segment.bytes.data[place])
                arrays = _block(schema, shape).views(segment.bytes, shape)
                slot = Slot(index, number, note, schema, shape, arrays, segment, slot.objects)
                self._slots[index] = slot
            if packed is not None:
                slot.unpack(*packed)
        except ConnectionError:
            self.close()
            return
        slot.number, slot.note = number, note
        self.items.append(slot)
        self.arrived()


class RemoteReceiver(Receiver):
    """The consumer's end on another machine. Its items' arrays are read-only."""

    def __init__(self, source: QueueAddress) -> None:
        super().__init__()
        self._source = source
        self._tasks = {asyncio.ensure_future(self._pull())}

    async def _call(self, method: Callable[..., Awaitable[Any]], *args: Any) -> Any:
        """Call the producer until it answers, as both calls may be repeated. None if it is gone."""
        deadline = Deadline("A queue between two machines")
        while True:
            try:
                return await self._source.actor.call(method, self._source.name, *args)
            except ActorLostError:
                self.close()
                return None
            except Exception as error:
                await asyncio.sleep(deadline.allow(f"its producer, whose calls fail: {error}"))

    async def _pull(self) -> None:
        after = -1
        while not self._ended:
            if item := await self._call(Producer.pull, after):
                after = item.number
                self.items.append(item)
                asyncio.get_running_loop().call_soon(self.arrived)  # Its errors end no pulling.

    def release(self, item: Slot, reply: Any = None, arrays: Arrays | None = None) -> None:
        copies = arrays and {key: array.copy() for key, array in arrays.items()}
        task = asyncio.ensure_future(self._call(Producer.release, item.number, reply, copies))
        self._tasks.add(task)
        task.add_done_callback(self._tasks.discard)

    def close(self) -> None:
        super().close()
        for task in self._tasks:
            task.cancel()

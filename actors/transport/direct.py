"""Calls to a shard over a TCP connection of their own, for `Ray(direct_sampling=True)`.

Ray copies a reply several times on its way. Here a large array goes from the shard's memory into
the socket, and from the socket into the array that the caller keeps.

Invariant: neither side unpickles a byte before the other has shown its password. Both passwords
travel through Ray, and last as long as the shard's process. A connection carries one call at a
time, and is closed if that call doesn't end, so an answer never reaches another call.
"""

import asyncio
import contextlib
import logging
import pickle
import secrets
import socket
import struct
import weakref
from collections.abc import Awaitable, Callable, Iterable
from dataclasses import dataclass, field
from time import monotonic
from typing import Any

import numpy as np

from headrace.actors.runtime.failure import Failure
from headrace.actors.runtime.runtime import Answer
from headrace.storage.errors import OptionError
from headrace.storage.schema import Array
from headrace.storage.threads import background

_PASSWORD = 32  # Bytes.
_GREETING = 2.0  # Seconds to connect and exchange passwords.
_STRANGER = 30.0  # Seconds that a listener waits for a password.
_RETRY = 60.0  # Seconds until a port that was out of reach is tried again.
_IDLE = 8  # Connections that a channel keeps for later calls.
_TURN = 8 << 20  # Bytes received before the loop's other tasks get a turn.
_LARGE = 1 << 16  # Bytes from which an array stays outside its message's pickle.
_HEADER = struct.Struct("<QQ")  # The pickle's bytes, and the number of large arrays.

_log = logging.getLogger("headrace")


@dataclass(frozen=True)
class Port:
    """Where a listener is, the password that it asks for, and the one that it answers with."""

    host: str
    number: int
    asked: bytes = field(repr=False)
    answered: bytes = field(repr=False)


class Listener:
    """Answers calls on `host` with `serve(*args)`, on the running loop."""

    def __init__(self, host: str, serve: Callable[..., Awaitable[Any]]) -> None:
        try:
            self._socket = socket.create_server((host, 0), family=_family(host))
        except OSError as error:
            raise OptionError(
                f"direct_sampling=True needs a port on the node's address {host}: {error}."
            ) from error
        self._socket.setblocking(False)
        passwords = secrets.token_bytes(_PASSWORD), secrets.token_bytes(_PASSWORD)
        self.port = Port(host, self._socket.getsockname()[1], *passwords)
        self._serve = serve
        self._tasks = {asyncio.ensure_future(self._accept())}

    async def _accept(self) -> None:
        while True:
            try:
                connection, _ = await asyncio.get_running_loop().sock_accept(self._socket)
            except OSError:  # Out of descriptors. The caller goes through Ray meanwhile.
                await asyncio.sleep(_GREETING)
                continue
            self._tasks.add(task := asyncio.ensure_future(self._answer(connection)))
            task.add_done_callback(self._tasks.discard)

    async def _answer(self, connection: socket.socket) -> None:
        with connection, contextlib.suppress(OSError):
            _tune(connection)
            async with asyncio.timeout(_STRANGER):
                await _expect(connection, self.port.asked)
            await asyncio.get_running_loop().sock_sendall(connection, self.port.answered)
            while True:
                await _send(connection, await self._outcome(await _receive(connection)))

    async def _outcome(self, args: tuple[Any, ...]) -> Answer:
        try:
            return await self._serve(*args), None
        except Exception as error:
            return None, Failure.of(error)

    async def close(self) -> None:
        for task in self._tasks:
            task.cancel()
        await asyncio.wait(self._tasks)
        self._socket.close()


class Channel:
    """One process's connections to a port. It can be used from any thread or loop."""

    def __init__(self, port: Port, who: str) -> None:
        self.port, self._who = port, who
        self._idle: list[socket.socket] = []
        self._retry_at, self._obstacle, self._warned = 0.0, "", False
        weakref.finalize(self, _close_all, self._idle)

    async def call(self, detour: Callable[..., Awaitable[Any]], *args: Any) -> Any:
        """As `Actor.call`, for a call that is harmless to repeat.

        If the connection breaks, and while the port is out of reach, it awaits `detour(*args)`.
        """
        # On the caller's loop, each piece of an answer would wait for whatever else computes there.
        if monotonic() >= self._retry_at and (
            answer := await background().run(self._exchange(args))
        ):
            value, failure = answer
            if failure is not None:
                raise failure.error()
            return value
        value = await detour(*args)  # It raises if the port is gone because its actor is.
        if self._obstacle and not self._warned:
            self._warned = True
            _log.warning(
                "Can't reach %s at %s, port %d (%s), so its samples come through Ray, which is "
                "slower. direct_sampling=True needs TCP between the nodes on any port.",
                self._who,
                self.port.host,
                self.port.number,
                self._obstacle,
            )
        return value

    async def _exchange(self, args: tuple[Any, ...]) -> Answer | None:
        """None if no connection could be made, or it broke."""
        try:
            connection = self._idle.pop() if self._idle else await self._connect()
        except OSError as error:
            self._obstacle, self._retry_at = str(error) or "no answer", monotonic() + _RETRY
            return None
        try:
            await _send(connection, args)
            answer: Answer = await _receive(connection)
        except BaseException as error:
            connection.close()
            _close_all(self._idle)  # Whatever broke or stalled this one may have hit those too.
            if isinstance(error, OSError):
                return None
            raise
        if len(self._idle) < _IDLE:
            self._idle.append(connection)
        else:
            connection.close()
        return answer

    async def _connect(self) -> socket.socket:
        loop, port = asyncio.get_running_loop(), self.port
        with contextlib.ExitStack() as undo:
            connection = undo.enter_context(socket.socket(_family(port.host)))
            _tune(connection)
            async with asyncio.timeout(_GREETING):
                await loop.sock_connect(connection, (port.host, port.number))
                await loop.sock_sendall(connection, port.asked)
                await _expect(connection, port.answered)
            undo.pop_all()
        return connection


def _close_all(connections: list[socket.socket]) -> None:
    while connections:
        connections.pop().close()


def _family(host: str) -> socket.AddressFamily:
    return socket.AF_INET6 if ":" in host else socket.AF_INET


def _tune(connection: socket.socket) -> None:
    connection.setblocking(False)
    connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    connection.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)


async def _expect(connection: socket.socket, password: bytes) -> None:
    if not secrets.compare_digest((await _read(connection, _PASSWORD)).tobytes(), password):
        raise ConnectionError("the password is wrong")


def pack(value: Any) -> tuple[bytes, list[pickle.PickleBuffer]]:
    """A value as one pickle, with its large arrays left where they lie.

    Calls through Ray use it too, as Ray takes longer over each small array than a copy does.
    """
    large: list[pickle.PickleBuffer] = []

    def stays_inside(buffer: pickle.PickleBuffer) -> bool:
        if is_large := buffer.raw().nbytes >= _LARGE:
            large.append(buffer)
        return not is_large

    return pickle.dumps(value, 5, buffer_callback=stays_inside), large


def unpack(body: bytes | memoryview, large: Iterable[Any]) -> Any:
    """The value. Its large arrays share the memory of `large`, which may be read-only."""
    return pickle.loads(body, buffers=large)


async def _send(connection: socket.socket, message: Any) -> None:
    body, buffers = pack(message)
    large = [buffer.raw() for buffer in buffers]
    sizes = np.array([view.nbytes for view in large], "<u8").tobytes()
    for piece in (memoryview(_HEADER.pack(len(body), len(large)) + sizes + body), *large):
        await asyncio.get_running_loop().sock_sendall(connection, piece)


async def _receive(connection: socket.socket) -> Any:
    nbytes, count = _HEADER.unpack((await _read(connection, _HEADER.size)).data)
    rest = await _read(connection, 8 * count + nbytes)
    large = [await _read(connection, size) for size in rest[: 8 * count].view("<u8").tolist()]
    return unpack(rest[8 * count :].data, large)


async def _read(connection: socket.socket, nbytes: int) -> Array:
    array, done = np.empty(nbytes, np.uint8), 0
    while done < nbytes:
        count = await asyncio.get_running_loop().sock_recv_into(connection, array.data[done:])
        if not count:
            raise ConnectionError("the other side closed it")
        if done // _TURN != (done := done + count) // _TURN:
            await asyncio.sleep(0)
    return array

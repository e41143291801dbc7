"""What runs in a Ray worker: one actor, and what it needs of its process."""

import asyncio
import codecs
import contextlib
import ctypes
import fcntl
import functools
import os
import pickle
import select
import sys
import threading
from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from time import monotonic
from typing import Any, NamedTuple

import uvloop

from headrace.actors.runtime import ray_connection, ray_private
from headrace.actors.runtime.ray_calls import Answers, CallId
from headrace.actors.runtime.runtime import Answer, Host, Role
from headrace.storage.errors import HeadraceError
from headrace.storage.shm import machine, memory

Texts = dict[str, str]  # By the name of the stream in `sys`.

_PIPE = 1 << 20  # Bytes.
_LINGER = 0.5  # Seconds that an answer waits for what was printed before it.
_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3


@dataclass
class _Process:
    """Set in a worker that holds one of Headrace's actors."""

    is_actor: bool = False
    main_loop: asyncio.AbstractEventLoop | None = None


_process = _Process()


class ActorCall(NamedTuple):
    """One argument for Ray, which serializes each on its own. A repeatable call has no id."""

    call: CallId | None
    receipts: list[CallId]
    method: str
    args: tuple[Any, ...]
    kwargs: dict[str, Any]


def keep_freed_memory() -> None:
    """Stop glibc from returning blocks of megabytes, which the next batch would fault in again."""
    if mallopt := getattr(ctypes.CDLL(None), "mallopt", None):
        mallopt(_M_MMAP_THRESHOLD, 32 << 20)
        mallopt(_M_TRIM_THRESHOLD, 64 << 20)


def use_main_thread() -> None:
    """A worker's setup hook. Its actor will run on the main thread, as in a script of its own.

    Simulators such as Isaac Lab install signal handlers, which no other thread may do.
    """
    _process.main_loop = uvloop.new_event_loop()
    ray_private.take_main_thread(_process.main_loop.run_forever)


def load_copy(pickled: bytes, folder: str | None) -> Any:
    """A user's object. An actor first enters the `folder` in which the user gave it."""
    if folder and _process.is_actor and os.path.isdir(folder):
        runtime_env = ray_connection.import_ray().get_runtime_context().runtime_env
        if not runtime_env.get("working_dir"):
            os.chdir(folder)
    return pickle.loads(pickled)


class Capture:
    """Takes over this process's standard output, and Python's standard error.

    Ray's own forwarding needs a process that polls every log file, and adds prefixes and notices.
    Here the actor prints into pipes, and its owner keeps one call parked on them. As at a terminal,
    an actor that prints faster than it is shown waits.

    Descriptor 2 stays with Ray's log file: Ray's C++ writes there, and so do simulators' banners.
    """

    def __init__(self) -> None:
        self._pipes: dict[int, tuple[str, codecs.IncrementalDecoder]] = {}
        for name in ("stdout", "stderr"):
            reading, writing = os.pipe()
            with contextlib.suppress(OSError):  # This user's pipes have taken their quota.
                fcntl.fcntl(writing, fcntl.F_SETPIPE_SZ, _PIPE)
            self._pipes[reading] = name, codecs.getincrementaldecoder("utf-8")("replace")
            stream = os.fdopen(writing, "w", 1, encoding="utf-8", errors="backslashreplace")
            setattr(sys, name, stream)
        os.dup2(sys.stdout.fileno(), 1)
        self._lock = threading.Lock()
        self._texts: Texts = {}
        self._taken = self._shown = 0

    def _readable(self, milliseconds: int | None) -> list[int]:
        poll = select.poll()
        for pipe in self._pipes:
            poll.register(pipe, select.POLLIN)
        return [pipe for pipe, _ in poll.poll(milliseconds)]

    def take(self, shown: int) -> Texts:
        """What follows the first `shown` answers. It blocks, so it needs a thread of its own."""
        self._shown = shown
        if shown == self._taken:
            ready = self._readable(None)
            with self._lock:
                self._texts = {}
                for pipe in ready:
                    name, decoder = self._pipes[pipe]
                    self._texts[name] = decoder.decode(os.read(pipe, _PIPE))
                self._taken += 1
        return self._texts

    async def shown(self) -> None:
        """Wait for what has been printed, as an actor may be killed once it has answered."""
        with self._lock:
            wanted = self._taken + bool(self._readable(0))
        ends = monotonic() + _LINGER
        while self._shown < wanted and monotonic() < ends:
            await asyncio.sleep(0.001)


async def show(take: Callable[[int], Awaitable[Texts]]) -> None:
    """Print what an actor's `Capture.take` gives, until the actor ends."""
    shown = 0
    with contextlib.suppress(HeadraceError):
        while True:
            for name, text in (await take(shown)).items():
                with contextlib.suppress(OSError, ValueError):  # The stream is closed.
                    print(text, end="", file=getattr(sys, name), flush=True)
            shown += 1


class HeadraceActor(Host):
    """Holds one actor in a Ray worker, with the driver's `path` and environment `variables`."""

    def __init__(
        self, role: Role, path: list[str], variables: dict[str, str], captures: bool
    ) -> None:
        super().__init__()
        _process.is_actor = True
        os.environ.update(variables)
        sys.path.extend(entry for entry in path if entry not in sys.path)
        keep_freed_memory()
        if role == "owner" and (margin := ray_private.monitored_margin(machine.total_memory())):
            memory.keep_free(margin, "below which Ray's memory monitor would kill actors")
        self._answers = Answers()
        self._capture = Capture() if captures else None

    async def where(self) -> tuple[str, int]:
        return ray_connection.import_ray().get_runtime_context().get_node_id(), os.getpid()

    async def serve(self, request: ActorCall) -> Answer:
        self._answers.forget(request.receipts)
        run = functools.partial(self._answer, request.method, request.args, request.kwargs)
        if request.call is None:
            return await run()
        answer = await self._answers.once(request.call, run)
        if self._capture:
            await self._capture.shown()
        return answer

    def _answer(self, *call: Any) -> Awaitable[Answer]:
        answer = self.answer(*call)
        if loop := _process.main_loop:
            return asyncio.wrap_future(asyncio.run_coroutine_threadsafe(answer, loop))
        return answer

    async def printed(self, shown: int) -> Texts:
        """Runs on a thread of its own, so that it also answers while an env blocks the actor."""
        assert self._capture is not None
        return self._capture.take(shown)


@functools.cache
def remote_class() -> Any:
    ray = ray_connection.import_ray()
    ray.method(concurrency_group="output")(HeadraceActor.printed)
    return ray.remote(concurrency_groups={"output": 1})(HeadraceActor)

"""What an actor prints, carried to the program that started it.

Ray's own forwarding needs a process that polls every log file, and adds prefixes and notices of
its own. Here the actor prints into pipes, and its owner keeps one call parked on them, which costs
nothing until there is text. As at a terminal, an actor that prints faster than it is shown waits.
"""

import asyncio
import codecs
import contextlib
import fcntl
import os
import select
import sys
import threading
from collections.abc import Awaitable, Callable
from time import monotonic

from headrace.storage.errors import HeadraceError

Texts = dict[str, str]  # By the name of the stream in `sys`.

_PIPE = 1 << 20  # Bytes.
_LINGER = 0.5  # Seconds that an answer waits for what was printed before it.


class Capture:
    """Takes over this process's standard output, and Python's standard error.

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

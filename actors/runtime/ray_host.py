"""What runs in a Ray worker: one actor, and what it needs of its process."""

import ctypes
import functools
import os
import sys
from typing import Any, NamedTuple

from headrace.actors.runtime import ray_connection
from headrace.actors.runtime.output import Capture, Texts
from headrace.actors.runtime.ray_calls import Answers, CallId
from headrace.actors.runtime.runtime import Answer, Host, Role
from headrace.storage.shm import machine, memory

_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3


class Request(NamedTuple):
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


class HeadraceActor(Host):
    """Holds one actor in a Ray worker, which runs async actors on uvloop."""

    def __init__(self, path: list[str], role: Role, captures: bool) -> None:
        super().__init__()
        sys.path.extend(entry for entry in path if entry not in sys.path)
        keep_freed_memory()
        if role == "keeper" and (margin := ray_connection.monitored_margin(machine.total_memory())):
            memory.keep_free(margin, "below which Ray's memory monitor would kill actors")
        self._answers = Answers()
        self._capture = Capture() if captures else None

    async def where(self) -> tuple[str, int]:
        return ray_connection.import_ray().get_runtime_context().get_node_id(), os.getpid()

    async def serve(self, request: Request) -> Answer:
        self._answers.forget(request.receipts)
        run = functools.partial(self.answer, request.method, request.args, request.kwargs)
        if request.call is None:
            return await run()
        answer = await self._answers.once(request.call, run)
        if self._capture:
            await self._capture.shown()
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

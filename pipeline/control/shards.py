"""Starting a buffer's shard actors, and starting them again when they die or hang."""

import asyncio
import contextlib
import functools
import logging

from headrace.actors.replay.client import Link
from headrace.actors.replay.shard import Shard
from headrace.actors.runtime.deadline import answered
from headrace.actors.runtime.failure import Failure
from headrace.actors.runtime.runtime import Actor, Runtime
from headrace.storage.errors import HeadraceError
from headrace.storage.threads import in_thread, together

_HEARTBEAT = 1.0
_ATTEMPTS = 5  # Starts in a row that may fail before the buffer does.

_log = logging.getLogger("headrace")


class Shards:
    """The owner's handles to the shards. One that is silent for `timeout` seconds is killed."""

    def __init__(self, runtime: Runtime, link: Link, timeout: float | None) -> None:
        self._runtime, self._link, self._timeout = runtime, link, timeout
        self._actors: dict[int, Actor] = {}

    async def start(self) -> None:
        await together(*map(self._launch, range(self._link.config.spec.shards)))

    async def _launch(self, index: int, node: str | None = None) -> None:
        config, home = self._link.config, self._link.home
        device = config.spec.devices[index] if config.spec.devices else "cpu"
        actor = self._actors[index] = await self._runtime.spawn(
            "shard",
            functools.partial(Shard, config, home, index),
            index=index,
            node=node,
            device=device,
        )
        host = await in_thread(self._runtime.sampling_host, actor.node)
        await home.call("place", index, actor, await actor.call("start", actor.node, host))

    async def supervise(self) -> None:
        try:
            await together(self._watch_home(), *map(self._watch, self._actors))
        except HeadraceError as error:
            _log.error("%s", error)
            self._link.board.end(Failure.of(error))

    async def _watch_home(self) -> None:
        while self._link.board.segment.handle.alive():
            await asyncio.sleep(_HEARTBEAT / 2)
        lost = Failure(None, "Its process is gone, and the rows on this machine with it.")
        raise lost.blame("The buffer's keeper died").error()

    async def _watch(self, index: int) -> None:
        while True:
            limit = self._timeout and self._timeout + _HEARTBEAT
            try:
                await answered(
                    self._actors[index].call("heartbeat", _HEARTBEAT),
                    f"shard {index}",
                    "answer",
                    limit,
                )
            except HeadraceError as error:
                _log.warning("Restarting shard %d: %s", index, Failure.of(error).message)
                await self._restart(index)

    async def _restart(self, index: int) -> None:
        for attempt in range(_ATTEMPTS):
            old = self._actors[index]
            old.kill()
            stays = old.node in await in_thread(self._runtime.nodes)
            try:
                await self._launch(index, old.node if stays else None)
            except HeadraceError as error:
                failure = Failure.of(error)
                await asyncio.sleep(0.2 * 2**attempt)
            else:
                if self._actors[index].node != old.node:
                    _log.warning("Shard %d lost its machine, and starts again empty.", index)
                return
        raise failure.blame(f"Shard {index} could not be started again").error()

    async def close(self) -> None:
        calls = [actor.call("close") for actor in self._actors.values()]
        with contextlib.suppress(TimeoutError):
            await asyncio.wait_for(asyncio.gather(*calls, return_exceptions=True), 2)
        for actor in self._actors.values():
            actor.kill()

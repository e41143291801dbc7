"""How a buffer's actors are watched: shards restart without limit, and storage owners never."""

import asyncio
import contextlib
import logging
import math
from collections.abc import Callable
from functools import partial

from headrace.actors.replay.client import Client
from headrace.actors.replay.coordinator import Coordinator
from headrace.actors.replay.shard import Shard
from headrace.actors.runtime.deadline import answered
from headrace.actors.runtime.failure import Failure
from headrace.actors.runtime.runtime import Actor, Runtime
from headrace.control.supervisor import Worker
from headrace.storage.errors import HeadraceError, WorkerError
from headrace.storage.sample.samplers import Sampler
from headrace.storage.threads import in_thread

_HEARTBEAT = 5  # Seconds, at most. Only a hang takes that long to notice.
_LOOK = 0.5  # Seconds between looks at the storage owner.
_ATTEMPTS = 5  # Starts in a row that may fail before the buffer does.

_log = logging.getLogger("headrace")


class ShardWorker(Worker):
    """A shard that is silent for `timeout` seconds is killed."""

    def __init__(
        self,
        runtime: Runtime,
        client: Client,
        sampler: Callable[[], Sampler],
        index: int,
        timeout: float | None,
    ) -> None:
        self._runtime, self._client, self._index, self._timeout = runtime, client, index, timeout
        self._factory = partial(Shard, client.config, sampler, client.coordinator, index)
        self._actor: Actor[Shard] | None = None
        self._node: str | None = None
        self._pause = 0.0

    async def start(self, node: str | None = None) -> None:
        index, devices = self._index, self._client.config.spec.devices
        actor = self._actor = await self._runtime.spawn(
            "shard",
            self._factory,
            index=index,
            node=node,
            device=devices[index] if devices else "cpu",
            on_pending=partial(setattr, self, "pending"),
        )
        host = await in_thread(self._runtime.sampling_host, actor.node)
        port = await actor.call(Shard.start, actor.node, host)
        await self._client.coordinator.call(Coordinator.place, index, actor, port)
        if self._node not in (None, actor.node):
            _log.warning("Shard %d lost its machine, and starts again empty.", index)
        self._node = actor.node

    async def heartbeat(self) -> None:
        assert self._actor is not None
        limit = self._timeout
        wait = int(min(_HEARTBEAT, max(1, (limit or math.inf) / 6)))
        call = self._actor.call(Shard.heartbeat, wait)
        await answered(call, f"shard {self._index}", "answer", limit and limit + wait)

    def before_restart(self, failure: Failure, attempt: int) -> str:
        check_owner(self._client)
        if attempt >= _ATTEMPTS:
            raise failure.blame(f"Shard {self._index} could not be started again").error()
        self._pause = 0.1 * 2**attempt if attempt else 0.0
        return f"shard {self._index}"

    async def restart(self) -> None:
        await asyncio.sleep(self._pause)
        await self.start(self._node if self._node in await in_thread(self._runtime.nodes) else None)

    async def retire(self) -> None:
        if actor := self._actor:
            try:
                with contextlib.suppress(HeadraceError, TimeoutError):
                    await asyncio.wait_for(actor.call(Shard.close), 0.1 if self.restarting else 2)
            finally:
                actor.kill()


class KeeperWorker(Worker):
    """Watches this machine's storage owner, and with `check` what else can end the buffer."""

    def __init__(self, client: Client, check: Callable[[], None] = lambda: None) -> None:
        self._client, self._check = client, check

    async def heartbeat(self) -> None:
        await asyncio.sleep(_LOOK)
        check_owner(self._client)
        self._check()


def check_owner(client: Client) -> None:
    if not client.owner_alive:
        if ending := client.state.ending:
            raise ending.error()
        raise WorkerError(
            "The buffer's storage owner died, and the rows on this machine are lost with it."
        )

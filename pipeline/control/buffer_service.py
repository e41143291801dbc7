"""A buffer's life in one process. It is all that a pipeline knows of its buffer."""

import asyncio
import contextlib
import logging
import math
from collections.abc import Awaitable, Callable
from dataclasses import dataclass, replace
from functools import partial
from time import monotonic
from typing import Any, TypeVar

from headrace.actors.replay.client import Client
from headrace.actors.replay.connection import CLOSED
from headrace.actors.replay.coordinator import Coordinator
from headrace.actors.replay.shard import Shard
from headrace.actors.replay.state import Config
from headrace.actors.runtime.deadline import answered
from headrace.actors.runtime.failure import Failure
from headrace.actors.runtime.ray_runtime import Ray
from headrace.actors.runtime.runtime import Actor, Runtime
from headrace.control.lifecycle import Service, import_tensordict
from headrace.control.supervisor import Worker, WorkerState
from headrace.control.weights import WeightClient
from headrace.stats import BufferStats
from headrace.storage import allocation
from headrace.storage.errors import HeadraceError, WorkerError
from headrace.storage.sample.samplers import Sampler
from headrace.storage.threads import in_thread, shielded, together

T = TypeVar("T")
Transform = Callable[[Any], Any]

_YIELD_EVERY = 0.002  # Seconds after which a call that needn't wait still lets others run.
_HEARTBEAT = 5  # Seconds, at most. Only a hang takes that long to notice.
_LOOK = 0.5  # Seconds between looks at the storage owner.
_ATTEMPTS = 5  # Starts in a row that may fail before the buffer does.

_log = logging.getLogger("headrace")


@dataclass(frozen=True)
class BufferInfo:
    """What a process needs to use a buffer. The functions give it the user's objects."""

    config: Config
    seed: int | None
    runtime: Runtime | None
    sampler: Callable[[], Sampler]
    transforms: Callable[[], tuple[Transform | None, Callable[[], Transform] | None]]


class BufferService(Service):
    """Starts a buffer's actors. Given a `coordinator`, it connects to an existing buffer instead.

    Attributes:
        client: This process's client, once the buffer is running.
        transform: What each of this process's batches goes through.
        yield_at: When a call that needn't wait should next await `ready`, to let other tasks run.
    """

    what = "buffer"
    client: Client
    transform: Transform | None = None

    def __init__(
        self,
        info: BufferInfo,
        name: str | None = None,
        coordinator: Actor[Coordinator] | None = None,
    ) -> None:
        super().__init__()
        self.info, self._name = info, name
        self._coordinator, self._is_copy = coordinator, coordinator is not None
        self._shard_timeout: float | None = 30.0
        self._shared, self._has_pipeline = name is not None, False
        self.yield_at = 0.0
        self.shards: list[ShardWorker] = []
        self.weights = WeightClient(self._check, ask=self._ask, on_publish=self.note_version)

    @property
    def reachable_elsewhere(self) -> bool:
        return self._shared or self._is_copy

    def adopt(self, runtime: Runtime, step_timeout: float | None, seed: int | None) -> bool:
        """Take a pipeline's settings, unless already started. Returns whether it took them."""
        self._has_pipeline = True
        if self.started or self._is_copy:
            return False
        info = self.info
        seed = seed if info.seed is None else info.seed
        self.info = replace(info, runtime=info.runtime or runtime, seed=seed)
        self._shard_timeout = step_timeout
        return True

    def drop_copy(self) -> None:
        """Let go of the rows now, as an idle Ray worker may never collect its garbage.

        A queue's copy stays, as closing it would drop the episodes that it left unfinished.
        """
        kept = self._has_pipeline or self.inherited or self.info.config.spec.queue
        if self.running and not kept:
            self._begin_closing()

    def _check(self) -> None:
        if self.running:
            self.client.check()
        elif self.closed or not (self._is_copy or self.started):
            raise self.not_running()

    async def _ask(self, call: Callable[[Actor[Coordinator]], Awaitable[T]]) -> T:
        client = await self.ready()
        return await client.ask(call(client.coordinator))

    async def note_version(self, version: int) -> None:
        await self.client.note_version(version)

    def share(self) -> tuple[BufferInfo, None, Actor[Coordinator]]:
        """The arguments that make a copy, in any process."""
        if self._coordinator is None or self.closed:
            raise self.not_running()
        self._shared = True
        return self._portable(), None, self._coordinator

    def _portable(self) -> BufferInfo:
        info = self.info
        assert info.runtime is not None
        if self._is_copy or info.runtime.shares_process:
            return info
        transforms = info.runtime.copier(info.transforms(), "transform")
        return replace(info, sampler=self._sampler_copies(), transforms=transforms)

    def _sampler_copies(self) -> Callable[[], Sampler]:
        info = self.info
        assert info.runtime is not None
        if info.runtime.shares_process:
            return info.sampler
        return info.runtime.copier(info.sampler(), "The sampler")

    async def _open(self) -> None:
        runtime = self.info.runtime or Ray()
        info = self.info = replace(self.info, runtime=runtime)
        if not self._is_copy:
            runtime.check_room("shards", info.config.spec.shards, "Use fewer.")
            runtime.preload("headrace.actors.replay.shard:load_kernels")
        imported = await import_tensordict(runtime)
        compiled = in_thread(allocation.prepare_kernels, info.config.spec, "write", "read")
        if self._coordinator is None:
            await together(self.acquire(runtime), compiled)
            self._coordinator = await self._spawn_coordinator(runtime)
        else:
            await compiled
        client = await Client.attach(
            info.config,
            info.sampler(),
            self._coordinator,
            runtime.here(),
            info.seed,
            own=not self._is_copy,
        )
        self.undo.callback(client.detach)
        self.undo.callback(self.weights.close)
        self.weights.local = self._coordinator.node == runtime.here()
        if not self._is_copy:
            await self._start_shards(runtime, client)
        self.undo.push_async_callback(client.close)
        await shielded(imported)
        transform, factory = info.transforms()
        self.client, self.transform = client, await in_thread(factory) if factory else transform

    async def _spawn_coordinator(self, runtime: Runtime) -> Actor[Coordinator]:
        config, here = self.info.config, runtime.here()
        factory = partial(Coordinator, config, here, runtime, self._name and self._portable())
        coordinator = await runtime.spawn(
            "owner", factory, node=here, name=self._name, device=config.device
        )

        async def close() -> None:
            with contextlib.suppress(ConnectionError, TimeoutError):
                await asyncio.wait_for(coordinator.call(Coordinator.close, CLOSED), 10)

        self.undo.callback(coordinator.kill)
        self.undo.push_async_callback(close)
        return coordinator

    async def _start_shards(self, runtime: Runtime, client: Client) -> None:
        sampler = self._sampler_copies()
        shards = self.shards = [
            ShardWorker(runtime, client, sampler, index, self._shard_timeout)
            for index in range(client.config.spec.shards)
        ]
        self.undo.push_async_callback(lambda: together(*(shard.stop() for shard in shards)))
        await together(*(shard.start() for shard in shards))
        await client.refresh()
        self.undo.callback(client.state.end, CLOSED)

        async def supervise() -> None:
            try:
                await together(_watch_owner(client), *(shard.supervise() for shard in shards))
            except HeadraceError as error:
                _log.error("%s", error)
                client.state.end(Failure.of(error))

        self.keep(supervise())

    async def ready(self) -> Client:
        """The client. A copy attaches on first use. Now and then this gives other tasks a turn."""
        if not self.running:
            if self.closed or not (self._is_copy or self.started):
                raise self.not_running()
            await shielded(self.start())  # A start that is cancelled would close a copy.
        if monotonic() >= self.yield_at:
            await asyncio.sleep(0)
            self.yield_at = monotonic() + _YIELD_EVERY
            self.client.check_open()
        return self.client


def stats_of(client: Client) -> BufferStats:
    statuses = client.statuses()
    sizes = tuple(int(status.size) for status in statuses)
    return BufferStats(
        size=sum(sizes),
        capacity=client.config.spec.capacity,
        nbytes=sum(int(status.nbytes) for status in statuses),
        shard_sizes=sizes,
        **client.counts(statuses),
    )


class ShardWorker(Worker):
    """A shard restarts without limit. One that is silent for `timeout` seconds is killed."""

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

    async def start(self) -> None:
        await asyncio.sleep(self._pause)
        node = self._node  # Its rows are there, unless that node is lost.
        if node and node not in await in_thread(self._runtime.nodes):
            node = None
        index, devices = self._index, self._client.config.spec.devices
        actor = self._actor = await self._runtime.spawn(
            "shard",
            self._factory,
            index=index,
            node=node,
            device=devices[index] if devices else "cpu",
            on_pending=self.note_pending,
        )
        host = await in_thread(self._runtime.sampling_host, actor.node)
        call = actor.call(Shard.start, actor.node, host)
        port = await answered(call, f"shard {index}", "start", None)
        await self._client.coordinator.call(Coordinator.place, index, actor, port)
        if self._node not in (None, actor.node):
            _log.warning("Shard %d lost its machine, and starts again empty.", index)
        self._node = actor.node
        self.enter(WorkerState.RUNNING)

    async def watch(self) -> None:
        assert self._actor is not None
        limit = self._timeout
        wait = int(min(_HEARTBEAT, max(1, (limit or math.inf) / 6)))
        while True:
            call = self._actor.call(Shard.heartbeat, wait)
            await answered(call, f"shard {self._index}", "answer", limit and limit + wait)

    def before_restart(self, error: Exception, attempt: int) -> str:
        check_owner(self._client)
        if attempt >= _ATTEMPTS:
            raise Failure.of(error).blame(f"Shard {self._index} could not be started again").error()
        self._pause = 0.1 * 2**attempt if attempt else 0.0
        return f"shard {self._index}"

    async def stop(self) -> None:
        if actor := self._actor:
            patience = 2 if self.state is WorkerState.RUNNING else 0.1
            try:
                with contextlib.suppress(HeadraceError, TimeoutError):
                    await asyncio.wait_for(actor.call(Shard.close), patience)
            finally:
                actor.kill()


async def _watch_owner(client: Client) -> None:
    """The storage owner is never restarted, as the rows were in it."""
    while True:
        await asyncio.sleep(_LOOK)
        check_owner(client)


def check_owner(client: Client) -> None:
    if not client.owner_alive:
        if ending := client.state.ending:
            raise ending.error()
        raise WorkerError(
            "The buffer's storage owner died, and the rows on this machine are lost with it."
        )
